"""Randomness as a function of position: every draw of a run follows from the seed and from where the run stands.

These functions are part of the checkpoint format. Changing one changes what a stored run sees when it resumes.
"""

import functools
import hashlib
import pickle
import random
import struct
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch

from framework import device as devices

GlobalGenerator = Literal["python", "numpy", "torch"]

_latest_key = 0
_BLOCK = 32  # steps
_KEYS_IN_BLOCK = 2048
_SEEDS = struct.Struct("<QQQI")  # for Python, torch, the device and NumPy
_HASHER = hashlib.blake2b(digest_size=_SEEDS.size)


class OwnGenerators:
    """The generators that the user's objects hold. While they are `seeded`, so they are with the global ones."""

    def __init__(self) -> None:
        self.named: dict[int, tuple[str, Any]] = {}  # by identity. Two of one name draw alike.
        # Set for a dataset that makes its generator when it is first read. Returns whether it has found a new one.
        self.look_again: Callable[[], bool] | None = None

    def add(self, name: str, generator: Any) -> None:
        self.named.setdefault(id(generator), (name, generator))

    @contextmanager
    def seeded(self) -> Iterator[None]:
        global _own
        outer, _own = _own, self
        try:
            yield
        finally:
            _own = outer


_own = OwnGenerators()


def has_new_generators() -> bool:
    """After a dataset has been read. If so, they have drawn unseeded, and the reading must be done again."""
    return _own.look_again is not None and _own.look_again()


