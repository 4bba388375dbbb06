"""Finding out, during a backward pass, which gradients are complete."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge

from framework.errors import UsageError
from framework.parallel.reducer import backward


class ReadyGradients:
    """A gradient is complete once autograd has accumulated it, or at once if the loss's graph does not lead to it.

    That is untrue if a node runs a backward pass of its own, as reentrant checkpointing does. So a pass is only watched
    if it has a new kind of node, and after any such nested pass no gradient counts as complete before the end.
    """

    def __init__(self) -> None:
        self.order: dict[nn.Parameter, None] = {}  # in which they first arrived
        self._known_kinds: set[str] = set()
        self._has_nested = False
        self._on_arrival: Callable[[Node], None] | None = None

    @contextmanager
    def watching(self, buckets: Sequence[Sequence[nn.Parameter]]) -> Iterator[None]:
        """Around forward passes too. A node that is made here accumulates on this stream, whichever the model uses."""
        self._buckets = [{get_gradient_edge(parameter).node for parameter in bucket} for bucket in buckets]
        with ExitStack() as hooks:
            for node in set[Node]().union(*self._buckets):
                hooks.enter_context(node.register_hook(functools.partial(self._hook, node)))
            try:
                yield
            finally:
                self._buckets, self._on_arrival = [], None

    def backward(self, loss: torch.Tensor, take: Callable[[int], None]) -> None:
        """Calls `take` with each bucket's number, in order, and as early as is safe."""
        graph = _nodes_behind(loss)
        kinds = {type(node).__name__ for node in graph}
        is_safe = kinds <= self._known_kinds and not self._has_nested
        awaited, taken = [bucket & graph for bucket in self._buckets], 0

        def on_arrival(node: Node) -> None:
            nonlocal taken
            self.order.setdefault(node.variable)  # type: ignore[attr-defined]
            number = next(number for number, bucket in enumerate(self._buckets) if node in bucket)
            if number < taken:
                raise UsageError(
                    "A parameter got more gradient from a second backward pass, after train.bitwise had sent its "
                    "first. If the model calls torch.utils.checkpoint, pass it use_reentrant=False. In a hook or an "
                    "autograd Function, use torch.autograd.grad in place of backward()."
                )
            self._has_nested |= node not in awaited[number]
            awaited[number].discard(node)
            while is_safe and not self._has_nested and taken < len(awaited) and not awaited[taken]:
                take(taken)
                taken += 1

        self._on_arrival = on_arrival
        backward(loss)
        self._on_arrival = None
        self._known_kinds |= kinds
        for number in range(taken, len(awaited)):
            take(number)

    def _hook(self, node: Node, *_: Any) -> None:
        """On the node, and so after the user's hooks on the parameter."""
        if self._on_arrival is not None:
            self._on_arrival(node)


def _nodes_behind(loss: torch.Tensor) -> set[Node]:
    unvisited = [] if loss.grad_fn is None else [loss.grad_fn]
    found = set(unvisited)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                unvisited.append(node)
    return found
