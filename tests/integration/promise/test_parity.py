"""Our loop against a hand-written one, on the same batches."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from framework import Trainer
from framework.data.batch_plan import StepLayout
from framework.distributed.group import join
from framework.parallel.ddp import DDPReducer
from framework.parallel.lagged_all_reduce import LaggedAllReduce
from framework.parallel.used_parameters import UsedParameters
from tests.support import files, toy
from tests.support.groups import in_group

pytestmark = pytest.mark.oldest

FUSED = torch.__version__ >= "2.4" or None  # since then, torch has them for the CPU


class Recording(toy.Toy):
    def before_training(self):
        self.initial, self.batches = copy.deepcopy(self.model), []

    def compute_loss(self, batch):
        self.batches.append(batch)
        return nn.functional.cross_entropy(self.model(batch["x"], batch["index"]), batch["y"])


@pytest.mark.parametrize(
    ("optim", "make_optimizer", "make_scheduler"),
    [
        (
            {"name": "SGD", "lr": 0.1, "momentum": 0.9, "scheduler": {"name": "StepLR", "step_size": 5}},
            lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, fused=FUSED),
            lambda optimizer: lr_scheduler.StepLR(optimizer, 5),
        ),
        (
            {"lr": 0.01, "scheduler": {"name": "OneCycleLR", "max_lr": 0.05}},
            lambda parameters: torch.optim.AdamW(parameters, 0.01, fused=FUSED),
            lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12),
        ),
    ],
)
def test_one_process_has_the_bits_of_a_plain_loop(tmp_path, optim, make_optimizer, make_scheduler):
    trainer = Recording(toy.config(tmp_path, optim=optim | {"clip_grad_norm": 0.5}, model__dropout=0.0))
    trainer.train()

    model, losses = trainer.initial, []
    optimizer = make_optimizer(model.parameters())
    scheduler = make_scheduler(optimizer)
    for batch in trainer.batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch["x"], batch["index"]), batch["y"])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())

    assert len(losses) == 12
    assert list(files.curve(tmp_path, "train/loss").values()) == losses
    files.assert_same_bits(files.load(tmp_path)["model"], model.state_dict())


class Tokens(Trainer):
    """Sequences of 0 to 4 tokens, with one term over tokens and one over samples."""

    def build_model(self):
        return nn.Linear(3, 2)

    def build_train_data(self):
        generator = torch.Generator().manual_seed(0)
        lengths = [0, 0, 4, 1, 3, 0, 2, 4, 1]
        return [(torch.randn(4, 3, generator=generator), torch.arange(4) < length) for length in lengths]

    def build_eval_data(self):
        return {"val": self.train_data}

    def epoch_indices(self, epoch, key):
        return range(9)

    def compute_loss(self, batch):
        x, mask = batch
        outputs = self.model(x)
        return {"token": (outputs[..., 0].square() * mask).sum() / mask.sum(), "sample": outputs[:, 0, 1].exp().mean()}

    def loss_count(self, batch):
        return {"token": batch[1].sum()}


def train_tokens(out_dir, micro_batch_size):
    train = {"batch_size": 9, "micro_batch_size": micro_batch_size, "iters": 3, "log_every": 1}
    trainer = Tokens({"out_dir": out_dir, "optim": {"name": "SGD", "lr": 0.1}, "train": train})
    initial = copy.deepcopy(trainer.model)
    trainer.train()
    return initial, trainer.train_data


@pytest.mark.parametrize(("processes", "micro_batch_size"), [(1, 2), (2, None), (3, 2), (3, 5)])
def test_the_loss_is_the_mean_over_the_global_batch(tmp_path, processes, micro_batch_size):
    """With uneven micro-batches, one that has no tokens, and a rank that has no micro-batch."""
    model, data = in_group(processes, train_tokens, tmp_path, micro_batch_size)[0]
    x, mask = torch.utils.data.default_collate(data)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def terms():
        return model(x)[..., 0][mask].square().mean(), model(x)[:, 0, 1].exp().mean()

    for iteration in (1, 2, 3):
        token, sample = terms()
        for name, value in {"token": token, "sample": sample, "loss": token + sample}.items():
            assert files.curve(tmp_path, f"train/{name}")[iteration] == pytest.approx(value.item(), rel=1e-5)
        optimizer.zero_grad()
        (token + sample).backward()
        optimizer.step()
    torch.testing.assert_close(files.load(tmp_path)["model"], model.state_dict())
    assert files.curve(tmp_path, "val/loss")[3] == pytest.approx(sum(terms()).item(), rel=1e-5)
    assert files.log(tmp_path).count("will idle") == (micro_batch_size == 5)


def test_buffers_follow_micro_batch_zero(tmp_path):
    trainer = Recording(toy.config(tmp_path, train__iters=1, train__micro_batch_size=6))
    trainer.train()
    first = trainer.batches[0]
    trainer.initial(first["x"], first["index"])
    files.assert_same_bits(dict(trainer.model.named_buffers()), dict(trainer.initial.named_buffers()))


def gradients_by_pattern():
    parameters, context = nn.ParameterList(torch.ones(()) for _ in range(2)), join()
    gradients, layout, results = (
        DDPReducer(parameters, context, LaggedAllReduce(context, 1), UsedParameters(context), {}),
        StepLayout.cut(4, 1, 2),
        {},
    )
    for uses in itertools.product([False, True], repeat=4):
        parameters.zero_grad()
        mine = uses[2 * context.rank : 2 * context.rank + 2]
        gradients.accumulate([lambda use=use: parameters[0] + (parameters[1] if use else 0) for use in mine], layout)
        results[uses] = [None if parameter.grad is None else parameter.grad.item() for parameter in parameters]
    return results


def test_a_parameter_gets_the_gradient_of_whichever_micro_batches_use_it():
    for results in in_group(2, gradients_by_pattern):
        assert results == {uses: [4, sum(uses) or None] for uses in results}


class Thawing(toy.Toy):
    def before_training(self):
        self.model.body.requires_grad_(False)

    def after_step(self):
        self.model.body.requires_grad_(self.num_iterations >= 2)


def train_thawing(out_dir):
    trainer = Thawing(toy.config(out_dir, train__iters=5))
    initial = trainer.model.body[0].weight.clone()
    trainer.train()
    assert not torch.equal(trainer.model.body[0].weight, initial)
    return trainer.model.state_dict()


def test_parameters_that_thaw_are_synced(tmp_path):
    files.assert_same_bits(*in_group(2, train_thawing, tmp_path))


def count_collectives(out_dir):
    calls, by_step = [], []
    for name in ("barrier", "all_gather_object", "broadcast_object_list"):
        original = getattr(torch.distributed, name)
        setattr(torch.distributed, name, lambda *a, original=original, **k: (calls.append(1), original(*a, **k))[1])

    class Counting(toy.Toy):
        def after_step(self):
            by_step.append(len(calls))

    toy.train(out_dir, Counting, train__log_every=6, eval__every=None, checkpoint__every=None)
    return by_step


def test_an_ordinary_step_has_no_barrier(tmp_path):
    by_step = in_group(2, count_collectives, tmp_path)[0]
    assert by_step[0] == by_step[5] < by_step[6] == by_step[11]  # only the logged step adds any
