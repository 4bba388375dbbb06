"""MLflow, whose client runs in a process of its own.

In the trainer's process it would draw from Python's global generator at each retry, and so change the run. It would
also share its settings with the user's own MLflow code, and print its URI with the password.
"""

import logging
import multiprocessing
import os
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from framework.distributed.launchers import PodLauncher, current_launcher
from framework.distributed.signals import stop_signals_blocked
from framework.errors import UsageError
from framework.tracking.tracker import ServerTracker, TrackedRun

logger = logging.getLogger(__name__)

_MAIN = "import sys; sys.path[:] = sys.argv[3:]; from framework.tracking.mlflow_process import main; main()"
_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # Its own retries take four minutes, and the end of a run would wait for them. The relay tries again instead.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
}


class MlflowTracker(ServerTracker):
    """Passes each call on to an `MlflowRun` in that process."""

    def __init__(
        self,
        tracking_uri: str | Path | None = None,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        if find_spec("mlflow") is None:
            raise UsageError('Tracking with "mlflow" needs mlflow, which is not installed. Run: pip install mlflow')
        if not isinstance(tags, Mapping | None):
            raise UsageError(f'The tags of "mlflow" cannot be {tags!r}. Give a dict, like {{"team": "vision"}}.')
        if isinstance(current_launcher(), PodLauncher) and not (tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")):
            raise UsageError(
                'The tracker "mlflow" has no server, and a store in the working directory may vanish with this pod or '
                "worker. Give it a tracking_uri, or give the job MLFLOW_TRACKING_URI."
            )
        self._connection, theirs = multiprocessing.Pipe()
        # A signal to the whole job must leave it running, so that it can record the stop.
        with theirs, stop_signals_blocked():
            process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                env=_DEFAULTS | os.environ,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        self._end_process = weakref.finalize(self, _end, process)
        texts = (None if value is None else str(value) for value in (tracking_uri, experiment_name, run_name))
        self._call("__init__", *texts, {str(name): str(value) for name, value in (tags or {}).items()})

    def start(self, run: TrackedRun) -> int:
        return int(self._call("start", run))

    def log(self, iteration: int, values: Mapping[str, float], images: Mapping[str, Path]) -> None:
        self._call("log", iteration, values, images)

    def log_texts(self, iteration: int, texts: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        self._call("log_texts", iteration, texts)

    def flush(self) -> None:
        self._call("flush")

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._call("finish", summary)

    def close(self) -> None:
        self._end_process()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            result, messages = self._connection.recv()
        except (EOFError, OSError):
            raise RuntimeError("MLflow's process has ended.") from None
        for level, message in messages:
            logger.log(level, "%s", message)
        if isinstance(result, Exception):
            raise result
        return result


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
