"""The user's reward functions, called as TRL calls them: with lists, and with the row's other columns by name."""

import asyncio
import copy
import functools
import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from framework.data.datasets.prompts import PROMPT_IDS
from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError, abridge
from framework.registry import argument_names, build_function, parse_entry

logger = logging.getLogger(__name__)


class Group(NamedTuple):
    """The answers to one prompt."""

    row: Mapping[str, Any]
    origin: str  # such as "train.jsonl:12"
    texts: list[str]
    ids: list[list[int]]


class Scores(NamedTuple):
    """Each has a row for each prompt, and a column for each answer. NaN stands for a function's None."""

    total: Tensor
    by_function: dict[str, Tensor]


class Rewards:
    """Each call has the answers to one prompt, so no function can depend on how a step is cut into micro-batches."""

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], weights: Sequence[float] | Mapping[str, float] | None
    ) -> None:
        self.functions = functions
        self.weights = _weights_by_name(weights, list(self.functions))

    def score(self, groups: Sequence[Group], extras: Callable[[int], Mapping[str, Any]]) -> Scores:
        """`extras` gives further arguments for the group with a number."""
        results = {
            (name, number): self._begin(name, group, extras(number))
            for name in self.functions
            for number, group in enumerate(groups)
        }
        by_function = {}
        for name in self.functions:
            rows = [_finish(results[name, number], name, group) for number, group in enumerate(groups)]
            by_function[name] = torch.tensor(rows, dtype=torch.float64)
        weighted = torch.stack([self.weights[name] * values for name, values in by_function.items()])
        is_scored = ~weighted.isnan().all(0)
        for group, scored in zip(groups, is_scored.tolist(), strict=True):
            _check_is_scored(group, scored)
        return Scores(weighted.nansum(0).where(is_scored, math.nan), by_function)

    def _begin(self, name: str, group: Group, extras: Mapping[str, Any]) -> Callable[[], Any]:
        """Returns what waits for the result. So the async functions of a micro-batch all run at once."""
        function, arguments = self.functions[name], {**_arguments(group), **extras}
        if (wanted := argument_names(function)) is not None:
            arguments = {key: value for key, value in arguments.items() if key in wanted}
        for key in getattr(function, "keywords", {}).keys() & arguments.keys():
            raise UsageError(f"grpo.rewards.{name}.{key} is also a column of {group.origin}. Rename one of the two.")
        note_background_progress()
        with _blamed_on(name, group):
            result = function(**arguments)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, _event_loop()).result
        return lambda: result


def _arguments(group: Group) -> dict[str, Any]:
    """Each function gets copies, which it may change."""
    count, prompt = len(group.texts), group.row.get("prompt")
    columns = {key: value for key, value in group.row.items() if key not in ("prompt", PROMPT_IDS)}
    are_messages = isinstance(prompt, list)
    own = {
        "prompts": [copy.deepcopy(prompt) for _ in range(count)],
        "completions": [[{"role": "assistant", "content": text}] if are_messages else text for text in group.texts],
        "completion_ids": list(map(list, group.ids)),
    }
    for key in columns.keys() & own.keys():
        raise UsageError(
            f"{group.origin} has a column {key!r}, and a reward gets the model's under that name. Rename it."
        )
    return {key: [copy.deepcopy(value) for _ in range(count)] for key, value in columns.items()} | own


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, because a client's connections belong to the loop that opened them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop


@contextmanager
def _blamed_on(name: str, group: Group) -> Iterator[None]:
    """The traceback is kept, for it leads into the user's code."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"The reward {name!r} failed on {group.origin}, which has the columns "
            f"{abridge((key for key in group.row if key != PROMPT_IDS), 12)}: {error!r}. The answers were "
            f"{abridge((repr(text[:200]) for text in group.texts), 8)}."
        ) from error


def _finish(wait: Callable[[], Any], name: str, group: Group) -> list[float]:
    with _blamed_on(name, group):
        result = wait()
    values = result.tolist() if hasattr(result, "tolist") else result

    def refuse(what: str) -> NoReturn:
        raise UsageError(
            f"The reward {name!r} gave {what} of {group.origin}. Return a list with a finite number for each "
            "completion, or with None where the function does not apply."
        )

    if not isinstance(values, list | tuple) or len(values) != len(group.texts):
        refuse(f"{str(result)[:100]} for the {len(group.texts)} answers")
    for value, text in zip(values, group.texts, strict=True):
        if value is not None and not (hasattr(type(value), "__float__") and math.isfinite(value)):
            refuse(f"{value!r} for the answer {text[:200]!r}")
    return [math.nan if value is None else float(value) for value in values]


def _check_is_scored(group: Group, is_scored: list[bool]) -> None:
    """A row may be one that no function can judge. But None for some answers only is a forgotten `return 0.0`."""
    if not any(is_scored):
        _warn_of_unscored(group.origin)
    elif not all(is_scored):
        raise UsageError(
            f"Every reward gave None for the answer {group.texts[is_scored.index(False)][:200]!r} of {group.origin}, "
            "while other answers to that prompt have a score. So it would count as neither better nor worse. Return a "
            "number for it, such as 0.0."
        )


@functools.cache
def _warn_of_unscored(origin: str) -> None:
    logger.warning("Every reward gave None for all answers of %s, so the row teaches nothing.", origin)


def build_rewards(specs: Any) -> dict[str, Callable[..., Any]]:
    return {name: _build(spec, f"grpo.rewards.{name}") for name, spec in _by_name(specs).items()}


def _by_name(specs: Any) -> dict[str, Any]:
    """From one entry, a list of entries, or a dict of them by name."""
    if isinstance(specs, Mapping) and "name" not in specs:
        named = {str(name): spec for name, spec in specs.items()}
    else:
        named = {}
        for number, spec in enumerate(specs if isinstance(specs, list | tuple) else [specs]):
            function, _ = _parse(spec, f"grpo.rewards.{number}")
            function = function.func if isinstance(function, functools.partial) else function
            name = getattr(function, "__name__", type(function).__name__).strip("<>")
            named[f"{name}_{number}" if name in named else name] = spec
    if not named:
        raise UsageError("grpo.rewards is empty. Give it a function that scores the answers.")
    return named


def _parse(spec: Any, where: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    if isinstance(spec, nn.Module) or (isinstance(spec, str) and "/" in spec):
        raise UsageError(f"{where} is a model. Give a class that loads it, and whose __call__ scores the completions.")
    return parse_entry(spec, where, known={})


def _build(spec: Any, where: str) -> Callable[..., Any]:
    function, options = _parse(spec, where)
    if isinstance(function, type):
        return build_function(spec, where, 0, known={})
    return functools.partial(function, **options) if options else function


def _weights_by_name(weights: Sequence[float] | Mapping[str, float] | None, names: list[str]) -> dict[str, float]:
    given = weights if isinstance(weights, Mapping) else dict(zip(names, weights or (), strict=False))
    is_whole = isinstance(weights, Mapping | None) or len(weights) == len(names)
    if not (is_whole and given.keys() <= set(names)):
        raise UsageError(
            f"grpo.reward_weights should be a list with a number for each of {abridge(names, 8)}, or a dict by those "
            f"names, not {weights!r}."
        )
    return dict.fromkeys(names, 1.0) | dict(given)
