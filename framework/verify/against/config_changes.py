"""What has changed between the config that a run ended with and today's, and which of that makes another run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from framework.config.secrets import MASK
from framework.verify.against.attempts import Attempt
from framework.verify.against.config_keys import changed_keys, is_set_by, renamed_keys
from framework.verify.against.own_settings import Entry, Parameters, Renamable, Spelling, stages_of
from framework.verify.against.record import OF_TRAINING, Record, Values

_MOST_LINES = 8
_OWN = re.compile(
    r"(train\.stages\.\d+\.)?(optim|ema|seed|iters|epochs|tokens|train\.(iters|epochs|tokens|batch_\w+))\b"
)
_UNSET: Any = object()


class ConfigChanges(NamedTuple):
    """Each like "optim.lr: 0.1 -> 0.01"."""

    lines: list[str]  # to print below a heading
    of_the_run: list[str]  # those that make another run, whatever the steps show

    @classmethod
    def between(cls, record: Record, attempts: Sequence[Attempt], given: Sequence[str]) -> "ConfigChanges":
        """`given` are the command's own --set values."""
        read = [today.facts.latest_config for today in attempts if today.facts.latest_config]
        if not (record.config and read):
            return cls([], [])
        then, now = record.config, read[-1]
        keys = changed_keys(then, now)
        lines = [f"  {_change(key, then.get(key, _UNSET), now.get(key, _UNSET))}" for key in keys]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
        found = [*_of_own_settings(record, now, attempts), *_hidden_from_steps(record, now, given)] if keys else []
        return cls(lines, found)


def _hidden_from_steps(record: Record, now: Mapping[str, Any], given: Sequence[str]) -> Iterator[str]:
    """The user's keys for which the steps had a value that the run later replaced, so that today's went untried."""
    then, stored = record.config, [text for launch in record.launches for text in launch.overrides]
    renamed = renamed_keys(then, now)
    for key in changed_keys(then, now):
        if is_set_by(key, stored) and not (is_set_by(key, given) or is_set_by(key, record.latest_overrides)):
            before, after = then.get(key, _UNSET), now.get(key, now.get(renamed.get(key, key), _UNSET))
            if before != after and not _OWN.match(key):
                yield _change(key, before, after)


def _of_own_settings(record: Record, config: Mapping[str, Any], attempts: Sequence[Attempt]) -> Iterator[str]:
    """What is not known of today's config is taken to be as it was."""
    config = {key: record.config.get(key, MASK) if value == MASK else value for key, value in config.items()}
    config = {key: value for key, value in config.items() if value != MASK or key in record.config}
    samples_in = {stage: units for today in attempts for stage, units in today.facts.samples_in.items()}
    selected = {pattern: numbers for today in attempts for pattern, numbers in today.facts.selected.items()}
    before, after = _metrics(record.steps), {name for today in attempts for name in _metrics(today.steps)}
    spelling = Spelling(samples_in, selected, before | after, before ^ after)
    then, now = stages_of(record.config, spelling), stages_of(config, spelling)
    if len(then) != len(now):
        yield _change("the number of stages", len(then), len(now))
    by_stage = [list(_differences(*pair, "")) for pair in zip(then, now, strict=False)]
    for number, changes in enumerate(by_stage):
        for change in changes:
            if not any(change in earlier for earlier in by_stage[:number]):
                yield change if all(change in other for other in by_stage) else f"{change} in stage {number}"


def _metrics(steps: Mapping[int, Values]) -> set[str]:
    return {name for values in steps.values() for name in values if name not in OF_TRAINING}


def _differences(then: Any, now: Any, key: str) -> Iterator[str]:
    if isinstance(then, Entry) and isinstance(now, Entry):
        if then.kind != now.kind:
            yield _change(key, then, now)
        else:
            yield from _differences(then.options, now.options, key)
    elif isinstance(then, dict) and isinstance(now, dict):
        gone, new = [name for name in then if name not in now], [name for name in now if name not in then]
        if isinstance(then, Renamable) and len(gone) == len(new):
            now = {dict(zip(new, gone, strict=True)).get(name, name): value for name, value in now.items()}
        for name in {**then, **now}:
            yield from _differences(then.get(name, _UNSET), now.get(name, _UNSET), f"{key}.{name}".strip("."))
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for number, pair in enumerate(zip(then, now, strict=True)):
            yield from _differences(*pair, f"{key}.{number}")
    elif not _is_same(then, now):
        yield _change(key, then, now)


def _is_same(then: Any, now: Any) -> bool:
    if isinstance(then, Parameters) and isinstance(now, Parameters):
        return then.may_be(now)
    return MASK in (then, now) or bool(then == now)


def _change(key: str, then: Any, now: Any) -> str:
    return f"{key}: {' -> '.join('unset' if value is _UNSET else repr(value) for value in (then, now))}"
