"""This process's place in its job, and the collectives among the job's processes."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from framework.torch_compat import extend_timeout, extended_timeout

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessContext:
    """Its collectives also work with no process group. Every rank must make the same calls in the same order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    # Which share of each batch this process takes, and of how many. Ranks that split a model would share one.
    dp_rank: int = 0
    dp_size: int = 1
    dp_group: Any = field(default=None, compare=False)  # one rank for each share. None stands for all ranks.
    host_group: Any = None  # gloo beside NCCL, so that Python objects travel without waiting for the GPU
    timeout: timedelta | None = field(default=None, compare=False)  # of a collective. A later trainer may raise it.
    groups: list[Any] = field(default_factory=list, compare=False)  # all that have that timeout and this rank

    @property
    def is_main(self) -> bool:
        """Rank 0, which writes the run's files."""
        return self.rank == 0

    @cached_property
    def on_accelerator(self) -> bool:
        return self.device.type != "cpu"

    def barrier(self) -> None:
        if self.world_size > 1:
            dist.barrier(self.host_group)

    def patient_barrier(self) -> None:
        """Waits for every rank that is alive, for up to three weeks."""
        if self.world_size > 1:
            with extended_timeout(self.host_group or dist.group.WORLD, timedelta(days=21)):
                self.barrier()

    def new_group(self, ranks: Sequence[int] | None = None, backend: str | None = None) -> Any:
        """A collective of all ranks. Left to itself, torch gives a new group a default timeout, and not the job's."""
        group = dist.new_group(ranks, self.timeout, backend)
        if ranks is None or self.rank in ranks:
            self.groups.append(group)
        return group

    def adopt(self, group: Any) -> None:
        """Give the job's timeout to a group that other code has made."""
        self.groups.append(group)
        if self.timeout is not None:
            extend_timeout(group, self.timeout)

    def new_host_group(self) -> Any:
        """Another gloo group of all ranks, whose messages are independent of the others'. A collective."""
        return self.new_group(backend="gloo")

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def gather_shares(self, value: T) -> list[T]:
        """A value for each share of the batch, in their order, on every rank."""
        by_share = dict(self.all_gather_object((self.dp_rank, value)))
        return [by_share[share] for share in sorted(by_share)]

    def gather_object(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and none on the others."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_main else []
        dist.gather_object(value, values or None, 0, self.host_group)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. The others wait for it, and all get its result."""
        box: list[Any] = [action() if self.is_main else None]
        if self.world_size > 1:
            dist.broadcast_object_list(box, 0, self.host_group)
        return box[0]  # type: ignore[no-any-return]

    def on_main_patiently(self, action: Callable[[], T]) -> T:
        """For an action that may outlast a collective's timeout, such as a download. All get its error too."""
        if self.world_size == 1:
            return action()
        future: Future[T] = Future()

        def act() -> None:
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

        if self.is_main:
            threading.Thread(target=act, daemon=True).start()
        while not self.on_main(lambda: bool(wait([future], timeout=0.5).done)):
            pass
        if error := self.on_main(future.exception):
            raise error
        return self.on_main(future.result)

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The maximum of each number over the ranks. Waits for them, but not for a GPU."""
        if self.world_size == 1:
            return list(numbers)
        values = torch.tensor(numbers)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.host_group)
        return values.tolist()

    def all_reduce_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Over the shares of the batch, in place. On a GPU it is queued, and the host goes on."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.dp_group)
        return tensor

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrite the tensors with rank 0's, in one message."""
        if self.world_size == 1:
            return
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        if not by_dtype:
            return
        dtypes = sorted(by_dtype, key=lambda dtype: -dtype.itemsize)  # so that each is aligned
        sizes = [sum(tensor.nbytes for tensor in by_dtype[dtype]) for dtype in dtypes]
        # As bytes, because back ends differ in the dtypes that they know.
        message = torch.empty(sum(sizes), dtype=torch.uint8, device=by_dtype[dtypes[0]][0].device)
        groups = [(by_dtype[dtype], part.view(dtype)) for dtype, part in zip(dtypes, message.split(sizes), strict=True)]
        for group, flat in groups if self.is_main else ():
            torch.cat([tensor.reshape(-1) for tensor in group], out=flat)
        dist.broadcast(message, 0)
        for group, flat in () if self.is_main else groups:
            for tensor, part in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def all_gather_with_grad(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's equally shaped tensor, joined along the first axis. Gradients flow back to where each was."""
        return tensor if self.dp_size == 1 else _AllGather.apply(tensor, self)  # type: ignore[no-untyped-call]


class _AllGather(torch.autograd.Function):
    """An all-gather whose backward pass gives each rank the summed gradient of its own rows."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, context: ProcessContext) -> torch.Tensor:
        ctx.process = context
        parts = tensor.new_empty((context.dp_size, *tensor.shape))
        dist.all_gather(list(parts), tensor.contiguous(), context.dp_group)  # waits for every rank's forward
        return torch.cat(list(parts))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        context: ProcessContext = ctx.process
        total = gradient.clone(memory_format=torch.contiguous_format)
        context.all_reduce_sum(total)  # waits for every rank's backward
        return total.chunk(context.dp_size)[context.dp_rank], None
