"""What training writes down as it goes: metrics.jsonl, the pictures and texts, the log, and the trackers' copies."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from framework.config.settings import Settings
from framework.distributed.context import ProcessContext
from framework.metrics.averages import MetricAverager, Sums, averages_of, averages_of_logged, exact_sum
from framework.metrics.step_result import StepResult
from framework.metrics.summary import Summary
from framework.metrics.texts import append_texts, drop_later_texts, first_of_each, to_send
from framework.run_folder.curves import PAUSED, SKIPPED
from framework.run_folder.folder import RunFolder, Status
from framework.run_folder.json_files import append_row, drop_last_rows, extend_last_row
from framework.state.current import Text
from framework.state.run_state import RunState
from framework.tracking.flops import Utilisation
from framework.tracking.pictures import write_png
from framework.tracking.progress import ProgressDisplay, format_metrics
from framework.tracking.relay import Relay
from framework.tracking.tracker import TrackedRun
from framework.tracking.usage import DataWait, StarvationWarning, peak_memory

logger = logging.getLogger(__name__)


class MetricsWriter:
    """Every rank calls these methods, and rank 0 writes."""

    def __init__(
        self,
        state: RunState,
        summary: Summary,
        folder: RunFolder,
        relay: Relay,
        settings: Settings,
        context: ProcessContext,
    ) -> None:
        self._progress = progress = state.progress
        self._evaluations, self._current = state.evaluations, state.current
        self.summary, self._folder, self._context, self._writes = summary, folder, context, context.is_main
        self._timeout = settings.distributed.timeout
        self.display = ProgressDisplay(progress.iteration, state.run_length, progress.samples, self._writes)
        self._tokens, self._counted = state.tokens, (state.tokens.total(progress.samples), progress.samples)
        self._utilisation = Utilisation(state.weights.model, settings.train, context.device, context.world_size)
        self.data_wait, self._starvation = DataWait(context.device), StarvationWarning(settings.data.num_workers)
        if self._writes:
            drop_last_rows(folder.metrics, self._will_be_written_again)
            folder.metrics.touch()
            drop_later_texts(folder.train_images, progress.iteration)
        self._logged_at_launch = averages_of_logged(self._current.logged) if self._writes else {}  # for the first row
        self.write_images()
        self._write_texts_of_rank_zero()
        summary.write()
        name, run_id = "/".join(folder.path.parts[-2:]), folder.read_record()["id"] if relay.trackers else ""
        tracked = TrackedRun(
            run_id, name, folder.path, state.provenance.whole_config, summary.params_hash, progress.iteration, 0
        )
        self._relay = relay
        relay.start(tracked, folder)

    def _will_be_written_again(self, row: dict[str, Any]) -> bool:
        iteration, now = row.get("iter", 0), self._progress.iteration
        return bool(iteration > now or (iteration == now != self._evaluations.evaluated_at and "time/eval" in row))

    def step(self, result: StepResult) -> None:
        """The values of this step alone. An average since the last row would change with `train.log_every`."""
        mine = (
            [(micro.backward, name, float(term)) for micro in result.losses for name, term in micro.terms.items()],
            _logged_sums(result, self._current.logged if self._writes else {}),
            _logged_by_step(result, self._current.logged),
            self.data_wait.take(),
            peak_memory(self._context.device),
            to_send(self._current.texts),
        )
        shares = self._context.gather_shares(mine)  # waits for every rank's step
        terms, logged, by_step, waits, peaks, texts = zip(*shares, strict=True)
        self._write_texts(texts)
        norms = {f"grad_norm/{name}".rstrip("/"): float(norm) for name, norm in result.grad_norms.items()}
        noted, self._logged_at_launch = self._logged_at_launch | averages_of(logged) | _pooled(by_step), {}
        noted.pop("loss", None)
        values = _mean_losses(chain.from_iterable(terms), result.backwards) | noted | norms | result.rates
        values = {f"train/{name}": value for name, value in values.items()} | ({SKIPPED: 1} if result.spike else {})
        if self._writes:
            self._starvation.note(max(waits), self.display.window)
        progress = self._progress
        count, speed = self._of_tokens()
        timings = self.display.line(progress.iteration, progress.samples, values, max(waits), max(peaks), speed)
        self._row(count | values, timings)

    def _of_tokens(self) -> tuple[dict[str, float], dict[str, float]]:
        """Their count, and the speed since the last row. A collective."""
        before, earlier_samples = self._counted
        tokens, samples = self._counted = self._tokens.total(self._progress.samples), self._progress.samples
        if tokens is None or before is None:
            return {}, {}
        speed = {"time/tokens_per_second": (per_second := (tokens - before) / self.display.window)}
        if mfu := self._utilisation.at(per_second, (tokens - before) / (samples - earlier_samples)):
            speed["time/mfu"] = mfu
        return {"train/tokens": tokens}, speed

    def values_that_are_due(self) -> None:
        """What was logged under `if trainer.is_due(...)`, in a step that has no row of its own."""
        self._write_texts_of_rank_zero()
        logged = averages_of_logged(self._current.logged) if self._writes else {}
        if values := {f"train/{name}": value for name, value in logged.items() if name != "loss"}:
            self._row(values, {})

    def evaluation(self, metrics: dict[str, float], started: float, is_best: bool, paused: bool) -> None:
        progress, best = self._progress, "  (best so far)" if is_best else ""
        epoch = f", epoch {progress.epoch:.4g}" if progress.epoch else ""  # not every run has epochs
        logger.info("iter %d%s:  %s%s", progress.iteration, epoch, format_metrics(metrics), best)
        self._row(metrics, {"time/eval": time.perf_counter() - started} | ({PAUSED: True} if paused else {}))
        self.summary.write()

    def add_logged(self) -> None:
        """What the trainer has logged since the last row joins that row."""
        folder = self._folder
        self._write_texts_of_rank_zero()
        values = {f"train/{name}": value for name, value in averages_of_logged(self._current.take_logged()).items()}
        values.pop("train/loss", None)
        if values and self._writes and folder.despite_renames(lambda: folder.metrics.stat().st_size):
            self._evaluations.last_values |= values
            folder.despite_renames(lambda: extend_last_row(folder.metrics, values))
            self.summary.write()
        self.write_images()

    def write_images(self) -> None:
        """Each rank writes its own. Where several have one of the same name, rank 0's stays."""
        if self._current.images:
            folder = self._folder.train_images / self._progress.checkpoint_name
            for name, png in self._current.take_images().items():
                write_png(png, folder / f"{name}.png", replace=self._writes)

    def _write_texts_of_rank_zero(self) -> None:
        """Where the ranks do not meet. Which later micro-batches it has depends on the process count."""
        self._write_texts([{name: text for name, text in to_send(self._current.texts).items() if text.batch <= 0}])

    def _write_texts(self, by_rank: Iterable[dict[str, Text]]) -> None:
        folder = self._folder
        if self._writes and (tables := first_of_each(by_rank)):
            folder.despite_renames(lambda: append_texts(folder.train_images, tables, self._progress))

    def _row(self, values: dict[str, float], timings: dict[str, float]) -> None:
        progress, folder = self._progress, self._folder
        self._evaluations.last_values |= values
        if self._writes:
            position = {"iter": progress.iteration, "samples": progress.samples, "epoch": progress.epoch}
            folder.despite_renames(lambda: append_row(folder.metrics, position | values | timings))
        self.summary.write_now_and_then()

    def release(self) -> None:
        """Let the trackers have each iteration that will get no further row."""
        now = self._progress.iteration
        self._relay.send_through(now - 1 if self._evaluations.is_owed(now) else now)

    def end_stage(self) -> None:
        self.display.close()
        self.summary.write()
        self.release()

    def end(self, status: Status) -> None:
        self.display.close()
        self.summary.write(status)
        self.release()
        # The other ranks wait meanwhile, and after a signal so does a scheduler that is about to kill the job.
        self._relay.close(min(60 if status == "finished" else 10, self._timeout / 2))

    def close(self) -> None:
        """However the loop ended."""
        self.display.close()


