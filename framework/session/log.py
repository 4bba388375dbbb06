"""Which of a run's log files a launch writes to, and from when."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.distributed.context import ProcessContext
from framework.errors import FolderLost
from framework.logs.handlers import LogFile
from framework.run_folder.folder import RunFolder
from framework.tracking.banner import log_setting


class LaunchLog:
    """A launch's log, which has no file until the launch knows that it writes into no other attempt's."""

    def __init__(self, file: LogFile, folder: RunFolder, context: ProcessContext) -> None:
        self.file, self._folder, self._context = file, folder, context
        self._owns_train_log = False

    @property
    def is_open(self) -> bool:
        return self.file.descriptor is not None

    def note_start(self, continues: bool) -> None:
        self._owns_train_log = continues or not self._folder.train_log.exists()

    def begin(self, path: Path, config: Mapping[str, Any]) -> None:
        self.file.open(path)
        log_setting(config, self._context)

    def open_for_failure(self) -> None:
        """A failure before training begins belongs in train.txt too, unless that is still an earlier attempt's."""
        if self._owns_train_log and not self.is_open:
            with suppress(OSError, FolderLost):  # which must not hide the failure
                self.file.open(self._folder.train_log)
