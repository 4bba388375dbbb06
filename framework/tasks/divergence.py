"""The KL divergence between a student's softmax and a teacher's: from whole logits, or a chunk of them at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from framework.tasks.chunked_softmax import (
    Formula,
    OperandGradients,
    chunks_of,
    operand_gradients,
    operand_parts,
    target_columns,
)


def kl_divergence(logits: Tensor, teacher_logits: Tensor, temperature: float, is_reverse: bool, dim: int) -> Tensor:
    """KL(teacher, student), or the reverse, between the softmaxes along `dim`. In float32 at least."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    student, teacher = ((values.to(dtype) / temperature).log_softmax(dim) for values in (logits, teacher_logits))
    first, second = (student, teacher) if is_reverse else (teacher, student)
    # A class that is ruled out with -inf adds nothing, where the product would be NaN.
    return (first.exp() * (first - second).masked_fill(first == -math.inf, 0)).sum(dim)


@dataclass
class Comparison:
    """The logits of both models, with a row for each place."""

    student: Formula
    teacher: Formula
    width: int  # of the student's logits
    shared: int  # the columns that both have. Any others are padding.
    temperature: float
    is_reverse: bool
    chunk_size: int

    def chunks(self) -> list[range]:
        return [
            *chunks_of(range(self.shared), self.chunk_size),
            *chunks_of(range(self.shared, self.width), self.chunk_size),
        ]

    def softened_teacher(self, chunk: range) -> Tensor:
        tensors = [operand.tensor for operand in self.teacher.operands()]
        return self.teacher.from_operands(operand_parts(self.teacher, tensors, chunk)).float() / self.temperature


def chunked_divergence(comparison: Comparison, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `chunked_softmax` gives, and the divergence at each place. Together, each chunk is computed only twice."""
    tensors = [operand.tensor for operand in comparison.student.operands()]
    return _ChunkedDivergence.apply(comparison, targets.unsqueeze(-1), *tensors)  # type: ignore[no-any-return,no-untyped-call]


class _ChunkedDivergence(torch.autograd.Function):
    """With softened logits p and q, KL = the mean of p - q under softmax(p), less logsumexp(p), plus logsumexp(q)."""

    @staticmethod
    def forward(ctx: Any, comparison: Comparison, targets: Tensor, *tensors: Tensor) -> Any:
        chunks, formula = comparison.chunks(), comparison.student
        chosen = torch.full(targets.shape, math.nan, dtype=torch.float32, device=targets.device)
        # For each chunk: the logsumexp of the student's logits, those of p and of q, and the mean of p - q within it.
        by_chunk = chosen.new_full((4, len(chunks), len(targets)), -math.inf)

        # A function, and results in place: whatever outlives a chunk keeps glibc from using its memory again.
        def add(chunk: range, results: Sequence[Tensor]) -> None:
            logits = formula.from_operands(operand_parts(formula, tensors, chunk)).float()
            columns, is_inside = target_columns(targets, chunk)
            torch.where(is_inside, logits.gather(-1, columns), chosen, out=chosen)
            torch.logsumexp(logits, -1, out=results[0])
            if chunk.start >= comparison.shared:
                return
            student, teacher = logits / comparison.temperature, comparison.softened_teacher(chunk)
            p, q = (student, teacher) if comparison.is_reverse else (teacher, student)
            torch.logsumexp(p, -1, out=results[1])
            torch.logsumexp(q, -1, out=results[2])
            torch.sum(p.softmax(-1).mul_(p - q).masked_fill_(p == -math.inf, 0), -1, out=results[3])

        for number, chunk in enumerate(chunks):
            add(chunk, by_chunk[:, number].unbind())
        normalizer, of_p, of_q = by_chunk[:3].logsumexp(1)
        weighted = by_chunk[1].softmax(0) * (by_chunk[3] - (of_p - of_q))
        divergence = weighted.masked_fill(by_chunk[1] == -math.inf, 0).sum(0)
        ctx.comparison, softened = comparison, (of_p, of_q) if comparison.is_reverse else (of_q, of_p)
        normalizer = normalizer.clone()
        ctx.save_for_backward(targets, normalizer, *softened, divergence, *tensors)
        return chosen.squeeze(-1), normalizer, divergence

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_chosen: Tensor, of_normalizer: Tensor, of_divergence: Tensor) -> Any:
        targets, normalizer, student_normalizer, teacher_normalizer, divergence, *tensors = ctx.saved_tensors
        comparison: Comparison = ctx.comparison
        totals = OperandGradients(comparison.student.operands(), tensors)

        def of_softened(logits: Tensor, chunk: range) -> Tensor:
            """The divergence's gradient."""
            student = (logits / comparison.temperature).sub_(student_normalizer[:, None])
            teacher = comparison.softened_teacher(chunk).sub_(teacher_normalizer[:, None])
            if not comparison.is_reverse:
                return student.exp_().sub_(teacher.exp_())
            log_ratio = (student - teacher).masked_fill_(student == -math.inf, 0)
            return student.exp_().mul_(log_ratio.sub_(divergence[:, None]))

        for chunk in comparison.chunks():

            def of_logits(logits: Tensor, chunk: range = chunk) -> Tensor:
                logits, (columns, is_inside) = logits.float(), target_columns(targets, chunk)
                gradient: Tensor = (logits - normalizer[:, None]).exp_().mul_(of_normalizer[:, None])
                if chunk.start < comparison.shared:
                    gradient.addcmul_(of_softened(logits, chunk), of_divergence[:, None] / comparison.temperature)
                return gradient.scatter_add_(-1, columns, of_chosen[:, None] * is_inside)

            parts = operand_parts(comparison.student, tensors, chunk)
            totals.add(chunk, operand_gradients(comparison.student, parts, of_logits))
        return None, None, *totals
