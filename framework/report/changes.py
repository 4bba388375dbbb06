"""The config keys that were given other values when a run was resumed."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from framework.config.secrets import masked

# Every release has written these two lines, and only the log knows the config of an earlier launch.
_LINE = re.compile(
    r" INFO (?:Resuming from .*, at iteration (\d+)\.|Changed since the checkpoint: (\S+): (.*?) -> (.*))$"
)


class Change(NamedTuple):
    iteration: int  # the last with the earlier value
    key: str
    before: str  # as Python writes it, or "unset"
    after: str


def read_changes(log: Path) -> list[Change]:
    """Oldest first. A launch that goes back to a checkpoint undoes the changes that were made from there on."""
    changes, iteration = list[Change](), 0
    with suppress(OSError), log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if ("Resuming from" in line or "Changed since" in line) and (match := _LINE.search(line)):
                if match[1]:
                    iteration = int(match[1])
                    changes = [change for change in changes if change.iteration < iteration]
                elif match[2] != "processes":
                    changes.append(Change(iteration, match[2], masked(match[3]), masked(match[4])))
    return changes
