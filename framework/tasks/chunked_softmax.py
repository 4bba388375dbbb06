"""The softmax of logits that are computed a chunk of the vocabulary at a time, and again in the backward pass.

Chunks of the vocabulary, and not of the tokens, because each then has its own rows of the head's weight and gradient.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Operand:
    """A tensor that the logits are computed from."""

    tensor: Tensor
    vocabulary_dim: int | None  # None if every chunk needs all of it

    def part_of(self, tensor: Tensor, chunk: range) -> Tensor:
        """Of this tensor, or of its gradient."""
        return tensor if self.vocabulary_dim is None else tensor.narrow(self.vocabulary_dim, chunk.start, len(chunk))


@dataclass(eq=False)
class Formula:
    """A call that gives any chunk of the logits from the same chunk of its arguments."""

    function: Callable[..., Tensor]
    arguments: Sequence[Any]  # formulas, operands and constants
    was_overwritten: bool = False  # its result, once that had been computed in full

    def formulas(self) -> list["Formula"]:
        """Itself, and all that it is made from."""
        found = [self]
        for formula in found:  # which grows
            found += [a for a in dict.fromkeys(formula._arguments_of(Formula)) if a not in found]
        return found

    def operands(self) -> list[Operand]:
        return list(dict.fromkeys(a for formula in self.formulas() for a in formula._arguments_of(Operand)))

    def _arguments_of(self, kind: type) -> list[Any]:
        return [argument for argument in self.arguments if isinstance(argument, kind)]

    def compute(self, values: dict[Any, Tensor]) -> Tensor:
        """`values` has a tensor for each operand, and gains one for each formula."""
        if self not in values:
            given = (
                a.compute(values) if isinstance(a, Formula) else values[a] if isinstance(a, Operand) else a
                for a in self.arguments
            )
            values[self] = self.function(*given)
        return values[self]

    def from_operands(self, tensors: Sequence[Tensor]) -> Tensor:
        """Their types are those that autocast chose when the model ran."""
        with torch.autocast(tensors[0].device.type, enabled=False):
            return self.compute(dict(zip(self.operands(), tensors, strict=True)))


def chunks_of(tokens: range, size: int) -> list[range]:
    return [tokens[start : start + size] for start in range(0, len(tokens), size)]


def chunked_softmax(formula: Formula, targets: Tensor, vocabulary: int, chunk_size: int) -> tuple[Tensor, Tensor]:
    """Each target's logit, or NaN if it is no token, and the logsumexp of all the logits at its place. In float32."""
    chunks = chunks_of(range(vocabulary), chunk_size)
    tensors = [operand.tensor for operand in formula.operands()]
    return _ChunkedSoftmax.apply(formula, chunks, targets.unsqueeze(-1), *tensors)  # type: ignore[no-any-return,no-untyped-call]


class _ChunkedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, chunks: list[range], targets: Tensor, *tensors: Tensor) -> Any:
        chosen = torch.full(targets.shape, math.nan, dtype=torch.float32, device=targets.device)
        normalizers = chosen.new_empty(len(chunks), *targets.shape[:-1])

        # A function, and results in place: whatever outlives a chunk keeps glibc from using its memory again.
        def add(chunk: range, normalizer: Tensor) -> None:
            logits = formula.from_operands(operand_parts(formula, tensors, chunk)).float()
            columns, is_inside = target_columns(targets, chunk)
            torch.where(is_inside, logits.gather(-1, columns), chosen, out=chosen)
            torch.logsumexp(logits, -1, out=normalizer)

        for chunk, row in zip(chunks, normalizers, strict=True):
            add(chunk, row)
        normalizer = normalizers.logsumexp(0)
        ctx.formula, ctx.chunks = formula, chunks
        ctx.save_for_backward(targets, normalizer, *tensors)
        return chosen.squeeze(-1), normalizer

    @staticmethod
    def backward(ctx: Any, of_chosen: Tensor, of_normalizer: Tensor) -> tuple[Tensor | None, ...]:
        targets, normalizer, *tensors = ctx.saved_tensors
        totals = OperandGradients(ctx.formula.operands(), tensors)
        for chunk in ctx.chunks:
            columns, is_inside = target_columns(targets, chunk)

            def of_logits(logits: Tensor, columns: Tensor = columns, is_inside: Tensor = is_inside) -> Tensor:
                softmax = (logits - normalizer.unsqueeze(-1)).exp_()
                if torch.is_grad_enabled():  # a second derivative needs it as it is
                    softmax = softmax.clone()
                gradient: Tensor = softmax.mul_(of_normalizer.unsqueeze(-1))
                return gradient.scatter_add_(-1, columns, of_chosen.unsqueeze(-1) * is_inside)

            totals.add(chunk, operand_gradients(ctx.formula, operand_parts(ctx.formula, tensors, chunk), of_logits))
        return None, None, None, *totals


def operand_gradients(
    formula: Formula, tensors: Sequence[Tensor], of_logits: Callable[[Tensor], Tensor]
) -> list[Tensor | None]:
    """Within a backward pass. `of_logits` gives the gradient of the logits from their values."""
    with torch.enable_grad():
        # Aliases end the graph here. A tied weight would also get the gradient that reaches it through the layers.
        aliases = [tensor.view_as(tensor) for tensor in tensors]
        logits = formula.from_operands(aliases)
    wanted = [alias for alias in aliases if alias.requires_grad]
    gradient, create_graph = of_logits(logits).to(logits.dtype), torch.is_grad_enabled()
    found = iter(torch.autograd.grad(logits, wanted, gradient, create_graph=create_graph, allow_unused=True))
    return [next(found) if alias.requires_grad else None for alias in aliases]


class OperandGradients:
    """The operands' gradients. Those that every chunk adds to are summed in float32 at least."""

    def __init__(self, operands: Sequence[Operand], tensors: Sequence[Tensor]) -> None:
        self._tensors: Mapping[Operand, Tensor] = dict(zip(operands, tensors, strict=True))
        self._totals: dict[Operand, Tensor] = {}

    def add(self, chunk: range, gradients: Sequence[Tensor | None]) -> None:
        for (operand, tensor), gradient in zip(self._tensors.items(), gradients, strict=True):
            if gradient is None:
                continue
            if operand not in self._totals:
                is_summed = operand.vocabulary_dim is None
                dtype = torch.promote_types(tensor.dtype, torch.float32) if is_summed else tensor.dtype
                self._totals[operand] = torch.zeros_like(tensor, dtype=dtype)
            operand.part_of(self._totals[operand], chunk).add_(gradient)

    def __iter__(self) -> Iterator[Tensor | None]:
        return map(self._totals.get, self._tensors)


def operand_parts(formula: Formula, tensors: Sequence[Tensor], chunk: range) -> list[Tensor]:
    with torch.set_grad_enabled(any(tensor.requires_grad for tensor in tensors)):
        return [operand.part_of(tensor, chunk) for operand, tensor in zip(formula.operands(), tensors, strict=True)]


def target_columns(targets: Tensor, chunk: range) -> tuple[Tensor, Tensor]:
    """Each target's column in the chunk, and whether it lies there at all. Selecting those would wait for the GPU."""
    shifted = targets - chunk.start
    columns = shifted.clamp(0, len(chunk) - 1)
    return columns, columns == shifted
