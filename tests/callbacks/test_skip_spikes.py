"""A skipped spike leaves the run that `train.skip_steps` gives for that step."""

import pytest

from tests.support import files, staged, toy
from tests.support.groups import in_group

SKIPPING = {"train__callbacks": [{"name": "skip_spikes", "window": 8}], "train__iters": 20, "ema": {}}


class Spiking(toy.Toy):
    def compute_loss(self, batch):
        is_spike = self.model.training and self.num_iterations + 1 in self.configs["spikes"]
        return {name: term * (50 if is_spike else 1) for name, term in super().compute_loss(batch).items()}


def skipped(folder):
    return list(files.curve(folder, "train/skipped_spike"))


@pytest.mark.oldest
def test_spikes_are_skipped_and_other_steps_are_not(tmp_path):
    toy.train(tmp_path / "found", Spiking, spikes=[9, 11], train__log_every=100, **SKIPPING)
    toy.train(tmp_path / "listed", Spiking, spikes=[], train__skip_steps=[9, 11], train__iters=20, ema={})
    files.assert_same_state(tmp_path / "found", tmp_path / "listed")
    assert skipped(tmp_path / "found") == [9, 11] and "Iteration 9 was skipped: its loss of" in files.log(
        tmp_path / "found"
    )


def test_every_rank_and_every_resume_decides_alike(tmp_path):
    same = {"spikes": [9, 11], "train__bitwise": True, "train__micro_batch_size": 8, **SKIPPING}
    toy.train(tmp_path / "one", Spiking, **same)
    for ranks, pause_at in ((2, 8), (3, 10), (2, None)):
        in_group(ranks, toy.resume, tmp_path / "moved", Spiking, pause_at=pause_at, **same)
    files.assert_same_state(tmp_path / "moved", tmp_path / "one")
    assert skipped(tmp_path / "moved") == [9, 11]


def test_after_a_lasting_rise_training_goes_on(tmp_path):
    toy.train(tmp_path, Spiking, spikes=list(range(9, 21)), **SKIPPING)
    assert skipped(tmp_path) == [9, 10, 11, 12]


def test_a_new_stage_may_have_another_loss(tmp_path):
    stages = [{"iters": 8}, {"iters": 6}]
    staged.train(tmp_path, stages, Spiking, spikes=list(range(9, 15)), train__callbacks=SKIPPING["train__callbacks"])
    assert skipped(tmp_path) == []


def test_a_nan_still_stops_the_run(tmp_path):
    with pytest.raises(Exception, match="is not finite at iteration"):
        toy.train(tmp_path, data__train__poison=3, **SKIPPING)


class Foreign(toy.Toy):
    """The second source of its mixture always has a high loss."""

    def compute_loss(self, batch):
        is_foreign = self.model.training and max(self.batch_indices) >= 600
        self.log("foreign", float(is_foreign))
        return {name: term * (50 if is_foreign else 1) for name, term in super().compute_loss(batch).items()}


def test_a_rare_source_is_not_skipped_for_good(tmp_path):
    mixture = {"name": "concat", "datasets": [toy.Points(600), toy.Points(20)], "weights": [0.993, 0.007]}
    changes = SKIPPING | {"data__train": mixture, "train__iters": 40}
    toy.train(tmp_path, Foreign, pause_at=20, **changes)
    toy.resume(tmp_path, Foreign, **changes)
    foreign = [step for step, value in files.curve(tmp_path, "train/foreign").items() if value and step > 4]
    assert len(foreign) > 4 and set(skipped(tmp_path)) & set(foreign) == {foreign[0]}
