"""The gradients of a loss over the whole batch, and how each micro-batch carries its part of them to the weights."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from framework.autograd_graph import nodes_behind
from framework.errors import UsageError
from framework.optim.building import needs_closure
from framework.parallel.buffers import Buffers
from framework.shards import is_sharded
from framework.tasks.contrastive_batches import Columns, Encoded

_SHARDED = (
    "The loss of the whole batch uses {} that is sharded, and would give it no gradient. Use it in encode, or move it "
    "into the module of contrastive.loss. A parameter with no dimensions is never sharded."
)


@dataclass
class GradientCache:
    """A loss, and its gradients."""

    terms: dict[str, Tensor]
    of_embeddings: list[Tensor]  # by column
    of_parameters: dict[Tensor, Tensor]  # of those that the loss uses itself, such as a temperature

    def split(self, parts: Mapping[int, Encoded], numbers: Sequence[int], batches: Sequence[Columns]) -> list["Cached"]:
        """For this rank's micro-batches. `parts` are those of all ranks, by their numbers."""
        sizes = [len(part.embeddings[0]) for part in parts.values()]
        rows = dict(zip(parts, zip(*(column.split(sizes) for column in self.of_embeddings), strict=True), strict=True))
        return [Cached(batch, parts[n].embeddings, rows[n], self) for n, batch in zip(numbers, batches, strict=True)]


@dataclass
class Cached:
    """A micro-batch, with what its first encoding gave and the gradients of that."""

    columns: Columns
    first: Sequence[Tensor]
    gradients: Sequence[Tensor]
    whole: GradientCache
    drift: Tensor | None = None  # how far the second encoding was from the first, as a share

    @property
    def size(self) -> int:
        return len(self.first[0])

    def loss(self, embeddings: Sequence[Tensor]) -> dict[str, Tensor]:
        """A step takes the mean over its micro-batches, and that is the whole batch's loss in value and gradient."""
        again, first = _flat(embeddings).to(self.first[0].dtype), _flat(self.first)
        self.drift = (again.detach() - first).norm() / first.norm()
        share = self.size / len(self.whole.of_embeddings[0])
        carrier = again.dot(_flat(self.gradients) / share)
        for parameter, gradient in self.whole.of_parameters.items():
            carrier = carrier + parameter.flatten().dot(gradient.flatten())
        name, term = next(iter(self.whole.terms.items()))
        return self.whole.terms | {name: term + (carrier - carrier.detach())}


def _flat(columns: Sequence[Tensor]) -> Tensor:
    return torch.cat([column.flatten() for column in columns])


def differentiate(
    terms: Mapping[str, Tensor], embeddings: list[Tensor], optimizer: Any, model: nn.Module
) -> GradientCache:
    """The gradients of the sum of the terms. No `.grad` is written."""
    loss, given = torch.stack(list(terms.values())).sum(), set(embeddings)
    leaves = [node.variable for node in nodes_behind([loss.grad_fn]) if hasattr(node, "variable")]
    parameters = [leaf for leaf in leaves if leaf not in given]
    if parameters:
        _check_trains(parameters, optimizer, model)
    inputs = [*embeddings, *parameters]
    if loss.requires_grad:
        gradients = list(torch.autograd.grad(loss, inputs, materialize_grads=True))
    else:  # a batch with nothing to learn from may give a constant
        gradients = list(map(torch.zeros_like, inputs))
    of_parameters = dict(zip(parameters, gradients[len(embeddings) :], strict=True))
    return GradientCache({name: t.detach() for name, t in terms.items()}, gradients[: len(embeddings)], of_parameters)


def _check_trains(used: list[Tensor], optimizer: Any, model: nn.Module) -> None:
    stepped = {p for own in _each(optimizer) for group in own.param_groups for p in group["params"]}
    known = stepped | set(model.parameters())
    for tensor in used:
        if is_sharded(tensor):
            raise UsageError(_SHARDED.format(f"a weight of shape {tuple(tensor.shape)}"))
        if tensor not in known:
            raise UsageError(
                f"The loss uses a tensor of shape {tuple(tensor.shape)} that wants a gradient, and would not be "
                "trained. Make it a parameter of the model, or of the module in contrastive.loss."
            )


def sharded_layers_refused(model: nn.Module) -> AbstractContextManager[Any]:
    """Around the loss. Outside a micro-batch, such a layer would run without gradients."""

    def refuse(module: nn.Module, _: Any) -> None:
        if any(map(is_sharded, module.parameters())):
            raise UsageError(_SHARDED.format(f"a {type(module).__name__}"))

    return register_module_forward_pre_hook(refuse) if any(map(is_sharded, model.parameters())) else nullcontext()


def _each(optimizer: Any) -> list[Optimizer]:
    return list(optimizer.values()) if isinstance(optimizer, Mapping) else [optimizer]


def check_optimizer(optimizer: Any) -> None:
    for own in filter(needs_closure, _each(optimizer)):
        raise UsageError(
            f"{type(own).__name__} asks for the loss at other weights within a step, and the task contrastive computes "
            "it only once. Choose another optimizer."
        )


def buffers_kept(model: nn.Module) -> AbstractContextManager[Any]:
    """Around the first encoding, so that BatchNorm's statistics move once, and both encodings start alike."""
    return Buffers(model).unchanged()


def check_repeated(batches: Sequence[Cached], precision: str) -> None:
    """The cached gradients belong to the first embeddings. Kernels without gradients may round otherwise."""
    drifts = [batch.drift for batch in batches if batch.drift is not None]
    if drifts and (drift := torch.stack(drifts).max().item()) > (0.01 if precision == "fp32" else 0.05):
        raise UsageError(
            f"A micro-batch was encoded twice, and its embeddings differ by {drift:.0%}, so its gradient is wrong. The "
            "model or encode keeps a count or a random generator of its own, changes its input in place, or computes "
            "otherwise without gradients. Keep such state in a buffer, and draw from torch's global generator."
        )
