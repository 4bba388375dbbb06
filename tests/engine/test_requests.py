"""`request_stop`, `request_save` and `request_evaluation`, from any rank."""

import pytest

from tests.support import files, toy
from tests.support.callbacks import asks
from tests.support.groups import in_group

QUIET = {"train__log_every": None, "checkpoint__every": None, "eval__every": None, "eval__monitor": "val/loss"}
BITWISE = {"train__bitwise": True, "train__micro_batch_size": 6}


@pytest.mark.parametrize(("processes", "point"), [(1, "after_step"), (2, "after_step"), (2, "before_update")])
def test_a_stop_is_a_pause(tmp_path, processes, point):
    asking = QUIET | BITWISE | {"train__callbacks": [asks("stop", 4, rank=processes - 1, point=point)]}
    assert in_group(processes, toy.train, tmp_path / "paused", **asking) == [0] * processes
    summary = files.summary(tmp_path / "paused")
    assert (summary["status"], summary["best"]) == ("stopped", None)
    assert 4 <= summary["iter"] <= 7 and list(files.checkpoints(tmp_path / "paused")) == [summary["iter"]]

    toy.resume(tmp_path / "paused", **asking)
    toy.train(tmp_path / "unbroken", **QUIET, **BITWISE)
    files.assert_same_state(tmp_path / "paused", tmp_path / "unbroken")
    assert files.summary(tmp_path / "paused")["best"] == files.summary(tmp_path / "unbroken")["best"]


def test_a_stop_after_an_evaluation_acts_at_once(tmp_path):
    in_group(2, toy.train, tmp_path, train__callbacks=[asks("stop", 6, rank=1, point="after_evaluation")])
    assert (files.summary(tmp_path)["status"], max(files.checkpoints(tmp_path))) == ("stopped", 6)


def test_a_save(tmp_path):
    in_group(2, toy.train, tmp_path, **QUIET, train__callbacks=[asks("save", 4, rank=1)])
    requested, last = files.checkpoints(tmp_path)
    assert 4 <= requested <= 7 and last == 12


def test_an_evaluation_comes_at_one_step_on_any_process_count_and_outlasts_a_stop(tmp_path):
    asking = QUIET | BITWISE | {"train__callbacks": [asks("evaluation", 4)]}
    toy.train(tmp_path / "one", **asking)
    assert list(files.curve(tmp_path / "one", "val/loss")) == [6, 12]
    in_group(2, toy.train, tmp_path / "two", **asking)
    files.assert_same_run(tmp_path / "two", tmp_path / "one")
    for step in (4, 5, 6):
        toy.train(tmp_path / str(step), **asking, events={step: "SIGTERM"})
        toy.resume(tmp_path / str(step), **asking)
        assert files.curve(tmp_path / str(step), "val/loss") == files.curve(tmp_path / "one", "val/loss")


class Impatient(toy.Toy):
    def eval_step(self, batch):
        self.request_stop()
        return super().eval_step(batch)


def test_a_request_from_the_check_at_the_start_is_dropped(tmp_path):
    toy.train(tmp_path, Impatient)
    assert files.summary(tmp_path)["iter"] == 3
