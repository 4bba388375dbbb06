"""From a run and a config to verdicts, and to a status that `git bisect run` understands."""

import sys
import traceback
from pathlib import Path

from framework.errors import UsageError
from framework.launching.launcher import set_environment
from framework.launching.request import LaunchRequest
from framework.mirror.bucket import is_url
from framework.verify.against.record import OF_TRAINING, Record
from framework.verify.against.run_files import StoredRun
from framework.verify.against.verification import Untestable, Verification

SAME, DIFFERS = 0, 1
UNTESTABLE = 125  # git skips such a commit, where any lower status would blame it
UNUSABLE = 128  # the fault is not the commit's, and git ends the bisection
_STEPS = 20


def verify_against(request: LaunchRequest, run: str, steps: int | None, save: Path | None, up_to_rounding: bool) -> int:
    """Prints the verdicts, up to the first difference. Returns the exit status."""
    try:
        if steps is not None and steps < 1:
            raise UsageError(f"--steps should be at least 1, not {steps}.")
        set_environment()
        verification = Verification(request, *_open(run, save), steps or _STEPS, up_to_rounding)
        for verdict in verification.verdicts():
            print(verdict, flush=True)
            if verdict.result == "differs":
                return DIFFERS
    except (Untestable, UsageError) as error:
        print(f"error: {error}", file=sys.stderr)
        return UNTESTABLE if isinstance(error, Untestable) else UNUSABLE
    except Exception:  # Python's own status would be 1
        traceback.print_exc()
        return UNUSABLE
    return SAME


def _open(run: str, save: Path | None) -> tuple[Record, dict[int, Path]]:
    """The record, and the checkpoints by iteration. After --save, just what the file has."""
    if is_url(run):
        raise UsageError("--against cannot read a mirror. Give a run's folder, or a file that --save wrote.")
    if not run.strip() or not (path := Path(run).expanduser()).exists():
        raise UsageError(
            f"--against {run!r} does not exist. Give a run's folder, or a file that --save wrote. For git bisect, it "
            "must be one that git does not track."
        )
    if path.is_dir():
        stored = StoredRun(path)
        record, checkpoints = stored.record(), stored.checkpoints
    else:
        record, checkpoints = Record.load(path), {}
    if save is None:
        return record, checkpoints
    record, file = record.without_checkpoints(), save.expanduser()
    if not any(values.keys() & OF_TRAINING for values in record.steps.values()):
        raise UsageError(f"{run} has no record of the steps from its start, so --save has nothing to write.")
    record.save(file)
    print(f"Wrote {save} ({file.stat().st_size / 1000:.1f} kB).", flush=True)
    return Record.load(file), {}
