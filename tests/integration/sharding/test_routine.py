"""Ordinary steps of a sharded model, in which no rank waits for an agreement, and steps that are not ordinary."""

import os
import random
from collections import Counter

import pytest
import torch
from torch import nn

from tests.support import files, sharded
from tests.support.gpus import ON_GPUS
from tests.support.groups import in_group
from tests.support.sharded import Language, Transformer, train_on

pytestmark = pytest.mark.slow


def agreements_by_step(folder, depth, bitwise):
    from framework.parallel.fsdp.lockstep import Lockstep

    counts, exchange = Counter(), Lockstep._exchange

    def counting(lockstep, request):
        counts[trainer.num_iterations] += request is not None
        return exchange(lockstep, request)

    changes = {"model": {"name": Transformer, "depth": depth}, "eval": False, "checkpoint": False}
    trainer = Language(sharded.config(folder, train__bitwise=bitwise, **changes))
    Lockstep._exchange = counting
    trainer.train()
    return [counts[iteration] for iteration in range(6)]


@pytest.mark.parametrize("bitwise", [False, True])
def test_after_the_first_step_no_rank_waits_to_agree_on_a_collective(tmp_path, bitwise):
    """Though ranks use different parameters, and one has no micro-batch in each step's last wave."""
    for first, *later in in_group(2, agreements_by_step, tmp_path, 4, bitwise):
        assert first > 4 and later == [0] * 5


class Erratic(Language):
    """Now and then a micro-batch does something else, and in some iterations all of them do."""

    def build_model(self):
        return Transformer(depth=3)

    def compute_loss(self, batch):
        tokens, blocks = batch["tokens"][:, :-1], list(self.model.blocks)
        alone, together = random.random(), random.Random(self.num_iterations // 2).random()
        if alone < 0.03:
            return torch.zeros((), device=self.device)
        if 0.03 <= alone < 0.06:
            self.sample(tokens)
        hidden = embedded = self.model.embedding(tokens.clamp(min=0))
        for place, block in enumerate(blocks[::-1] if together < 0.2 else blocks * 2 if together > 0.9 else blocks):
            hidden = block(hidden, embedded, alone > 0.9)
            if 0.06 <= alone < 0.12 and place == int(alone * 1000) % 3:
                self.sample(tokens)
        return nn.functional.cross_entropy(self.model.head(hidden).flatten(0, 1), batch["tokens"][:, 1:].flatten())

    @torch.no_grad()
    def sample(self, tokens):
        self.model.generate(tokens[:, :1], random.randint(2, 3))


ERRATIC = {"train__iters": 14, "train__batch_size": 14, "train__micro_batch_size": 1, "eval": False}
ERRATIC |= {"checkpoint__every": 7}


def breaks_of_routine(folder, **changes):
    from framework.parallel.fsdp.routine import Routine

    breaks, forget = [], Routine.forget
    Routine.forget = lambda routine: (breaks.append(1), forget(routine))
    sharded.resume(folder, Erratic, **ERRATIC, **changes)
    return len(breaks)


@pytest.mark.parametrize(
    ("ranks", "shard"), [(2, True), (3, {"reshard_after_forward": False}), (4, {"within": 2})], ids=str
)
def test_ranks_that_leave_the_routine_change_no_bit(tmp_path, ranks, shard):
    train_on(1, tmp_path / "plain", Erratic, shard=False, **ERRATIC)
    assert min(in_group(ranks, breaks_of_routine, tmp_path / "sharded", shard=shard)) >= 3
    files.assert_same_run(tmp_path / "sharded", tmp_path / "plain")


def test_without_bitwise_a_launch_that_has_no_routine_yet_adds_in_the_same_order(tmp_path):
    in_group(3, breaks_of_routine, tmp_path / "unbroken", train__bitwise=False)
    for pause_at in (3, 8, None):
        in_group(3, breaks_of_routine, tmp_path / "broken", train__bitwise=False, pause_at=pause_at)
    files.assert_same_bits(*(files.load(tmp_path / name)["model"] for name in ("broken", "unbroken")))


@ON_GPUS
def test_nor_do_they_on_devices(tmp_path, gpus):
    gpus.call(1, sharded.train, tmp_path / "plain", Erratic, shard=False, **ERRATIC)
    assert min(gpus.call(2, breaks_of_routine, tmp_path / "sharded")) >= 3
    files.assert_same_bits(*(files.load(tmp_path / name)["model"] for name in ("sharded", "plain")))


@pytest.mark.parametrize(
    ("ranks", "node", "within", "batch_size"), [(4, 2, "job", 7), (6, 3, "node", 13), (6, 6, 2, 9), (8, 2, 4, 11)]
)
def test_nodes_that_add_up_their_own_gradients_first(tmp_path, ranks, node, within, batch_size):
    changes = {"train__batch_size": batch_size, "train__micro_batch_size": 1, "train__iters": 2, "eval": False}
    changes |= {"optim": {"name": "SGD", "lr": 0.1}}
    expected = files.load(train_on(1, tmp_path / "plain", shard=False, **changes))["model"]
    in_group(ranks, in_both_ways, tmp_path, node, shard={"within": within}, **changes)
    files.assert_same_bits(files.load(tmp_path / "True")["model"], expected)
    torch.testing.assert_close(files.load(tmp_path / "False")["model"], expected)


def in_both_ways(folder, node, **changes):
    os.environ.update(LOCAL_WORLD_SIZE=str(node), LOCAL_RANK=str(sharded.rank() % node))
    for bitwise in (True, False):
        sharded.train(folder / str(bitwise), train__bitwise=bitwise, **changes)
