"""Steps by a budget of tokens, and by groups."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from framework import UsageError
from framework.config.inheritance import extend
from framework.config.overrides import apply_overrides
from framework.data.grouping import Bins, GroupedSteps
from framework.data.stream import IndexStream
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.shards import npy, write_tar


class Texts(list):
    def __init__(self, lengths, groups=None):
        super().__init__(torch.arange(length) % 11 for length in lengths)
        self.lengths, self.batch_groups = lengths, groups


def steps_of(dataset, budget, choose=lambda epoch, key: None):
    return GroupedSteps(IndexStream(len(dataset), 0, choose), Bins(dataset, "it", budget), budget)


def walk(steps, start, stop):
    while start < stop:
        size, width = steps.step_at(start)
        yield start, steps.indices(start, start + size), width
        start += size


@given(
    samples=st.lists(st.tuples(st.integers(0, 200), st.sampled_from("ab")), min_size=1, max_size=120),
    budget=st.integers(200, 900),
    resamples=st.booleans(),
)
def test_every_sample_comes_once_within_budget_and_group_and_any_step_can_be_sought(samples, budget, resamples):
    dataset, count = Texts(*map(np.array, zip(*samples, strict=True))), len(samples)
    steps = steps_of(dataset, budget, lambda epoch, key: np.random.randint(count, size=count) if resamples else None)
    walked = list(walk(steps, 0, 3 * count))
    for number, (position, indices, width) in enumerate(walked):
        assert dataset.lengths[indices].max() <= width <= budget // len(indices)
        assert len(set(dataset.batch_groups[indices])) == 1
        assert (steps.steps_before(position), steps.position_after(number)) == (number, position)
    for epoch in np.concatenate([indices for _, indices, _ in walked]).reshape(3, count):
        assert resamples or sorted(epoch) == list(range(count))


def test_there_is_little_padding_and_each_epoch_has_other_steps_in_no_order_of_length():
    lengths = np.random.RandomState(0).lognormal(4, 1, 5000).clip(1, 1000).astype(int)
    steps = steps_of(Texts(lengths), 4096)
    first, second = ([indices for _, indices, _ in walk(steps, start, start + 5000)] for start in (0, 5000))
    padded = sum(len(indices) * lengths[indices].max() for indices in first)
    assert lengths.sum() > 0.9 * padded and padded > 0.9 * 4096 * len(first)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 0.05 * len(first)
    assert abs(np.corrcoef(range(len(first)), [lengths[indices].max() for indices in first])[0, 1]) < 0.25


class Noting(LanguageModelTrainer):
    def build_model(self):
        return nn.Sequential(nn.Embedding(11, 8), nn.Dropout(0.1), nn.Linear(8, 11))

    def compute_loss(self, batch):
        assert batch[0].numel() <= self.settings.train.tokens_in_one_pass
        if "seen" in self.configs:
            with Path(self.configs["seen"], self.split or "train").open("a") as file:
                file.writelines(f"{self.num_iterations} {index}\n" for index in self.batch_indices)
        return super().compute_loss(batch)


LENGTHS = np.random.RandomState(0).randint(2, 40, 50)


def config(out_dir, **changes):
    train = {"batch_tokens": 200, "micro_batch_tokens": 60, "epochs": 2.5, "log_every": 1}
    data = {"train": Texts(LENGTHS), "evaluate": {"val": {"name": "subset", "dataset": Texts(LENGTHS), "stop": 20}}}
    own = {"train": train, "data": data, "optim__warmup": "0.5ep", "eval": {"every": "1ep"}, "checkpoint": {}}
    return toy.config(out_dir, **own | changes, trainer_mode="train_resume")


def train(out_dir, **changes):
    Noting(config(out_dir, **changes)).train()


def noted(file):
    return sorted(tuple(map(int, line.split())) for line in file.read_text().splitlines())


@pytest.mark.oldest
def test_epochs_schedules_and_intervals_keep_their_meaning(tmp_path):
    total = Noting(config(None)).total_iterations
    train(tmp_path, seen=str(tmp_path))
    rows = [row for row in files.rows(tmp_path) if "train/lr" in row]
    assert len(rows) == total and rows[-2]["epoch"] < 2.5 <= rows[-1]["epoch"]
    assert [row["epoch"] for row in files.rows(tmp_path) if "val/loss" in row] == [1, 2, rows[-1]["epoch"]]
    peak = next(place for place, row in enumerate(rows) if row["train/lr"] == 0.02)
    assert rows[peak - 2]["epoch"] < 0.5 <= rows[peak]["epoch"] and rows[-1]["train/lr"] < 0.001
    assert [index for iteration, index in noted(tmp_path / "val") if iteration == total] == list(range(20))


def test_the_budget_of_a_pass_changes_no_step_and_that_of_a_step_only_between_epochs(tmp_path):
    for name, tokens in {"a": 60, "b": None}.items():
        train(tmp_path / name, seen=str(tmp_path / name), train__micro_batch_tokens=tokens)
    assert noted(tmp_path / "a/train") == noted(tmp_path / "b/train")
    train(tmp_path / "c", pause_at=2)
    with pytest.raises(UsageError, match="finish the epoch first with --pause_at 1ep"):
        train(tmp_path / "c", train__batch_tokens=100)
    train(tmp_path / "c", pause_at="1ep"), train(tmp_path / "c", train__batch_tokens=100)
    assert files.summary(tmp_path / "c")["iter"] > files.summary(tmp_path / "a")["iter"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train__micro_batch_tokens": 30}, r"over train.micro_batch_tokens, which is 30. The first is sample \d+,"),
        ({"data__evaluate__val": Texts([3, 70])}, "'val' has 1 sample.s. over .* The first is sample 1, of length 70"),
        ({"data__train": [torch.ones(3)]}, "has no `lengths`"),
        ({"data__evaluate__val": [torch.ones(3)]}, "Add those, or eval.batch_size"),
        ({"data__train": {"name": toy.Stream, "size": 9}, "train": {"batch_tokens": 9, "iters": 1}}, "random access"),
        ({"train__micro_batch_size": 2}, "not some of each"),
        ({"train__micro_batch_tokens": 300}, "larger than train.batch_tokens"),
        ({"train__micro_batch_tokens": None, "train__bitwise": True}, "needs train.micro_batch_tokens"),
    ],
)
def test_a_mistake_is_named_at_the_start(tmp_path, changes, words):
    with pytest.raises(UsageError, match=words):
        train(tmp_path, **changes)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_budgets_replace_sizes_on_the_command_line_and_in_a_config_that_extends():
    base, expected = {"train": {"batch_size": 8, "micro_batch_size": 2, "iters": 1}}, {"iters": 1, "batch_tokens": 99}
    assert apply_overrides(base, ["train.batch_tokens=99"])["train"] == expected
    assert extend(base, {"train": {"batch_tokens": 99}})["train"] == expected


class Shaped(toy.Points):
    @property
    def batch_groups(self):
        return np.arange(len(self)) % 4 == 0


class Unmixed(toy.Toy):
    def before_training(self):
        self.model.register_forward_pre_hook(
            lambda _, inputs: self.mixed.append(len((inputs[1] % 4 == 0).unique()) > 1)
        )

    mixed = []


def test_groups_with_a_fixed_size(tmp_path):
    data = {"train": {"name": Shaped, "size": 60}, "evaluate": {"val": {"name": Shaped, "size": 25}}}
    changes = {"data": data, "train": {"batch_size": 12, "epochs": 2}}
    toy.train(tmp_path / "unbroken", Unmixed, **changes)
    toy.train(tmp_path / "broken", Unmixed, pause_at=3, **changes), toy.resume(tmp_path / "broken", Unmixed, **changes)
    files.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")
    assert files.summary(tmp_path / "broken")["iter"] == 2 * (4 + 2) and set(Unmixed.mixed) == {False}


@pytest.mark.slow
@pytest.mark.parametrize("order", ["random", "shards"])
def test_a_run_on_tar_shards_keeps_its_bits_on_one_two_and_three_processes(tmp_path, order):
    pytest.importorskip("braceexpand")
    for shard, lengths in enumerate(np.split(LENGTHS, [7, 30])):
        members = {f"{n}.ids.npy": npy(np.random.RandomState(n).randint(11, size=n2)) for n, n2 in enumerate(lengths)}
        write_tar(tmp_path / f"{shard}.tar", members)
    entry = {"name": "webdataset", "path": "{0..2}.tar", "inputs": "ids.npy", "lengths": "ids.npy"}
    data = {"root": tmp_path, "train": entry | {"order": order}, "evaluate": {"val": entry | {"path": "0.tar"}}}
    changes = {"data": data, "train__bitwise": True}
    train(tmp_path / "unbroken", **changes)
    train(tmp_path / "moved", pause_at=2, **changes)
    in_group(3, train, tmp_path / "moved", pause_at=9, **changes, distributed__shard=order == "shards")
    in_group(2, train, tmp_path / "moved", **changes, data__num_workers=2)
    files.assert_same_state(tmp_path / "moved", tmp_path / "unbroken")
    assert [row for row in files.rows(tmp_path / "moved") if "paused" not in row] == files.rows(tmp_path / "unbroken")
    assert files.log(tmp_path / "moved").count("bit for bit") == 2
