"""One run in MLflow. The server is the only record of which run that is, and of how far it has got."""

import fcntl
import getpass
import json
import logging
import os
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import mlflow
import requests
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from framework.config.plain import to_yaml
from framework.config.secrets import masked_output, note_secrets
from framework.errors import UsageError, import_extra
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import read_json
from framework.tracking.mlflow_names import as_file_name, as_key, as_keys, as_params, as_value
from framework.tracking.tracker import ServerTracker, TrackedRun, Unreachable

logger = logging.getLogger(__name__)

_ID, _SENT, _STATUS, _CHANGED = "samerun.id", "samerun.iter", "samerun.status", "changed."  # tags
_TABLES = "mlflow.loggedArtifacts"  # the tag that lists the files which MLflow's pages show as tables
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # or its pages open on traces, and hide the runs
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_MOST_METRICS, _MOST_EXPERIMENTS, _LONGEST_TAG = 900, 100, 5000  # in one request


@contextmanager
def _telling_outages() -> Iterator[None]:
    """Raises `Unreachable` for an error that may pass. To MLflow, a lost connection is a status of 500."""
    try:
        yield
    except MlflowException as error:
        if (status := error.get_http_status_code()) < 500 and status != 429:  # type: ignore[no-untyped-call]
            raise
        raise Unreachable(_first_cause(error)) from error
    except requests.RequestException as error:
        raise Unreachable(_first_cause(error)) from error


def _first_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return masked_output(str(error))[:300]


