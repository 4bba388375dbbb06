"""A dataset that the run changes gives the samples of a plain loop, with any number of workers and across a resume."""

import importlib
import sys

import numpy as np
import pytest
import torch

from samerun import UsageError
from tests.support import files
from tests.support.natural import Plain, train

pytestmark = pytest.mark.oldest


class Scale:
    factor = 1.0

    def __call__(self, x):
        return x * self.factor


class Rows(torch.utils.data.Dataset):
    def __init__(self, options):
        self.shift, self.labels, self.transforms, self.options = 0, np.zeros(200_000), [Scale()], options

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.transforms[0](torch.full((6,), 1 + self.shift + self.labels[-1] + self.options["more"]).float())

    def set_shift(self, shift):
        self.shift = shift


class Changing(Plain):
    """Each way brings the samples of step n to 1 + n // 3."""

    extra = 0

    def build_train_data(self):
        self.options = {"more": 0}
        return torch.utils.data.Subset(Rows(self.options), range(32))

    def collate(self, samples):
        return torch.stack(samples) + self.extra

    def compute_loss(self, batch):
        self.log("value", batch.mean())
        return super().compute_loss(batch)

    def after_step(self):
        rows, level, way = self.train_data.dataset, self.num_iterations // 3, self.configs["way"]
        if way == "method":
            rows.set_shift(level)
        elif way == "array":
            rows.labels[-1] = level
        elif way == "transform":
            rows.transforms[0].factor = 1.0 + level
        elif way == "shared dict":
            self.options["more"] = level
        elif way == "collate":
            self.extra = level


@pytest.mark.parametrize("way", ["method", "array", "transform", "shared dict", "collate"])
@pytest.mark.slow
def test_the_next_step_sees_the_change(tmp_path, way):
    for pause, workers in ((4, 2), (8, 0), (None, 1)):
        train(tmp_path, Changing, way=way, pause_at=pause, data={"num_workers": workers})
    assert files.curve(tmp_path, "train/value") == {step + 1: 1 + step // 3 for step in range(10)}


HELPER = """
import numpy as np
LEVEL, OPTIONS, TABLE = 0, {"more": 0}, np.zeros(200_000)
def step(x): return x
def augment(x): return step(x) + LEVEL + OPTIONS["more"] + TABLE[-1]
"""
helper = None


class Augmented(Rows):
    def __getitem__(self, index):
        return self.options["transform"](torch.ones(6)).float()


@pytest.mark.parametrize("way", ["number", "dict", "array", "function"])
def test_so_it_does_a_change_to_a_global_of_the_transforms_module(tmp_path, monkeypatch, way):
    (tmp_path / "augmentations.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(globals(), "helper", importlib.import_module("augmentations"))

    class Switching(Changing):
        def build_train_data(self):
            return Augmented({"transform": helper.augment})

        def after_step(self):
            level = self.num_iterations // 3
            if way == "number":
                helper.LEVEL = level
            elif way == "dict":
                helper.OPTIONS.update(more=level)
            elif way == "array":
                helper.TABLE[-1] = level
            elif self.num_iterations % 3 == 0:
                helper.step = lambda x: x + level

    try:
        train(tmp_path / "run", Switching, data={"num_workers": 2})
    finally:
        del sys.modules["augmentations"]
    assert files.curve(tmp_path / "run", "train/value") == {step + 1: 1 + step // 3 for step in range(10)}


class ByEpoch(torch.utils.data.Dataset):
    first = 0

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.full((6,), float(index))

    def epoch_indices(self, epoch, key):
        return [self.first] * 16


def test_an_order_that_was_worked_out_ahead_is_asked_for_again(tmp_path):
    class Curriculum(Changing):
        def build_train_data(self):
            return ByEpoch()

        def after_step(self):
            self.train_data.first = self.num_iterations // 2

    train(tmp_path, Curriculum, data={"num_workers": 2})
    assert files.curve(tmp_path, "train/value") == {step + 1: step // 2 for step in range(10)}


def test_so_is_one_that_follows_the_trainers_state(tmp_path):
    class Mining(Changing):
        def build_train_data(self):
            return ByEpoch()

        def epoch_indices(self, epoch, key):
            return [getattr(self, "hardest", 0)] * 16

        def after_step(self):
            self.hardest = self.num_iterations // 2

    train(tmp_path, Mining, data={"num_workers": 2})
    assert files.curve(tmp_path, "train/value") == {step + 1: step // 2 for step in range(10)}


def test_labels_in_a_pandas_table(tmp_path):
    pandas = pytest.importorskip("pandas")

    class Table(torch.utils.data.Dataset):
        def __init__(self):
            self.rows = pandas.DataFrame({"file": [f"{n}.png" for n in range(32)], "label": 0.0})

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return torch.full((6,), self.rows.label[index], dtype=torch.float32)

    class Relabelling(Changing):
        def build_train_data(self):
            return Table()

        def after_step(self):
            self.train_data.rows.loc[:, "label"] = self.num_iterations // 3

    for pause, workers in ((4, 2), (8, 0), (None, 1)):
        train(tmp_path, Relabelling, pause_at=pause, data={"num_workers": workers})
    assert files.curve(tmp_path, "train/value") == {step + 1: step // 3 for step in range(10)}


@pytest.mark.parametrize(("how", "words"), [("grows", "had 32 samples, and has 33"), ("swaps", "was assigned")])
def test_another_length_or_another_dataset_is_refused(tmp_path, how, words):
    class Growing(Plain):
        def after_step(self):
            if how == "grows":
                self.train_data.append(torch.ones(6))
            else:
                self.train_data = self.train_data[::-1]

    with pytest.raises(UsageError, match=words):
        train(tmp_path, Growing)
