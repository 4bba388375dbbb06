"""`train.bitwise` for a model that every rank has whole: gradients added up the tree of `tree_sum.py`.

The micro-batches come in waves, with two siblings for each rank. A rank adds its two, and sends each bucket of that sum
while the backward pass goes on. Each rank is sent one slice of the bucket, and keeps the tree for that slice alone. In
the last wave the slices are put together again.
"""

from collections.abc import Sequence

import torch
from torch import nn

from framework.data.batch_plan import StepLayout
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.parallel.background import Wait
from framework.parallel.buckets import Bucket, fill_buckets
from framework.parallel.ready_gradients import ReadyGradients
from framework.parallel.reducer import ComputeLoss, GradientReducer, backward
from framework.parallel.tree_exchange import TreeExchange
from framework.parallel.tree_sum import TreeSum
from framework.parallel.used_parameters import UsedParameters


class FixedOrderReducer(GradientReducer):
    """Needs a micro-batch's gradient, one copy more in the buckets, and its share of the tree's pending sums."""

    def __init__(
        self, model: nn.Module, context: ProcessContext, used: UsedParameters, exchange: TreeExchange, bucket_bytes: int
    ) -> None:
        self._context, self._used, self._exchange, self._bucket_bytes = context, used, exchange, bucket_bytes
        for name, module in model.named_modules():
            _refuse_if_inexact(name or "the model", module)
        self._parameters = list(model.parameters())
        self._kinds: list[tuple[bool, torch.dtype, torch.Size]] | None = None

    def accumulate(self, forwards: Sequence[ComputeLoss], layout: StepLayout) -> None:
        kinds = [(p.requires_grad, p.dtype, p.shape) for p in self._parameters]
        is_new, self._kinds = kinds != self._kinds, kinds
        if is_new:
            self._trainable, self._ready = [p for p in self._parameters if p.requires_grad], ReadyGradients()
            is_large = sum(parameter.nbytes for parameter in self._trainable) > self._bucket_bytes
            self._overlaps = is_large and self._context.dp_size > 1  # a single bucket is ready only at the end
            self._fill_buckets([])
        sums = [_BucketSum(bucket, self._exchange) for bucket in self._buckets]
        remaining = iter(forwards)
        with self._ready.watching([bucket.parameters for bucket in self._buckets if self._overlaps]):
            for wave in layout.waves:
                mine, is_last = wave[self._context.dp_rank], wave is layout.waves[-1]
                for number in mine:
                    self._backward(next(remaining)(), sums, number, wave if number == mine[-1] else None, is_last)
                for bucket_sum in () if mine else sums:
                    bucket_sum.send(wave, is_last)
        self._set_gradients(sums, layout)
        if is_new and self._overlaps:
            places = {parameter: place for place, parameter in enumerate(self._trainable)}
            self._fill_buckets(self._context.on_main(lambda: [places[p] for p in self._ready.order]))

    def _fill_buckets(self, first: list[int]) -> None:
        """The gradients that are not named are expected last, from the end of the model. No bit depends on this."""
        order = dict.fromkeys([*first, *reversed(range(len(self._trainable)))])
        self._buckets = fill_buckets(self._trainable, order, self._bucket_bytes, self._context.dp_size)

    def _backward(
        self, loss: torch.Tensor, sums: Sequence["_BucketSum"], number: int, ends: Sequence[range] | None, is_last: bool
    ) -> None:
        """Of one micro-batch. `ends` is its wave, if this rank has no more in that."""

        def add_and_send(place: int) -> None:
            sums[place].add(number)
            if ends is not None:
                sums[place].send(ends, is_last)

        if ends is not None and self._overlaps:
            sent = self._ready.backward(loss, add_and_send)
        else:
            backward(loss)
            sent = 0
        for place, bucket in enumerate(self._buckets):
            if place >= sent:
                add_and_send(place)
            bucket.drop_gradients()  # only now, because a hook may read any of them

    def _set_gradients(self, sums: Sequence["_BucketSum"], layout: StepLayout) -> None:
        if not sums:
            return
        totals = [(bucket_sum.bucket, bucket_sum.total()) for bucket_sum in sums]
        here = [is_used for bucket_sum in sums for is_used in bucket_sum.used_here]
        anywhere = self._used.anywhere(here, torch.cat([bucket.used_map(total) for bucket, total in totals]), layout)
        used = dict(zip((p for bucket in self._buckets for p in bucket.parameters), anywhere, strict=True))
        for bucket, total in totals:
            bucket.set_gradients(total, used)


class _BucketSum:
    """One bucket's way through one step."""

    def __init__(self, bucket: Bucket, exchange: TreeExchange) -> None:
        self.bucket, self._exchange, self.used_here = bucket, exchange, [False] * len(bucket.parameters)
        self._unsent = TreeSum()  # of whole vectors
        self._slice = TreeSum()  # of this rank's slice of all ranks' vectors. Only the background touches it.
        self._sent: tuple[torch.Tensor, Wait] | None = None

    def add(self, number: int) -> None:
        """The gradients of this micro-batch."""
        self._wait()  # so that there is one vector at a time
        vector, used = self.bucket.copy_gradients()
        self._unsent.push(range(number, number + 1), vector)
        self.used_here = list(map(max, self.used_here, used))

    def send(self, wave: Sequence[range], is_last: bool) -> None:
        """A collective, once this rank has added all that it has in this wave."""
        if len(wave) == 1:
            return
        self._wait()
        vector = self._unsent.total() if self._unsent.pending else self.bucket.empty(self.bucket.length)

        def exchange() -> None:
            for leaves, value in self._exchange.reduce_scatter(vector, wave):
                self._slice.push(leaves, value if is_last else value.clone())  # a view would keep all that came with it
            if is_last:
                self._exchange.gather(vector, self._slice.total())

        self._sent = vector, self._exchange.background.start(exchange)

    def total(self) -> torch.Tensor:
        """Waits for every rank's slice."""
        vector = self._wait()
        return self._unsent.total() if vector is None else vector

    def _wait(self) -> torch.Tensor | None:
        if self._sent is None:
            return None
        (vector, wait), self._sent = self._sent, None
        wait()
        return vector


def _refuse_if_inexact(name: str, module: nn.Module) -> None:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.sparse or module.max_norm is not None):
        cause = "sparse gradients have no fixed order" if module.sparse else "max_norm edits the rows that a rank reads"
        raise UsageError(f"train.bitwise cannot keep {name} exact: {cause}. Drop that option, or train.bitwise.")