@contextmanager
def _alone_with_database(uri: str) -> Iterator[None]:
    """The first client makes the tables of an SQLite file. If a study's trials do so at once, all but one fail."""
    with ExitStack() as stack:
        if uri.startswith("sqlite:///"):
            with suppress(OSError):  # no such folder yet, or no locks
                folder = os.open(Path(unquote(uri.removeprefix("sqlite:///"))).parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def _check_uri(uri: str) -> None:
    advice = "Give one like http://HOST:5000, as tracking_uri or in MLFLOW_TRACKING_URI"
    if uri.startswith(_DATABASES):
        if not (find_spec("sqlalchemy") and find_spec("alembic")):
            raise UsageError(
                f"MLflow's tracking URI is the database {masked_output(uri)}, which mlflow-skinny cannot open. "
                f"{advice}, or run: pip install mlflow"
            )
    elif "://" not in uri or uri.startswith(("file:", "http")):  # a plugin's client might wait for its server
        try:
            mlflow.MlflowClient(uri)
        except MlflowException as error:
            raise UsageError(
                masked_output(f"MLflow refuses the tracking URI {uri}. {advice}. It says: {error}")
            ) from None


class MlflowRun(ServerTracker):
    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """Asks nothing of the server, because training waits for this."""
        self._uri = tracking_uri or mlflow.get_tracking_uri()
        note_secrets({"tracking_uri": self._uri})
        _check_uri(self._uri)
        mlflow.set_tracking_uri(self._uri)  # MLflow 2 sends files there, whatever URI the client has
        self._experiment_name, self._run_name = experiment_name, run_name
        self._tags = {as_key(name): as_value(value) for name, value in (tags or {}).items()}
        self._pending: list[Metric] = []
        self._has_lost_a_file = False

    @_telling_outages()
    def start(self, run: TrackedRun) -> int:
        with _alone_with_database(self._uri):
            self._client, self._summary = mlflow.MlflowClient(self._uri), RunFolder(run.folder).summary
            stored = self._find_or_create(run)
        self._id, tags = stored.info.run_id, stored.data.tags
        self._last_steps = {metric.key: metric.step for metric in stored.to_proto().data.metrics}
        self._tables = json.loads(tags.get(_TABLES, "[]"))
        self._client.update_run(self._id, "RUNNING")
        self._set_tags(self._tags | {_STATUS: "running", "samerun.params_hash": run.params_hash})
        self._log_config(run, stored)
        place = f"{self._uri.rstrip('/')}/#/experiments/{stored.info.experiment_id}/runs/{self._id}"
        place = place if self._uri.startswith("http") else f"{self._id} in {self._uri}"
        logger.info("The run in MLflow: %s", masked_output(place))
        return int(tags.get(_SENT, 0))

    def _find_or_create(self, run: TrackedRun) -> Run:
        """One that was deleted is not found, so its successor gets the whole curve."""
        if run.iteration or run.delivered:  # its experiment may have been renamed, or named by another shell
            page = self._client.search_experiments(max_results=_MOST_EXPERIMENTS)
            while not (found := self._find(run, [each.experiment_id for each in page])) and page.token:
                page = self._client.search_experiments(max_results=_MOST_EXPERIMENTS, page_token=page.token)
            if found:
                return found
        # That of the whole job, which may train many of our runs, or only a part of one.
        parent = os.environ.get("MLFLOW_RUN_ID")
        experiment = self._experiment(parent)
        tags = {_ID: run.id} | ({"mlflow.parentRunId": parent} if parent else {})
        with suppress(KeyError, OSError):  # a container's user may have no name
            tags["mlflow.user"] = getpass.getuser()
        name = (self._run_name or run.name)[-250:]
        return self._find(run, [experiment]) or self._client.create_run(experiment, tags=tags, run_name=name)

    def _find(self, run: TrackedRun, experiments: list[str]) -> Run | None:
        found = self._client.search_runs(experiments, f"tags.`{_ID}` = '{run.id}'") if experiments else []
        return found[0] if found else None

    def _experiment(self, parent: str | None) -> str:
        """Its id."""
        name = self._experiment_name
        if name is None and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):  # `mlflow.set_experiment` sets this
            return given
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if name is None and parent:
            return str(self._client.get_run(parent).info.experiment_id)
        name = name or "Default"
        if (experiment := self._client.get_experiment_by_name(name)) is None:
            try:
                return str(self._client.create_experiment(name, tags=_FOR_TRAINING))
            except MlflowException:
                if (experiment := self._client.get_experiment_by_name(name)) is None:  # else another run was quicker
                    raise
        if experiment.lifecycle_stage != "active":
            raise UsageError(f"The experiment {name} was deleted. Restore it, or give another experiment_name.")
        return str(experiment.experiment_id)

    def _log_config(self, run: TrackedRun, stored: Run) -> None:
        """A param cannot be changed. So they stay those that the run began with, and tags say what differs now."""
        now, first = as_params(run.config), stored.data.params
        if _SENT not in stored.data.tags:
            new = [Param(key, value) for key, value in now.items() if key not in first]
            self._client.log_batch(self._id, params=new, synchronous=True)
            first = now | first
        changed = {_CHANGED + key: now.get(key, "(removed)") for key in first | now if now.get(key) != first.get(key)}
        self._set_tags(changed)
        for tag in stored.data.tags:
            if tag.startswith(_CHANGED) and tag not in changed:
                self._client.delete_tag(self._id, tag)
        self._upload(partial(self._client.log_text, self._id, to_yaml(run.config), "config.yaml"))

    @_telling_outages()
    def log(self, iteration: int, values: Mapping[str, float], images: Mapping[str, Path]) -> None:
        if len(self._pending) >= _MOST_METRICS:
            self.flush()
        for name, file in images.items():
            self._upload(partial(self._log_image, iteration, as_file_name(name), file))
        # Last, because this call is repeated if one of those fails.
        now = int(time.time() * 1000)
        named = zip(as_keys(values), values.values(), strict=True)
        self._pending += [Metric(key, value, now, iteration) for key, value in named]

    def _log_image(self, iteration: int, key: str, file: Path) -> None:
        with import_extra("PIL.Image", "pillow", "Tracking pictures").open(file) as image:
            self._client.log_image(self._id, image.convert("RGB"), key=key, step=iteration, synchronous=True)

    @_telling_outages()
    def log_texts(self, iteration: int, texts: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        """A file for each step. `log_table` would fetch and send all earlier rows too, and double those of a retry."""
        for name, rows in texts.items():
            path = f"texts/{as_file_name(name)}/{iteration:08d}.json"
            table = {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}
            self._upload(partial(self._client.log_dict, self._id, table, path))
            if (entry := {"path": path, "type": "table"}) not in self._tables:
                self._tables.append(entry)
        while len(json.dumps(self._tables)) > _LONGEST_TAG:
            del self._tables[0]
        self._set_tags({_TABLES: json.dumps(self._tables)})

    def _upload(self, send: Callable[[], None]) -> None:
        """Files go to a store of their own, which may be closed to us. That must not hold up the curves."""
        try:
            send()
        except Exception:
            self._client.get_run(self._id)  # raises if the server itself is away
            try:
                send()  # or it has just come back
            except Exception as error:
                self._client.get_run(self._id)
                if not self._has_lost_a_file:
                    logger.warning(
                        "MLflow's artifact store did not take a file (%s). The run there gets its curves, but may lack "
                        "pictures, texts and config.yaml.",
                        _first_cause(error),
                    )
                self._has_lost_a_file = True

    @_telling_outages()
    def flush(self) -> None:
        """To repeat a request does no harm, because MLflow keeps one of two points with the same time and value."""
        if not self._pending:
            return
        metrics, last = [*self._pending, *self._stages()], self._pending[-1].step
        # A kill may have come between the points and the tag.
        metrics = [metric for metric in metrics if metric.step > self._last_steps.get(metric.key, -1)]
        while len(metrics) > _MOST_METRICS:
            self._client.log_batch(self._id, metrics[:_MOST_METRICS], synchronous=True)
            del metrics[:_MOST_METRICS]
        self._client.log_batch(self._id, metrics, tags=[RunTag(_SENT, str(last))], synchronous=True)
        self._pending = []

    def _stages(self) -> list[Metric]:
        """The number of the stage, for each pending iteration."""
        if (stages := read_json(self._summary).get("stages")) is None:
            return []
        ends, times = [stage["iter"] for stage in stages], {metric.step: metric.timestamp for metric in self._pending}
        return [Metric("stage", bisect_left(ends, step), when, step) for step, when in times.items()]

    @_telling_outages()
    def finish(self, summary: Mapping[str, Any]) -> None:
        best = {"samerun.best_iter": str(summary["best/iter"])} if "best/iter" in summary else {}
        self._set_tags({_STATUS: summary["status"]} | best)
        self._client.set_terminated(self._id, _STATUSES.get(summary["status"], "KILLED"))

    def _set_tags(self, tags: Mapping[str, str]) -> None:
        self._client.log_batch(self._id, tags=[RunTag(key, value) for key, value in tags.items()], synchronous=True)
