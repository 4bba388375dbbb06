"""Each optimizer of the installed torch, with default settings, against a plain loop. One launch tries them all."""

import pytest
import torch
from torch import nn

from framework import Trainer, UsageError
from tests.support import files
from tests.support.groups import in_group

NAMES = [name for name, kind in vars(torch.optim).items() if isinstance(kind, type) and name != "Optimizer"]
IN_CONFIG = {"Muon": "torch.optim.Muon"}  # the bare name is Samerun's own, with AdamW beside it
STEPS, SAMPLES = 6, 8


def network(kind):
    """Odd sizes, so that the shards are unequal. Muon takes only matrices, and SparseAdam only sparse gradients."""
    if kind == "sparse":
        model = nn.Embedding(SAMPLES, 3, sparse=True)
    else:
        layers = [nn.Linear(*sizes, bias=kind == "ordinary") for sizes in ((5, 7), (7, 3))]
        model = nn.Sequential(nn.Embedding(SAMPLES, 5), layers[0], nn.Tanh(), layers[1])
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if not parameter.is_meta:
            nn.init.normal_(parameter, std=0.5, generator=generator)
    return model.double()  # so that rounding cannot hide a small error, or grow into one


def loss_of(model, indices):
    return (model(indices) - indices[:, None].double().sin()).square().mean()


class Fit(Trainer):
    def build_model(self):
        return network(self.configs["network"])

    def build_train_data(self):
        return list(range(SAMPLES))

    def compute_loss(self, batch):
        return loss_of(self.model, batch)


def plain_loop(name, kind):
    model = network(kind)
    optimizer = getattr(torch.optim, name)(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, torch.arange(SAMPLES))
        loss.backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)
    return model.state_dict()


CASES = [(name, "ordinary") for name in NAMES] + [(name, "sparse") for name in ("SparseAdam", "SGD", "Adagrad")]
CASES += [("Muon", "matrices")] if "Muon" in NAMES else []

# The words that each refusal must have. Everything else must train.
REFUSED = {("Muon", "ordinary"): "only supports 2D parameters", ("SparseAdam", "ordinary"): "0.weight, 1.weight"}
REFUSED_IF_SHARDED = {
    ("Adafactor", "ordinary"): "Adafactor averages over a weight's rows",
    ("LBFGS", "ordinary"): "LBFGS needs all weights as one vector",
    ("Rprop", "ordinary"): "Rprop assigns through a mask",
    **{case: "The model has sparse or max_norm" for case in CASES if case[1] == "sparse"},
}


def train_each(folder, shard):
    """Trains each case unbroken, and again with a stop. Returns the messages of those that are refused."""
    refusals = {}
    for name, kind in CASES:
        configs = {
            "network": kind,
            "optim": {"name": IN_CONFIG.get(name, name)},
            "train": {"batch_size": SAMPLES, "iters": STEPS},
            "distributed": {"shard": shard},
        }
        try:
            for run, pause_at in (("unbroken", None), ("resumed", STEPS // 2), ("resumed", None)):
                out_dir = folder / name / kind / run
                Fit(configs | {"out_dir": out_dir, "trainer_mode": "train_resume", "pause_at": pause_at}).train()
        except UsageError as error:
            refusals[name, kind] = str(error)
    return refusals


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "shard"),
    [
        pytest.param(1, False, marks=pytest.mark.oldest),
        pytest.param(2, False, marks=pytest.mark.slow),
        pytest.param(2, True, marks=pytest.mark.slow),
    ],
    ids=["one process", "whole", "sharded"],
)
def test_each_equals_a_plain_loop_or_is_refused_at_the_start(tmp_path, processes, shard):
    refusals = train_each(tmp_path, shard) if processes == 1 else in_group(processes, train_each, tmp_path, shard)[0]
    expected = {
        case: words for case, words in (REFUSED | (REFUSED_IF_SHARDED if shard else {})).items() if case in CASES
    }
    assert refusals.keys() == expected.keys()
    for name, kind in CASES:
        folder = tmp_path / name / kind
        if (name, kind) in expected:
            assert expected[name, kind] in refusals[name, kind]
            assert not (folder / "unbroken/run.json").exists()
            continue
        assert (folder / "unbroken/run.json").exists() and "Resuming from" in files.log(folder / "resumed")
        trained, wanted, first = files.load(folder / "unbroken")["model"], plain_loop(name, kind), network(kind)
        files.assert_same_bits(files.load(folder / "resumed")["model"], trained)
        moved = max((wanted[key] - value).abs().max().item() for key, value in first.state_dict().items())
        # Muon multiplies in bfloat16 whatever the weights are, and on shards it rounds each rank's part of a sum.
        share = 0.05 if name == "Muon" and shard else 1e-6
        torch.testing.assert_close(trained, wanted, rtol=0, atol=share * moved, msg=lambda text, n=name: f"{n}: {text}")
        assert moved > 1e-4