def _mean_losses(terms: Iterable[tuple[int, str, float]], backwards: Sequence[str]) -> dict[str, float]:
    """Each optimizer's mean over its backward passes, added up. A named term counts only the passes that have it."""
    shares, by_name = [], defaultdict[str, list[tuple[int, float]]](list)
    for backward, name, value in terms:
        shares.append(value / backwards.count(backwards[backward]))
        by_name[name].append((backward, value))
    means = {"loss": exact_sum(shares)} if backwards else {}
    for name, values in by_name.items():
        optimizers = [backwards[backward] for backward in {backward for backward, _ in values}]
        means.setdefault(name, exact_sum(value / optimizers.count(backwards[backward]) for backward, value in values))
    return means


def _logged_by_step(result: StepResult, logged: dict[str, Any]) -> tuple[dict[str, float], Sums]:
    """This rank's values, and the same weighted by its samples. `after_step` may have logged a name again."""
    own = {name: value for name, value in result.logged_by_step.items() if result.samples and logged.get(name) is value}
    averager = MetricAverager()
    for name, value in own.items():
        averager.add(name, value, result.samples)
    return averages_of_logged(own), averager.on_host()


def _pooled(by_rank: Sequence[tuple[dict[str, float], Sums]]) -> dict[str, float]:
    """Where the ranks have logged different values, each has looked at its own micro-batches."""
    means, of_rank_zero = averages_of(sums for _, sums in by_rank), by_rank[0][0]
    differing = {name for own, _ in by_rank for name, value in own.items() if value != of_rank_zero.get(name)}
    return {name: mean for name, mean in means.items() if name in differing}


def _logged_sums(result: StepResult, outside_batches: dict[str, Any]) -> Sums:
    averager = MetricAverager()
    for size, logged in (*result.logged, (1, outside_batches)):
        for name, value in logged.items():
            averager.add(name, value, size)
    # A mean over nothing, such as the loss of a source with no target in this step, is left out of the row.
    return {key: pairs for key, pairs in averager.on_host().items() if set(pairs) != {(0, 0)}}
