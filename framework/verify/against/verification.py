"""A verdict on each stretch of a run, and on what those leave open."""

import functools
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from framework.checkpoint.reading import peek_at_checkpoint
from framework.config.overrides import parse_override
from framework.config.secrets import MASK
from framework.errors import UsageError, abridge
from framework.launching.request import LaunchRequest
from framework.state.migrations import migrate
from framework.verify.against.attempts import Attempt, attempt
from framework.verify.against.comparing import RATES, Comparison, Pair
from framework.verify.against.config_changes import ConfigChanges
from framework.verify.against.config_keys import with_renamed_keys
from framework.verify.against.explaining import describe_agreement, describe_difference, out_of_reach, way_to_reach
from framework.verify.against.record import OF_TRAINING, Record
from framework.verify.against.renaming import Names, describe_renames, find_renames, names_in, write_renamed
from framework.verify.against.stretches import FURTHEST, Stretch, choose_stretches, from_the_start
from framework.verify.checks import Verdict


class Untestable(Exception):
    """Today's code does not run, or cannot be compared on this machine."""


class Verification:
    """Each stretch is trained when its verdict is asked for."""

    def __init__(
        self, request: LaunchRequest, record: Record, checkpoints: Mapping[int, Path], steps: int, up_to_rounding: bool
    ) -> None:
        self._request, self._record, self._up_to_rounding = request, record, up_to_rounding
        self._stretches = choose_stretches(record, checkpoints, steps)
        if all(stretch.end == stretch.start for stretch in self._stretches):
            raise UsageError(
                f"The run has no step on record within {max(steps, FURTHEST):,} of its start or of a checkpoint, so "
                "there is nothing to compare. Raise --steps, or train a few steps with the run's code and --pause_at."
            )
        self._attempts: list[Attempt] = []  # that have been judged
        self._names: Names | None = None  # those that today's code saves
        self._agreed: list[Stretch] = []  # whose steps were found to be the same
        self._has_evaluated = False  # whether a metric was

    def verdicts(self) -> Iterator[Verdict]:
        for stretch in self._stretches:
            yield self._verdict(stretch)
        if not self._agreed:
            raise Untestable("No step could be compared, for the reasons above.")
        changes = self._config_changes()
        if changes.of_the_run:
            why = "The steps above do not show it, but it makes another run."
            yield Verdict("The config", "differs", (f"First difference: {abridge(changes.of_the_run, 6)}.", why))
            return
        self._check_evaluation_was_compared()
        if changes.lines:
            yield Verdict("The config", "same", ("These changes have no effect on the steps above:", *changes.lines))
        yield from out_of_reach(self._record, [*self._stretches, *self._agreed])

    def _verdict(self, stretch: Stretch) -> Verdict:
        comparison, notes = self._compare(stretch), list[str]()
        if not comparison.agrees:  # a wrong guess at new names cannot give the same values, so it does no harm
            with tempfile.TemporaryDirectory(prefix="samerun-verify-") as scratch:
                renamed, renames = self._with_new_names(comparison.today, Path(scratch))
                if renames and self._progress(second := self._compare(renamed)) > self._progress(comparison):
                    comparison, notes = second, [f"Taken to be renamed: {abridge(renames, 8)}."]
        problem = None if comparison.agrees else self._why_not_loaded(comparison.today)
        if problem is None:
            return self._judge(comparison, notes)
        why = f"Today's code cannot go on from the checkpoint at iteration {stretch.start}. {problem}"
        if longer := from_the_start(self._record, stretch):
            verdict = self._verdict(longer)
            return replace(verdict, details=(*verdict.details, why))
        return Verdict(str(stretch), "skipped", (why, *way_to_reach(self._record, stretch.end)))

    def _compare(self, stretch: Stretch) -> Comparison:
        lists = (stretch.launch.overrides, stretch.latest_overrides)
        known = stretch.with_overrides(*([text for text in texts if MASK not in text] for texts in lists))
        train = functools.partial(attempt, known, self._record, self._request)
        return Comparison(self._record, train(), self._up_to_rounding, train)

    def _progress(self, comparison: Comparison) -> tuple[bool, bool, int]:
        return comparison.agrees, self._why_not_loaded(comparison.today) is None, len(comparison.outcome.agreed)

    def _why_not_loaded(self, today: Attempt) -> str | None:
        """If so, a difference may be only that today's code keeps its state in other places."""
        if today.stretch.checkpoint is None:
            return None
        if not today.facts.has_begun:
            return re.sub(r"^[\d:]+ (\[rank \d+\] )?(error: )?", "", (today.error or "").splitlines()[-1])
        still_saved = {name for names in (self._names or {}).values() for name in names}
        lost = [name for name in today.facts.left_behind if name not in still_saved]
        return f"It has no place for {abridge(lost, 4)}." if lost else None

    def _with_new_names(self, first: Attempt, scratch: Path) -> tuple[Stretch, list[str]]:
        """For the run's --set values and its checkpoint. With what has been renamed."""
        stretch, old = first.stretch, first.stretch.launch.overrides
        new = with_renamed_keys(old, self._record.config, first.facts.as_written)
        renames = {parse_override(one)[0]: parse_override(other)[0] for one, other in zip(old, new, strict=True)}
        stretch = stretch.with_overrides(
            new, with_renamed_keys(stretch.latest_overrides, self._record.config, first.facts.as_written)
        )
        if stretch.checkpoint is not None and self._names and (saved := peek_at_checkpoint(stretch.checkpoint)):
            found = find_renames(names_in(migrate(saved)), self._names)
            (file := scratch / stretch.checkpoint.parent.name / stretch.checkpoint.name).parent.mkdir()
            with suppress(UsageError):  # it is damaged, as the first attempt has said
                if found:
                    write_renamed(stretch.checkpoint, found, file)
                    stretch, renames = replace(stretch, checkpoint=file), renames | found
        return stretch, describe_renames(renames)

    def _judge(self, comparison: Comparison, notes: list[str]) -> Verdict:
        today, outcome, stretch = comparison.today, comparison.outcome, comparison.today.stretch
        self._names = self._names or today.facts.names
        self._attempts.append(today)
        self._has_evaluated |= any(pair.name not in OF_TRAINING for pair in outcome.agreed)
        if outcome.difference is not None:
            _check_draws_alike(today, outcome.difference)
            details = [
                *describe_difference(comparison, outcome.difference, bool(self._config_changes().of_the_run)),
                *notes,
            ]
        elif today.error is not None:
            raise Untestable(self._account_of_failure(today))
        elif today.facts.reached != stretch.end:
            details = [f"First difference: the run now ends at iteration {today.facts.reached}."]
        elif not outcome.agreed:
            return Verdict(str(stretch), "skipped", ("None of the values on record can be compared with today's.",))
        else:
            if any(pair.name in OF_TRAINING for pair in outcome.agreed):
                self._agreed.append(stretch)
            return Verdict(str(stretch), "same", (*describe_agreement(comparison), *notes))
        if edited := stretch.launch.edited:
            why = f"That is to be expected: the run later went on with another {abridge(edited, 4)}."
            return Verdict(str(stretch), "skipped", (details[0], why))
        changes = self._config_changes().lines
        return Verdict(str(stretch), "differs", (*details, *(["Changed in the config:", *changes] if changes else [])))

    def _config_changes(self) -> ConfigChanges:
        return ConfigChanges.between(self._record, self._attempts, self._request.overrides)

    def _check_evaluation_was_compared(self) -> None:
        """Without this, any change to `eval_step` would pass. Metrics that all have new names are listed as such."""
        record, first = self._record, self._attempts[0]
        both = record.evaluation_at(0).keys() & first.steps.get(0, {}).keys()
        if both and not self._has_evaluated:
            later = [at for at in record.within_reach(0) if record.evaluation_at(at)]
            advice = [f"--steps {at} trains on to the next recorded evaluation." for at in later[:1]]
            why = "No evaluation could be compared: the first one had other batches in the run."
            fix = f"Give --nproc {first.stretch.launch.processes} and the run's batch sizes."
            raise Untestable(" ".join([why, fix, *advice]))

    def _account_of_failure(self, today: Attempt) -> str:
        launch = self._record.launch_of(today.stretch.start + 1) or today.stretch.launch
        secrets = {parse_override(text)[0] for text in launch.overrides if MASK in text}
        secrets -= {parse_override(text)[0] for text in self._request.overrides}
        advice = [
            f"The run had a secret, which verify does not take from its files. Give --set {key}=... again."
            for key in secrets
        ]
        return "\n".join(["Today's code does not get through the steps.", today.error or "", *advice])


def _check_draws_alike(today: Attempt, difference: Pair) -> None:
    then, now = today.stretch.launch.conditions.get("device"), today.facts.conditions.get("device")
    follows_draws = today.facts.draws and difference.iteration > today.stretch.start and difference.name not in RATES
    if follows_draws and then not in (None, now):
        raise Untestable(
            f"The run was on {then}, and this is {now}, where dropout and the like draw other numbers. Compare on "
            "that device, or with a run that was trained on this one."
        )
