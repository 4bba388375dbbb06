"""Watching one real step: the gradient's norm by module, and where the first value that is not finite arises."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from framework.autograd_graph import nodes_behind
from framework.callbacks.callback import MicroBatchObserver
from framework.data.loading import Batch
from framework.nested import leaves, plain_name
from framework.torch_compat import grad_fn_of

_LOSS = "compute_loss, outside the model"


class StepWatch(MicroBatchObserver):
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._paths = {module: plain_name(path) for path, module in model.named_modules()}
        self.squared_norms = defaultdict[str, float](float)  # by module
        self.first_in_forward: str | None = None
        self.first_in_backward: str | None = None
        self._calls: list[tuple[str, bool]] = []  # the modules that are running, and whether their input was finite
        self._nodes: set[Any] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._paths:
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _name(self, module: nn.Module) -> str:
        return f"{self._paths[module] or 'the model itself'} ({type(module).__name__})"

    def before_forward(self, batch: Batch, position: int) -> None:
        self._nodes.clear()
        if not _is_finite(batch.data):
            self.first_in_forward = self.first_in_forward or "the batch itself, before any module"

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._claim_nodes((args, kwargs), self._calls[-1][0] if self._calls else _LOSS)
        self._calls.append((self._name(module), _is_finite((args, kwargs))))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        name, had_finite_input = self._calls.pop()
        self._claim_nodes(output, name)
        if self.first_in_forward is None and not _is_finite(output):
            self.first_in_forward = f"the output of {name}"
            if not _is_finite(list(module.parameters(recurse=False))):
                self.first_in_forward += ", whose weights are not finite either"
            elif not had_finite_input:
                self.first_in_forward += f", which was given it by {self._calls[-1][0] if self._calls else _LOSS}"

    def after_forward(self, batch: Batch, terms: Mapping[str, torch.Tensor]) -> None:
        self._claim_nodes(terms, _LOSS)
        for name in (name for name, term in terms.items() if not _is_finite(term)):
            self.first_in_forward = self.first_in_forward or f"the term {name!r} of {_LOSS}"

    def _claim_nodes(self, values: Any, owner: str) -> None:
        """The operations behind these values that nobody has claimed yet were made by the owner's own code."""
        roots = map(grad_fn_of, _floats(values))  # lazy logits would give up their chunks, and round otherwise
        for node in nodes_behind(roots, lambda node: node not in self._nodes):
            if node not in self._nodes:
                self._nodes.add(node)
                node.register_hook(functools.partial(self._after_node, f"{node.name()}, in {owner}"))

    def _after_node(self, name: str, produced: Any, received: Any) -> None:
        if self.first_in_backward is None and not _is_finite(produced):
            self.first_in_backward = name

    def before_clipping(self, parameters: Sequence[nn.Parameter]) -> None:
        owners = {p: module for module in reversed(self._paths) for p in module.parameters(recurse=False)}
        for parameter in parameters:
            if parameter.grad is not None:
                name = self._name(owners[parameter]) if parameter in owners else "(outside the model)"
                self.squared_norms[name] += parameter.grad.to_dense().double().square().sum().item()

    def largest_norms(self) -> list[tuple[str, float]]:
        """Those that are not finite come first."""
        norms = [(name, math.sqrt(squared)) for name, squared in self.squared_norms.items()]
        return sorted(norms, key=lambda pair: worst_first(pair[1]))


def worst_first(value: float) -> float:
    return -value if math.isfinite(value) else -math.inf


def _floats(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(values) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]


def _is_finite(values: Any) -> bool:
    return all(
        (tensor.coalesce().values() if tensor.is_sparse else tensor).isfinite().all() for tensor in _floats(values)
    )
