"""Comparing a resumed run's first steps with the journal of the launch that saved its checkpoint.

A false alarm teaches people to ignore the check. So bits are compared only where docs/promise.md promises bits, and a
difference that a deliberate change explains is no deviation.
"""

import logging
import math
import re
import zlib
from collections.abc import Sequence

from framework.config.secrets import MASK
from framework.data.fingerprints import are_alike
from framework.errors import abridge
from framework.run_folder.journal import Journal
from framework.run_folder.json_files import Row
from framework.state.attributes import Attributes
from framework.state.deviations import Deviations

logger = logging.getLogger(__name__)

# The config keys whose change cannot show in the first step's samples, loss or rates.
_CANNOT_CHANGE = {
    "samples": re.compile(
        r"(optim|eval|ema|train(?!\.(batch_|skip_s|overfit|max_|callb))|pretrained|data\.evaluate)\b"
    ),
    "loss": re.compile(r"(optim(?!\.freeze)|eval|ema|pretrained|data\.evaluate|train\.on_nonfinite)\b"),
    "rates": re.compile(r"(ema|pretrained|data\.evaluate)\b"),
}
_MASKED = zlib.crc32(repr(MASK).encode())  # as a journal has it
_UNSAVED = "state that no checkpoint holds, such as a global or a file. Keep it in an attribute of the trainer"
_CAUSES = {
    "samples": "the data has changed, or reading it changes the dataset or makes a generator with no seed",
    "rates": "the scheduler has state that its state_dict leaves out, or the trainer sets the rate from such state",
    "loss": _UNSAVED,
    "gradient": f"changed data, an operation that is not repeatable, or {_UNSAVED}",
}


