"""summary.json, and the last words of a launch in its log."""

import logging
import time
from collections.abc import Mapping

from framework.config.identity import params_hash
from framework.config.settings import FoldSettings
from framework.errors import abridge
from framework.run_folder.checkpoints import FILE_NAME
from framework.run_folder.deviations import deviation_kinds
from framework.run_folder.folder import RunFolder, Status
from framework.run_folder.json_files import write_json
from framework.state.run_state import RunState
from framework.tracking.progress import format_metrics

logger = logging.getLogger(__name__)

_PAUSE = 0.2  # seconds. Replacing the file costs more than a small model's step.


class Summary:
    """Where the run stands and what it has reached. Rank 0 writes it."""

    def __init__(
        self,
        state: RunState,
        folder: RunFolder,
        data_digests: Mapping[str, str],
        writes: bool,
        folds: FoldSettings | None,
    ) -> None:
        self._progress, self._best, self._evaluations = state.progress, state.best, state.evaluations
        self._deviations, self._folder, self._writes = state.deviations, folder, writes
        self._parameter_count = sum(parameter.numel() for parameter in state.weights.model.parameters())
        self._others: dict[str, object] = {"data_digests": data_digests} if data_digests else {}
        self._others |= {"fold": folds.fold, "folds": folds.count} if folds else {}
        self._state = state
        self._status: Status = "running"
        self._written = 0.0
        self.params_hash = params_hash(state.provenance.whole_config)

    def note_stop_was_requested(self) -> None:
        self._others["stop_requested"] = True

    def write_now_and_then(self) -> None:
        if time.monotonic() - self._written > _PAUSE:
            self.write()

    def write(self, status: Status | None = None) -> None:
        """The status stays as it is, unless one is given."""
        self._status, self._written = status or self._status, time.monotonic()
        if not self._writes:
            return
        progress, best, folder = self._progress, self._best.evaluation, self._folder
        if best is not None:
            file = f"{best['checkpoint']}/{FILE_NAME}"  # relative, so that it stays true when the folder moves
            best = best | {"checkpoint": file if (folder.path / file).exists() else None}
        summary = {
            "status": self._status,
            "iter": progress.iteration,
            "samples": progress.samples,
            "total_iters": self._state.run_length,
            "params_hash": self.params_hash,
            "trainer": self._state.trainer_name,
            "parameter_count": self._parameter_count,
            "monitor": self._best.monitor,
            "mode": self._best.monitor and self._best.mode,
            "last": self._evaluations.last_values,
            "best": best,
            "deviations": self._deviations.found,
            **self._stages(),
            **self._others,
        }
        folder.despite_renames(lambda: write_json(folder.summary, summary, durable=self._status != "running"))

    def _stages(self) -> dict[str, object]:
        stage, progress = self._state.stage, self._progress
        if not stage.is_listed:
            return {}
        ends = [{key: end[key] for key in ("iter", "samples", "checkpoint")} for end in stage.earlier]
        if self._state.stage_has_ended and self._state.origin is not None:
            ends.append(
                {"iter": progress.iteration, "samples": progress.samples, "checkpoint": progress.checkpoint_name}
            )
        return {"stage": stage.number, "stages": ends, "later_stages": stage.later_lengths}

    def announce_finish(self, saves: bool) -> None:
        monitor, best, path = self._best.monitor, self._best.evaluation, self._folder.path
        if self._best.out_of_patience:
            logger.info("%s has stopped improving, and eval.patience has run out.", monitor)
        logger.info("Finished at iteration %d. The run's files are in %s", self._progress.iteration, path)
        if "fold" in self._others:  # whose best evaluation is picked on the samples that it reports on
            last = {name: value for name, value in self._evaluations.last_values.items() if name.startswith("val/")}
            logger.info("Fold %s, at its last evaluation:  %s", self._others["fold"], format_metrics(last))
        elif best is not None and monitor:
            is_gone = saves and not (path / best["checkpoint"] / FILE_NAME).exists()
            logger.info(
                "Best %s, at iteration %d%s:  %s",
                *(monitor, best["iter"], ", whose checkpoint is no longer on disk" if is_gone else ""),
                format_metrics(best["metrics"]),
            )
        if self._writes and (kinds := deviation_kinds({"deviations": self._deviations.found})):
            logger.warning(
                "This is not the run that its config describes. See deviations in summary.json: %s.", abridge(kinds, 8)
            )
