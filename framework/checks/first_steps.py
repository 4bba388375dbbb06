"""The journal of a run's start, for `samerun verify --against` to hold later code against."""

import zlib
from collections import deque

import torch

from framework.device import HostCopy
from framework.metrics.step_result import StepResult
from framework.nested import is_plain_tensor
from framework.run_folder.journal import JournalWriter
from framework.run_folder.json_files import Row
from framework.shards import local
from framework.state.run_state import RunState

RECORDED_STEPS = 20
_MOVEMENT_AFTER = (1, 2, 4, 8, 16)  # steps
_MOST_VALUES = 256  # of each matrix


class FirstSteps:
    """On rank 0. It never waits for the device during a step.

    Beside what any journal has, it notes the learning rates and how far the weights have moved. During a warm-up, the
    loss shows hardly anything of what the optimizer does.
    """

    def __init__(self, state: RunState, writer: JournalWriter, count: int) -> None:
        self._state, self._writer, self._count = state, writer, count
        self._on_their_way: deque[tuple[Row, HostCopy]] = deque()
        self._taken, self.has_begun = 0, False

    @property
    def is_open(self) -> bool:
        return self._taken < self._count or bool(self._on_their_way)

    def begin(self, header: Row) -> None:
        """Before the first step."""
        state, self.has_begun = self._state, True
        self._matrices = list(filter(_is_watched, state.weights.trained.parameters()))
        self._initial = [_first_values(matrix).clone() for matrix in self._matrices]
        of_start = {
            "values": state.provenance.config,
            "micro_batch_size": state.plan.micro_batch_size,
            "matrices": zlib.crc32(repr(sorted(tuple(matrix.shape) for matrix in self._matrices)).encode()),
            "generators": sorted({name for name, _ in state.attributes.generators.named.values()}),
        }
        self._writer.begin(header | of_start)

    def add(self, result: StepResult) -> None:
        if self._taken < self._count:
            self._taken += 1
            numbers = [result.first_loss(), result.grad_norm()]
            if self._taken in _MOVEMENT_AFTER and self._matrices:
                numbers.append(self._movement(result.device))
            rates = sorted(set(result.rates.values()))
            self._on_their_way.append(({"iter": result.iteration, "rates": rates}, HostCopy(torch.stack(numbers))))
        self._take_in(waits=False)
        if not self.is_open:
            self._writer.flush()

    def flush(self, waits: bool) -> None:
        self._take_in(waits)
        self._writer.flush()

    def _take_in(self, waits: bool) -> None:
        while self._on_their_way and (waits or self._on_their_way[0][1].has_arrived()):
            row, numbers = self._on_their_way.popleft()
            self._writer.add(row | dict(zip(("loss", "grad_norm", "movement"), numbers.read(), strict=False)))

    def _movement(self, device: torch.device) -> torch.Tensor:
        """The distance from where they began. A step may have given a matrix another shape."""
        pairs = zip(map(_first_values, self._matrices), self._initial, strict=True)
        moves = [(now - then).to(device, non_blocking=True) for now, then in pairs if now.shape == then.shape]
        return torch.cat([torch.zeros(1, device=device), *moves]).double().square().sum().sqrt().float()


def _is_watched(parameter: torch.Tensor) -> bool:
    """Not a bias: one before a normalisation has a gradient of nothing but rounding, which Adam scales up."""
    if torch.nn.parameter.is_lazy(parameter) or not (parameter.requires_grad and parameter.is_floating_point()):
        return False
    return parameter.ndim > 1 and is_plain_tensor(local(parameter.detach()))


def _first_values(matrix: torch.Tensor) -> torch.Tensor:
    """Of its first row, which rank 0 has however the model is sharded."""
    return local(matrix.detach())[:1].flatten()[:_MOST_VALUES].float()
