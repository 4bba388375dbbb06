"""An edit between two launches may give the monitored metric another meaning."""

import pytest

from tests.support import files, toy


class Shifted(toy.Toy):
    def eval_step(self, batch):
        return {"loss": super().eval_step(batch)["loss"] + self.configs["shift"]}


@pytest.mark.parametrize(("shift", "starts_again"), [(100.0, True), (1e-9, False)])
def test_the_search_for_the_best_starts_again_only_if_the_same_weights_score_otherwise(tmp_path, shift, starts_again):
    toy.train(tmp_path, Shifted, shift=0.0, pause_at=6)
    toy.resume(tmp_path, Shifted, shift=shift)
    assert ("search for the best evaluation starts again" in files.log(tmp_path)) == starts_again
    assert (files.summary(tmp_path)["best"]["metrics"]["val/loss"] > 100) == starts_again
