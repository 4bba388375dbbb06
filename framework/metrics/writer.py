"""What training writes down as it goes: metrics.jsonl, summary.json and the log."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from framework.config.identity import params_hash
from framework.engine.run import Run
from framework.errors import abridge
from framework.metrics.averages import MetricAverager, Sums, averages_of, averages_of_logged, exact_sum
from framework.metrics.step_result import StepResult
from framework.run_folder.checkpoints import FILE_NAME
from framework.run_folder.curves import PAUSED
from framework.run_folder.deviations import deviation_kinds
from framework.run_folder.folder import RunFolder, Status
from framework.run_folder.json_files import append_row, drop_last_rows, extend_last_row, write_json
from framework.tracking.pictures import write_png
from framework.tracking.progress import ProgressDisplay, format_metrics
from framework.tracking.relay import Relay
from framework.tracking.tracker import TrackedRun, Tracker
from framework.tracking.usage import DataWait, StarvationWarning, peak_memory

logger = logging.getLogger(__name__)

_SUMMARY_PAUSE = 0.2  # seconds. Replacing the file costs more than a small model's step.


class MetricsWriter:
    """Every rank calls these methods, and rank 0 writes."""

    def __init__(self, run: Run, folder: RunFolder, trackers: Sequence[Tracker]) -> None:
        self._run, self.folder, self._writes = run, folder, run.context.is_main
        self._hash = params_hash(run.provenance.config)
        self._parameter_count = sum(parameter.numel() for parameter in run.trainer.model.parameters())
        self.display = ProgressDisplay(
            run.progress.iteration, run.progress.total_iterations, run.progress.samples, self._writes
        )
        self.data_wait, self._starvation = (
            DataWait(run.context.device),
            StarvationWarning(run.settings.data.num_workers),
        )
        if self._writes:
            drop_last_rows(folder.metrics, self._will_be_written_again)
            folder.metrics.touch()
        self._summarized = 0.0
        # These wait for the first row.
        self._logged_at_launch = averages_of_logged(run.current.logged) if self._writes else {}
        self._stop_was_requested = False
        self.write_images()
        self.summarize("running")
        name = "/".join(folder.path.parts[-2:])
        run_id = folder.read_record()["id"] if trackers else ""
        self._relay = Relay(
            trackers,
            TrackedRun(run_id, name, folder.path, run.provenance.config, self._hash, run.progress.iteration, 0),
            folder,
        )

    def _will_be_written_again(self, row: dict[str, Any]) -> bool:
        iteration, now = row.get("iter", 0), self._run.progress.iteration
        return bool(iteration > now or (iteration == now != self._run.evaluations.evaluated_at and "time/eval" in row))

    def step(self, result: StepResult) -> None:
        """The values of this step alone. An average since the last row would change with `train.log_every`."""
        run = self._run
        terms = [(name, float(term)) for micro in result.micro_batches for name, term in micro.terms.items()]
        mine = (
            terms,
            _logged_sums(result, run.current.logged if self._writes else {}),
            self.data_wait.take(),
            peak_memory(run.context.device),
        )
        by_rank = run.context.all_gather_object(mine)  # waits for every rank's step
        all_terms, logged, waits, peaks = zip(*by_rank, strict=True)
        norms = {f"grad_norm/{name}".rstrip("/"): float(norm) for name, norm in result.grad_norms.items()}
        noted, self._logged_at_launch = self._logged_at_launch | averages_of(logged), {}
        noted.pop("loss", None)
        losses = {} if run.settings.train.skips_step(result.iteration) else _losses(chain.from_iterable(all_terms))
        values = losses | noted | norms | result.rates
        values = {f"train/{name}": value for name, value in values.items()}
        if self._writes:
            self._starvation.note(max(waits), self.display.window)
        self._row(
            values, self.display.line(run.progress.iteration, run.progress.samples, values, max(waits), max(peaks))
        )

    def values_at_mark(self) -> None:
        """What was logged under `if trainer.is_due(...)`, in a step that has no row of its own."""
        logged = averages_of_logged(self._run.current.logged) if self._writes else {}
        if values := {f"train/{name}": value for name, value in logged.items() if name != "loss"}:
            self._row(values, {})

    def evaluation(self, metrics: dict[str, float], started: float, is_best: bool, paused: bool) -> None:
        run = self._run
        best = "  (best so far)" if is_best else ""
        logger.info(
            "iter %d, epoch %.4g:  %s%s", run.progress.iteration, run.progress.epoch, format_metrics(metrics), best
        )
        self._row(metrics, {"time/eval": time.perf_counter() - started} | ({PAUSED: True} if paused else {}))

    def add_logged(self) -> None:
        """What the trainer has logged since the last row joins that row."""
        values = {f"train/{name}": value for name, value in averages_of_logged(self._run.current.take_logged()).items()}
        values.pop("train/loss", None)
        if values and self._writes and self.folder.despite_renames(lambda: self.folder.metrics.stat().st_size):
            self._run.evaluations.note_values(values)
            self.folder.despite_renames(lambda: extend_last_row(self.folder.metrics, values))
            self.summarize(self._status)
        self.write_images()

    def write_images(self) -> None:
        """Each rank writes its own. Where several have one of the same name, rank 0's stays."""
        if self._run.current.images:
            folder = self.folder.train_images / self._run.progress.checkpoint_name
            for name, png in self._run.current.take_images().items():
                write_png(png, folder / f"{name}.png", replace=self._writes)

    def _row(self, values: dict[str, float], timings: dict[str, float]) -> None:
        run = self._run
        run.evaluations.note_values(values)
        if self._writes:
            position = {"iter": run.progress.iteration, "samples": run.progress.samples, "epoch": run.progress.epoch}
            self.folder.despite_renames(lambda: append_row(self.folder.metrics, position | values | timings))
        if "time/eval" in timings or time.monotonic() - self._summarized > _SUMMARY_PAUSE:
            self.summarize("running")

    def release(self) -> None:
        """Let the trackers have each iteration that will get no further row."""
        now = self._run.progress.iteration
        self._relay.send_through(now - 1 if self._run.evaluations.is_owed(now) else now)

    def summarize(self, status: Status) -> None:
        self._status = status
        if not self._writes:
            return
        run, best, self._summarized = self._run, self._run.best.evaluation, time.monotonic()
        if best is not None:
            file = f"{best['checkpoint']}/{FILE_NAME}"  # relative, so that it stays true when the folder moves
            best = best | {"checkpoint": file if (self.folder.path / file).exists() else None}
        summary = {
            "status": status,
            "iter": run.progress.iteration,
            "samples": run.progress.samples,
            "total_iters": run.progress.total_iterations,
            "params_hash": self._hash,
            "parameter_count": self._parameter_count,
            "monitor": run.best.monitor,
            "mode": run.best.monitor and run.best.mode,
            "last": run.evaluations.last_values,
            "best": best,
            "deviations": run.deviations.found,
        }
        if run.data_check.digests:
            summary["data_digests"] = run.data_check.digests
        if self._stop_was_requested:
            summary["stop_requested"] = True
        self.folder.despite_renames(lambda: write_json(self.folder.summary, summary, durable=status != "running"))

    def end(self, status: Status) -> None:
        self.display.close()
        self.summarize(status)
        self.release()
        # The other ranks wait meanwhile, and after a signal so does a scheduler that is about to kill the job.
        self._relay.close(min(60 if status == "finished" else 10, self._run.settings.distributed.timeout / 2))

    def close(self) -> None:
        """However the loop ended."""
        self.display.close()
        self._relay.close(2)

    def finish(self) -> None:
        run, best = self._run, self._run.best.evaluation
        self._stop_was_requested = not (run.is_finished or run.at_pause)
        self.end("finished" if run.is_finished else "stopped")
        if not run.is_finished:
            logger.info("Paused at iteration %d. Go on with --trainer_mode train_resume.", run.progress.iteration)
            return
        if run.best.out_of_patience:
            logger.info("%s has stopped improving, and eval.patience has run out.", run.best.monitor)
        logger.info("Finished at iteration %d. The run's files are in %s", run.progress.iteration, self.folder.path)
        if best is not None and run.best.monitor:
            is_gone = (
                run.settings.checkpoint.enabled and not (self.folder.path / best["checkpoint"] / FILE_NAME).exists()
            )
            logger.info(
                "Best %s, at iteration %d%s:  %s",
                *(run.best.monitor, best["iter"], ", whose checkpoint is no longer on disk" if is_gone else ""),
                format_metrics(best["metrics"]),
            )
        if kinds := self._writes and deviation_kinds({"deviations": run.deviations.found}):
            logger.warning(
                "This is not the run that its config describes. See deviations in summary.json: %s.",
                abridge(kinds, 8),
            )


def _losses(terms: Iterable[tuple[str, float]]) -> dict[str, float]:
    parts = defaultdict(list)
    for name, value in terms:
        parts[name].append(value)
    total = exact_sum(value for values in parts.values() for value in values)
    return {"loss": total} | {name: exact_sum(values) for name, values in parts.items() if name != "loss"}


def _logged_sums(result: StepResult, from_callbacks: dict[str, Any]) -> Sums:
    averager = MetricAverager()
    for micro in result.micro_batches:
        for name, value in micro.logged.items():
            averager.add(name, value, micro.size)
    for name, value in from_callbacks.items():
        averager.add(name, value, 1)
    return averager.on_host()
