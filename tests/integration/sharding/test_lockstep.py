"""Ranks with different work, and code that a sharded model cannot run."""

import gc
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from framework import UsageError
from tests.support import files, sharded
from tests.support.groups import in_group
from tests.support.project import wait_for
from tests.support.sharded import Language, Transformer, train_on

pytestmark = pytest.mark.slow


class Generating(Language):
    """Each batch generates another number of tokens, and after an evaluation rank 0 generates alone."""

    def __init__(self, configs):
        super().__init__(configs)
        self.words = self.model(torch.zeros(1, 2, dtype=torch.long)).shape[2]

    def eval_step(self, batch):
        tokens = self.model.generate(batch["tokens"][:, :2], 3 + self.batch_indices[0] % 5)
        with (self.eval_dir / "seen.txt").open("a") as file:
            file.write("".join(f"{index}\n" for index in self.batch_indices))
        embedded = self.model.embedding(tokens)
        last = self.model.blocks[1](embedded, embedded, False) if self.batch_indices[0] else embedded
        return {"token": tokens[:, -1].float(), "last": last.mean(), **super().eval_step(batch)}

    def after_evaluation(self, metrics):
        if self.rank == 0:
            self.log("sample", self.model.generate(torch.ones(1, 1, dtype=torch.long), 6).sum() + self.words)
            self.log("with no backward pass", self.model.head(torch.ones(14, requires_grad=True)).sum())


@pytest.mark.parametrize("shard", [True, {"reshard_after_forward": False}])
def test_generate_and_submodules_work_and_padding_leaves_no_trace(tmp_path, shard):
    train_on(1, tmp_path / "plain", Generating, shard=False, train__iters=4)
    train_on(2, tmp_path / "sharded", Generating, shard=shard, train__iters=4)
    files.assert_same_run(tmp_path / "sharded", tmp_path / "plain")
    assert len(files.curve(tmp_path / "sharded", "train/sample")) == 2
    for file in (seen := list((tmp_path / "sharded").glob("predictions/*/val/seen.txt"))):
        assert sorted(map(int, file.read_text().split())) == list(range(19))
    assert len(seen) == 2


class Skipping(Transformer):
    def forward(self, tokens, is_rare=False):
        hidden = self.embedding(tokens.clamp(min=0))
        for block in self.blocks[sharded.rank() :]:
            hidden = block(hidden, hidden, is_rare)
        return self.head(hidden)


class SkippingLater(Language):
    """Once the ranks have a routine."""

    def compute_loss(self, batch):
        forward = Skipping.forward if self.num_iterations == 3 else Transformer.forward
        return forward(self.model, batch["tokens"]).sum()


class ReachingIn(Language):
    def compute_loss(self, batch):
        return self.model.blocks[0].gate(torch.ones(14)).sum()


class Decaying(Language):
    def compute_loss(self, batch):
        return super().compute_loss(batch) + self.model.blocks[0].gate.weight.full_tensor().square().sum()


class Normalising(Language):
    def compute_loss(self, batch):
        self.model.embedding.weight.data.clamp_(-1, 1)
        return super().compute_loss(batch)


class ClippingInAHook(Language):
    def before_training(self):
        head = self.model.head
        self.model.blocks[0].register_full_backward_hook(lambda *_: nn.utils.clip_grad_value_(head.parameters(), 1))


class AttackingAfterStep(Language):
    """The penalty has a gradient of its own, so torch would not miss the model's."""

    def after_step(self):
        inputs = torch.ones(1, 2, 14, requires_grad=True)
        torch.autograd.grad(self.model.head(inputs).sum() + inputs.square().sum(), inputs)


class AttackingInTakeStep(Language):
    def take_step(self, step):
        with torch.enable_grad():
            inputs = torch.ones(1, 2, 14, requires_grad=True)
            (self.model.blocks[0](hidden=inputs, embedded=inputs, is_rare=False) + inputs).sum().backward()
        step.update()


class Masking(Language):
    def before_training(self):
        self.model.head.bias.register_hook(torch.relu)


class ShardedByHand(Language):
    def build_model(self):
        from torch.distributed.fsdp import fully_shard

        return fully_shard(nn.Linear(4, 4))


