"""The order of the checks, and which processes make them."""

import faulthandler
import json
import os
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from shutil import rmtree

from framework import device as devices
from framework.distributed import failures
from framework.distributed.group import join, leave
from framework.distributed.launchers import current_launcher, placement
from framework.distributed.pods import detect_pod
from framework.doctor import group, promise
from framework.doctor.group import Finding
from framework.doctor.machine import findings
from framework.errors import UsageError
from framework.launching.devices import plan_processes
from framework.launching.launcher import set_environment
from framework.launching.pods import run_pod
from framework.launching.processes import python_command, run_ranks

_PATIENCE = 600  # seconds. A broken link between GPUs shows as a hang.


@dataclass(frozen=True)
class _Checks:
    folder: str
    needs_folder: bool
    promise: bool
    device_type: str | None = None
    share_one_gpu: bool = False  # which only gloo allows


def examine(given: Path | None, with_promise: bool) -> int:
    """Returns the exit status. Under torchrun or srun every rank calls this, or else every pod, and rank 0 prints."""
    set_environment()
    folder = (given or Path()).expanduser().absolute()
    pod = detect_pod()
    is_in_job = pod.count > 1 if pod else placement().size > 1
    # A look at one machine, from wherever the shell happens to be, does not depend on that folder.
    checks = _Checks(str(folder), with_promise or given is not None or is_in_job, with_promise)
    if not folder.is_dir():
        raise UsageError(f"--folder {folder} is not a folder. Name the one in which your runs will lie.")
    if (pod.index if pod else placement().rank) == 0:
        _show(Finding(subject, text) for subject, text in findings())
    if pod and is_in_job:
        command = python_command(f"{__name__}:run_rank", json.dumps(asdict(checks)))
        return run_pod(pod, command, plan_processes(pod.nproc, None)[0])
    if is_in_job:
        return _as_rank(checks)
    gpus = devices.count()
    trials = [(2, replace(checks, device_type="cpu", promise=with_promise and not gpus))]
    if gpus:
        trials.append((max(gpus, 2), replace(checks, share_one_gpu=gpus == 1)))
    endings = [run_ranks(python_command(f"{__name__}:run_rank", json.dumps(asdict(c))), n) for n, c in trials]
    if any(ending.status for ending in endings):
        _show([Finding("Verdict", "see above", works=False)])
        return 1
    return 0


def run_rank(checks_as_json: str) -> int:
    checks = _Checks(**json.loads(checks_as_json))
    if checks.share_one_gpu:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        current_launcher.cache_clear()
    return _as_rank(checks)


def _as_rank(checks: _Checks) -> int:
    faulthandler.dump_traceback_later(_PATIENCE, exit=True)
    try:
        context = join(checks.device_type, backend="gloo" if checks.share_one_gpu else None, repeatable=checks.promise)
        healthy = _show([group.describe_ranks(context), group.try_all_reduce(context)])
        scratch = Path(checks.folder) / context.on_main(lambda: f".samerun-doctor-{uuid.uuid4().hex[:8]}")
        try:
            shared, locks = group.try_folder(context, scratch)
            healthy &= _show([shared, *locks]) or not checks.needs_folder
            if checks.promise and shared.works:
                healthy &= _show(promise.try_promise(context, scratch))
            context.barrier()  # waits until no rank needs the folder
        finally:
            if context.is_main:
                rmtree(scratch, ignore_errors=True)
        leave()
        return 0 if healthy else 1
    except Exception as error:
        status = failures.report(error, lambda account: _print(f"{f'Rank {placement().rank}':<24}FAILED: {account}"))
        os._exit(status)  # tearing down a broken group can hang
    finally:
        faulthandler.cancel_dump_traceback_later()


def _show(results: Iterable[Finding]) -> bool:
    """Returns whether all work."""
    healthy = True
    for subject, text, works in results:
        if placement().rank == 0:
            _print(f"{subject:<23} {'' if works else 'FAILED: '}{text}")
        healthy &= works
    return healthy


def _print(line: str) -> None:
    """Without the user's name in a path, so that it can go into a bug report."""
    home = str(Path.home())
    print(line.replace(f"{home}/", "~/") if home != "/" else line, flush=True)
