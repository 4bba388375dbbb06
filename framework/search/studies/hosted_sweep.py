"""Agents for a sweep that Weights & Biases hosts. Each takes one run from the server, under a lease of its own."""

import functools
import logging
import os
import re
import signal
import subprocess
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from framework.cluster.executors import Hardware, Job
from framework.config.overrides import as_overrides
from framework.distributed.signals import die_with_parent
from framework.errors import RunFailure, UsageError, import_extra
from framework.launching.processes import python_command
from framework.launching.request import LaunchRequest
from framework.run_folder.json_files import Row, read_json, write_json
from framework.search.base_config.baseline import Baseline, Examples
from framework.search.base_config.metric_choice import baseline_with_metric
from framework.search.base_config.reading import read_baseline
from framework.search.dispatch import dispatch, failure_reason
from framework.search.space.groups import with_groups_first
from framework.search.space.parameters import parse_parameters
from framework.search.specs.metric_names import has_loose_words
from framework.search.specs.study_file import Metric, dotted
from framework.search.storage.control_file import ControlFile
from framework.search.studies.config_study import study_folder
from framework.search.studies.hosted_metric import with_wandb
from framework.search.studies.trial_request import trial_request
from framework.search.studies.trials import FIRST_FEW, Limits

logger = logging.getLogger(__name__)

_ASSIGNMENT = "sweep.json"
_RENAMING = "metric.json"


def sweep_name(path: str) -> str:
    if not re.fullmatch(r"[^/]+/[^/]+/[\w-]+", path):
        raise UsageError(f"--wandb_sweep cannot be {path!r}. Give it as ENTITY/PROJECT/ID, as the sweep's page does.")
    return f"wandb-{path.rpartition('/')[2]}"


class HostedSweep:
    """The source of work for `dispatch`."""

    def __init__(self, request: LaunchRequest, path: str, metric: str | None = None) -> None:
        self._path, self._folder = path, study_folder(request, sweep_name(path)).path
        self._base = replace(request, config_file=str(request.config.path))
        wandb = import_extra("wandb", "wandb", "--wandb_sweep")
        try:
            sweep = wandb.Api().sweep(path)
            done, expected, self._parameters = sweep.runCount, sweep.expected_run_count, sweep.config.get("parameters")
        except (wandb.Error, ValueError) as error:
            raise UsageError(f"W&B gives no sweep {path}: {error} Check the path, and run: wandb login") from None
        self._size = f"The sweep {path} has {done} runs so far, of {expected or 'an unlimited number'}."
        examples = {key: found.examples() for key, found in parse_parameters(self._parameters).items()}
        self._renaming: dict[str, str] | None = None
        self._baseline = self._read_baseline(examples, sweep.config.get("metric") or {}, metric)
        self._baseline.refuse_folds("A sweep that W&B hosts")

    def _read_baseline(self, examples: Examples, entry: Row, flag: str | None) -> Baseline:
        """Nothing is matched unasked, because the user's code may give W&B that very name with `wandb.log`."""
        earlier = read_json(self._folder / _RENAMING).get("ours")
        if not entry.get("name"):
            if flag:
                raise UsageError(f"The sweep {self._path} has no metric for --metric to stand in for. Leave it out.")
            return read_baseline(self._base, examples, None)
        theirs = Metric(name=str(entry["name"]), goal="maximize" if entry.get("goal") == "maximize" else "minimize")
        if not entry.get("goal"):
            self._check_default_goal(examples, theirs)
        if not (flag or earlier):
            baseline = read_baseline(self._base, examples, None)
            if not theirs.name.startswith(("train/", *(f"{split}/" for split in baseline.splits))) or has_loose_words(
                theirs.name
            ):
                logger.warning(
                    "W&B ranks this sweep by %s. Unless your code logs that very name, W&B gets no scores: then add "
                    "--metric with the name in metrics.jsonl, like --metric val/loss.",
                    theirs.name,
                )
            return baseline
        baseline = baseline_with_metric(self._base, examples, theirs, flag, None if flag else earlier)
        assert baseline.metric is not None, "the sweep has one"
        if earlier not in (None, baseline.metric.name):
            raise UsageError(
                f"Earlier runs have sent {earlier} as the sweep's {theirs.name}. Leave out --metric. If that was a "
                f"mistake, delete {self._folder / _RENAMING}, and those runs in W&B."
            )
        self._renaming = {"ours": baseline.metric.name, "theirs": theirs.name}
        return baseline

    def _check_default_goal(self, examples: Examples, theirs: Metric) -> None:
        if read_baseline(self._base, examples, theirs, may_match=True).implied_goal == "maximize":
            raise UsageError(
                f"The sweep {self._path} gives its metric no goal, so W&B would look for the lowest {theirs.name}. "
                "Create the sweep again, with 'goal: maximize' under metric."
            )

    def dry_run(self, count: int | None) -> list[str]:
        return [f"# {self._size}"]

    def run(self, hardware: Hardware, limits: Limits) -> None:
        self._executor = executor = hardware.build(self._base.nproc, self._base.device)
        if executor.on_cluster:
            raise UsageError("W&B's agents run on this machine. Leave out --executor, and run this inside a job.")
        self._base, self._limits, self._control_file = (
            replace(self._base, nproc=executor.nproc),
            limits,
            ControlFile(self._folder),
        )
        self._started, self._over, self._failures = 0, False, list[bool]()
        logger.info("%s Up to %d agent(s) at once, in %s", self._size, executor.workers, self._folder)
        if self._renaming:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(self._folder / _RENAMING, self._renaming)
        dispatch(self, executor)
        if self._failures and all(self._failures):
            raise RunFailure("Every run of this command failed.")

    def has_work(self) -> bool:
        self.refresh()
        return not self._over and self._started != self._limits.count

    def is_done(self) -> bool:
        return True

    def refresh(self) -> None:
        self._over |= self._control_file.obey(self._executor.pool)

    def claim(self) -> "_Agent":
        self._started += 1
        values = {"track": track} if (track := with_wandb(self._baseline.track, self._renaming)) else {}
        request = trial_request(self._base, self._baseline, values, self._folder / f"trial-{uuid.uuid4().hex[:8]}")
        request = replace(request, mirror_part=f"{self._folder.name}/{request.folder.path.name}")
        return _Agent(self, Job(functools.partial(_be_agent, self._path, request), request.folder.path))

    def conclude(self, folder: Path, status: int, stopped: bool) -> None:
        if not (run := read_json(folder / _ASSIGNMENT).get("run")):
            if status and not stopped:
                raise RunFailure(f"W&B's agent failed: {failure_reason(folder, status)}")
            self._over = True  # the server had no run left to give
            return
        failed = 0 < status < 128
        how = f"failed: {failure_reason(folder, status)}" if failed else "was stopped" if status else "finished"
        logger.log(logging.WARNING if failed else logging.INFO, "Run %s, in %s, %s", run, folder.name, how)
        self._failures.append(failed)
        if failed and (self._limits.strict or self._failures == [True] * FIRST_FEW):
            raise RunFailure(f"No more runs are started, because run {run} {how}")


