"""What is read from bytecode, which differs between versions of Python."""

import time
from time import perf_counter

import pytest

from framework.source.bytecode import assigned_from_clock, returns_a_value

pytestmark = pytest.mark.oldest


def test_which_attributes_come_from_a_clock():
    def step(self, loss):
        now = perf_counter()
        self.count, self.began = self.count + 1, time.time()
        self.last, self.best, self.worst = now, min(self.best, loss), loss if loss > 1 else 1
        self.elapsed += now - self.last
        if time.monotonic() > self.deadline:
            self.late = loss
        for _ in range(2):
            self.total += loss
        self.rate = round(self.count / (time.time() - self.began), 2)

    assert assigned_from_clock(step.__code__) == {"began", "last", "elapsed", "rate"}


def test_which_hooks_return_a_value():
    def looks(self, gradient):
        if gradient is None:
            return
        self.norm = gradient.norm()

    def sometimes(gradient):
        if gradient.isnan().any():
            return gradient.nan_to_num()
        return None

    hooks = [looks, lambda output: [].append(output), sometimes, lambda gradient: 2 * gradient]
    assert [returns_a_value(hook.__code__) for hook in hooks] == [False, False, True, True]