class ShardedLater(Language):
    def __init__(self, configs):
        from torch.distributed.fsdp import fully_shard

        super().__init__(configs)
        fully_shard(self.model.blocks[0])


class PrintingAlone(Language):
    def after_step(self):
        if self.rank == 0:
            print(self.model.head.weight.norm().item())


class KeepingAWeight(Language):
    def build_model(self):
        model = Transformer()
        self.table = model.embedding.weight
        return model


class Waiting(Language):
    def before_training(self):
        """Before the watchdog starts, which would end the run after the same time."""
        if self.rank == 0:
            self.model(torch.ones(1, 1, dtype=torch.long))
        dist.barrier()


class OwnRprop(torch.optim.Rprop):
    """Only its first step shows that it cannot be sharded."""


def drawing_a_number():
    model = Transformer()
    model.offset = torch.rand(()).item()
    return model


def reading_a_weight():
    model = Transformer()
    model.scale.data.fill_(1 / model.head.weight.std().item())
    return model


def refusal(folder, **changes):
    """Each rank ends as soon as it has failed, as it does under the launcher."""
    import os

    try:
        sharded.train(folder, **{"eval": False} | changes)
    except UsageError as error:
        (folder.parent / f"refusal-{sharded.rank()}").write_text(str(error))
    except RuntimeError:  # the other rank has gone
        pass
    os._exit(0)


MISTAKES = {
    "different units": ({"model": Skipping}, "rank 0 needs blocks.0, while rank 1 needs blocks.1"),
    "different units, later": ({"trainer": SkippingLater}, "The ranks call different units"),
    "a part of a unit": ({"trainer": ReachingIn}, "Name smaller modules in distributed.shard.modules"),
    "a gradient for a shard": ({"trainer": Decaying, "train__micro_batch_size": 7}, "use the optimizer's weight_decay"),
    "an input's gradient in after_step": ({"trainer": AttackingAfterStep}, "in a function that you give to step.map"),
    "an input's gradient in take_step": ({"trainer": AttackingInTakeStep}, "in a function that you give to step.map"),
    "a write in forward": ({"trainer": Normalising}, "writes to embedding.weight"),
    "a gradient hook": ({"trainer": Masking}, "head.bias has a gradient hook"),
    "a module's hook": ({"trainer": ClippingInAHook}, "backward hook of blocks.0 changes a .grad"),
    "by hand": ({"trainer": ShardedByHand, "shard": False}, "Take out fully_shard"),
    "by hand, later": ({"trainer": ShardedLater, "shard": False}, "Take out fully_shard"),
    "a norm on one rank": ({"trainer": PrintingAlone}, "Compute it on every rank"),
    "a call before a barrier": (
        {"trainer": Waiting, "distributed__timeout": 1},
        "unless the others wait for it in a barrier",
    ),
    "a stale parameter": ({"trainer": KeepingAWeight}, "self.table"),
    "a random attribute": ({"model": drawing_a_number}, "model.offset differs"),
    "a weight's value": ({"model": reading_a_weight}, "set distributed.shard.meta_init to false"),
    "an unknown optimizer": ({"optim": {"name": OwnRprop}}, "does not know that of OwnRprop"),
    "an optimizer that cannot": (
        {"optim": {"name": OwnRprop}, "train__bitwise": False},
        "Choose another, such as AdamW",
    ),
    "a fused optimizer": ({"optim__fused": True}, "Take fused out"),
    "fused SGD": ({"optim": {"name": "SGD", "fused": True}, "train__bitwise": False}, "cannot run a fused SGD"),
    "a misspelt unit": ({"shard": {"modules": "Blok"}}, "Did you mean 'Block'"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_what_cannot_work_fails_with_its_fix_and_does_not_hang(tmp_path, name):
    changes, words = MISTAKES[name]
    with pytest.raises(FileNotFoundError):  # no rank has a result
        in_group(2, refusal, tmp_path / "run", **changes)
    messages = [file.read_text() for file in tmp_path.glob("refusal-*")]
    assert messages and all(words in message for message in messages), messages


class Late(Language):
    """Rank 1 comes only once rank 0 has complained about the wait."""

    def after_step(self):
        if self.rank == 1:
            wait_for(lambda: "If they are only slow" in files.log(self.configs["out_dir"]), "the warning")
        self.log("norm", self.model.head.weight.norm().item())


def train_with_little_patience(folder):
    from framework.parallel.fsdp import lockstep

    lockstep.PATIENCE = timedelta(milliseconds=50)
    sharded.train(folder, Late, train__iters=1, eval=False)


def test_a_rank_that_is_only_slow_gets_a_warning_and_the_run_goes_on(tmp_path):
    in_group(2, train_with_little_patience, tmp_path)
    norm = files.load(tmp_path)["model"]["head.weight"].norm().item()
    assert files.curve(tmp_path, "train/norm") == {1: pytest.approx(norm)}


class Asking(Language):
    """After an evaluation, rank 0 alone calls the model of another trainer. All ranks read a weight of each."""

    other = None

    def after_step(self):
        self.log("norms", self.model.head.weight.norm().item() + Asking.other.model[0].weight.norm().item())

    def after_evaluation(self, metrics):
        if self.rank == 0:
            self.log("answer", Asking.other.model(torch.ones(1, 6)).sum())


def stack():
    return nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))


