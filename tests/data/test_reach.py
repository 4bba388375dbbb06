"""A dataset goes without seeds only where that cannot change a sample."""

import collections
import functools
import math
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, default_collate

from framework.data.loading import BatchRequest, IndexedSource
from framework.data.reach import generators_in_reach
from framework.data.stacking import only_stacks
from framework.seeding import OwnGenerators, listed_keys, position_keys, seed_generators
from tests.support import files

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
ONLY_ROUND = ("matrix product", "power")  # these draw nothing, but need the one thread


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


def positions():
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state().tolist()}
    return states | {"numpy": (states["numpy"][1].tolist(), *states["numpy"][2:])}


@only_stacks
def stack(samples):
    return default_collate(samples)


@pytest.mark.parametrize("name", [*PLAIN, *DRAWING, *IN_DOUBT])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, lambda dataset: Subset(dataset, range(7, -1, -1))])
@pytest.mark.oldest
def test_a_batch_is_that_of_seeding_each_sample(name, wrap):
    first, second = (wrap(dataset_with((PLAIN | DRAWING | IN_DOUBT)[name])) for _ in range(2))
    if name not in ONLY_ROUND:
        assert (generators_in_reach(first, 32) == set()) == (name in PLAIN)
    files.assert_same_bits(fetch(IndexedSource(first, stack, 5)), seeded_by_hand(second))


@pytest.mark.oldest
def test_a_plain_dataset_is_read_with_no_seeding_until_it_gains_a_transform():
    dataset = dataset_with(transforming)
    source, before = IndexedSource(dataset, stack, 5), positions()
    fetch(source)
    assert positions() == before
    dataset.transform = torch.rand_like
    files.assert_same_bits(fetch(source), seeded_by_hand(dataset))


@pytest.mark.oldest
def test_the_users_collate_keeps_its_seed():
    def mix(samples):
        return default_collate(samples) * random.random()

    dataset = dataset_with(transforming)
    files.assert_same_bits(fetch(IndexedSource(dataset, mix, 5)), seeded_by_hand(dataset, mix))


def counting(self, index):
    self.reads = getattr(self, "reads", 0) + 1
    return self.reads + random.random()


def caching_late(self, index):
    if index not in self.cache:
        self.cache[index] = random.random() if index > 5 else 0.0
    return self.cache[index]


def restoring_late(self, index):
    if index < 6:
        return 0.0
    state = random.getstate()
    value = random.random()
    random.setstate(state)
    return value


def forking(self, index):
    with torch.random.fork_rng(devices=[]):
        return torch.rand(1)


def reseeding(self, index):
    before = np.random.rand()
    np.random.seed(index)
    return before + np.random.rand()


def swapping(self, index):
    self.transform = random.random if index > 5 else float
    return self.transform()


def rebinding(self, index):
    self = self.noisy
    return self[index]


class Jitter:
    def __init__(self, scale=0.1):
        self.scale = scale

    def __call__(self, x):
        return x + self._draw() * self.scale

    def _draw(self):
        return np.random.randn()


class Compose:
    def __init__(self, *parts):
        self.parts = list(parts)

    def __call__(self, x):
        for part in self.parts:
            x = part(x)
        return x


class Forwarding:
    def __getattr__(self, name):
        return getattr(random, name)


class Slotted:
    __slots__ = ("draw",)

    def __init__(self):
        self.draw = random.random


class Shaky(torch.Tensor):
    def __getitem__(self, index):
        return random.random()


@functools.wraps(torch.nn.functional.relu)
def disguised(x):
    return x + random.random()


def shift(x, by):
    return x + by()


def with_attribute():
    tensor = torch.zeros(1)
    tensor.clone = random.random
    return tensor


