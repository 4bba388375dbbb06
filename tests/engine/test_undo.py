"""Evaluations and loss calls that one launch makes and another does not leave no trace in the run."""

from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from torch import nn

from framework.state.objects import tensor_snapshot
from samerun import Callback
from tests.support import files, toy
from tests.support.groups import in_group


class Constrained(nn.Linear):
    """As EEGNet's layers are usually written."""

    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, p=2, dim=0, maxnorm=0.3)
        return super().forward(x)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 0.01 * self.calls)

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, calls):
        self.calls = int(calls)


class Renormalised(nn.Embedding):
    def forward(self, x):
        return x + super().forward(x.argmax(1))


class ReadOnly(OrderedDict):
    def clear(self):
        raise TypeError("as diffusers' FrozenDict refuses")


LAYERS = {
    "constrained": lambda: Constrained(16, 16),
    "extra state": Counting,
    "max_norm": lambda: Renormalised(16, 16, max_norm=0.1),
}


class WithLayer(toy.Toy):
    def build_model(self):
        model = super().build_model()
        model.body.append(LAYERS[self.configs["layer"]]())
        return model


class Watching(Callback):
    """Its state follows every forward pass."""

    size = 0.0

    def before_training(self, trainer):
        trainer.model.head.register_forward_hook(self.watch)

    def watch(self, module, inputs, output):
        self.size = 0.9 * self.size + 0.1 * output.abs().mean().item()

    def before_update(self, trainer):
        trainer.model.head.weight.grad += self.size

    def state_dict(self):
        return {"size": self.size}

    def load_state_dict(self, state):
        self.size = state["size"]


class Collecting(toy.Toy):
    """Gathers outputs in eval_step and uses them up afterwards, as people do in Lightning."""

    def __init__(self, configs):
        super().__init__(configs)
        self.losses, self.classes = defaultdict(list, val=[]), np.zeros(3)

    def eval_step(self, batch):
        values = super().eval_step(batch)
        self.losses[self.split].append(values["loss"].sum().item())
        self.classes += np.bincount(batch["y"], minlength=3)
        self.heat *= 1.01
        return values

    def after_evaluation(self, metrics):
        self.log("counted", self.classes.sum())
        self.heat += sum(self.losses["val"])
        self.losses["val"].clear()
        self.classes[:] = 0


class Clamping(toy.Toy):
    def __init__(self, configs):
        super().__init__(configs)
        self.view, self.wide = self.model.head.weight.detach(), torch.ones(1).expand(5)
        self.model.options = ReadOnly(limit=0.1)

    def after_step(self):
        self.view.clamp_(max=self.model.options["limit"])
        super().after_step()


class Preparing(toy.Toy):
    def loss_count(self, batch):
        batch["noisy"] = batch["x"] + torch.rand_like(batch["x"])

    def compute_loss(self, batch):
        return super().compute_loss(batch | {"x": batch["noisy"]})

    def eval_step(self, batch):
        self.happen(f"eval {self.num_iterations}")
        return super(toy.Toy, self).eval_step(batch)


CASES = {
    **{layer: (WithLayer, {"layer": layer}) for layer in LAYERS},
    "constrained and averaged": (WithLayer, {"layer": "constrained", "ema": {}}),
    "callback": (toy.Toy, {"train__callbacks": [Watching]}),
    "collecting": (Collecting, {}),
    "views": (Clamping, {"train__callbacks": [{"name": "swa", "start": 4, "every": 4, "batch_norm_steps": 1}]}),
    "preparing": (Preparing, {"train__micro_batch_size": "auto"}),
}


@pytest.mark.oldest
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_a_pause_and_a_signal_during_an_evaluation_change_nothing(tmp_path, case):
    trainer, changes = CASES[case]
    toy.train(tmp_path / "unbroken", trainer, **changes)
    for stop in ({"pause_at": 4}, {"events": {"eval 6": "SIGTERM"}}, {}):
        toy.resume(tmp_path / "broken", trainer, **changes, **stop)
    files.assert_same_bits(*(files.load(tmp_path / run)["model"] for run in ("broken", "unbroken")))
    assert files.deviations(tmp_path / "broken") == []
    assert files.log(tmp_path / "broken").count("Resume check passed") == 2


@pytest.mark.parametrize("ema", [None, {}])
@pytest.mark.parametrize("layer", LAYERS)
def test_how_often_it_evaluates_changes_no_weight(tmp_path, layer, ema):
    toy.train(tmp_path / "often", WithLayer, layer=layer, ema=ema, eval__every=1)
    toy.train(tmp_path / "never", WithLayer, layer=layer, ema=ema, eval=False)
    files.assert_same_bits(*(files.load(tmp_path / run)["model"] for run in ("often", "never")))


def test_the_check_at_launch_is_not_collected_with_the_first_evaluation(tmp_path):
    toy.train(tmp_path, Collecting)
    assert files.curve(tmp_path, "train/counted") == dict.fromkeys([3, 6, 9, 12], 25)


@pytest.mark.parametrize(("layer", "deviations"), [("constrained", [(0, "parameters")]), ("max_norm", [])])
def test_a_change_to_a_model_too_large_to_copy_is_a_deviation(tmp_path, monkeypatch, layer, deviations):
    monkeypatch.setattr(tensor_snapshot, "MOST_BYTES", 100)
    toy.train(tmp_path, WithLayer, layer=layer, train__on_deviation="warn")
    assert files.deviations(tmp_path) == deviations


class OwnMetric(toy.Toy):
    def derive_metrics(self, metrics):
        return {"mine": self.num_iterations * (1 if self.rank else -1), "other": self.rank, "seconds": self.rank}


def test_ranks_that_derive_different_metrics_go_by_rank_zeros(tmp_path):
    changes = {"eval__monitor": "val/mine", "eval__mode": "min", "distributed__timeout": 60, "accept_deviation": True}
    assert in_group(2, toy.train, tmp_path, OwnMetric, **changes) == [0, 0]
    assert (files.summary(tmp_path)["best"]["iter"], files.deviations(tmp_path)) == (
        12,
        [(3, "metrics"), (3, "metrics")],
    )
    assert "different values of val/other" in files.log(tmp_path) and "values of val/seconds" not in files.log(tmp_path)
