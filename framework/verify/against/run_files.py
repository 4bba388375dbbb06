"""Putting a record together from a run's folder: its journals, metrics, launches and checkpoints. It only reads."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import yaml

from framework.checkpoint.reading import iteration_of, peek_at_checkpoint
from framework.config.overrides import merge_overrides, parse_override, show_override
from framework.config.plain import for_the_record, masked_alike
from framework.config.stages import has_stages, stage_configs
from framework.engine.evaluator import OF_THE_MACHINE
from framework.errors import UsageError
from framework.parallel.lagged_all_reduce import LAG
from framework.run_folder.curves import evaluated, is_evaluation, read_rows
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import Journal
from framework.run_folder.json_files import Row, read_json
from framework.source.record import code_versions
from framework.state.migrations import without_dropped_settings
from framework.state.stage import earlier_stages
from framework.verify.against.config_keys import (
    LENGTH_KEYS,
    changed_keys,
    decisive_keys,
    is_set_by,
    reaches_outside,
    without_stage,
)
from framework.verify.against.record import FirstBatch, Launch, Record, Values

_RATE = re.compile(r"train/lr(/|$)")


class StoredRun:
    def __init__(self, path: Path) -> None:
        self._folder = folder = RunFolder(path)
        self._run, self._summary = folder.read_record(), read_json(folder.summary)
        if not (self._run or folder.metrics.is_file()):
            raise UsageError(
                f"{path} is not a run's folder: it has no run.json. Give --against the folder that a run wrote to, or "
                "a file that --save wrote."
            )
        self.checkpoints = {iteration_of(file): file for file in folder.checkpoints()}

    def record(self) -> Record:
        launches, journals = list[Launch](), list[Journal]()
        listed = self._listed_launches()
        for number, entry in enumerate(listed):
            end = listed[number + 1]["iter"] if number + 1 < len(listed) else None
            launch, own = self._launch(entry, end, launches[-1] if launches else None)
            launches.append(launch)
            journals += own
        steps = recorded_steps(journals, read_rows(self._folder.metrics))
        return Record(
            config=decisive_keys(self._config),
            overrides=self._latest_overrides,
            launches=launches,
            stage_ends=[end["iter"] for end in self._summary.get("stages", [])],
            first_batches={journal.header["iter"]: FirstBatch(**journal.header) for journal in journals},
            steps=_before_divergence(steps) if self._summary.get("diverged") else steps,
        )

    @cached_property
    def _config(self) -> Row:
        """Of the latest launch."""
        try:
            return for_the_record(dict(yaml.safe_load(self._folder.train_config.read_bytes())))
        except FileNotFoundError:
            return self._saved_within(0, None).get("config") or {}
        except (yaml.YAMLError, TypeError, ValueError):
            raise UsageError(f"{self._folder.train_config} is damaged. Repair it, or move it away.") from None

    @cached_property
    def _latest_overrides(self) -> list[str]:
        return self._applicable(self._run.get("overrides") or [])

    @cached_property
    def _journals(self) -> dict[int, Journal]:
        """By the iterations that were done before each."""
        found = (Journal.read(self._folder.first_steps), *map(Journal.beside, self.checkpoints.values()))
        return {journal.header["iter"] - 1: journal for journal in found if journal is not None}

    def _saved_within(self, start: int, end: int | None) -> Row:
        """The content of the last checkpoint that the launch of these steps saved, if there is one."""
        saved = (file for at, file in sorted(self.checkpoints.items(), reverse=True) if _is_within(at, start, end))
        return next(filter(None, map(peek_at_checkpoint, saved)), {})

    def _listed_launches(self) -> list[Row]:
        """The first release listed none. Each of its checkpoints then stands for the steps before it."""
        if launches := self._run.get("launches"):
            return list(launches)
        ends = sorted(self.checkpoints) or [0]
        counts = [self._saved_within(end - 1, end).get("world_size", 1) for end in ends]
        return [{"iter": start, "processes": count} for start, count in zip([0, *ends], counts, strict=False)]

    def _launch(self, entry: Row, end: int | None, before: Launch | None) -> tuple[Launch, list[Journal]]:
        """With the journals that tell of its steps."""
        start, hardware = entry["iter"], entry.get("hardware", {})
        saved = self._saved_within(start, end)
        first = self._journals[0].header if start == 0 and 0 in self._journals else {}
        latest = self._latest_overrides
        known = (texts for texts in (entry.get("overrides"), saved.get("overrides")) if texts is not None)
        overrides = self._applicable(next(known, latest))
        config = saved.get("config") or first.get("values") or {}
        given_back, edited = self._later_edits(config, len(earlier_stages(saved)), {*overrides} ^ {*latest})
        versions = [version for version in code_versions(self._folder) if version["iter"] <= start]
        versions = [version for version in versions if version["folder"] == entry.get("code")] or versions
        launch = Launch(
            start=start,
            overrides=merge_overrides(overrides, given_back),
            edited=edited,
            processes=entry["processes"],
            cut_for=entry.get("cut_for") or entry["processes"],
            micro_batch_size=first.get("micro_batch_size") or saved.get("micro_batch_size"),
            device=hardware.get("device"),
            threads=hardware.get("threads"),
            packages=" ".join(map("=".join, versions[-1]["packages"].items())) if versions else "",
        )
        own = [journal for at, journal in self._journals.items() if _is_within(at + 1, start, end)]
        # That of the checkpoint where it began may be from the launch before, which had gone further.
        inherited = self._journals.get(start) if start else None
        if inherited is not None and not (before and launch.continues(before, not inherited.header["indices"])):
            own.remove(inherited)
        if own:
            header = own[-1].header
            is_sure = own[-1] is not inherited and (inherited not in own or _same_conditions(inherited, own[-1]))
            launch.conditions, launch.tolerance = header["conditions"], header["tolerance"]
            launch.repeatable = header["repeatable"] and is_sure
            launch.threads = launch.threads or header["conditions"].get("threads")
        return launch, [_up_to(journal, end) for journal in own]

    def _later_edits(self, config: Row, stage: int, other_overrides: set[str]) -> tuple[list[str], list[str]]:
        """What gives a launch its config back, after edits of the file. And the keys for which nothing can."""
        if not config:
            return [], []
        latest, set_anew = stage_configs(self._config)[stage:] or [{}], list(map(without_stage, other_overrides))
        then, now = decisive_keys(masked_alike(config, latest[0])), decisive_keys(latest[0])
        keys = [key for key in changed_keys(then, now) if not is_set_by(key, set_anew)]
        if has_stages(self._config):  # it is not known which of the stages had the value
            return [], keys
        numbers = [key for key in keys if isinstance(then.get(key), int | float) and key in now]
        return [f"{key}={then[key]!r}" for key in numbers], [key for key in keys if key not in numbers]

    def _applicable(self, overrides: Iterable[str]) -> list[str]:
        """A run that was later given stages has its length in those."""
        replaced = LENGTH_KEYS if has_stages(self._config) else ()
        keys = {text: parse_override(text)[0] for text in without_dropped_settings(overrides)}
        return [show_override(text) for text, key in keys.items() if not (reaches_outside(key) or key in replaced)]


def recorded_steps(journals: Iterable[Journal], rows: Iterable[Row]) -> dict[int, Values]:
    """From a run's journals and its metrics.jsonl."""
    steps: dict[int, Values] = {}
    for journal in journals:
        header = journal.header
        if header["iter"] == 1 and (trial := of_evaluation(header.get("evaluation", {}))):
            steps[0] = trial
        if header["evaluation_due"]:  # its steps went without an evaluation, which may have steered the run's own
            continue
        steps.setdefault(header["iter"], {}).update(_of_rates(list(header["rates"].values())))
        for iteration, step in journal.steps.items():
            values: Values = {name: step[name] for name in ("loss", "grad_norm", "movement", "buffers") if name in step}
            steps.setdefault(iteration, {}).update(_of_rates(step.get("rates", [])) | values)
    for row in rows:
        if values := of_evaluation(evaluated(row)) if is_evaluation(row) else _of_logged_step(row):
            steps.setdefault(row["iter"], {}).update(values)
    return steps


