"""Buffers move once a step, and alike on every rank, even those that the model makes or resizes as it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from framework.distributed.context import ProcessContext
from framework.errors import abridge
from framework.nested import fingerprint
from framework.parallel.buffer_writes import BufferWrites, Values
from framework.torch_compat import NormModule, non_persistent_names, own_buffers

Slot = tuple[str, str]  # a module's path, and a buffer's name in it
Layout = dict[Slot, tuple[torch.Size, torch.dtype] | None]


class Buffers:
    """A model's persistent buffers. Those that stay out of the state dict are caches."""

    def __init__(self, model: nn.Module, with_caches: bool = False) -> None:
        """`with_caches`, a snapshot also puts back each cache that a module has replaced."""
        self.modules, self._with_caches = dict(model.named_modules()), with_caches

    def caches(self) -> dict[Slot, torch.Tensor | None]:
        modules = self.modules.items() if self._with_caches else ()
        return {
            (path, name): own_buffers(module)[name]
            for path, module in modules
            for name in non_persistent_names(module)
            if name in own_buffers(module)
        }

    def current(self) -> dict[Slot, torch.Tensor | None]:
        return {
            (path, name): buffer
            for path, module in self.modules.items()
            if own_buffers(module)
            for name, buffer in own_buffers(module).items()
            if name not in non_persistent_names(module)
        }

    def has_any(self) -> bool:
        return any(map(own_buffers, self.modules.values()))

    def layout(self) -> Layout:
        return {slot: _shape_and_dtype(buffer) for slot, buffer in self.current().items()}

    @contextmanager
    def unchanged(self) -> Iterator["BufferSnapshot"]:
        snapshot = BufferSnapshot(self)
        try:
            yield snapshot
        finally:
            snapshot.restore()