class ResumeCheck:
    """Holds each step against the journal, until the first difference or the journal's end."""

    def __init__(
        self, journal: Journal, deviations: Deviations, code_changes: Sequence[str], attributes: Attributes
    ) -> None:
        self._has_own_generators = bool(attributes.generators.named) or attributes.generators.look_again is not None
        self._journal, self._deviations, self._code_changes = journal, deviations, code_changes
        self._first = journal.header["iter"]
        self._passed: int | None = None  # the last iteration that has
        self.has_begun = self.has_ended = False

    def begin(self, now: Row) -> None:
        """`now` is what this launch would write as the journal's header."""
        then, self.has_begun = self._journal.header, True
        self._now = now
        self._changed_keys = [
            key
            for key in _differing(then["config"], now["config"])
            if _MASKED not in (then["config"].get(key), now["config"].get(key))  # a secret excuses no difference
        ]
        self._changed_conditions = _differing(then["conditions"], now["conditions"])
        self._is_exact = then["repeatable"] and now["repeatable"] and not self._changed_conditions

    def compare(self, step: Row) -> None:
        iteration, then = step["iter"], self._journal.steps.get(step["iter"])
        if iteration == self._first:
            self._compare_first(step, then)
        elif then is not None and then["loss"] != step["loss"]:
            self._value_differs("loss", "its loss", iteration, then["loss"], step["loss"])
        if not self.has_ended and then and "grad_norm" in then and then["grad_norm"] != step.get("grad_norm"):
            self._value_differs("gradient", "its gradient's norm", iteration, then["grad_norm"], step["grad_norm"])
        if not self.has_ended:
            self._passed = iteration
            if iteration + 1 not in self._journal.steps:
                self.end()

    def end(self) -> None:
        """The journal or this launch has no further step."""
        if self._passed is not None and not self.has_ended:
            steps = (
                f"iterations {self._first} to {self._passed} are"
                if self._passed > self._first
                else f"iteration {self._first} is"
            )
            self._end_with(f"passed: {steps} as before the stop, bit for bit.")

    def _compare_first(self, step: Row, then: Row | None) -> None:
        before, now, first = self._journal.header, self._now, self._first
        unchecked = self._why_loss_is_unchecked(then)
        loss, earlier = step["loss"], then["loss"] if then else None
        tolerance = 0 if self._is_exact else max(before["tolerance"], now["tolerance"])
        loss_differs = not unchecked and not _close(earlier, loss, tolerance, floor=0.1)
        rates = [name for name, old in before["rates"].items() if not _close(old, now["rates"].get(name), 1e-9)]
        if sample := self._differing_sample(arrays_only=not loss_differs):
            self._differs("samples", first, f"{sample} is not what it was")
        elif loss_differs:
            self._value_differs("loss", "its loss", first, earlier, loss)
        elif rates and not self._explanation("rates"):
            self._differs(
                "rates", first, f"its {rates[0]} is {now['rates'].get(rates[0])}, and was {before['rates'][rates[0]]}"
            )
        else:
            self._pass_first(unchecked, same_rates=not rates)

    def _pass_first(self, unchecked: str | None, same_rates: bool) -> None:
        has_samples = bool(self._journal.header["samples"].keys() & self._now["samples"].keys())
        same = f"iteration {self._first} has the same {'samples' if has_samples else 'dataset indices'}"
        same += " and rates" if same_rates else ""
        if unchecked:
            self._end_with(f"passed: {same}. The loss was not checked: {unchecked}.")
        elif not self._is_exact:
            changed = self._changed_conditions
            why = f"{abridge(changed, 4)} changed" if changed else "train.deterministic is not true"
            self._end_with(f"passed: {same}, and the same loss up to rounding ({why}).")
        elif self._changed_keys:  # later steps may rightly differ
            self._end_with(f"passed: {same}, and the same loss, bit for bit.")

    def _why_loss_is_unchecked(self, then: Row | None) -> str | None:
        if then is None:
            return "the launch before could not compute it"
        if (sizes := (self._journal.header["size"], self._now["size"]))[0] != sizes[1]:
            return "a micro-batch had {} samples, and now has {}".format(*sizes)
        return None

    def _differing_sample(self, arrays_only: bool) -> str | None:
        then, now = self._journal.header, self._now
        for place, (old, new) in enumerate(zip(then["indices"], now["indices"], strict=False)):
            if old != new:
                return f"the dataset index of its sample {place} ({new}, against {old})"
        tolerance = 1e-2 if self._code_changes or {"processor", "torch"} & set(self._changed_conditions) else 1e-4
        for place, fingerprint in then["samples"].items():
            if place in now["samples"] and not are_alike(fingerprint, now["samples"][place], tolerance, arrays_only):
                if not place.isdecimal():
                    return "its first micro-batch"
                return (
                    f"the sample at dataset index {now['indices'][int(place)]}"
                    if now["indices"]
                    else f"its sample {place}"
                )
        return None

    def _value_differs(self, kind: str, what: str, iteration: int, then: float | None, now: float | None) -> None:
        """Tidied code, or another version of a library, may well round otherwise."""
        if self._code_changes and _close(then, now, self._now["tolerance"], floor=0.1):
            changed = abridge(self._code_changes, 4)
            self._end_with(f"passed: at iteration {iteration}, {what} is the same up to rounding ({changed} changed).")
        else:
            self._differs(kind, iteration, f"{what} is {now}, and was {then}")

    def _differs(self, kind: str, iteration: int, what: str) -> None:
        if reason := self._explanation(kind):
            self._end_with(f"left open: at iteration {iteration}, {what}. That is to be expected {reason}.")
            return
        cause = f"Likely cause: {_CAUSES[kind]}."
        if kind != "samples" and (left_out := self._journal.header.get("left_out")):
            cause += f" These had changed, and were not saved: {abridge(left_out, 8)}."
        # An upgrade may correct a result, or seed a dataset's generator. It never changes the data.
        is_upgrade = "Samerun" in self._changed_conditions and (kind != "samples" or self._has_own_generators)
        if is_upgrade:
            cause = (
                f"The checkpoint is from Samerun {self._journal.header['conditions']['Samerun']}: see the changelog."
            )
        if self._code_changes:
            cause += f" These have changed too: {abridge(self._code_changes, 8)}."
        self.has_ended = True
        message = f"This is not the run that was stopped: at iteration {iteration}, {what}. {cause}"
        self._deviations.add(kind, message, iteration, stops=not is_upgrade)

    def _explanation(self, kind: str) -> str | None:
        harmless = _CANNOT_CHANGE.get(kind)
        if keys := [key for key in self._changed_keys if not (harmless and harmless.match(key))]:
            return f"after the change of {abridge(keys, 4)}"
        if kind == "loss" and "device" in self._changed_conditions:
            return "on another kind of device, which draws other random numbers"
        return None

    def _end_with(self, verdict: str) -> None:
        self.has_ended = True
        logger.info("Resume check %s", verdict)


def _differing(one: Row, other: Row) -> list[str]:
    return [key for key in one | other if one.get(key) != other.get(key)]


def _close(one: float | None, other: float | None, tolerance: float, floor: float = 0) -> bool:
    """None stands for a value that is not finite. Below `floor`, a loss may be the small difference of large terms."""
    if one is None or other is None:
        return one is other
    return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance * floor)
