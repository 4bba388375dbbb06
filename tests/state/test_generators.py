"""The user's own generators are seeded by position, wherever they are."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import files
from tests.support.groups import in_group
from tests.support.natural import Plain, assert_resumes_exactly, train

SHARED = np.random.default_rng()


class Noise(torch.utils.data.Dataset):
    of_class = random.Random()

    def __init__(self, where):
        self.where, self.own, self.late = where, np.random.RandomState(0), None
        hidden = torch.Generator()
        self.steps = [lambda: torch.rand((), generator=hidden).item()]

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor([self.draw() for _ in range(6)])

    def draw(self):
        if self.late is None and self.where == "late":
            self.late = np.random.default_rng(0)
        held = {"global": SHARED, "class": self.of_class, "attribute": self.own}.get(self.where, self.late)
        return self.steps[0]() if self.where == "closure" else held.random()


class Drawing(Plain):
    transient = ("draws",)

    def build_train_data(self):
        self.draws = []
        return Noise(self.configs["where"])

    def compute_loss(self, batch):
        self.draws += batch[:, 0].tolist()
        return super().compute_loss(batch)

    def after_step(self):
        if self.configs["where"] == "replaced" and self.num_iterations % 4 == 0:
            self.train_data.late = np.random.default_rng(self.num_iterations)

    def before_training(self):
        if self.configs["where"] == "replaced":
            self.train_data.late = np.random.default_rng(0)


@pytest.mark.oldest
@pytest.mark.parametrize("where", ["attribute", "global", "class", "closure", "late", "replaced"])
@pytest.mark.slow
def test_of_a_dataset(tmp_path, where):
    _, alone = assert_resumes_exactly(tmp_path, Drawing, pauses=[3], where=where)
    with_workers = train(tmp_path / "workers", Drawing, where=where, data={"num_workers": 2})
    assert with_workers.draws == alone.draws and len(set(alone.draws)) == 80
    assert train(tmp_path / "other", Drawing, where=where, seed=1).draws != alone.draws


@pytest.mark.parametrize("change", [None, "made anew", "a part replaced"])
@pytest.mark.slow
def test_of_albumentations(tmp_path, change):
    albumentations = pytest.importorskip("albumentations")

    class Pictures(torch.utils.data.Dataset):
        def __init__(self):
            self.compose(seed=0)

        def compose(self, seed):
            noise = albumentations.OneOf([albumentations.GaussNoise(p=1), albumentations.RandomGamma()], p=1)
            self.augment = albumentations.Compose([albumentations.HorizontalFlip(), noise], seed=seed)

        def __len__(self):
            return 32

        def __getitem__(self, index):
            return torch.from_numpy(self.augment(image=np.full((2, 3, 1), 0.5, np.float32))["image"].copy()).flatten()

    class Augmented(Drawing):
        def build_train_data(self):
            self.draws = []
            return Pictures()

        def after_step(self):
            if self.num_iterations == 3 and change == "made anew":
                self.train_data.compose(seed=None)
            if self.num_iterations == 2 and change == "a part replaced":
                self.train_data.augment.transforms[0] = albumentations.GaussNoise()

    _, alone = assert_resumes_exactly(tmp_path, Augmented, pauses=[3], where="")
    with_workers = train(tmp_path / "workers", Augmented, where="", data={"num_workers": 2})
    assert with_workers.draws == alone.draws and len(set(alone.draws)) > 40


def test_two_that_were_seeded_alike_still_draw_alike(tmp_path):
    class Paired(Plain):
        def __init__(self, configs):
            super().__init__(configs)
            self.for_images, self.for_masks, self.other = (np.random.default_rng(seed) for seed in (7, 7, 8))

        def after_step(self):
            assert self.for_images.random() == self.for_masks.random() != self.other.random()

    train(tmp_path, Paired)


class Jitter(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.generator = torch.Generator()

    def forward(self, x):
        return super().forward(x) * torch.rand(x.shape, generator=self.generator)


class Jittering(Plain):
    def build_model(self):
        self.rng = np.random.default_rng()
        return nn.Sequential(Jitter(), Jitter(), nn.Linear(6, 1))

    def compute_loss(self, batch):
        return super().compute_loss(batch * self.rng.random())


def jitter(folder, pause_at=None, **more):
    train(folder, Jittering, train={"micro_batch_size": 2, "bitwise": True, **more}, pause_at=pause_at)


def test_of_a_trainer_and_its_layers_on_any_process_count_and_with_recomputed_blocks(tmp_path):
    in_group(1, jitter, tmp_path / "one")
    in_group(3, jitter, tmp_path / "moved", 4)
    in_group(1, jitter, tmp_path / "moved", activation_checkpointing=["0", "1"])
    files.assert_same_run(tmp_path / "moved", tmp_path / "one")


def test_one_that_a_state_dict_saves_keeps_its_own_sequence(tmp_path):
    class ByHand(Plain):
        def __init__(self, configs):
            super().__init__(configs)
            self.rng, self.drawn = random.Random(5), []

        def after_step(self):
            self.drawn.append(self.rng.random())

        def state_dict(self):
            return {"rng": self.rng.getstate()}

        def load_state_dict(self, state):
            self.rng.setstate(state["rng"])

    resumed, _ = assert_resumes_exactly(tmp_path, ByHand)
    expected = random.Random(5)
    assert resumed.drawn == [expected.random() for _ in range(10)]
