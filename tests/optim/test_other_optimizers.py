"""Optimizers from outside torch, with group options and state of their own kinds."""

from collections import deque

import pytest
import torch

from framework import UsageError
from tests.optim.test_every_optimizer import SAMPLES, STEPS, Fit, loss_of, network
from tests.support import files
from tests.support.groups import in_group


def train(out_dir, optim, trainer=Fit, **more):
    configs = {"network": "ordinary", "optim": optim, "train": {"batch_size": SAMPLES, "iters": STEPS}, **more}
    trainer(configs | {"out_dir": out_dir, "trainer_mode": "train_resume"}).train()


def stepped(model, optimizer, scheduler=None):
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, torch.arange(SAMPLES)).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return model.state_dict()


def test_a_group_may_have_options_that_only_the_optimizers_code_knows(tmp_path):
    muon, model = pytest.importorskip("pytorch_optimizer").Muon, network("ordinary")
    rules = [{"match": "*.weight", "use_muon": True}, {"match": "*.bias", "use_muon": False, "lr_scale": 10}]
    optim = {"name": "pytorch_optimizer.Muon", "groups": rules, "scheduler": {"name": "cosine"}}
    train(tmp_path, optim, pause_at=3)
    train(tmp_path, optim)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "use_muon": True},
        {"params": [p for p in model.parameters() if p.ndim == 1], "use_muon": False, "lr": 3e-3},
    ]
    optimizer = muon(groups)
    expected = stepped(model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS))
    torch.testing.assert_close(files.load(tmp_path)["model"], expected)


class Recent(torch.optim.Optimizer):
    """Steps by the mean of the last two gradients. A group may ask for their signs alone."""

    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                recent = self.state[parameter].setdefault("recent", deque(maxlen=2))
                recent.append(parameter.grad.sign() if group.get("signs_only") else parameter.grad.clone())
                parameter.sub_(sum(recent) / len(recent), alpha=group["lr"])


@pytest.mark.parametrize(
    ("name", "option", "words"),
    [(Recent, "sign_only", "'signs_only'"), (Recent, "params", "Unknown"), ("AdamW", "weight_dekay", "'weight_decay'")],
)
def test_a_misspelt_option_of_a_group_is_refused(tmp_path, name, option, words):
    with pytest.raises(UsageError, match=f"option optim.groups.0.{option}") as raised:
        train(tmp_path, {"name": name, "groups": [{"match": "*.bias", option: 1}]})
    assert words in str(raised.value)


class Wrapper(torch.optim.Optimizer):
    """Leaves the state of the optimizer inside it out of its own."""

    def __init__(self, parameters):
        self.inner = Recent(parameters)
        super().__init__(self.inner.param_groups, self.inner.defaults)

    def step(self):
        self.inner.step()


def with_a_stop(folder, name, shard):
    for pause_at in (3, None):
        train(folder, {"name": name}, pause_at=pause_at, distributed={"shard": shard})


@pytest.mark.parametrize(
    ("name", "processes"),
    [
        pytest.param(Recent, 1, marks=pytest.mark.oldest),
        pytest.param(Wrapper, 1, marks=pytest.mark.oldest),
        pytest.param(Recent, 2, marks=pytest.mark.slow, id="sharded"),
    ],
)
def test_state_in_a_deque_resumes_with_its_length_limit(tmp_path, name, processes):
    in_group(processes, with_a_stop, tmp_path, name, processes > 1)
    saved, model = files.load(tmp_path), network("ordinary")  # which loads with weights_only
    torch.testing.assert_close(saved["model"], stepped(model, Recent(model.parameters())))
    state = saved["optimizer"] if name is Recent else saved["inner_optimizers"][""]["inner"]
    stored = state["state"][0]["recent"]
    assert stored | {"items": len(stored["items"])} == {"kind": "deque", "items": 2, "maxlen": 2}


def test_a_librarys_optimizer_with_a_deque_resumes(tmp_path):
    shift, model = pytest.importorskip("pytorch_optimizer").AdaShift, network("ordinary")
    for pause_at in (3, None):
        train(tmp_path, {"name": shift, "keep_num": 2}, pause_at=pause_at)
    torch.testing.assert_close(files.load(tmp_path)["model"], stepped(model, shift(model.parameters(), keep_num=2)))


class Fourier(Fit):
    def build_model(self):
        return torch.nn.Linear(3, 3, dtype=torch.cfloat)

    def compute_loss(self, indices):
        return self.model(torch.ones(len(indices), 3, dtype=torch.cfloat)).abs().mean()


def with_complex_weights(folder):
    with pytest.raises(UsageError, match="AdamW would update only a copy of a complex weight"):
        train(folder / "AdamW", {"name": "AdamW"}, Fourier, distributed={"shard": True})
    for shard in (False, True):
        train(folder / str(shard), {"name": "SGD", "lr": 0.01}, Fourier, distributed={"shard": shard})


@pytest.mark.slow
def test_sharded_complex_weights_train_or_are_refused(tmp_path):
    in_group(2, with_complex_weights, tmp_path)
    torch.testing.assert_close(files.load(tmp_path / "True")["model"], files.load(tmp_path / "False")["model"])
