"""A function, packed to be called in another process as it would be in this one."""

import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from framework.errors import UsageError
from framework.launching.pickling import pickle_by_value


@dataclass(frozen=True)
class PickledCall:
    work: bytes  # opened last, because that imports the user's modules
    output: Path | None  # gets stdout and stderr
    directory: Path
    import_path: list[str]

    @classmethod
    def pack(cls, work: Callable[[], int], output: Path | None) -> "PickledCall":
        return cls(dumps(work), output, Path.cwd(), list(sys.path))

    def run(self) -> int:
        if self.output is not None:
            descriptor = os.open(self.output, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(descriptor, stream.fileno())
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        os.chdir(self.directory)
        sys.path[:] = self.import_path
        try:
            return int(pickle.loads(self.work)())
        except UsageError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2


def dumps(value: object) -> bytes:
    try:
        return pickle_by_value(value, "Running trials")
    except (TypeError, pickle.PicklingError) as error:
        raise UsageError(
            f"A trial runs in a process of its own, and cannot be sent there: {error}. Open files, connections and "
            "locks inside the trial's function."
        ) from None