FORWARDING, SLOTTED = Forwarding(), Slotted()
SHAKY, WITH_ATTRIBUTE = torch.zeros(8).as_subclass(Shaky), with_attribute()
PIPELINE, PARTIAL = Compose(Jitter(), lambda x: x * random.random()), functools.partial(shift, by=random.random)
INNER, TABLE = Subset(TensorDataset(torch.arange(8.0)), range(8)), {"draws": [np.random.rand]}
UFUNC = np.frompyfunc(lambda _: random.random(), 1, 1)
# Each with the generators that it is seeded with. None stands for all.
REACHING = {
    "torch": (lambda self, i: self.x[i] + torch.rand(1), {"torch"}),
    "python": (lambda self, i: self.x[i].flip(0) if random.random() < 0.5 else self.x[i], {"python"}),
    "numpy": (lambda self, i: np.sin(self.y[i]) + math.sqrt(np.random.rand()), {"numpy"}),
    "dropout": (lambda self, i: torch.nn.functional.dropout(self.x[i] + 1), {"torch"}),
    "method of a result": (lambda self, i: torch.zeros(2).uniform_(), {"torch"}),
    "rarely": (lambda self, i: random.random() if torch.rand(1) < 0.1 else 0.0, {"torch", "python"}),
    "from a later index": (lambda self, i: np.random.rand() if i > 5 else 0.0, {"numpy"}),
    "late cache": (caching_late, {"python"}),
    "late restore": (restoring_late, {"python"}),
    "torch's seed": (lambda self, i: torch.initial_seed() % 2**31, {"torch"}),
    "numpy's seed": (lambda self, i: int(np.random.get_state()[1][0]), {"numpy"}),
    "reseeding": (reseeding, {"numpy"}),
    "second gaussians": (lambda self, i: random.gauss(0, 1) + np.random.randn(), {"python", "numpy"}),
    "transforms": (lambda self, i: PIPELINE(self.x[i]), {"python", "numpy"}),
    "partial": (lambda self, i: PARTIAL(self.x[i]), {"python"}),
    "table": (lambda self, i: TABLE["draws"][0](), {"numpy"}),
    "wrapper": (lambda self, i: INNER[i][0] + np.random.rand(), {"numpy"}),
    "count": (counting, None),
    "fork_rng": (forking, None),
    "assigned transform": (swapping, None),
    "assigned self": (rebinding, None),
    "shadowed self": (lambda self, i: (lambda self: self.mean)(self.x[i].clone().normal_())(), None),
    "module as a value": (lambda self, i: [random][0].random(), None),
    "name as a string": (lambda self, i: getattr(self, "noise" * bool(self.mean)), None),
    "globals of a function": (lambda self, i: [shift][0].__globals__["JITTER"](), None),
    "__getattr__": (lambda self, i: FORWARDING.random(), None),
    "slot": (lambda self, i: SLOTTED.draw(), None),
    "subclass of a tensor": (lambda self, i: SHAKY[i], None),
    "attribute of a tensor": (lambda self, i: WITH_ATTRIBUTE.clone(), None),
    "disguise": (lambda self, i: disguised(self.x[i]), {"python", "torch"}),
    "ufunc of the user's": (lambda self, i: UFUNC(i), None),
    "shape of an array": (lambda self, i: self.y.shape[0] + random.random(), {"python"}),
    "class": (lambda self, i: Jitter()(self.x[i]), None),
}


def assert_as_if_all_were_seeded(make, collate=stack):
    """Over several batches, each of which finds the generators in another state than the oracle does."""
    order = [*range(6)] * 4 + [*range(8)] * 6
    source, dataset, expected = IndexedSource(make(), collate, 5), make(), []
    for index, key in zip(order, position_keys(5, 0, len(order)).tolist(), strict=True):
        seed_generators(key)
        expected.append(dataset[index])
    for start in range(0, len(order), 24):
        seed_generators(start)
        batch = collate(expected[start : start + 24])
        seed_generators(1000 + start)
        random.gauss(0, 1), np.random.randn()  # which leaves a second one cached
        request = BatchRequest(0, start, start + 24, start, np.array(order[start : start + 24]))
        files.assert_same_bits(source.fetch(request).data, batch)


@pytest.mark.parametrize("name", REACHING)
@pytest.mark.oldest
def test_only_the_generators_in_reach_are_seeded_and_the_draws_stay(name):
    method, generators = REACHING[name]
    assert generators_in_reach(dataset_with(method), 24) == generators
    assert_as_if_all_were_seeded(lambda: dataset_with(method))


@pytest.mark.parametrize("name", ["torch", "python", "numpy"])
@pytest.mark.oldest
def test_the_other_generators_are_left_alone(name):
    seed_generators(1)
    before = positions()
    fetch(IndexedSource(dataset_with(REACHING[name][0]), stack, 5))
    assert [generator for generator, state in positions().items() if state != before[generator]] == [name]


@pytest.mark.oldest
def test_a_subclass_and_a_concatenation_reach_what_their_parts_do():
    class Parent(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + np.random.rand()

    class Child(Parent):
        def __getitem__(self, index):
            return super().__getitem__(index) + random.random()

    def make():
        return ConcatDataset([Parent(torch.zeros(6)), Child(torch.ones(2))])

    assert generators_in_reach(make(), 24) - {"torch"} == {"python", "numpy"}
    assert_as_if_all_were_seeded(make)


@pytest.mark.oldest
def test_a_change_deep_inside_a_transform_counts_from_the_next_batch():
    dataset = dataset_with(transforming)
    dataset.transform = Compose(torch.rand_like)
    source = IndexedSource(dataset, stack, 5)
    fetch(source)
    dataset.transform.parts[0] = Jitter()
    files.assert_same_bits(fetch(source), seeded_by_hand(dataset))


@pytest.mark.oldest
def test_a_long_list_is_not_looked_through():
    dataset = dataset_with(lambda self, i: self.cache[i])
    dataset.cache = [0] * 10
    assert generators_in_reach(dataset, 32) == set()
    dataset.cache = [0] * 1000
    assert generators_in_reach(dataset, 10**6) is None


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng, torch.Generator])
@pytest.mark.oldest
def test_the_users_own_generator_is_seeded(make):
    def draw(self, index):
        return torch.rand(1, generator=generator) if make is torch.Generator else generator.random()

    generator, own = make(), OwnGenerators()
    own.add("dataset.generator", generator)
    with own.seeded():
        assert_as_if_all_were_seeded(lambda: dataset_with(draw))
        assert generators_in_reach(dataset_with(lambda self, i: generator), 32) is None


