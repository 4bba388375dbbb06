"""What training writes down as it goes: metrics.jsonl, summary.json and the log."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from framework.config.identity import params_hash
from framework.distributed.collectives import gather_objects
from framework.distributed.context import world
from framework.engine.outcome import Outcome
from framework.engine.state import RunState
from framework.engine.tally import Sums, Tally, averages_of, averages_of_notes, exact_sum
from framework.errors import abridge
from framework.run_folder.checkpoints import FILE_NAME
from framework.run_folder.curves import PAUSED
from framework.run_folder.deviations import deviation_kinds
from framework.run_folder.folder import RunFolder, Status
from framework.run_folder.json_files import append_row, drop_last_rows, extend_last_row, write_json
from framework.tracking.progress import ProgressDisplay, format_metrics
from framework.tracking.relay import Relay
from framework.tracking.tracker import TrackedRun, Tracker
from framework.tracking.usage import DataWait, StarvationWarning, peak_memory

logger = logging.getLogger(__name__)

_SUMMARY_PAUSE = 0.2  # seconds. Replacing the file costs more than a small model's step.


class Records:
    """Every rank calls these methods, and rank 0 writes."""

    def __init__(self, state: RunState, folder: RunFolder, trackers: Sequence[Tracker]) -> None:
        self._state, self.folder, self._writes = state, folder, world().rank == 0
        self._hash = params_hash(state.config)
        self._parameter_count = sum(parameter.numel() for parameter in state.task.model.parameters())
        self.display = ProgressDisplay(state.num_iterations, state.total_iterations, state.num_samples, self._writes)
        self.data_wait, self._starvation = DataWait(world().device), StarvationWarning(state.settings.data.num_workers)
        if self._writes:
            drop_last_rows(folder.metrics, self._will_be_written_again)
            folder.metrics.touch()
        self._summarized = 0.0
        self._logged_at_launch = averages_of_notes(state.notes) if self._writes else {}  # waits for the first row
        self.summarize("running")
        name = "/".join(folder.path.parts[-2:])
        run_id = folder.read_record()["id"] if trackers else ""
        self._relay = Relay(
            trackers, TrackedRun(run_id, name, folder.path, state.config, self._hash, state.num_iterations, 0), folder
        )

    def _will_be_written_again(self, row: dict[str, Any]) -> bool:
        iteration, now = row.get("iter", 0), self._state.num_iterations
        return bool(iteration > now or (iteration == now != self._state.books.evaluated_at and "time/eval" in row))

    def step(self, outcome: Outcome) -> None:
        """The values of this step alone. An average since the last row would change with `train.log_every`."""
        state = self._state
        terms = [(name, float(term)) for micro in outcome.micro_batches for name, term in micro.terms.items()]
        mine = (terms, _notes(outcome, state.notes), self.data_wait.take(), peak_memory(world().device))
        all_terms, notes, waits, peaks = zip(*gather_objects(mine), strict=True)  # waits for every rank's step
        norms = {f"grad_norm/{name}".rstrip("/"): float(norm) for name, norm in outcome.grad_norms.items()}
        noted, self._logged_at_launch = self._logged_at_launch | averages_of(notes), {}
        noted.pop("loss", None)
        values = _losses(chain.from_iterable(all_terms)) | noted | norms | outcome.rates
        values = {f"train/{name}": value for name, value in values.items()}
        if self._writes:
            self._starvation.note(max(waits), self.display.window)
        self._row(values, self.display.line(state.num_iterations, state.num_samples, values, max(waits), max(peaks)))

    def evaluation(self, metrics: dict[str, float], started: float, is_best: bool, paused: bool) -> None:
        state = self._state
        best = "  (best so far)" if is_best else ""
        logger.info("iter %d, epoch %.4g:  %s%s", state.num_iterations, state.epoch, format_metrics(metrics), best)
        self._row(metrics, {"time/eval": time.perf_counter() - started} | ({PAUSED: True} if paused else {}))

    def add_notes(self) -> None:
        """What the trainer has logged since the last row joins that row."""
        values = {f"train/{name}": value for name, value in averages_of_notes(self._state.notes).items()}
        values.pop("train/loss", None)
        if values and self._writes and self.folder.metrics.stat().st_size:
            self._state.books.last |= values
            extend_last_row(self.folder.metrics, values)
            self.summarize(self._status)

    def _row(self, values: dict[str, float], timings: dict[str, float]) -> None:
        state = self._state
        state.books.last |= values
        if self._writes:
            position = {"iter": state.num_iterations, "samples": state.num_samples, "epoch": state.epoch}
            append_row(self.folder.metrics, position | values | timings)
        if "time/eval" in timings or time.monotonic() - self._summarized > _SUMMARY_PAUSE:
            self.summarize("running")

    def release(self) -> None:
        """Let the trackers have each iteration that will get no further row."""
        self._relay.send_through(self._state.num_iterations - self._state.books.evaluation_due)

    def summarize(self, status: Status) -> None:
        self._status = status
        if not self._writes:
            return
        state, best, self._summarized = self._state, self._state.selection.best, time.monotonic()
        if best is not None:
            file = f"{best['checkpoint']}/{FILE_NAME}"  # relative, so that it stays true when the folder moves
            best = best | {"checkpoint": file if (self.folder.path / file).exists() else None}
        summary = {
            "status": status,
            "iter": state.num_iterations,
            "samples": state.num_samples,
            "total_iters": state.total_iterations,
            "params_hash": self._hash,
            "parameter_count": self._parameter_count,
            "monitor": state.selection.monitor,
            "mode": state.selection.monitor and state.selection.mode,
            "last": state.books.last,
            "best": best,
            "deviations": state.deviations.found,
        }
        write_json(self.folder.summary, summary, durable=status != "running")

    def end(self, status: Status) -> None:
        self.display.close()
        self.summarize(status)
        self.release()
        # The other ranks wait meanwhile, and after a signal so does a scheduler that is about to kill the job.
        self._relay.close(min(60 if status == "finished" else 10, self._state.settings.distributed.timeout / 2))

    def close(self) -> None:
        """However the loop ended."""
        self.display.close()
        self._relay.close(2)

    def finish(self) -> None:
        state, best = self._state, self._state.selection.best
        self.end("finished" if state.is_finished else "stopped")
        if not state.is_finished:
            logger.info("Paused at iteration %d. Go on with --trainer_mode train_resume.", state.num_iterations)
            return
        if state.selection.out_of_patience:
            logger.info("%s has stopped improving, and eval.patience has run out.", state.selection.monitor)
        logger.info("Finished at iteration %d. The run's files are in %s", state.num_iterations, self.folder.path)
        if best is not None and state.selection.monitor:
            is_gone = (
                state.settings.checkpoint.enabled and not (self.folder.path / best["checkpoint"] / FILE_NAME).exists()
            )
            logger.info(
                "Best %s, at iteration %d%s:  %s",
                *(state.selection.monitor, best["iter"], ", whose checkpoint is no longer on disk" if is_gone else ""),
                format_metrics(best["metrics"]),
            )
        if kinds := self._writes and deviation_kinds({"deviations": state.deviations.found}):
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


def _notes(outcome: Outcome, from_callbacks: dict[str, Any]) -> Sums:
    tally = Tally()
    for micro in outcome.micro_batches:
        for name, value in micro.notes.items():
            tally.add(name, value, micro.size)
    for name, value in from_callbacks.items() if world().rank == 0 else ():
        tally.add(name, value, 1)
    return tally.on_host()
