"""Noticing a buffer that collects data, such as a queue, of which a step keeps only the writes of micro-batch 0."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from framework.checkpoint.frozen import checksum
from framework.distributed.context import ProcessContext
from framework.nested import plain_name
from framework.transient import is_transient

Values = Mapping[tuple[str, str], torch.Tensor | None]  # by a module's path and a buffer's name

# For running statistics, one micro-batch a step is as good a sample as any.
_KEEPS_STATISTICS = re.compile(r"Norm(?!ali[sz]ed)|Observer|FakeQuant|TensorQuantizer")
_IS_STATISTIC = re.compile(r"running_(mean|var|std|min|max)|num_batches_tracked|normali[sz]er")
_FIRST_STEPS, _EVERY = 3, 100


class BufferWrites:
    """Comparing waits for the device and the ranks, so it is done in a launch's first steps, and seldom after that."""

    def __init__(self, modules: Mapping[str, nn.Module], context: ProcessContext) -> None:
        self._modules, self._context = modules, context
        self._steps, self._is_suspicious = 0, False
        self._sightings = Counter[str]()
        self._at_start: dict[str, Any] = {}

    def is_due(self) -> bool:
        """Once for each pass over a step's micro-batches."""
        self._steps += 1
        return self._steps <= _FIRST_STEPS or self._is_suspicious or self._steps % _EVERY == 0

    def has_candidates(self, slots: Mapping[tuple[str, str], Any]) -> bool:
        return any(self._is_watched(*slot) for slot in slots)

    def note_start(self, values: Values) -> None:
        self._at_start = self._digests(values)

    def lost(self, results: list[Values]) -> list[str]:
        """From what this rank's micro-batches have left. A collective.

        Once is no sign: a layer may take its first values from its first batch. A cache may grow by another amount.
        """
        by_rank = self._context.all_gather_object(list(map(self._digests, results)))  # waits for every rank's passes
        kept, *others = [digests for of_rank in by_rank for digests in of_rank] or [{}]
        names = {
            name
            for other in others
            for name, theirs in other.items()
            if name in kept and theirs not in (kept[name], self._at_start.get(name)) and theirs[0] == kept[name][0]
        }
        self._sightings.update(names)
        self._is_suspicious = any(self._sightings[name] == 1 for name in names)
        return sorted(name for name in names if self._sightings[name] == 2)

    def _digests(self, values: Values) -> dict[str, Any]:
        watched = {slot: value for slot, value in values.items() if value is not None and self._is_watched(*slot)}
        return {plain_name(".".join(filter(None, slot))): checksum(value) for slot, value in watched.items()}

    def _is_watched(self, path: str, name: str) -> bool:
        module = self._modules[path]
        keeps_statistics = any(_KEEPS_STATISTICS.search(base.__name__) for base in type(module).__mro__)
        return not (keeps_statistics or _IS_STATISTIC.search(name) or is_transient(module, name))
