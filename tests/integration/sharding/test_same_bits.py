"""A sharded run against the unsharded one, with each feature that must keep working."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework import Callback
from framework.tasks.classification import ClassificationTrainer
from tests.integration.promise.test_several_optimizers import GAN
from tests.support import files, sharded, toy
from tests.support.callbacks import Annealed
from tests.support.groups import in_group
from tests.support.sharded import Language, Transformer, train_on

SHORT = {"train__iters": 4, "eval__every": 2}


def move(folder, launches, **changes):
    """A step on each of these process counts, and the rest on the last. A negative count is not sharded."""
    for step, ranks in enumerate(launches, start=1):
        pause = {"pause_at": step} if step < len(launches) else {}
        train_on(abs(ranks), folder, **changes | pause | ({"shard": False} if ranks < 0 else {}))


def assert_same_but_for_pauses(folder, reference):
    files.assert_same_state(folder, reference)
    assert [row for row in files.rows(folder) if not row.get("paused")] == files.rows(reference)
    assert files.deviations(folder) == []


@pytest.mark.slow
def test_a_run_that_moves_between_counts_and_in_and_out_of_sharding_keeps_its_bits(tmp_path):
    train_on(1, tmp_path / "plain", shard=False, ema={})
    move(tmp_path / "moved", [3, -1, 2], ema={})
    assert_same_but_for_pauses(tmp_path / "moved", tmp_path / "plain")
    log = files.log(tmp_path / "moved")
    assert "Sharded over 3 process(es), in 2 unit(s) from blocks.0 to blocks.1" in log
    assert log.count("as before the stop, bit for bit") == 2
    assert 0 < len(files.load(tmp_path / "moved")["optimizer"]["state"]) < len(list(Transformer().parameters()))


class Watching(Callback):
    """What callbacks commonly do with weights. It keeps a state by their names, too."""

    def __init__(self):
        self.sums = {}

    def after_step(self, trainer):
        weight = trainer.model.blocks[0].rare.weight
        trainer.log("largest", weight.abs().max().item())
        trainer.log("smallest", weight.min())
        weight.data.clamp_(-0.2, 0.2)
        for name, parameter in trainer.model.named_parameters():
            self.sums[name] = self.sums.get(name, 0) + parameter.detach()
        trainer.log("summed", self.sums["embedding.weight"].max())

    def state_dict(self):
        return {"sums": self.sums}

    def load_state_dict(self, state):
        self.sums = state["sums"]


class Idling(Language):
    """Some micro-batches have nothing to learn from, and some do not even call the model."""

    def compute_loss(self, batch):
        return torch.zeros(()) if self.batch_indices[0] % 4 == 0 else super().compute_loss(batch)

    def loss_count(self, batch):
        return super().loss_count(batch) * int(batch["index"][0] % 4 > 1 or not self.model.training)


class Penalised(Language):
    """A backward pass within the forward pass, and a unit that is called twice in a row."""

    def build_model(self):
        return nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Softplus(), nn.Linear(7, 1))

    def compute_loss(self, batch):
        inputs = (batch["tokens"].clamp(min=0) / 20).requires_grad_()
        with torch.enable_grad():
            score = self.model(self.model[0](inputs))
            [slope] = torch.autograd.grad(score.sum(), inputs, create_graph=True)
        return score.square().mean() + slope.square().mean()


class Reentrant(Transformer):
    def forward(self, tokens, is_rare=False):
        hidden = embedded = self.embedding(tokens.clamp(min=0))
        for block in self.blocks:
            hidden = checkpoint(block, hidden, embedded, is_rare, use_reentrant=True)
        return self.head(hidden)


def half_frozen():
    model = Transformer()
    model.never.to(torch.bfloat16)
    model.blocks[1].gate.weight = model.blocks[0].gate.weight  # tied between two units
    return model


GROUPS = [{"match": ["LayerNorm.*", "Linear.bias"], "weight_decay": 0.0, "lr_scale": 2.0}]
THAWING = {"name": "gradual_unfreezing", "stages": [{"match": "blocks.0", "at": 2}]}
SWA = {"name": "swa", "start": 1, "every": 1, "batch_norm_steps": 2}
TOY = {"trainer": toy.Toy, "model": {"name": toy.Net}, "data": toy.config()["data"]}
FEATURES = {
    "bf16": {"train__precision": "bf16"},
    "fp16": {"train__precision": "fp16", "optim__clip_grad_value": 0.01},
    "groups, frozen and tied": {
        "model": half_frozen,
        "optim__groups": GROUPS,
        "optim__freeze": ["embedding"],
        "checkpoint__save_frozen": False,
        "shard": {"modules": ["Block", "*.gate", "head"]},
    },
    "callbacks": {"train__callbacks": [THAWING, SWA, "gradient_norms", Annealed, Watching]},
    "BatchNorm": TOY | {"train__callbacks": [SWA], "shard": {"modules": "body"}, "train__micro_batch_size": 4},
    "two optimizers": TOY | GAN | {"train__micro_batch_size": 4},
    "nothing to learn": {"trainer": Idling},
    "gradient penalty": {"trainer": Penalised},
    "checkpointed by hand": {"model": Reentrant},
    "kept gathered": {"shard": {"reshard_after_forward": False}, "optim__name": "SGD", "optim__momentum": 0.9},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_gives_the_same_bits_sharded(tmp_path, name):
    changes = FEATURES[name] | SHORT
    train_on(1, tmp_path / "plain", **changes | {"shard": False})
    move(tmp_path / "moved", [-1, 3, 2] if name == "callbacks" else [3, 2], **changes)
    assert_same_but_for_pauses(tmp_path / "moved", tmp_path / "plain")


@pytest.mark.slow
def test_groups_of_ranks_that_each_have_a_copy(tmp_path):
    train_on(1, tmp_path / "plain", shard=False, **SHORT)
    move(tmp_path / "moved", [4, 3], shard={"within": 2}, **SHORT)
    assert_same_but_for_pauses(tmp_path / "moved", tmp_path / "plain")
    log = files.log(tmp_path / "moved")
    assert "Sharded over 2 process(es), with 2 copies" in log and "Sharded over 3 process(es), in" in log


OPTIMIZERS = ["Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD"]


def with_each_optimizer(folder, shard):
    for name in OPTIMIZERS:
        sharded.train(folder / name, shard=shard, optim={"name": name, "lr": 0.01}, train__iters=2, eval=False)


@pytest.mark.slow
def test_every_optimizer_that_is_allowed_has_the_same_bits(tmp_path):
    with_each_optimizer(tmp_path / "plain", False)
    in_group(2, with_each_optimizer, tmp_path / "sharded", True)
    for name in OPTIMIZERS:
        files.assert_same_state(tmp_path / "sharded" / name, tmp_path / "plain" / name)


class Factored(torch.optim.Optimizer):
    """Its state is a mean over each weight's rows, which no rank has by itself."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                state = self.state[parameter]
                state["columns"] = state.get("columns", 0) + parameter.grad.square().sum(0)
                parameter.sub_(group["lr"] * parameter.grad / (state["columns"].sqrt() + 1e-2))


