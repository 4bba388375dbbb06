"""Metrics over a whole set, such as mAP or AUROC: torchmetrics objects and detectron2's evaluators."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from framework.distributed.context import ProcessContext
from framework.errors import UsageError


def reset(evaluators: Mapping[str, Any], context: ProcessContext) -> None:
    for name, evaluator in evaluators.items():
        if not hasattr(evaluator, "reset") or not (hasattr(evaluator, "compute") or hasattr(evaluator, "evaluate")):
            raise UsageError(
                f"The evaluator {name!r} is a {type(evaluator).__name__}. It needs reset(), and either compute() as "
                "in torchmetrics or evaluate() as in detectron2."
            )
        if isinstance(evaluator, nn.Module):
            evaluator.to(context.device)
        evaluator.reset()


def results(evaluators: Mapping[str, Any], had_batch: bool, context: ProcessContext) -> dict[str, float]:
    """A collective. Each evaluator gathers what the ranks have fed it in its own way."""
    if not evaluators:
        return {}
    fed = tuple(
        rank for rank, had in enumerate(context.all_gather_object(had_batch)) if had
    )  # waits for every last batch
    values: dict[str, float] = {}
    for name, evaluator in evaluators.items():
        result = _compute(evaluator, fed, context) if hasattr(evaluator, "compute") else evaluator.evaluate()
        values |= _flatten(name, result)
    return next(
        (theirs for theirs in context.all_gather_object(values) if theirs), {}
    )  # waits for the rank that has the result


def _compute(metric: Any, fed: tuple[int, ...], context: ProcessContext) -> Any:
    """Among the ranks that had a batch: torchmetrics cannot gather from one whose state has no shape yet."""
    if isinstance(metric, nn.Module):
        group = _group_of(fed, context) if len(fed) < context.world_size else None
        if context.rank not in fed:
            return None
        for part in metric.modules():
            if hasattr(part, "process_group"):
                vars(part)["process_group"] = group
    return metric.compute()


@functools.cache
def _group_of(ranks: tuple[int, ...], context: ProcessContext) -> Any:
    return context.new_group(list(ranks))


def _flatten(name: str, result: Any) -> Iterator[tuple[str, float]]:
    """A dict's keys and a vector's indices extend the name."""
    if isinstance(result, Mapping):
        for key, value in result.items():
            yield from _flatten(f"{name}/{key}" if name else str(key), value)
    elif isinstance(result, list | tuple) or getattr(result, "ndim", 0) > 0:
        if isinstance(result, torch.Tensor) and result.numel() > 10_000:
            raise UsageError(f"The evaluator {name!r} gives {result.numel()} numbers. Write those to self.eval_dir.")
        for index, value in enumerate(result):
            yield from _flatten(f"{name}/{index}", value)
    elif result is not None:
        yield name, float(result)
