"""What a replay has found, and saying it."""

import math
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml

from framework.config.files import loaded_project
from framework.config.identity import deciding_keys
from framework.config.plain import describe_changes, for_the_record, masked_alike
from framework.config.settings import TrainSettings
from framework.errors import UsageError, abridge
from framework.replay.history import History, Leg
from framework.replay.samples import Sample
from framework.replay.watching import StepWatch
from framework.run_folder.texts import Table
from framework.source.record import edited_since
from framework.tracking.banner import describe_hardware
from framework.tracking.pictures import write_png
from framework.tracking.texts import excerpt

_LONGEST_TEXT = 400


class Findings:
    # Of the step itself:
    loss: float
    size: int
    has_indices: bool
    settings: TrainSettings
    watch: StepWatch

    def __init__(self, history: History) -> None:
        self._history, self._doubts, self._tolerance = history, list[str](), 0.0
        self.losses: dict[int, float | None] = {}  # of the steps on the way too
        self.samples: list[Sample] = []
        self.shown: list[tuple[Sample, str]] = []  # the worst, with their files and texts
        self.why_no_samples: str | None = None
        self.texts: dict[str, Table] = {}  # what the step has given to `log_text`

    def doubt(self, reason: str) -> None:
        """Something that could make this another step than the run's."""
        self._doubts += [reason] * (reason not in self._doubts)

    def note_leg(self, leg: Leg, configs: dict[str, Any]) -> None:
        folder, project = self._history.folder, loaded_project()
        if leg.is_latest and folder.train_config.exists():
            now = for_the_record(configs)
            then = masked_alike(yaml.safe_load(folder.train_config.read_bytes()), now)
            if changes := describe_changes(deciding_keys(then), deciding_keys(now)):
                self.doubt(f"The config is not the run's: {abridge(changes, 4)}.")
        if project and (files := edited_since(folder, project)):
            self.doubt(f"Code has changed since the run: {abridge(files, 6)}. The run's own is in {folder.code}.")

    def note_trainer(self, leg: Leg, settings: TrainSettings, device: torch.device, tolerance: float) -> None:
        self._tolerance, here = tolerance, describe_hardware(device)
        if leg.hardware.get("device", here["device"]) != here["device"]:
            self.doubt(
                f"The run was on {leg.hardware['device']}, where dropout draws other masks and sums round otherwise."
            )
        if settings.compile is not None:
            self.doubt("The step itself is taken uncompiled, to look into it, and dropout then draws other masks.")

    def lines(self, top: int, pictures: Path) -> Iterator[str]:
        history = self._history
        origin = history.checkpoint.parent.name if history.checkpoint else "the start"
        yield f"Iteration {history.iteration}, replayed from {origin}."
        yield from self._of_loss()
        if self.settings.skips_step(history.iteration):
            return
        if not self._is_finite:
            yield ""
            yield f"First value that is not finite: {self.watch.first_in_forward or 'none in the forward pass'}."
            if self.watch.first_in_backward and math.isfinite(self.loss):
                yield f"First gradient that is not finite: from {self.watch.first_in_backward}."
        yield from self._of_texts(top)
        yield from ("", *self._of_samples(pictures), "", *self._of_gradient(top), "", *self._ways_on())

    @property
    def _is_finite(self) -> bool:
        return math.isfinite(self.loss + sum(self.watch.squared_norms.values()))

    def _of_loss(self) -> Iterator[str]:
        """It is held against the log at the step itself, or else at the nearest step that was logged."""
        iteration, logged = self._history.iteration, self._history.losses
        losses = {iteration: self.loss if math.isfinite(self.loss) else None} | self.losses
        nearest = min(losses.keys() & logged.keys(), key=lambda step: abs(step - iteration), default=None)
        own = (
            "train.skip_steps leaves it out" if self.settings.skips_step(iteration) else f"Its loss is {self.loss:.8g}"
        )
        if nearest is None:
            yield f"{own}. The run logged neither this step nor one near it, so there is nothing to compare."
            yield from (f"  {reason}" for reason in self._doubts)
            return
        where = (
            f"{own}:" if nearest == iteration else f"{own}. That was not logged. At iteration {nearest}, the loss is"
        )
        ours, theirs = losses[nearest], logged[nearest]
        if ours == theirs:
            yield f"{where} the logged one{'' if ours is None else ', to the last bit'}."
        elif ours is not None and theirs is not None and math.isclose(ours, theirs, rel_tol=self._tolerance):
            yield f"{where} the logged one, to rounding ({theirs:.8g})."
        else:
            yield f"{where} NOT the logged one, which is {'not finite' if theirs is None else f'{theirs:.8g}'}."
            unknown = "Rounding may have grown over the steps, or the code keeps state. `samerun verify` tells which."
            yield from (f"  {reason}" for reason in self._doubts or [unknown])

    def _of_texts(self, top: int) -> Iterator[str]:
        for name, table in self.texts.items():
            yield ""
            yield f"It logs the text {name!r}" + (
                f". The first {top} of {len(table)} rows:" if len(table) > top else ":"
            )
            for row in excerpt(table, top, _LONGEST_TEXT):
                cells = (
                    f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value!r}"
                    for key, value in row.items()
                )
                yield "  " + "  ".join(cells)

    def _of_samples(self, pictures: Path) -> Iterator[str]:
        if not self.samples:
            yield f"Its samples cannot be computed one by one ({self.why_no_samples}). --save gives the batch."
            return
        median = self.samples[len(self.samples) // 2].loss
        yield f"Its {self.size} samples, each alone and worst first. The median loss is {median:.4g}."
        yield f"{'index' if self.has_indices else 'position':>10}  {'loss':>10}"
        for sample, about in self.shown:
            about = (
                about
                if len(about) <= _LONGEST_TEXT
                else f"{about[: _LONGEST_TEXT // 2]} ... {about[-_LONGEST_TEXT // 2 :]}"
            )
            yield f"{sample.number:>10}  {sample.loss:>10.4g}  {about}  {_drawn(sample, pictures)}".rstrip()
        if rest := self.samples[len(self.shown) :]:
            others = "then " + abridge((sample.number for sample in rest), 256)
            yield from textwrap.wrap(others, 100, initial_indent="  ", subsequent_indent="  ")

    def _of_gradient(self, top: int) -> Iterator[str]:
        norms = self.watch.largest_norms()
        total = math.sqrt(sum(self.watch.squared_norms.values()))
        shown = f"The {top} largest of {len(norms)} modules" if len(norms) > top else "By module"
        yield f"The gradient's norm is {total:.6g}, before clipping. {shown}:"
        yield from (f"{norm:>10.4g}  {name}" for name, norm in norms[:top])

    def _ways_on(self) -> Iterator[str]:
        history, settings = self._history, self.settings
        if self.samples and self.has_indices:
            worst = [s.number for s in self.samples if not math.isfinite(s.loss)] or [self.samples[0].number]
            if len(worst) < len(self.samples):
                skipped = settings.skip_samples | dict.fromkeys(worst, history.iteration)
                yield f"To go on without sample {abridge(worst, 8)}:"
                yield f"  {history.command_to_go_on(f'train.skip_samples={skipped}')}"
        steps = [steps[0] if len(steps) == 1 else [steps[0], steps[-1]] for steps in settings.skip_steps]
        yield "To go on without this step:"
        yield f"  {history.command_to_go_on(f'train.skip_steps={[*steps, history.iteration]}')}"


def _drawn(sample: Sample, folder: Path) -> str:
    if (png := sample.picture()) is None:
        return ""
    try:
        write_png(png, file := folder / f"{sample.number}.png", replace=True)
    except OSError as error:
        raise UsageError(f"Cannot write pictures to {folder}: {error.strerror}. Choose another --output.") from None
    return str(file)