def stop_and_go_on(folder, **changes):
    sharded.train(folder / "unbroken", **changes)
    sharded.train(folder / "broken", pause_at=2, **changes)
    sharded.resume(folder / "broken", **changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(3, {"optim__name": "AdamW"}), (4, {"shard": {"within": 2}}), (2, {"optim": {"name": Factored, "lr": 0.01}})],
    ids=["fused", "with copies", "factored moments"],
)
def test_without_bitwise_a_resume_is_exact_and_another_count_loses_nothing(tmp_path, ranks, changes):
    # Adam would make whole steps of the rounding errors in a gradient that is really zero.
    changes = changes | SHORT | {"train__bitwise": False} | ({} if "optim" in changes else {"optim__eps": 1e-3})
    changes |= {"optim__freeze": "*in_proj_bias"}
    in_group(ranks, stop_and_go_on, tmp_path, **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    train_on(1, tmp_path / "plain", **changes | {"shard": False})
    move(tmp_path / "moved", [2, -1, 3], **changes)
    assert files.deviations(tmp_path / "moved") == []
    for name in ("unbroken", "moved"):
        actual, expected = files.load(tmp_path / name), files.load(tmp_path / "plain")
        torch.testing.assert_close(actual["model"], expected["model"], rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(actual["optimizer"]["state"], expected["optimizer"]["state"], rtol=1e-3, atol=1e-5)
        norms = [files.curve(tmp_path / each, "train/grad_norm") for each in (name, "plain")]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)


@pytest.mark.slow
def test_weights_gathered_in_half_precision_train_alike(tmp_path):
    changes = SHORT | {"train__bitwise": False, "train__precision": "bf16"}
    train_on(1, tmp_path / "plain", shard=False, **changes)
    train_on(2, tmp_path / "half", shard={"param_dtype": "bf16"}, **changes)
    half, plain = (files.curve(tmp_path / name, "train/loss") for name in ("half", "plain"))
    assert half != plain and half == pytest.approx(plain, rel=0.02)
    assert files.load(tmp_path / "half")["model"]["embedding.weight"].dtype == torch.float32


def compiled(folder, **changes):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    sharded.resume(folder, train__compile={"backend": counting}, train__iters=3, **changes)
    return len(graphs)


@pytest.mark.slow
def test_units_are_compiled_alike_on_any_count_and_turning_sharding_off_is_then_a_deviation(tmp_path):
    assert 0 < compiled(tmp_path / "1") == compiled(tmp_path / "deep", model__depth=9)  # the blocks share their graphs
    assert all(in_group(2, compiled, tmp_path / "2"))
    files.assert_same_run(tmp_path / "2", tmp_path / "1")
    sharded.resume(tmp_path / "1", shard=False, train__iters=4)
    assert files.deviations(tmp_path / "1") == [(3, "arithmetic")]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature, self.bias = nn.Parameter(torch.ones(())), nn.Parameter(torch.randn(3))

    def forward(self, scores, labels):
        return nn.functional.cross_entropy(scores * self.temperature + self.bias, labels)


def pairs():
    points = toy.Points(40)
    return torch.utils.data.TensorDataset(points.x, points.y)


def perceptron():
    return nn.Sequential(nn.Linear(6, 9), nn.ReLU(inplace=True), nn.Linear(9, 3))


@pytest.mark.slow
def test_a_built_in_task_with_a_criterion_that_trains(tmp_path):
    changes = {"trainer": ClassificationTrainer, "model": perceptron, "criterion": {"name": Tempered}, **SHORT}
    changes["data"] = {"train": pairs, "evaluate": {"val": pairs}}
    train_on(1, tmp_path / "plain", shard=False, **changes)
    move(tmp_path / "moved", [2, 3], **changes)
    assert_same_but_for_pauses(tmp_path / "moved", tmp_path / "plain")
    files.assert_same_bits(files.load(tmp_path / "moved")["criterion"], files.load(tmp_path / "plain")["criterion"])


# Activation checkpointing


class Moody(nn.Module):
    """A second run of this would move its buffers again, and draw other numbers."""

    calls = 0

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.BatchNorm1d(6)

    def forward(self, x):
        Moody.calls += 1
        return nn.functional.dropout(self.norm(self.layer(x)) * random.random(), 0.2, self.training).tanh()


class MoodyNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Moody(), Moody()), nn.Linear(6, 3)

    def forward(self, x, index):
        return self.head(self.blocks(x))