@pytest.mark.oldest
def test_dgl_is_seeded_for_a_dataset_that_calls_it(monkeypatch):
    dgl, inner = types.ModuleType("dgl"), random.Random()
    dgl.seed, dgl.sample = inner.seed, inner.random
    monkeypatch.setitem(sys.modules, "dgl", dgl)
    monkeypatch.setattr("framework.seeding._make_first_for_dgl", lambda: None)
    assert_as_if_all_were_seeded(lambda: dataset_with(lambda self, i: dgl.sample()))


@pytest.mark.oldest
def test_a_collate_function_draws_from_a_generator_that_the_dataset_leaves_alone():
    def mix(samples):
        return default_collate(samples) * random.random() * np.random.rand()

    assert_as_if_all_were_seeded(lambda: dataset_with(REACHING["torch"][0]), mix)


@pytest.mark.oldest
def test_a_stand_in_draws_as_the_unreadable_sample_would_have():
    def read(self, index):
        value = random.random()
        if index == 0:
            raise ValueError("broken")
        return value

    batch = IndexedSource(dataset_with(read), stack, 5, lambda *_: [0, 1]).fetch(
        BatchRequest(0, 10, 14, 77, np.array([3, 0, 3, 5]))
    )
    assert generators_in_reach(dataset_with(read), 4) == {"python"}
    assert batch.indices.tolist() == [3, 1, 3, 5]
    files.assert_same_bits(batch.data, seeded_by_hand(dataset_with(DRAWING["python"])))


@pytest.mark.parametrize("name", ["dict", *IN_DOUBT])
@pytest.mark.oldest
def test_samples_are_read_on_one_thread(name):
    @only_stacks
    def count_threads(samples):
        return torch.get_num_threads()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert fetch(IndexedSource(dataset_with((PLAIN | IN_DOUBT)[name]), count_threads, 5)) == 1
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("start", "stop"), [(0, 32), (2016, 2048), (2040, 2050), (2048, 2049), (5, 9000), (2**40, 2**40)]
)
@pytest.mark.oldest
def test_keys_from_a_block_are_those_of_their_positions(start, stop):
    assert listed_keys(5, start, stop) == position_keys(5, start, stop).tolist()


PAIR = collections.namedtuple("PAIR", "x y")
SAMPLES = {
    "tensors": lambda i: (torch.full((2,), float(i)), torch.tensor(i)),
    "mixed precisions": lambda i: (torch.ones(1, dtype=torch.float64 if i else torch.float32),),
    "a number": lambda i: (torch.ones(1), i),
    "named": lambda i: PAIR(torch.ones(1), torch.tensor(i)),
    "empty": lambda i: (),
    "uneven shapes": lambda i: (torch.ones(i),),
    "uneven lengths": lambda i: (torch.ones(1),) * (i + 1),
    "a later number": lambda i: (i or torch.ones(1),) if i != 3 else (torch.ones(1),),
    "sparse": lambda i: (torch.ones(2).to_sparse(),),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.oldest
def test_samples_are_stacked_or_refused_as_by_torch(name):
    def outcome(read):
        try:
            return repr(read())
        except (RuntimeError, TypeError) as error:
            return repr(error)

    dataset = [SAMPLES[name](index) for index in range(6)]
    assert outcome(lambda: fetch(IndexedSource(dataset, stack, 5))) == outcome(lambda: seeded_by_hand(dataset))


def test_albumentations_draws_as_if_all_were_seeded():
    albumentations = pytest.importorskip("albumentations")
    transform = albumentations.Compose([albumentations.HorizontalFlip(), albumentations.RandomBrightnessContrast()])
    image, own = np.arange(48, dtype=np.uint8).reshape(4, 4, 3), OwnGenerators()
    for number, part in enumerate([transform, *transform.transforms]):
        for name in ("random_generator", "py_random"):
            if hasattr(part, name):
                own.add(f"{number}.{name}", getattr(part, name))
    with own.seeded():
        assert_as_if_all_were_seeded(lambda: dataset_with(lambda self, i: transform(image=image)["image"]))
