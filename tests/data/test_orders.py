"""Orders that are computed by position."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from framework.data import orders
from framework.data.datasets import build_dataset
from framework.data.stream import IndexStream
from framework.seeding import keyed_permutation
from tests.support import files, toy
from tests.support.scenarios import samples_by_step


@given(length=st.integers(1, 3000), key=st.integers(0, 2**64 - 1))
def test_it_is_a_permutation(length, key):
    assert sorted(keyed_permutation(np.arange(length), length, key)) == list(range(length))


def test_it_never_changes():
    assert keyed_permutation(np.arange(3), 10**10, 7).tolist() == [2104266499, 1380550649, 8270699821]


def chi_square(first, second, length, cells=16):
    counts = np.bincount(first * cells // length * cells + second * cells // length, minlength=cells**2)
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum()


@pytest.mark.parametrize("length", [2**25 + 1, 10**10])
def test_it_is_well_mixed(length):
    """With 255 degrees of freedom, a true shuffle is outside these bounds less than once in 10,000 times."""
    positions = np.arange(100_000)
    order, other = (keyed_permutation(positions, length, key) for key in (1, 2))
    pairs = [(order[:-1], order[1:], length), (order, other, length), (order % 16, positions % 16, 16)]
    assert all(170 < chi_square(*pair) < 360 for pair in pairs) and len(set(order)) == len(order)


class Endless(torch.utils.data.Dataset):
    def __init__(self, size=10**10):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": torch.full((6,), index / self.size), "y": index % 3, "index": index}


@pytest.mark.oldest
@pytest.mark.parametrize("entry", [Endless, {"name": "concat", "datasets": [Endless, Endless], "weights": [3, 1]}])
def test_a_run_on_ten_billion_samples_stops_and_goes_on(tmp_path, entry):
    changes = {"data__train": entry, "eval": False, "train__iters": 6}
    toy.train(tmp_path / "unbroken", seen=str(tmp_path / "seen"), **changes)
    toy.train(tmp_path / "broken", pause_at=3, **changes), toy.resume(tmp_path / "broken", **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    indices = [index for step in samples_by_step(tmp_path / "seen").values() for index, _ in step]
    assert len(set(indices)) == 144 and max(indices) > 2**33


def test_a_computed_mixture_has_its_shares_and_repeats_no_sample_early(monkeypatch):
    monkeypatch.setattr(orders, "LONGEST_HELD", 10)
    entry = {"name": "concat", "datasets": [Endless(30), Endless(70)], "weights": [3, 2]}
    mixture = build_dataset(entry, "data.train", None)
    counts = np.bincount(IndexStream(100, 0, mixture.epoch_indices).indices(0, 200), minlength=100)
    assert set(counts[:30]) == {4} and sorted(counts[30:]) == [1] * 60 + [2] * 10


@pytest.mark.parametrize("entry", [Endless(60), {"name": "concat", "datasets": [Endless(20), Endless(40)]}])
def test_a_stored_run_keeps_the_order_that_it_held(tmp_path, monkeypatch, entry):
    toy.train(tmp_path / "unbroken", data__train=entry), toy.train(tmp_path / "old", data__train=entry, pause_at=3)
    content = torch.load(file := files.checkpoints(tmp_path / "old")[3])
    content["data"] = {key: content["data"][key] for key in ("length", "epoch_length")}
    torch.save(content, file)
    monkeypatch.setattr(orders, "LONGEST_HELD", 10)
    toy.resume(tmp_path / "old", data__train=entry), toy.train(tmp_path / "new", data__train=entry)
    files.assert_same_state(tmp_path / "old", tmp_path / "unbroken")
    assert files.curve(tmp_path / "new", "train/loss") != files.curve(tmp_path / "unbroken", "train/loss")