class BufferSnapshot:
    """A module that makes or resizes a buffer often records that in a plain attribute, so those go back with it."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._tensors, self._caches = buffers, buffers.current(), buffers.caches()
        self.values = {slot: tensor.detach().clone() for slot, tensor in self._tensors.items() if tensor is not None}
        self._attributes = {path: vars(module).copy() for path, module in buffers.modules.items()}

    @torch.no_grad()
    def restore(self) -> None:
        modules, now = self._buffers.modules, self._buffers.current()
        reshaped = set()
        caches = self._buffers.caches()
        for path, name in (now.keys() | caches.keys()) - self._tensors.keys() - self._caches.keys():
            del own_buffers(modules[path])[name]
            reshaped.add(path)
        for (path, name), cache in self._caches.items():
            if caches.get((path, name)) is not cache:
                own_buffers(modules[path])[name] = cache
                reshaped.add(path)
        for slot, tensor in self._tensors.items():
            (path, name), value = slot, self.values.get(slot)
            if _shape_and_dtype(now.get(slot)) != _shape_and_dtype(value):
                reshaped.add(path)
            own_buffers(modules[path])[name] = tensor
            if tensor is not None and value is not None:
                if tensor.shape == value.shape:
                    tensor.copy_(value)
                else:  # it was resized in place
                    tensor.data = value.clone()
        for path in reshaped:
            vars(modules[path]).clear()
            vars(modules[path]).update(self._attributes[path])


class StepBuffers:
    """Every micro-batch starts from the step's buffers, and all ranks keep micro-batch 0's result.

    Otherwise BatchNorm's statistics would depend on the process count.
    """

    def __init__(self, model: nn.Module, context: ProcessContext, refuse: Callable[[str], None]) -> None:
        """A collective. `refuse` hears of a buffer that collects data, and so would lose some."""
        self._buffers, self._context, self._refuse = Buffers(model), context, refuse
        self._layout: Layout = {}  # as the ranks last agreed on it
        # Comparing layouts takes a message. After the first step, a model whose only buffers are those of torch's
        # normalisation layers is spared it, until `has_unexpected` says otherwise.
        self._compares = True
        self._steps_with_unexpected = 0
        self._writes = BufferWrites(self._buffers.modules, context)
        self._copy_from_rank_zero()

    def begin_passes(self, count: int) -> None:
        """Before this rank runs `count` micro-batches, each after a call of `before_forward`."""
        self._at_start = BufferSnapshot(self._buffers) if count > 1 else None
        self._first_result: BufferSnapshot | None = None
        self._passes = 0
        self._is_checked = self._writes.is_due() and self._writes.has_candidates(
            self._layout if self._context.world_size > 1 else self._buffers.current()
        )
        if self._is_checked:
            self._writes.note_start(self._buffers.current())

    def before_forward(self) -> None:
        if self._passes == 1:
            self._first_result = BufferSnapshot(self._buffers)
        if self._passes >= 1 and self._at_start is not None:
            self._at_start.restore()
        self._passes += 1

    def end_passes(self) -> None:
        """A collective."""
        if self._is_checked:
            first: list[Values] = [] if self._first_result is None else [self._first_result.values]
            if names := self._writes.lost([*first, self._buffers.current()] if self._passes else []):
                self._refuse(
                    f"Each micro-batch writes its own values to the buffer {abridge(names, 4)}, and a step keeps only "
                    "those of the first. For a queue or a centre, write it in take_step, from what step.gather gives. "
                    "Or declare loss_spans_batch = True, and write what self.all_gather gives. If the first "
                    "micro-batch is enough, as for running statistics, name the buffer in its module's class: "
                    'transient = ("name",).'
                )
        if self._first_result is not None:
            self._first_result.restore()
        self._copy_from_rank_zero()
        if self._compares:
            owners = (self._buffers.modules[path] for path, _ in self._layout)
            self._compares = not all(isinstance(owner, NormModule) for owner in owners)

    def snapshot(self) -> BufferSnapshot:
        return BufferSnapshot(self._buffers)

    @property
    def has_unexpected(self) -> bool:
        return self._steps_with_unexpected > 0

    def take_in_unexpected(self) -> list[str]:
        """A collective, once some rank `has_unexpected`. Returns the new buffers on which steps have differed."""
        mine = {slot: fingerprint(value) for slot, value in self._buffers.current().items() if slot not in self._layout}
        by_rank = self._context.all_gather_object(mine)  # waits for every rank's new buffers
        [is_late] = self._context.all_reduce_max(self._steps_with_unexpected > 1)
        self._compares = True
        self._copy_from_rank_zero()
        differing = {slot for theirs in by_rank for slot, _ in theirs.items() ^ by_rank[0].items()}
        return sorted(".".join(filter(None, slot)) for slot in differing if is_late)

    def _copy_from_rank_zero(self) -> None:
        if self._context.world_size == 1:
            return
        if (
            self._compares and self._context.all_reduce_max(self._buffers.layout() != self._layout)[0]
        ):  # waits for every rank's forward
            self._take_layout_of_rank_zero()
        current = self._buffers.current() if self._buffers.has_any() else {}
        self._steps_with_unexpected = self._steps_with_unexpected + 1 if len(current) > len(self._layout) else 0
        if self._layout:  # waits for rank 0, which has micro-batch 0
            self._context.broadcast(buffer for slot in self._layout if (buffer := current.get(slot)) is not None)

    def _take_layout_of_rank_zero(self) -> None:
        modules, mine = self._buffers.modules, self._buffers.layout()
        by_rank = self._context.all_gather_object(mine)  # waits for every rank's layout
        self._layout = by_rank[0]
        paths = {path for theirs in by_rank for (path, _), _ in theirs.items() ^ self._layout.items()}
        attributes = self._context.on_main(lambda: {path: _numbers(modules[path]) for path in paths})
        for path, name in mine.keys() - self._layout.keys():
            del own_buffers(modules[path])[name]
        for (path, name), wanted in self._layout.items() - mine.items():
            empty = wanted and torch.empty(wanted[0], dtype=wanted[1], device=self._context.device)
            own_buffers(modules[path])[name] = empty
        for path in paths:
            vars(modules[path]).update(attributes[path])


def _shape_and_dtype(tensor: torch.Tensor | None) -> tuple[torch.Size, torch.dtype] | None:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def _numbers(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if type(value) in (bool, int, float)}