def _seed_own(generator: Any, key: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(key)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    else:
        generator.seed(key if isinstance(generator, random.Random) else key >> 32)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def own_generator_states() -> list[tuple[Any, Any]]:
    return [(generator, get_state(generator)) for _, generator in _own.named.values()]


def generator_positions() -> list[Any]:
    """Of the CPU's global generators and the user's own. Two of these are equal unless there was a draw in between."""
    states = [np.random.get_state(), torch.get_rng_state(), *(state for _, state in own_generator_states())]
    return [random.getstate(), *(pickle.dumps(state.numpy() if torch.is_tensor(state) else state) for state in states)]


def derive_key(seed: int, *place: int | str) -> int:
    """A 64-bit key for one place in a run. Hashed, because with `seed + epoch` neighbouring seeds share their draws."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *place))).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def position_keys(key: int, start: int, stop: int) -> npt.NDArray[np.uint64]:
    """A key for each position in a range: the SplitMix64 sequence of `key`, which can be entered anywhere."""
    return _mix(np.arange(start + 1, stop + 1, dtype=np.uint64), key)


def listed_keys(key: int, start: int, stop: int) -> list[int]:
    """As `position_keys`, and quicker for short ranges that follow one another."""
    block, first = divmod(start, _KEYS_IN_BLOCK)
    if first + stop - start > _KEYS_IN_BLOCK:
        return position_keys(key, start, stop).tolist()  # type: ignore[no-any-return]
    return _block_of_keys(key, block)[first : first + stop - start].tolist()  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=4)
def _block_of_keys(key: int, block: int) -> npt.NDArray[np.uint64]:
    return position_keys(key, block * _KEYS_IN_BLOCK, (block + 1) * _KEYS_IN_BLOCK)


def _mix(numbers: npt.NDArray[np.uint64], key: int) -> npt.NDArray[np.uint64]:
    mixed: npt.NDArray[np.uint64] = numbers * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def seed_generators(key: int, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, that of a GPU if one is given, DGL's, and the user's."""
    _set_seeds(_seeds_of(key), device)


def _seeds_of(key: int) -> tuple[int, ...]:
    """The key, and a seed for each generator: with the same one, torch and NumPy draw the same integers."""
    return key, *_SEEDS.unpack(_digests([key]))


def _digests(keys: Iterable[int]) -> bytes:
    digests = []
    for key in keys:
        hasher = _HASHER.copy()  # quicker than making one
        hasher.update(key.to_bytes(8, "little"))
        digests.append(hasher.digest())
    return b"".join(digests)


def seeding_in_turn(keys: list[int], generators: Collection[GlobalGenerator] | None) -> Iterator[object]:
    """Each step seeds these generators as `seed_generators` does for the next key. With None, it is that function."""
    if generators is None:
        return map(seed_generators, keys)
    if not generators:
        return iter(keys)
    for_python, for_torch, _, for_numpy = zip(*_SEEDS.iter_unpack(_digests(keys)), strict=True)
    steps = {
        "python": map(random.seed, for_python),
        "numpy": map(np.random.seed, for_numpy),
        "torch": map(torch.default_generator.manual_seed, for_torch),
    }
    return zip(*map(steps.__getitem__, generators), strict=True)


@functools.lru_cache(maxsize=1024)
def _seeds_of_block(seed: int, kind: str, block: int, within: tuple[int | str, ...]) -> list[tuple[int, ...]]:
    """Hashing for many steps at once takes a fraction of the time that it does amid each step's arithmetic."""
    iterations = range(block * _BLOCK, (block + 1) * _BLOCK)
    return [_seeds_of(derive_key(seed, kind, iteration, *within)) for iteration in iterations]


def _set_seeds(seeds: tuple[int, ...], device: torch.device | None) -> None:
    global _latest_key
    _latest_key, for_python, for_torch, for_device, for_numpy = seeds
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed visits every back end, at 100 times the cost
    if device is not None and device != devices.CPU:
        devices.generator(device).manual_seed(for_device)
    for name, generator in _own.named.values():
        _seed_own(generator, derive_key(_latest_key, name))
    if dgl := sys.modules.get("dgl"):  # its samplers have a generator of their own
        _make_first_for_dgl()
        dgl.seed(for_device >> 33)


@contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """For work that happens on first use, and must not change the draws of the code that happened to ask for it."""
    states = generator_states(device)
    try:
        yield
    finally:
        set_generator_states(states, device)


def generator_states(device: torch.device) -> tuple[Any, ...]:
    """Those of the global generators can also be set in another process."""
    of_torch = [generator.get_state() for generator in _of_torch(device)]
    return _latest_key, random.getstate(), np.random.get_state(), of_torch, own_generator_states()


def set_generator_states(states: tuple[Any, ...], device: torch.device) -> None:
    key, python, numpy, of_torch, own = states
    seed_generators(key)  # for DGL's, whose state cannot be read
    random.setstate(python)
    np.random.set_state(numpy)
    for generator, state in (*zip(_of_torch(device), of_torch, strict=True), *own):
        set_state(generator, state)


def _of_torch(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator] if device.type == "cpu" else [torch.default_generator, devices.generator(device)]


@dataclass(frozen=True)
class Seeder:
    """Seeds the global generators for each place in one run."""

    seed: int
    device: torch.device

    def seed_for(self, *place: int | str) -> None:
        seed_generators(derive_key(self.seed, *place), self.device)

    def seed_for_step(self, kind: str, iteration: int, *within: int | str) -> None:
        """As `seed_for`, and quicker for a place that every step has."""
        _set_seeds(_seeds_of_block(self.seed, kind, iteration // _BLOCK, within)[iteration % _BLOCK], self.device)

    @contextmanager
    def aside(self, *place: int | str) -> Iterator[None]:
        """For code that runs in the middle of other code with a seed of its own, and must not change its draws."""
        with generators_kept(self.device):
            self.seed_for(*place)
            yield


@functools.cache
def _make_first_for_dgl() -> None:
    """DGL mixes into each thread's seed the order in which threads first used its generator, which is a race."""
    with one_thread():
        sys.modules["dgl"].seed(0)


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def random_state(key: int) -> np.random.RandomState:
    """RandomState, because NumPy promises that its output never changes. Generator's may."""
    return np.random.RandomState(divmod(key, 2**32))


def shuffled(length: int, key: int) -> npt.NDArray[np.int64]:
    """A permutation of `range(length)`."""
    return random_state(key).permutation(length)


def keyed_permutation(positions: npt.NDArray[np.int64], length: int, key: int) -> npt.NDArray[np.int64]:
    """Some entries of a permutation of `range(length)`, without the others.

    A Feistel network permutes the numbers of so many bits, and one that lands beyond `length` goes through it again.
    """
    half = np.uint64(((length - 1).bit_length() + 1) // 2)
    mask, keys = (np.uint64(1) << half) - np.uint64(1), [derive_key(key, "round", number) for number in range(8)]
    values, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for of_round in keys:
            left, right = right, left ^ (_mix(right, of_round) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= length]
    return values.astype(np.int64)
