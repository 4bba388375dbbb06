"""The attributes of a trainer, and a subclass that has used their names."""

import pytest

from samerun import Trainer, UsageError
from tests.support import files, toy


def test_the_settings_and_the_split(tmp_path):
    splits = set()

    class Reading(toy.Toy):
        def compute_loss(self, batch):
            splits.add(self.split)
            return super().compute_loss(batch)

        eval_step = Trainer.eval_step

    (trainer := Reading(toy.config(tmp_path))).train()
    assert (splits, trainer.settings.train.precision) == ({None, "val"}, "fp32")


def test_a_subclass_may_have_used_the_newer_names_for_itself(tmp_path):
    class Older(toy.Toy):
        def __init__(self, configs):
            self.is_due = self.has_reached = self.log_image = self.request_stop = self.measure_batch_norm = None
            self.log_text = "an attribute"
            super().__init__(configs)

    Older(toy.config(tmp_path / "older", ema={})).train()
    toy.train(tmp_path / "plain", ema={})
    files.assert_same_run(tmp_path / "older", tmp_path / "plain")


@pytest.mark.parametrize("name", ["settings", "split"])
def test_a_property_that_is_assigned_is_named(name):
    with pytest.raises(AttributeError, match=name):
        setattr(toy.Toy(toy.config()), name, 0.8)


def test_assigning_the_scheduler_says_what_to_do_instead():
    with pytest.raises(UsageError, match="build_scheduler"):
        toy.Toy(toy.config()).scheduler = None
