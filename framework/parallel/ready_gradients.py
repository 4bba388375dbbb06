"""Finding out, during a backward pass, which gradients are complete."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge

from framework.autograd_graph import nodes_behind
from framework.errors import UsageError
from framework.parallel.reducer import backward
from framework.torch_compat import is_unwritten, lazy_clone


class ReadyGradients:
    """A gradient is complete once autograd has accumulated it, or at once if the loss's graph does not lead to it.

    That is untrue if a hook clips it later, or if a node adds to it, as reentrant checkpointing does. So a pass with a
    new kind of node is only watched, and after any such late write no gradient counts as complete before the end.
    """

    def __init__(self) -> None:
        self.order: dict[nn.Parameter, None] = {}  # in which they first arrived
        self._known_kinds: set[str] = set()
        self._has_late_writes = False
        self._on_arrival: Callable[[Node], None] | None = None

    @contextmanager
    def watching(self, buckets: Sequence[Sequence[nn.Parameter]]) -> Iterator[None]:
        """Around forward passes too. A node that is made here accumulates on this stream, whichever the model uses."""
        self._buckets = [{get_gradient_edge(p).node: p for p in bucket} for bucket in buckets]
        with ExitStack() as hooks:
            for node in set[Node]().union(*self._buckets):
                hooks.enter_context(node.register_hook(functools.partial(self._hook, node)))
            try:
                yield
            finally:
                self._buckets, self._on_arrival = [], None

    def backward(self, loss: torch.Tensor, send: Callable[[int], None]) -> int:
        """Calls `send` with the numbers of the first buckets, as each is complete. Returns how many those were."""
        if self._has_late_writes:
            backward(loss)
            return 0
        graph, buckets, sent = set(nodes_behind([loss.grad_fn])), self._buckets, 0
        kinds = {type(node).__name__ for node in graph}
        is_known = kinds <= self._known_kinds
        complete = [{node: _Complete(p) for node, p in bucket.items() if node not in graph} for bucket in buckets]

        def on_arrival(node: Node) -> None:
            nonlocal sent
            number = next(number for number, bucket in enumerate(buckets) if node in bucket)
            self.order.setdefault(buckets[number][node])
            if node in complete[number]:
                self._has_late_writes = True
            else:
                complete[number][node] = _Complete(buckets[number][node])
            while is_known and sent < len(buckets) and len(complete[sent]) == len(buckets[sent]):
                self._has_late_writes |= any(gradient.was_written() for gradient in complete[sent].values())
                if self._has_late_writes:
                    return
                send(sent)
                sent += 1

        self._on_arrival = on_arrival
        backward(loss)
        self._on_arrival = None
        self._known_kinds |= kinds
        for number, gradients in enumerate(complete):
            for gradient in filter(_Complete.was_written, gradients.values()):
                self._has_late_writes = True
                if number < sent and gradient.differs():
                    raise UsageError(_changed_after_sending(buckets))
        return sent

    def _hook(self, node: Node, *_: Any) -> None:
        """On the node, and so after the user's hooks on the parameter."""
        if self._on_arrival is not None:
            self._on_arrival(node)


class _Complete:
    """A gradient as it was when it seemed complete. A version counter would miss a write through `.data`."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter, self._gradient = parameter, parameter.grad
        self._copy = None if parameter.grad is None else lazy_clone(parameter.grad)

    def was_written(self) -> bool:
        """Perhaps with the same values, as by clipping that is not needed yet."""
        if (now := self._parameter.grad) is None or self._copy is None:
            return now is not self._copy
        return now is not self._gradient or not is_unwritten(now, self._copy)

    def differs(self) -> bool:
        """Once it was written. Waits for the device."""
        now, then = self._parameter.grad, self._copy
        return now is None or then is None or not torch.allclose(now, then, rtol=0, atol=0, equal_nan=True)


def _changed_after_sending(buckets: Sequence[dict[Node, nn.Parameter]]) -> str:
    megabytes = sum(parameter.nbytes for bucket in buckets for parameter in bucket.values()) // 2**20 + 1
    return (
        "A hook or an autograd Function changed a parameter's .grad late in the backward pass, after train.bitwise had "
        f"sent it. No earlier pass had done so. Go on with --set distributed.ddp.bucket_cap_mb={megabytes}, which "
        "sends nothing before a pass has ended, and changes no bit."
    )
