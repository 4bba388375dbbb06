"""`self.log` from every point at which the trainer is called."""

import pytest

from samerun import UsageError
from tests.support import files, toy

POINTS = {
    "before_training": ("train", [2]),
    "phases": ("train", [2, 4]),
    "loss_count": ("train", [2, 4]),
    "compute_loss": ("train", [2, 4]),
    "before_update": ("train", [2, 4]),
    "after_step": ("train", [2, 4]),
    "build_evaluators": ("val", [3, 4]),
    "eval_step": ("val", [3, 4]),
    "derive_metrics": ("val", [3, 4]),
    "after_evaluation": ("train", [3, 4]),
    "after_training": ("train", [4]),
}


def logging_in(point):
    def method(self, *arguments):
        if self.phase in (None, "body"):  # the first optimizer's, which the later ones must not wipe out
            self.log(point, 7)
        return getattr(toy.Toy, point)(self, *arguments)

    return method


def test_no_value_is_lost(tmp_path):
    trainer = type("Logging", (toy.Toy,), {point: logging_in(point) for point in POINTS})
    parts = {name: {} for name in ("body", "head", "rare", "never")}
    toy.train(tmp_path, trainer, train__iters=4, train__log_every=2, optim__parts=parts)
    for point, (prefix, iterations) in POINTS.items():
        assert files.curve(tmp_path, f"{prefix}/{point}") == dict.fromkeys(iterations, 7), point
        assert files.summary(tmp_path)["last"][f"{prefix}/{point}"] == 7
    assert files.summary(tmp_path)["status"] == "finished" and len(files.rows(tmp_path)) == 4


def test_a_value_logged_at_a_mark_is_written_between_the_rows_too(tmp_path):
    class Marking(toy.Toy):
        def after_step(self):
            super().after_step()
            if self.is_due(5):
                self.log("seldom", self.num_iterations)

    toy.train(tmp_path / "unbroken", Marking, train__log_every=2)
    assert files.curve(tmp_path / "unbroken", "train/seldom") == {5: 5, 10: 10}
    for events in ({6: "crash"}, {}):
        toy.resume(tmp_path / "broken", Marking, train__log_every=2, events=events)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_a_trainer_is_told_that_its_before_evaluation_is_not_called(tmp_path):
    with pytest.raises(UsageError, match=r"Nothing calls Early.before_evaluation.* Move it into a callback"):
        toy.train(tmp_path, type("Early", (toy.Toy,), {"before_evaluation": print}), train__iters=1)