def with_two_models(folder, shard):
    trainer = Asking(sharded.config(folder, shard, train__iters=2, eval__every=1))
    Asking.other = Language(sharded.config(None, shard, model=stack))
    trainer.train()
    last_built = weakref.ref(Asking.other.model)
    Asking.other = None
    gc.collect()
    return last_built() is None, trainer.model.head.weight.norm().item()


def test_two_sharded_models_work_side_by_side_and_a_deleted_one_is_freed(tmp_path):
    [(_, norm)] = in_group(1, with_two_models, tmp_path / "plain", False)
    assert in_group(2, with_two_models, tmp_path / "sharded", True) == [(True, pytest.approx(norm))] * 2
    for name in ("train/norms", "train/answer"):
        expected = files.curve(tmp_path / "plain", name)
        assert expected and files.curve(tmp_path / "sharded", name) == pytest.approx(expected)


# Building


class Building(Language):
    """Does what `build_model` often does, and notes how many bytes of weights it has held."""

    def build_model(self):
        model = Transformer().to(self.device)
        model.never.load_state_dict({"weight": torch.eye(2), "bias": torch.ones(2)})
        model.late = nn.LazyLinear(3)
        model.late(model(torch.zeros(1, 2, dtype=torch.long)))
        model.register_buffer("first_row", model.embedding.weight[0].detach().clone())
        model.head.bias.no_decay, model.rank, self.teacher = True, self.rank, nn.Linear(3, 3)
        self.held = sum(p.nbytes for name, p in model.named_parameters() if not p.is_meta and "late" not in name)
        return model.double()


def build(**changes):
    trainer = Building(sharded.config(**changes))
    state = trainer.model.state_dict() | trainer.teacher.state_dict() | {"positions": trainer.model.positions}
    assert trainer.model.head.weight is trainer.model.embedding.weight and trainer.model.head.bias.no_decay
    assert trainer.model.rank == trainer.rank
    state = {name: value.full_tensor() if hasattr(value, "full_tensor") else value for name, value in state.items()}
    return state | {"next draw": torch.rand(3)}, trainer.held


@pytest.mark.parametrize("meta_init", [True, False])
def test_the_first_weights_are_the_unsharded_ones_and_only_rank_0_has_held_them(tmp_path, meta_init):
    torch.save({"gate.bias": torch.full((1,), 7.0)}, tmp_path / "block.pt")
    pretrained = {"path": tmp_path / "block.pt", "into": "blocks.1", "strict": False}
    expected, size = build(shard=False, pretrained=pretrained)
    results = in_group(3, build, shard={"meta_init": meta_init}, pretrained=pretrained)
    assert [held for _, held in results] == ([size, 0, 0] if meta_init else [size] * 3)
    for state, _ in results:
        files.assert_same_bits(state, expected)
    assert expected["blocks.1.gate.bias"] == 7
