"""Batch sizes that change, sets that are joined, and weighted samples."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from framework import UsageError
from framework.config.settings import TrainSettings
from framework.data.batch_plan import BatchPlan
from framework.data.datasets import build_dataset
from framework.data.stream import IndexStream
from tests.support import files, toy
from tests.support.scenarios import move_between, samples_by_step


@given(st.dictionaries(st.integers(1, 200), st.integers(1, 40), max_size=4), st.integers(1, 40), st.integers(1, 300))
def test_the_number_of_steps_is_what_walking_gives(stages, first, target):
    plan, walked = BatchPlan(TrainSettings(batch_size={0: first, **stages}, iters=1), 1, lambda: None), [0]
    while walked[-1] < target:
        walked.append(walked[-1] + plan.batch_size_at(walked[-1]))
    assert [plan.steps_between(samples, Fraction(target)) for samples in walked] == list(reversed(range(len(walked))))


def test_a_batch_size_that_grows_keeps_the_promise(tmp_path):
    changes = {"train__batch_size": {0: 8, 30: 16, 100: 40}, "train__epochs": 4, "eval__every": "1ep"}
    changes |= {"train__micro_batch_size": 8, "train__bitwise": True}
    toy.train(tmp_path / "one", **changes, data__train__reads=tmp_path / "reads")
    samples = list(files.curve(tmp_path / "one", "samples").values())
    assert samples == [8, 16, 24, 32, 48, 64, 80, 96, 112, 152, 192, 232, 272]
    assert list(files.curve(tmp_path / "one", "val/loss")) == [6, 10, 11, 13]
    assert sorted(map(int, (tmp_path / "reads").read_text().split()[toy.PROBED :][:240])) == sorted(4 * list(range(60)))
    move_between([2, 3, 2], tmp_path / "moved", **changes, data__num_workers=1)
    files.assert_same_run(tmp_path / "moved", tmp_path / "one")


def epoch_of(entry, key=0):
    dataset = build_dataset(entry, "data.train", None)
    return [dataset[index] for index in dataset.epoch_indices(0, key)]


def test_joined_sets_are_shuffled_together():
    entry = {"name": "concat", "datasets": [range(20), range(100, 110)]}
    assert sorted(epoch_of(entry)) == [*range(20), *range(100, 110)] != epoch_of(entry) != epoch_of(entry, key=1)


def test_weights_give_each_set_its_share_of_an_epoch():
    counts = Counter(
        epoch_of({"name": "concat", "datasets": [range(50), range(100, 104)], "weights": [3, 1], "epoch_length": 40})
    )
    assert sorted(count for sample, count in counts.items() if sample < 100) == [1] * 30
    assert sorted(count for sample, count in counts.items() if sample >= 100) == [2, 2, 3, 3]


def test_samples_are_drawn_by_their_weights():
    drawn = Counter(epoch_of({"name": "weighted", "dataset": range(3), "weights": [0, 1, 3], "epoch_length": 4000}))
    assert (drawn[0], drawn[2]) == (0, pytest.approx(3000, abs=100))


def test_balanced_classes_through_a_subset():
    labelled = TensorDataset(labels := torch.tensor([2] * 10 + [0] * 90 + [1] * 10))
    labelled.targets = labels
    part = {"name": "subset", "dataset": labelled, "start": 10}
    drawn = epoch_of({"name": "weighted", "dataset": part, "weights": "balanced", "epoch_length": 2000})
    assert np.mean(drawn) == pytest.approx(0.5, abs=0.05)


def test_a_mixture_trains_in_its_own_order_and_resumes(tmp_path):
    sets = [{"name": toy.Points, "size": 100}, {"name": toy.Points, "size": 6, "reads": tmp_path / "small"}]
    changes = {"data__train": {"name": "concat", "datasets": sets, "weights": [1, 1], "epoch_length": 48}}
    toy.train(tmp_path / "unbroken", **changes)
    assert len((tmp_path / "small").read_text().split()) == 2 * 2 + 12 * 24 / 2  # two are probed
    toy.train(tmp_path / "broken", **changes, events={5: "SIGTERM"})
    toy.resume(tmp_path / "broken", **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "concat", "datasets": [range(2)] * 2, "weights": [1]}, "a number for each of the 2 datasets"),
        ({"name": "concat", "datasets": [range(2)] * 2, "weights": [1, 1e-3]}, "leave a set with no sample"),
        ({"name": "concat", "datasets": [range(2), range(0)]}, r"data\.train\.datasets\.1 is empty"),
        ({"name": "weighted", "dataset": range(2), "weights": [1, -1]}, "none negative"),
        ({"name": "subset", "dataset": {"name": "weighted", "dataset": range(2), "weights": [1, 1]}}, "would be lost"),
    ],
)
def test_mistakes(entry, message):
    with pytest.raises(UsageError, match=message):
        build_dataset(entry, "data.train", None)


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=4),
    st.integers(0, 200),
)
def test_a_source_repeats_only_once_it_is_used_up_also_when_the_weights_change(sources, change_at):
    def stream(weights, saved=None):
        entry = {"name": "concat", "datasets": [range(size) for size in sizes], "weights": weights, "epoch_length": 50}
        mixture = build_dataset(entry, "data.train", None)
        if saved:
            mixture.go_on(saved, change_at)
        return mixture, IndexStream(len(mixture), 0, mixture.epoch_indices)

    sizes, before, after = zip(*sources, strict=True)
    mixture, first = stream(before)
    drawn = [*first.indices(0, 200)[:change_at], *stream(after, mixture.stretches)[1].indices(change_at, 400)]
    for end, size, weight in zip(mixture.cumulative_sizes, sizes, after, strict=True):
        mine = [index for index in drawn if end - size <= index < end]
        assert all(
            len(set(one_pass := mine[start : start + size])) == len(one_pass) for start in range(0, len(mine), size)
        )
        assert abs(sum(end - size <= index < end for index in drawn[-100:]) - 100 * weight / sum(after)) <= 2


def test_a_run_keeps_each_sources_place_when_a_resume_changes_the_weights(tmp_path):
    sets = [{"name": toy.Points, "size": 5}, {"name": toy.Points, "size": 200, "noise": 0}]
    for weights, pause in (([1, 3], 4), ([1, 1], 9), ([1, 1], None)):
        entry = {"name": "concat", "datasets": sets, "weights": weights, "epoch_length": 48}
        toy.resume(tmp_path / "run", data__train=entry, pause_at=pause, seen=str(tmp_path / "seen"))
    seen = [sample for step in samples_by_step(tmp_path / "seen").values() for sample in step]
    of_large = [sample for sample in seen if sample[1] == toy.Points(200).x[sample[0], 0]]
    assert len(of_large) == len(set(of_large)) == 4 * 18 + 8 * 12 and files.deviations(tmp_path / "run") == []