def of_evaluation(metrics: Mapping[str, Any]) -> Values:
    return {name: value for name, value in metrics.items() if not OF_THE_MACHINE.search(name.partition("/")[2])}


def _of_logged_step(row: Row) -> Values:
    """Not what the user's code logs beside the loss, which changes no result."""
    values = _of_rates([value for name, value in row.items() if _RATE.match(name)])
    if "train/loss" in row:
        values["batch_loss"] = row["train/loss"]
    if "train/grad_norm" in row:  # a journal has it in fp32, also for a model in fp64
        values["grad_norm"] = (
            row["train/grad_norm"] and torch.tensor(row["train/grad_norm"], dtype=torch.float32).item()
        )
    return values


def _of_rates(rates: Sequence[float | None]) -> Values:
    """The highest and the lowest stay the same if groups and optimizers get other names."""
    finite = sorted({rate for rate in rates if rate is not None})
    return dict(zip(("lr", "lowest_lr"), finite[-1:] + finite[:-1][:1], strict=False))


def _before_divergence(steps: dict[int, Values]) -> dict[int, Values]:
    """The same code would fail there again. A run notices a few steps late."""
    last = sorted(steps)[-LAG - 1 :]
    end = min((at for at in last if None in steps[at].values()), default=max(last, default=0))
    return {at: values for at, values in steps.items() if at < end}


def _is_within(iteration: int, start: int, end: int | None) -> bool:
    return start < iteration and (end is None or iteration <= end)


def _up_to(journal: Journal, end: int | None) -> Journal:
    """The next launch took the later steps again."""
    return Journal(journal.header, {at: step for at, step in journal.steps.items() if end is None or at <= end})


def _same_conditions(journal: Journal, other: Journal) -> bool:
    return all(journal.header[key] == other.header[key] for key in ("conditions", "repeatable"))
