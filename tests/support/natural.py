"""A trainer with nothing of its own, for tests that add what researchers write, with default settings."""

import torch
from torch import nn

from samerun import Trainer
from tests.support import files


class Plain(Trainer):
    def build_model(self):
        return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1))

    def build_train_data(self):
        return list(torch.randn(32, 6))

    def compute_loss(self, batch):
        return (self.model(batch) - 1).square().mean()


def train(folder, trainer_class, **changes):
    """Goes on with the run in the folder, if there is one. `train` is merged into the default."""
    steps = {"batch_size": 8, "iters": 10, "log_every": 1} | changes.pop("train", {})
    trainer = trainer_class({"out_dir": str(folder), "trainer_mode": "train_resume", "train": steps, **changes})
    trainer.train()
    return trainer


def assert_resumes_exactly(folder, trainer_class, pauses=(1, 3, 6), **changes):
    """Returns the trainer of the last launch, and that of the unbroken run."""
    unbroken = train(folder / "unbroken", trainer_class, **changes)
    for pause in (*pauses, None):
        resumed = train(folder / "broken", trainer_class, pause_at=pause, **changes)
    files.assert_same_state(folder / "broken", folder / "unbroken")
    assert files.curve(folder / "broken", "train/loss") == files.curve(folder / "unbroken", "train/loss")
    assert files.deviations(folder / "broken") == [] and "WARNING" not in files.log(folder / "broken")
    return resumed, unbroken


def saved_attributes(folder):
    saved = files.load(folder)["attributes"]
    return {path for entries in (saved["shared"], *saved["by_rank"]) for path in entries}
