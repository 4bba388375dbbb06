"""`.retrace/`, which a run's folder has while `samerun fork` or `samerun reproduce` trains another run's steps in it.

Until those are done, only that command knows what comes next.
"""

import shutil

from framework.errors import UsageError
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import Row, read_json, write_json

FORMAT = 1


class RetraceFolder:
    def __init__(self, run: RunFolder) -> None:
        self.path = run.path / ".retrace"
        self.parent = RunFolder(self.path / "parent")  # what a fork needs of it, safe from pruning and deletion
        self._plan = self.path / "plan.json"

    def read(self) -> Row:
        """Empty if nothing is under way."""
        plan = read_json(self._plan)
        if plan.get("format", FORMAT) != FORMAT:
            raise UsageError(f"{self._plan} has format {plan['format']}, from a newer Samerun. Upgrade to go on.")
        return plan

    def update(self, **values: object) -> None:
        write_json(self._plan, {"format": FORMAT, **self.read(), **values})

    def end(self) -> None:
        """From now on the run is like any other."""
        self._plan.unlink(missing_ok=True)

    def remove_if_ended(self) -> None:
        if not self._plan.exists():
            shutil.rmtree(self.path, ignore_errors=True)
