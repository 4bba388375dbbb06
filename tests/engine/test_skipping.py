"""Going on without some samples or steps, overfitting one batch, and short evaluations."""

import json

import numpy as np
import pytest

from framework import UsageError
from tests.support import files, toy
from tests.support.groups import in_group

BITWISE = {"train__bitwise": True, "train__micro_batch_size": 6}


def seen(folder, **changes):
    assert toy.train(folder, seen=f"{folder}.jsonl", **changes) == 0
    rows = [json.loads(line) for line in folder.with_suffix(".jsonl").read_text().splitlines()]
    return {row["iter"] + 1: list(zip(row["index"], row["x"], strict=True)) for row in rows}


def test_only_what_is_named_is_left_out(tmp_path):
    whole = seen(tmp_path / "whole")
    mended = seen(tmp_path / "mended", train__skip_samples={7: 6, 8: 1}, train__skip_steps=[3, [9, 10]])
    assert whole.keys() - mended.keys() == {3, 9, 10} == whole.keys() - files.curve(tmp_path / "mended", "train/loss")
    changed = [(step, a[0]) for step in mended for a, b in zip(whole[step], mended[step], strict=True) if a != b]
    assert changed == [(s, n) for s in mended for n, _ in whole[s] if n == 8 or (n == 7 and s >= 6)] and changed
    assert files.curve(tmp_path / "mended", "train/lr") == files.curve(tmp_path / "whole", "train/lr")


def test_a_mended_run_is_the_one_that_its_config_gives_from_the_start(tmp_path):
    common, skips = BITWISE | {"ema": {}}, {"train__skip_samples": {7: 5}, "train__skip_steps": [5, 8]}
    toy.train(tmp_path / "straight", **common, **skips)
    toy.train(tmp_path / "mended", **common, pause_at=4, eval__every=3)
    in_group(3, toy.resume, tmp_path / "mended", **common, **skips, pause_at=7)
    toy.resume(tmp_path / "mended", **common, **skips)
    files.assert_same_state(tmp_path / "mended", tmp_path / "straight")
    assert files.deviations(tmp_path / "mended") == []


def test_steps_are_left_out_under_ddp_too(tmp_path):
    assert in_group(2, toy.train, tmp_path, train__skip_steps=[1, [4, 6], 12]) == [0, 0]
    assert list(files.curve(tmp_path, "train/loss")) == [2, 3, 7, 8, 9, 10, 11]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train__skip_samples": [7]}, r"train.skip_samples=\{7: 5\}"),
        ({"train__skip_steps": [[4, 9]]}, "changed for iteration 4"),
        ({"train__skip_samples": {60: 9}}, "indices end at 59"),
        ({"train__skip_steps": "5-9"}, "should be iterations"),
    ],
)
def test_the_past_cannot_be_changed(tmp_path, change, message):
    toy.train(tmp_path, pause_at=4)
    with pytest.raises(UsageError, match=message):
        toy.resume(tmp_path, **change)


class Measured(toy.Points):
    lengths = np.arange(60) % 5 + 1


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"data__train__name": toy.StatefulStream},
        {"data__train__name": Measured, "model__norm": False, "train": {"batch_tokens": 40, "iters": 12}},
    ],
)
def test_overfitting_repeats_the_first_step_across_a_resume(tmp_path, changes):
    first = seen(tmp_path / "plain", **changes)[1]
    seen(tmp_path / "run", **changes, train__overfit_batch=True, pause_at=5)
    steps = seen(tmp_path / "run", **changes, train__overfit_batch=True, trainer_mode="train_resume")
    assert list(steps.values()) == [first] * 12 and files.deviations(tmp_path / "run") == []


def evaluated(folder, **changes):
    return toy.Toy(toy.config(folder, **changes)).evaluate()


def test_an_evaluation_can_be_limited_to_its_first_batches_on_any_process_count(tmp_path):
    class Start(toy.Points):
        def __len__(self):
            return 16

    expected = evaluated(tmp_path, data__evaluate__val__name=Start)
    assert in_group(3, evaluated, tmp_path, eval__max_batches=2)[0] == expected != evaluated(tmp_path)


def test_after_step_draws_alike_in_a_skipped_step_with_and_without_loader_workers(tmp_path):
    class Drawing(toy.Toy):
        def after_step(self):
            self.heat = np.random.rand()

    for workers in (0, 1):
        toy.train(tmp_path / str(workers), Drawing, train__skip_steps=[3], train__iters=4, data__num_workers=workers)
    files.assert_same_state(tmp_path / "0", tmp_path / "1")
