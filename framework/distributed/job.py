"""Telling a job that torchrun or Slurm restarted from a new one that runs the same command."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def torchrun_identity() -> str | None:
    """What stays the same when torchrun restarts this worker. Not its restart count: a joining host leaves that 0."""
    run_id = os.environ.get("TORCHELASTIC_RUN_ID")
    if run_id is None:
        return None
    if run_id != "none":
        return f"rendezvous {run_id}"
    agent = os.getppid()
    started = Path(f"/proc/{agent}/stat").read_text().rpartition(")")[2].split()[19]  # pids get reused
    return f"agent {socket.gethostname()} {agent} {started}"


def describe_job(torchrun_identities: list[str | None]) -> dict[str, Any]:
    """The job's identity, to record. It has every rank's torchrun, because rank 0 may come back on another host."""
    job = os.environ.get("SLURM_JOB_ID")
    return {
        "torchrun": sorted({identity for identity in torchrun_identities if identity}),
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
