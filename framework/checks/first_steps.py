"""The journal of a run's start, for `samerun verify --against` to hold later code against."""

import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch

from framework.config.plain import MISSING, value_at
from framework.device import HostCopy
from framework.metrics.step_result import StepResult
from framework.nested import is_plain_tensor
from framework.parallel.buffers import Buffers
from framework.run_folder.journal import JournalWriter
from framework.run_folder.json_files import Row
from framework.shards import local
from framework.state.run_state import RunState

RECORDED_STEPS = 20
_MOVEMENT_AFTER = (1, 2, 4, 8, 16)  # steps
_MOST_VALUES = 256  # of each matrix or buffer


class FirstSteps:
    """On rank 0. It never waits for the device during a step.

    Beside what any journal has, it notes the learning rates and how far the weights and the buffers have moved.
    During a warm-up, the loss shows hardly anything of what the optimizer does. It never shows running statistics.
    """

    def __init__(self, state: RunState, writer: JournalWriter, count: int) -> None:
        self._state, self._writer, self._count = state, writer, count
        self._on_their_way: deque[tuple[Row, list[str], HostCopy]] = deque()
        self._taken, self.has_begun = 0, False

    @property
    def is_open(self) -> bool:
        return self._taken < self._count or bool(self._on_their_way)

    def begin(self, header: Row) -> None:
        """Before the first step."""
        state, self.has_begun = self._state, True
        self._matrices = dict(enumerate(filter(_is_watched, state.weights.trained.parameters())))
        self._initial = {key: values.clone() for key, values in self._of_matrices().items()}
        self._initial_buffers = {key: values.clone() for key, values in self._of_buffers().items()}
        of_start = {
            "values": state.provenance.config,
            "micro_batch_size": state.plan.micro_batch_size,
            "eval_batch_size": self._eval_batch_size(),
            "matrices": zlib.crc32(repr(sorted(tuple(matrix.shape) for matrix in self._matrices.values())).encode()),
            "generators": sorted({name for name, _ in state.attributes.generators.named.values()}),
        }
        self._writer.begin(header | of_start)

    def add(self, result: StepResult) -> None:
        if self._taken < self._count:
            self._taken += 1
            numbers = {"loss": result.first_loss(), "grad_norm": result.grad_norm()}
            if self._taken in _MOVEMENT_AFTER and self._matrices:
                numbers["movement"] = _distance(self._of_matrices(), self._initial, result.device)
            if self._taken in _MOVEMENT_AFTER and self._initial_buffers:
                numbers["buffers"] = _distance(self._of_buffers(), self._initial_buffers, result.device)
            row = {"iter": result.iteration, "rates": sorted(set(result.rates.values()))}
            self._on_their_way.append((row, list(numbers), HostCopy(torch.stack(list(numbers.values())))))
        self._take_in(waits=False)
        if not self.is_open:
            self._writer.flush()

    def flush(self, waits: bool) -> None:
        self._take_in(waits)
        self._writer.flush()

    def _take_in(self, waits: bool) -> None:
        while self._on_their_way and (waits or self._on_their_way[0][2].has_arrived()):
            row, names, numbers = self._on_their_way.popleft()
            self._writer.add(row | dict(zip(names, numbers.read(), strict=True)))

    def _eval_batch_size(self) -> int | None:
        given = value_at(("eval", "batch_size"), self._state.provenance.config)
        return self._state.plan.default_eval_batch_size if given in (MISSING, None) else int(given)

    def _of_matrices(self) -> dict[Any, torch.Tensor]:
        return {key: _first_values(matrix) for key, matrix in self._matrices.items()}

    def _of_buffers(self) -> dict[Any, torch.Tensor]:
        """Looked up anew, for a module may replace one. A mask or a running minimum may hold infinities."""
        return {
            slot: local(buffer.detach()).flatten()[:_MOST_VALUES].float().nan_to_num(0, 0, 0)
            for slot, buffer in Buffers(self._state.weights.trained).current().items()
            if buffer is not None and _has_plain_floats(buffer)
        }


def _distance(now: Mapping[Any, torch.Tensor], then: Mapping[Any, torch.Tensor], device: torch.device) -> torch.Tensor:
    """A step may have given a tensor another shape, or have moved it to another device."""
    kept = (key for key in then if key in now and now[key].shape == then[key].shape)
    moves = [(now[key] - then[key].to(now[key].device)).to(device, non_blocking=True) for key in kept]
    return torch.cat([torch.zeros(1, device=device), *moves]).double().square().sum().sqrt().float()


def _has_plain_floats(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or not tensor.is_floating_point():
        return False
    return is_plain_tensor(local(tensor.detach()))


def _is_watched(parameter: torch.Tensor) -> bool:
    """Not a bias: one before a normalisation has a gradient of nothing but rounding, which Adam scales up."""
    return _has_plain_floats(parameter) and parameter.requires_grad and parameter.ndim > 1


def _first_values(matrix: torch.Tensor) -> torch.Tensor:
    """Of its first row, which rank 0 has however the model is sharded."""
    return local(matrix.detach())[:1].flatten()[:_MOST_VALUES].float()
