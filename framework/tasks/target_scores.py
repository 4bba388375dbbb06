"""What a causal language model makes of each target, without holding all its logits where that can be avoided."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from framework.data.datasets.chat import NO_TARGET
from framework.errors import UsageError
from framework.huggingface.kinds import has_flash_attention, text_config
from framework.tasks.chunked_softmax import Formula, Operand
from framework.tasks.divergence import Comparison, chunked_divergence, kl_divergence
from framework.tasks.lazy_head import LazyHead
from framework.tasks.lazy_logits import LazyLogits
from framework.tasks.token_batches import with_labels


class TargetScores(NamedTuple):
    """In float32. Those for each target have the shape of the targets, and 0 where there is none."""

    log_probs: Tensor
    log_normalizers: Tensor | None  # the logsumexp of the logits, if it was asked for
    cross_entropy: Tensor  # the sum over the targets
    why_whole: str | None  # the reason that all logits were held at once, if they were
    own_loss: Tensor | None = None  # that of the model, if it was asked for
    divergences: Tensor | None = None  # from the teacher, if there was one


class Teacher(NamedTuple):
    """A model whose softmax is compared with the scored one's, at each target."""

    model: nn.Module
    temperature: float = 1.0
    is_reverse: bool = False  # KL(student, teacher)
    shared_tokens: int | None = None  # the ids that mean the same to both. A head may be padded beyond those.


class _TeacherLogits(NamedTuple):
    """With a row for each place."""

    teacher: Teacher
    logits: Formula | Tensor
    width: int
    chunk_size: int | None


def default_chunk_size(device: torch.device) -> int:
    """A CPU is fastest with chunks that stay in its cache, and a GPU with few kernels to launch."""
    return 1024 if device.type == "cpu" else 4096


def target_log_probs(
    model: nn.Module, inputs: Tensor, targets: Tensor, positions: Tensor | None = None, *, chunk_size: int | None = None
) -> Tensor:
    """Return the log-probability of each target, with gradients, and 0 where the target is -100.

    `targets[row, place]` is the token that follows `inputs[row, place]`. `positions` keep packed documents apart. The
    logits are computed for `chunk_size` tokens of the vocabulary at a time, by default 4,096, or 1,024 on the CPU.
    """
    size = chunk_size or default_chunk_size(inputs.device)
    return score_targets(model, inputs, targets, positions, chunk_size=size).log_probs


def score_targets(
    model: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    positions: Tensor | None = None,
    *,
    chunk_size: int | None,
    with_normalizers: bool = False,
    with_own_loss: bool = False,
    teacher: Teacher | None = None,
) -> TargetScores:
    """A `chunk_size` of None takes all logits at once. `with_own_loss` gives labels to a Hugging Face model."""
    head = LazyHead(model, chunk_size)
    if with_own_loss:
        return _with_own_loss(head, model, inputs, targets, positions, with_normalizers, teacher, chunk_size)
    taught = teacher and _teacher_logits(teacher, inputs, positions, chunk_size)
    with head.deferring():
        return _scores(head, logits_of(model, inputs, positions), targets, with_normalizers, taught)