class _Agent:
    """The work item for one W&B agent, which takes a single run."""

    def __init__(self, sweep: HostedSweep, job: Job) -> None:
        self._sweep, self.job = sweep, job

    def should_stop(self) -> bool:
        return False

    def end(self, status: int, stopped: bool) -> None:
        self._sweep.conclude(self.job.folder, status, stopped)


def _be_agent(path: str, request: LaunchRequest) -> int:
    """W&B calls the function on a thread, and stops it with an exception. So the run is a process of its own."""
    import wandb

    runs: list[subprocess.Popen[bytes]] = []
    os.environ["WANDB_DIR"] = str(request.folder.path)

    def train() -> None:
        sent = yaml.safe_load(Path(os.environ["WANDB_SWEEP_PARAM_PATH"]).read_bytes())
        given = with_groups_first({key: entry["value"] for key, entry in sent.items() if key != "wandb_version"})
        values = with_groups_first(dict(dotted(given)))
        write_json(request.folder.path / _ASSIGNMENT, {"sweep": path, "run": os.environ["WANDB_RUN_ID"]})
        told = replace(request, overrides=[*request.overrides, *as_overrides(values)])
        environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
        command = python_command(f"{__name__}:launch_for_agent", told.to_json())
        runs.append(
            subprocess.Popen(command, env=environment, preexec_fn=functools.partial(die_with_parent, os.getpid()))
        )
        try:
            while runs[0].poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    runs[0].wait(0.1)
        finally:
            runs[0].terminate()
            runs[0].wait()

    def on_signal(number: int, _: Any) -> None:
        if not runs:
            os._exit(128 + number)
        runs[0].send_signal(number)

    signal.signal(signal.SIGTERM, on_signal)
    wandb.agent(path, train, count=1)
    status = runs[0].wait() if runs else 0
    return status if status >= 0 else 128 - status


def launch_for_agent(request_as_json: str) -> int:
    from framework.launching.launcher import launch

    return launch(LaunchRequest.from_json(request_as_json))
