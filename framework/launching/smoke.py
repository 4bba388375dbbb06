"""`--smoke`: the start of a run, with all that could first go wrong much later, in a folder that is thrown away."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.config.overrides import with_values
from framework.errors import RunFailure, UsageError
from framework.launching.request import LaunchRequest
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import read_json

_STEPS, _BATCHES = 2, 2  # of each of the two launches, and of each split


def for_smoke_test(configs: dict[str, Any]) -> dict[str, Any]:
    """The run keeps its length, so that its schedules are the real ones."""
    changes = {"track": [], "train.log_every": 1, "checkpoint.enabled": True, "checkpoint.mirror": None}
    if configs.get("eval") is not False:
        configs = configs | {"eval": {}} if configs.get("eval") is True else configs
        changes |= {"eval.every": _STEPS, "eval.max_batches": _BATCHES, "eval.patience": None}
    return with_values(configs, changes.items())


def smoke_test(request: LaunchRequest, launch: Callable[[LaunchRequest], int]) -> int:
    """`launch` starts new processes, as a real resume would. Returns the exit status."""
    if request.trainer_mode not in ("train_attmpt", "train") or request.resume_from or request.pause_at:
        raise UsageError("--smoke tries a fresh start. Leave out --trainer_mode, --resume_from and --pause_at.")
    with tempfile.TemporaryDirectory(prefix="samerun-smoke-") as scratch:
        for mode, end in (("train", _STEPS), ("train_resume", 2 * _STEPS)):
            print(f"Smoke test: {mode}, pausing at iteration {end}.", flush=True)
            if status := launch(replace(request, trainer_mode=mode, out_dir=scratch, pause_at=end)):
                return status
        summary = read_json(RunFolder(Path(scratch)).summary)
    if summary["deviations"]:
        raise RunFailure(f"The smoke test ran, but found a problem. {summary['deviations'][0]['message']}")
    evaluated = any(not name.startswith("train/") for name in summary["last"])
    done = f"{summary['iter']} steps, {'evaluations, ' * evaluated}a save and a resume"
    print(f"The smoke test passed: {done}. Its files have been deleted.")
    return 0
