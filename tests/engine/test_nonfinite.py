import json
import re

import pytest
import torch

from framework.errors import RunFailure
from tests.support import files, toy
from tests.support.groups import in_group


def failure(folder, trainer=toy.Toy, **changes):
    with pytest.raises(RunFailure) as caught:
        toy.train(folder, trainer, **changes)
    return str(caught.value)


def assert_checkpoints_are_finite(folder):
    assert files.checkpoints(folder)
    for iteration in files.checkpoints(folder):
        assert all(tensor.isfinite().all() for tensor in files.load(folder, iteration)["model"].values())


@pytest.mark.parametrize(("processes", "every"), [(1, 1), (2, 1), (2, [1])])
def test_a_bad_sample_stops_the_run_and_is_named(tmp_path, processes, every):
    """With a save at each step the flag is read at once, and otherwise two steps late."""
    changes = {"train__micro_batch_size": 4, "checkpoint__every": every, "eval": False, "train__log_every": 50}
    changes |= {"data__train__size": 240, "seen": tmp_path / "seen"}
    toy.train(tmp_path / "sound", **changes)
    bad = json.loads((tmp_path / "seen").read_text().splitlines()[4 * 6 + 5])  # the last micro-batch of the fifth step

    for message in in_group(processes, failure, tmp_path, **changes, data__train__poison=bad["index"][1]):
        assert "loss (fit, size) is not finite at iteration 5." in message
        assert f"dataset indices: {', '.join(map(str, bad['index']))}." in message
    assert files.log(tmp_path).count("is not finite") == 1
    assert files.summary(tmp_path)["status"] == "failed"
    assert_checkpoints_are_finite(tmp_path)


def test_a_gradient_that_is_not_finite_stops_the_run(tmp_path):
    class Kinked(toy.Toy):
        def compute_loss(self, batch):
            kink = (self.model.head.bias * 0).sum().sqrt() if self.num_iterations == 5 else 0.0
            return super().compute_loss(batch) | {"kink": kink}

    assert re.search(r"gradient is not finite at iteration 6\..* indices: (\d+, ){23}\d+\.", failure(tmp_path, Kinked))
    assert_checkpoints_are_finite(tmp_path)


def test_state_that_is_not_finite_never_reaches_a_checkpoint(tmp_path):
    class Spoiling(toy.Toy):
        def before_training(self):
            self.model.register_buffer("mask", torch.tensor(-torch.inf), persistent=False)

        def after_step(self):
            if self.num_iterations == 5:
                self.model.body[1].running_var.fill_(torch.inf)

    assert "body.1.running_var is not finite" in failure(tmp_path, Spoiling)
    assert_checkpoints_are_finite(tmp_path)


def train_skipping(folder):
    changes = {"data__train": {"name": toy.Points, "size": 288, "poison": 100}, "checkpoint__every": 1}
    trainer = toy.Toy(toy.config(folder, train__on_nonfinite="skip", **changes))
    trainer.train()
    return trainer.model.state_dict()


def test_skipping_passes_over_the_step_on_all_ranks(tmp_path):
    files.assert_same_bits(*in_group(2, train_skipping, tmp_path))
    (skipped,) = [iteration for iteration, loss in files.curve(tmp_path, "train/loss").items() if loss is None]
    files.assert_same_bits(files.load(tmp_path, skipped)["model"], files.load(tmp_path, skipped - 1)["model"])
    assert re.search(rf"not finite at iteration {skipped}\..*\b100\b.*skipped", files.log(tmp_path))
    assert_checkpoints_are_finite(tmp_path)


def test_skipping_does_not_go_on_for_ever(tmp_path):
    changes = {"data__train": {"name": toy.Points, "size": 2, "poison": 1}, "train__batch_size": 2, "eval": False}
    assert "100 steps in a row" in failure(tmp_path, train__on_nonfinite="skip", train__iters=500, **changes)


def test_a_skip_says_which_optimizers_had_stepped(tmp_path):
    class Late(toy.Toy):
        def compute_loss(self, batch):
            return super().compute_loss(batch)["fit"] * (
                torch.nan if (self.num_iterations, self.phase) == (1, "head") else 1
            )

    parts = {name: {} for name in ("body", "head", "rare", "never")}
    toy.train(tmp_path, Late, optim__parts=parts, train__on_nonfinite="skip", train__iters=2, checkpoint__every=1)
    before, after = (files.load(tmp_path, iteration)["model"] for iteration in (1, 2))
    assert [torch.equal(before[name], after[name]) for name in ("body.0.weight", "head.weight")] == [False, True]
    assert "The update of body came before that and stays, and the rest was skipped" in files.log(tmp_path)