def logits_of(model: nn.Module, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
    if positions is None:
        outputs = model(inputs)
    elif has_flash_attention(model):  # which finds the documents of a pack only in a batch of one row
        outputs = model(inputs.reshape(1, -1), position_ids=positions.reshape(1, -1), **_without_cache(model))
        return outputs.logits.reshape(*inputs.shape, -1)  # type: ignore[no-any-return]
    else:
        outputs = model(inputs, position_ids=positions, **_without_cache(model))
    return getattr(outputs, "logits", outputs)  # type: ignore[no-any-return]


def _without_cache(model: nn.Module) -> dict[str, bool]:
    """With a cache of keys and values, transformers does not look for the documents of a pack."""
    return {"use_cache": False} if getattr(text_config(model), "use_cache", False) else {}


def _teacher_logits(
    teacher: Teacher, inputs: Tensor, positions: Tensor | None, chunk_size: int | None
) -> _TeacherLogits:
    """Before the student's forward pass, so that the two models' activations are never held together."""
    with torch.no_grad(), LazyHead(teacher.model, chunk_size).deferring():
        logits = logits_of(teacher.model, inputs, positions).flatten(0, 1)
        found = _TeacherLogits(teacher, _formula_or_whole(logits), logits.shape[-1], chunk_size)
        del logits  # lazy ones that outlive the call would get a copy of the head
    return found


def _formula_or_whole(logits: Tensor) -> Formula | Tensor:
    if not isinstance(logits, LazyLogits):
        return logits
    return logits.formula if logits.has_chunks() else logits.computed()


def shared_width(student: int, teacher: int, shared_tokens: int | None) -> int:
    """How many columns of their logits are compared. Heads of two widths must both have room for every token."""
    if student != teacher and (shared_tokens is None or min(student, teacher) < shared_tokens):
        fix = (
            'If those heads are only padded differently, name the same "tokenizer" in both models\' entries.'
            if shared_tokens is None
            else f"Each needs one for all {shared_tokens:,} of the tokenizer."
        )
        raise UsageError(
            f"The vocabularies differ: the student has logits for {student:,} tokens, and the teacher for "
            f"{teacher:,}. {fix}"
        )
    return min(student, teacher)


def _scores_with_teacher(
    head: LazyHead, logits: Tensor, targets: Tensor, with_normalizers: bool, taught: _TeacherLogits
) -> TargetScores:
    teacher, rows, is_target = taught.teacher, logits.flatten(0, 1), targets != NO_TARGET
    why_whole, width = head.why_whole(rows), rows.shape[-1]
    shared, own, theirs = (
        shared_width(width, taught.width, teacher.shared_tokens),
        _formula_or_whole(rows),
        taught.logits,
    )
    if isinstance(own, Tensor) and isinstance(theirs, Tensor):
        each = kl_divergence(own[:, :shared], theirs[:, :shared], teacher.temperature, teacher.is_reverse, dim=-1)
        scores = _scores(head, logits, targets, with_normalizers, None)
        return scores._replace(divergences=each.view(targets.shape).where(is_target, 0))
    formulas = (
        part if isinstance(part, Formula) else Formula(torch.clone, [Operand(part, -1)]) for part in (own, theirs)
    )
    student_formula, teacher_formula = formulas
    comparison = Comparison(
        student_formula,
        teacher_formula,
        width,
        shared,
        teacher.temperature,
        teacher.is_reverse,
        taught.chunk_size or width,
    )
    results = chunked_divergence(comparison, targets.flatten())
    chosen, normalizers, divergences = (values.view(targets.shape).where(is_target, 0) for values in results)
    log_probs, wanted = chosen - normalizers, normalizers if with_normalizers else None
    return TargetScores(log_probs, wanted, -log_probs.sum(), why_whole, divergences=divergences)


def _scores(
    head: LazyHead, logits: Tensor, targets: Tensor, with_normalizers: bool, taught: _TeacherLogits | None
) -> TargetScores:
    if taught is not None:
        return _scores_with_teacher(head, logits, targets, with_normalizers, taught)
    is_target = targets != NO_TARGET
    logits = logits.flatten(0, 1)
    why_whole = head.why_whole(logits)
    if isinstance(logits, LazyLogits) and logits.has_chunks():
        chosen, normalizers = (values.view(targets.shape) for values in logits.softmax_at(targets.flatten()))
        log_probs = (chosen - normalizers).where(is_target, 0)
        return TargetScores(log_probs, normalizers.where(is_target, 0), -log_probs.sum(), why_whole)
    logits = logits.float()
    of_all = logits.log_softmax(-1)
    # The total is not made from each target's loss, so that it has the bits of torch's cross_entropy.
    each, total = (nn.functional.nll_loss(of_all, targets.flatten(), reduction=kind) for kind in ("none", "sum"))
    wanted = logits.logsumexp(-1).view(targets.shape).where(is_target, 0) if with_normalizers else None
    return TargetScores(-each.view(targets.shape), wanted, total, why_whole)


def _with_own_loss(
    head: LazyHead,
    model: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    positions: Tensor | None,
    with_normalizers: bool,
    teacher: Teacher | None,
    chunk_size: int | None,
) -> TargetScores:
    arguments, is_kept = with_labels(inputs, targets, positions, in_one_row=has_flash_attention(model))
    taught = teacher and _teacher_logits(teacher, arguments["input_ids"], arguments.get("position_ids"), chunk_size)
    with head.deferring():
        outputs = model(**arguments, **_without_cache(model))
        scores = _scores(head, outputs.logits, arguments["labels"].roll(-1, 1), with_normalizers, taught)
        scores = scores._replace(own_loss=outputs.loss)
        del outputs  # lazy logits that outlive the call would get a copy of the head

    def as_targets(values: Tensor) -> Tensor:
        rows = values if is_kept is None else values.new_zeros(is_kept.shape).masked_scatter(is_kept, values)
        return rows[:, :-1]

    normalizers = None if scores.log_normalizers is None else as_targets(scores.log_normalizers)
    divergences = None if scores.divergences is None else as_targets(scores.divergences)
    return scores._replace(log_probs=as_targets(scores.log_probs), log_normalizers=normalizers, divergences=divergences)
