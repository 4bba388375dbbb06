"""Properties of the index stream, the cutting of batches and the keys."""

import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from framework import UsageError
from framework.data.batch_plan import StepLayout
from framework.data.stream import IndexStream
from framework.data.transfer import to_device
from framework.seeding import derive_key, position_keys, seed_generators
from tests.support import files, toy

seeds = st.integers(0, 2**40)


def stream(length, seed):
    return IndexStream(length, seed, lambda epoch, key: None)


@given(st.integers(1, 200), seeds, st.integers(0, 10**9))
def test_every_epoch_is_a_permutation(length, seed, epoch):
    assert sorted(stream(length, seed).indices(epoch * length, (epoch + 1) * length)) == list(range(length))


@given(st.integers(1, 30), seeds, st.integers(0, 100), st.integers(1, 100))
def test_seeking_equals_reading_from_the_start(length, seed, start, count):
    whole = stream(length, seed).indices(0, start + count)
    assert list(stream(length, seed).indices(start, start + count)) == list(whole[start:])


@given(st.integers(1, 100), st.none() | st.integers(1, 100), st.integers(1, 12), st.sampled_from([None, 1, 2]))
def test_every_split_of_a_batch_covers_it_once(batch_size, micro_batch_size, ranks, in_a_row):
    layout = StepLayout.cut(batch_size, micro_batch_size, ranks, in_a_row)
    numbers = [number for wave in layout.waves for run in wave for number in run]
    assert [offset for number in numbers for offset in layout.micro_batches[number]] == list(range(batch_size))
    dealt = [number for share in layout.shares for number in share]
    assert (sorted(dealt) if in_a_row else dealt) == numbers
    assert len(layout.shares) == ranks
    assert 0 in layout.shares[0]
    assert all(0 < len(micro) <= (micro_batch_size or batch_size) for micro in layout.micro_batches)
    assert max(map(len, layout.shares)) - min(map(len, layout.shares)) <= 1


def test_neighbouring_seeds_and_epochs_share_no_order():
    orders = {tuple(stream(30, seed).indices(30 * epoch, 30 * epoch + 30)) for seed in range(5) for epoch in range(5)}
    assert len(orders) == 25


def test_position_keys_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]  # its first outputs from 1234567
    assert position_keys(1234567, 0, 3).tolist() == published
    assert position_keys(1234567, 2, 3).tolist() == published[2:]


def test_each_generator_draws_its_own_numbers():
    seed_generators(derive_key(0, "anywhere"))
    draws = [
        torch.randint(256, (8,)).tolist(),
        np.random.randint(256, size=8).tolist(),
        random.choices(range(256), k=8),
    ]
    assert len({tuple(draw) for draw in draws}) == 3


def test_a_trainer_may_order_its_epochs(tmp_path):
    class Evens(toy.Toy):
        def epoch_indices(self, epoch, key):
            return 2 * torch.randperm(30)

    reads = tmp_path / "reads"
    toy.train(tmp_path, Evens, train__epochs=4, data__train__reads=reads)
    indices = list(map(int, reads.read_text().split()))[toy.PROBED :]
    assert [sorted(indices[n : n + 30]) for n in range(0, 120, 30)] == [list(range(0, 60, 2))] * 4
    assert indices[:30] != indices[30:60]
    assert files.checkpoints(tmp_path)[5].parent.name == "epc[4]_iter[5]_sap[120]"


@pytest.mark.parametrize(
    ("order", "message"), [(lambda epoch, _: range(5 + epoch), "equally long"), (lambda *_: [0, 9], "from 0 to 8")]
)
def test_an_order_that_cannot_be_used_is_refused(order, message):
    with pytest.raises(UsageError, match=message):
        IndexStream(9, 0, order).indices(0, 12)


def test_a_dataset_may_fetch_whole_micro_batches(tmp_path):
    handed = []

    class Whole(toy.Points):
        def fetch_batch(self, indices, keys):
            handed.extend(zip(indices.tolist(), keys.tolist(), strict=True))
            return {"x": self.x[indices], "y": self.y[indices], "index": torch.as_tensor(indices)}

    for micro_batch_size in (24, 5):
        toy.train(tmp_path, data__train__name=Whole, train__micro_batch_size=micro_batch_size)
    assert handed[:288] == handed[288:]
    assert len({key for _, key in handed}) == 288


def test_batches_of_any_nesting_reach_the_device():
    @dataclass(frozen=True)
    class Boxes:
        corners: torch.Tensor
        name: str

    class Graph:
        def to(self, device):
            return f"graph on {device}"

    pair, x = namedtuple("pair", "left right"), torch.zeros(1)
    batch = [{"boxes": Boxes(x, "cells"), "pair": pair(x, (x, 3)), "graph": Graph()}]
    (moved,) = to_device(batch, torch.device("meta"))
    assert all(tensor.is_meta for tensor in (moved["boxes"].corners, moved["pair"].left, moved["pair"].right[0]))
    assert (moved["boxes"].name, moved["pair"].right[1], moved["graph"]) == ("cells", 3, "graph on meta")
    assert not batch[0]["boxes"].corners.is_meta