@pytest.mark.oldest
@pytest.mark.parametrize(("blocks", "again"), [(True, 2), ("blocks.1", 1), (["Moody"], 2), ("blocks", 2)])
def test_activation_checkpointing_runs_blocks_again_and_changes_no_bit(tmp_path, blocks, again):
    calls = []
    for name, setting in (("plain", False), ("checkpointed", blocks)):
        Moody.calls = 0
        toy.train(tmp_path / name, model=MoodyNet, train__iters=3, train__activation_checkpointing=setting)
        calls.append(Moody.calls)
    assert calls[1] - calls[0] == 3 * again
    files.assert_same_run(tmp_path / "checkpointed", tmp_path / "plain")
    assert files.summary(tmp_path / "checkpointed")["params_hash"] == files.summary(tmp_path / "plain")["params_hash"]


def test_a_copy_of_a_checkpointed_model_uses_its_own_weights():
    model = toy.Toy(toy.config(model=MoodyNet, train__activation_checkpointing=True)).model
    (twin := copy.deepcopy(model))(torch.randn(4, 6), None).sum().backward()
    assert all(p.grad is None for p in model.parameters()) and all(p.grad is not None for p in twin.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(("units", "checkpointed"), [("Block", "Block"), ("*.layer", "Block")])
def test_activation_checkpointing_of_units_and_around_them(tmp_path, units, checkpointed):
    train_on(1, tmp_path / "plain", shard=False, **SHORT)
    train_on(2, tmp_path / "2", shard={"modules": units}, train__activation_checkpointing=checkpointed, **SHORT)
    files.assert_same_run(tmp_path / "2", tmp_path / "plain")
