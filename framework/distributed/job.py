"""Telling a job that torchrun, Slurm or Kubernetes restarted from a new one that runs the same command."""

import os
from collections.abc import Mapping
from typing import Any


def describe_job(restart_ids: list[str | None]) -> dict[str, Any]:
    """The job's identity, to record. It has every rank's `restart_id`, because rank 0 may come back on another host.

    Slurm's part holds under any launcher, because a batch script that it requeues may use any, or none.
    """
    job = os.environ.get("SLURM_JOB_ID")
    return {
        "torchrun": sorted({identity for identity in restart_ids if identity}),  # or the job of pods
        "slurm": job and f"{job}.{os.environ.get('SLURM_STEP_ID', 'batch')}",
        "slurm_restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0)),
    }


def is_restart(job: Mapping[str, Any], recorded: Mapping[str, Any]) -> bool:
    if set(job["torchrun"]) & set(recorded.get("torchrun", ())):
        return True
    # With the same count it is the user, running the command again within one allocation.
    return bool(job["slurm"] and job["slurm"] == recorded.get("slurm")) and (
        job["slurm_restarts"] > recorded["slurm_restarts"]
    )
