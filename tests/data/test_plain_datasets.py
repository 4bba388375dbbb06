"""A dataset goes without seeds only where that cannot change a sample."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset, default_collate

from framework.data import loading
from framework.data.loading import BatchRequest, IndexedSource
from framework.data.plain_datasets import only_looks_up
from framework.data.stacking import only_stacks
from framework.seeding import position_keys, seed_generators
from tests.support import files

pytestmark = pytest.mark.oldest
SCALE, JITTER = 255, random.random


class Noisy:
    def __getitem__(self, index):
        return random.random()


class Rows(Dataset):
    def __init__(self):
        self.x, self.y, self.mean, self.cache = torch.arange(16.0).view(8, 2), np.arange(8), 0.5, {}
        self.transform, self.noisy, self.objects = None, Noisy(), np.array([Noisy()] * 8)

    def __len__(self):
        return 8 if random.random() < 2 else 0

    @property
    def noise(self):
        return np.random.rand()


def caching(self, index):
    if index not in self.cache:
        self.cache[index] = random.random()
    return self.cache[index]


def restoring(self, index):
    state = np.random.get_state()
    value = np.random.rand()
    np.random.set_state(state)
    return value


def importing(self, index):
    from random import random as tensor

    return tensor()


def under_another_name(self, index):
    other = self
    return other.noise


def closing_over(draw):
    return lambda self, index: draw()


def transforming(self, index):
    return self.transform(self.x[index]) if self.transform else self.x[index]


PLAIN = {
    "pair": lambda self, i: (self.x[i], self.y[i]),
    "dict": lambda self, i: {"x": (self.x[i].float() - self.mean) / SCALE, "y": int(self.y[i % len(self.y)])},
    "window": lambda self, i: torch.from_numpy(self.y[i : i + 1].astype(np.int64)),
    "no transform": transforming,
}
DRAWING = {
    "torch": lambda self, i: self.x[i] + torch.randn(2),
    "numpy": lambda self, i: np.random.rand(),
    "python": lambda self, i: random.random(),
    "method of a tensor": lambda self, i: self.x[i].clone().normal_(),
    "global function": lambda self, i: JITTER(),
    "property": lambda self, i: self.noise,
    "inner dataset": lambda self, i: self.noisy[i],
    "array of objects": lambda self, i: self.objects[i][0],
    "default argument": lambda self, i, draw=random.random: draw(),
    "comprehension": lambda self, i: sum([random.random() for _ in range(2)]),
    "either object": lambda self, i: (self.x[0].clone() if i >= 0 else self).uniform_(),
    "closure": closing_over(random.random),
    "cache": caching,
    "restored generator": restoring,
    "import": importing,
    "alias": under_another_name,
}
IN_DOUBT = {
    "own length": lambda self, i: self.x[i % len(self)],
    "matrix product": lambda self, i: self.x[i] @ self.x[i],
    "power": lambda self, i: self.x[i] ** 0.3,
    "sum": lambda self, i: self.x[i].sum(),
}


def dataset_with(method):
    return type("Own", (Rows,), {"__getitem__": method})()


def fetch(source):
    return source.fetch(BatchRequest(0, 10, 14, 77, np.array([3, 0, 3, 5]))).data


def seeded_by_hand(dataset, collate=default_collate):
    samples = []
    for index, key in zip([3, 0, 3, 5], position_keys(5, 10, 14).tolist(), strict=True):
        seed_generators(key)
        samples.append(dataset[index])
    seed_generators(77)
    return collate(samples)


@only_stacks
def stack(samples):
    return default_collate(samples)


@pytest.mark.parametrize("name", [*PLAIN, *DRAWING, *IN_DOUBT])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(7, -1, -1))])
def test_a_batch_is_that_of_seeding_each_sample(name, wrap):
    first, second = (wrap(dataset_with((PLAIN | DRAWING | IN_DOUBT)[name])) for _ in range(2))
    assert only_looks_up(first) == (name in PLAIN)
    files.assert_same_bits(fetch(IndexedSource(first, stack, 5)), seeded_by_hand(second))


def test_a_plain_dataset_is_read_with_no_seeding_until_it_gains_a_transform(monkeypatch):
    dataset, seeds = dataset_with(transforming), []
    monkeypatch.setattr(loading, "seed_generators", lambda key: (seeds.append(key), seed_generators(key)))
    source = IndexedSource(dataset, stack, 5)
    fetch(source)
    assert not seeds
    dataset.transform = torch.rand_like
    files.assert_same_bits(fetch(source), seeded_by_hand(dataset))


def test_the_users_collate_keeps_its_seed():
    def mix(samples):
        return default_collate(samples) * random.random()

    dataset = dataset_with(transforming)
    files.assert_same_bits(fetch(IndexedSource(dataset, mix, 5)), seeded_by_hand(dataset, mix))
