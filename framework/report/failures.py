"""Why a run failed, from its log, and what to do next."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from framework.config.secrets import masked
from framework.report.commands import command, near
from framework.report.runs import Run

_READ = 2**18  # bytes, from the log's end
_LONGEST = 300  # characters of a cause
_RECORD = re.compile(r"^(?:[\d-]{10} [\d:]{8} (?=[A-Z]+ )|(?=ERROR ))", re.MULTILINE)  # the launcher's has no time
_ITERATION = re.compile(r" --iter (\d+)|(?:not finite at|After) iteration (\d+)")
_KILLED = "It was killed with no time to save. Possible causes: kill -9, too little memory, or a machine failure."
_NEVER_BEGAN = "It was refused or stopped before it began to train. The output of its command says why."
_DISK_FULL = "Its disk was full. Make room, and go on with --trainer_mode train_resume."
_NO_ROOM = "Its disk is full, so it could not note why it ended. Make room, and go on with --trainer_mode train_resume."


@dataclass(frozen=True)
class Failure:
    name: str
    cause: str  # in a line
    account: str = ""  # all that was said
    command: str | None = None
    iteration: int | None = None  # at which something was not finite


def failure_of(run: Run) -> Failure | None:
    if run.status == "dead":
        return Failure(run.name, _NO_ROOM if run.url is None and _is_on_full_disk(run.folder.path) else _KILLED)
    if run.status != "failed":
        return None
    account = _last_error(run.folder.train_log)
    unexplained = "Its train.txt does not say why." if run.config else _NEVER_BEGAN
    cause = gist(account) if account else (run.entry and run.entry.error) or unexplained
    if run.summary.get("disk_full"):  # so its log may lack the error, or end in the middle of it
        cause = _DISK_FULL + (f" Its train.txt says: {cause}" if account else "")
    found = _ITERATION.findall(account) if run.summary.get("diverged") else []
    iteration = int("".join(found[-1])) if found else None
    can_replay = iteration and run.url is None and run.record.get("config_file")
    replay = command("replay", near(run.folder.path), "--iter", iteration) if can_replay else None
    return Failure(run.name, cause, account, replay, iteration)


def _is_on_full_disk(folder: Path) -> bool:
    """A file system that copies on write, such as ZFS, then refuses even to overwrite the summary."""
    usage = shutil.disk_usage(folder)
    return usage.total > 0 and usage.free == 0  # a mounted bucket may give no figures


def read_end(path: Path) -> str:
    """Empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, 2) - _READ, 0))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _last_error(log: Path) -> str:
    latest_launch = read_end(log).rpartition(" INFO Training for ")[2]
    errors = [record for record in _RECORD.split(latest_launch) if record.startswith("ERROR ")]
    return str(masked(errors[-1].removeprefix("ERROR ").strip())) if errors else ""


def exception_in(lines: Sequence[str]) -> str | None:
    """The line that names the exception, if there is a traceback."""
    if not any(line.endswith("Traceback (most recent call last):") for line in lines):
        return None
    frames_end = max((n for n, line in enumerate(lines[:-1]) if line.startswith("  File ")), default=0)
    return next((line for line in lines[frames_end + 1 :] if line[:1].strip()), lines[-1])


def gist(account: str) -> str:
    """A traceback's exception, or else the first sentence."""
    lines = account.splitlines()
    line = exception_in(lines) or re.split(r"(?<=\.) (?=[A-Z])", lines[0])[0]
    return line if len(line) <= _LONGEST else line[: _LONGEST - 3] + "..."
