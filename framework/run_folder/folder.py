"""The folder of one run."""

import errno
import fcntl
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeVar

from framework.errors import FolderLost, UsageError, is_disk_full
from framework.run_folder.checkpoints import list_checkpoints, samples_in_name
from framework.run_folder.json_files import Row, overwrite_json, read_json, write_json

logger = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 2
CODE_INDEX = "samerun-code.json"
TEXT_SUFFIX = ".text.jsonl"  # of the files of `log_text`
PREDICTION_RECORD = "prediction.json"
Status = Literal["running", "finished", "stopped", "failed"]
_TAKEN = (errno.EACCES, errno.EAGAIN)  # any other error of a lock means that the file system has none
_PROBE = 2**16  # bytes
_held: set[str] = set()


class _Name:
    """A path in the folder, wherever that is now."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.path / self._name


class RunFolder:
    record = _Name("run.json")
    summary = _Name("summary.json")
    metrics = _Name("metrics.jsonl")
    first_steps = _Name("first_steps.jsonl")
    train_log = _Name("train.txt")
    train_config = _Name("config_train.yaml")
    train_predictions = _Name("predictions")
    train_images = _Name("predictions/train")  # no split can have that name
    profile = _Name("profile")
    tracked = _Name(".tracked")
    eval_rows = _Name("eval.jsonl")
    eval_log = _Name("eval.txt")
    eval_config = _Name("config_eval.yaml")
    eval_predictions = _Name("eval_predictions")
    predict = _Name("predict")

    def __init__(self, path: Path) -> None:
        self.given_path = self._path = path.expanduser().absolute()
        self._descriptor: int | None = None  # of the folder, while it is `followed`
        self._lock: os.stat_result | None = None

    @property
    def path(self) -> Path:
        """A folder that is `followed` is found again after a rename, so that nothing goes to what took its place."""
        if self._descriptor is not None:
            if not _is_at(self._path, os.fstat(self._descriptor)):
                self._path = self._find_again(self._descriptor)
            if self._lock and _has_other_lock(self._descriptor, self._lock):
                raise FolderLost(f"Another launch has taken over {self._path}, so this one ends and leaves it alone.")
        return self._path

    def _find_again(self, descriptor: int) -> Path:
        with suppress(OSError):
            if (now := Path(f"/proc/self/fd/{descriptor}").readlink()).is_dir():  # a deleted one has a name that is not
                return self._path if now == self._path.resolve() else now  # a mounted bucket may renumber its folders
        raise FolderLost(f"{self._path} has been deleted or moved out of reach, so the run cannot go on in it.")

    @property
    def has_moved(self) -> bool:
        """As of the last use of `path`."""
        return self._path is not self.given_path

    @contextmanager
    def followed(self) -> Iterator[None]:
        self._descriptor = os.open(self._path, os.O_RDONLY)
        try:
            yield
        finally:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor for `dir_fd`, which stays with the folder through any rename."""
        path = self.path  # which raises if the folder is lost
        descriptor = os.open(path, os.O_RDONLY) if self._descriptor is None else os.dup(self._descriptor)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def despite_renames(self, action: Callable[[], T]) -> T:
        """Do it again if the folder was renamed while it used a path. The action must ask for its paths anew."""
        while True:
            path = self.path
            try:
                return action()
            except FileNotFoundError:
                if self.path == path:
                    raise

    @property
    def code(self) -> Path:
        """`code/`, unless the user has something of that name."""
        homes = (self.path / ("code" if n == 0 else f"code-samerun{f'-{n}' if n > 1 else ''}") for n in count())
        if (ours := next(self.path.glob(f"code-samerun*/{CODE_INDEX}"), None)) is not None:
            return ours.parent
        return next(home for home in homes if (home / CODE_INDEX).is_file() or not os.path.lexists(home))

    def checkpoints(self) -> list[Path]:
        return list_checkpoints(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other launches. The kernel lets go when this process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a")
        except OSError as error:
            fix = "Make room, or choose" if is_disk_full(error) else "Choose"
            raise UsageError(f"Cannot write to {self.path}: {error.strerror}. {fix} another --out_dir.") from None
        with file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, not inherited by loader workers
            except OSError as error:
                if error.errno in _TAKEN:
                    raise UsageError(
                        f"{self.path} is in use by another launch. Wait for it to end, stop it, or give this one "
                        "a folder of its own with --out_dir."
                    ) from None
                logger.warning("The file system of %s has no locks, so a second launch cannot be refused.", self.path)
            _held.add(real_path := os.path.realpath(self.path))
            self._lock = os.fstat(file.fileno())
            try:
                yield
            finally:
                self._lock = None
                _held.discard(real_path)

    def is_held(self, without_locks: bool = True) -> bool:
        """Whether a launch is alive in it, on any machine that shares the folder's locks. Without any, a guess."""
        if os.path.realpath(self.path) in _held:  # closing the file would let go of this process's own lock
            return True
        try:
            with (self.path / ".lock").open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except FileNotFoundError:
            return False
        except OSError as error:
            return error.errno in _TAKEN or without_locks
        return False

    def read_record(self) -> Row:
        """What the latest training launch noted for the next: its `--set` values and its job."""
        try:
            record = read_json(self.record)
        except PermissionError:  # it holds another user's secret, and the rest of their run can still be read
            return {}
        if record.get("format", FORMAT) > FORMAT:
            raise UsageError(f"{self.path} has format {record['format']}, from a newer Samerun. Upgrade to open it.")
        return record

    def write_record(self, record: Mapping[str, Any]) -> None:
        write_json(self.record, {"format": FORMAT, **record})

    def end_if_running(self, status: Status, diverged: bool = False) -> None:
        """Note how the run ended, from any process, unless that is noted already."""
        with suppress(
            OSError, UsageError, FolderLost
        ):  # on an error path, where a full disk must not hide the first cause
            summary = read_json(self.summary)
            if summary.get("status") != "running":
                return
            summary |= {"status": status} | ({"diverged": True} if diverged else {})
            try:
                write_json(self.summary, summary)
            except OSError as error:
                if not is_disk_full(error):
                    raise
                overwrite_json(self.summary, summary | {"disk_full": True})  # or the run would look killed

    def check_room(self, needed: int) -> None:
        """Before any file is moved. A quota shows only to a write, so a little is written too."""
        probe, usage = self.path / ".room", shutil.disk_usage(self.path)
        try:
            if usage.total and usage.free < needed:  # a mounted bucket may give no figures
                raise OSError(
                    0, f"a checkpoint needs {needed / 2**20:,.1f} MiB, and {usage.free / 2**20:,.1f} are free"
                )
            with probe.open("wb") as file:
                file.write(bytes(_PROBE))
        except OSError as error:
            raise UsageError(
                f"There is no room in {self.path}: {error.strerror}. Nothing has been changed. Make room, or choose "
                "another --out_dir."
            ) from None
        finally:
            probe.unlink(missing_ok=True)

    def archive(self, with_trackers: bool, spared: Collection[str] = ()) -> Path | None:
        """Move an earlier attempt's files to `attempts/<n>/`. Files that Samerun doesn't write stay where they are."""
        ours = [
            *(folder for folder in self.path.iterdir() if samples_in_name(folder) is not None),
            *(self.summary, self.metrics, self.train_log, self.train_config, self.train_predictions, self.profile),
            *(self.eval_rows, self.eval_log, self.eval_config, self.eval_predictions),
            *(self.record, self.code, self.first_steps),
            *(record.parent for record in self.predict.glob(f"*/{PREDICTION_RECORD}")),  # the user may have more there
        ]
        if with_trackers:
            ours += [self.tracked, self.path / "tensorboard", self.path / "wandb"]
        return self._move_to_new_attempt(path for path in ours if path.exists() and path.name not in spared)

    def unarchive(self, attempt: Path) -> None:
        """Undo `archive` or `archive_after`, for every name that is free, or has only a failed launch's record."""
        for path in list(attempt.iterdir()):
            place = self.path / path.name
            if (place / CODE_INDEX).exists():
                shutil.rmtree(place)
            if place in (self.record, self.summary, self.train_config) or not place.exists():
                path.replace(place)
        for emptied in (attempt, attempt.parent):
            with suppress(OSError):
                emptied.rmdir()

    def archive_after(self, samples: int) -> Path | None:
        """Move aside the checkpoints beyond the one a run goes on from, with a copy of the records that led to them."""
        later = [file.parent for file in self.checkpoints() if (samples_in_name(file.parent) or 0) > samples]
        texts = self.train_images.glob(f"*{TEXT_SUFFIX}")
        attempt = self._move_to_new_attempt(later, (self.metrics, self.summary, self.train_config, self.record, *texts))
        if attempt:
            for path in [*self.train_predictions.glob("epc*"), *self.train_images.glob("epc*")]:
                if (samples_in_name(path) or 0) > samples:
                    (moved := attempt / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
                    path.rename(moved)
        return attempt

    def set_predictions_aside(self, root: Path, name: str) -> None:
        """Before an evaluation writes to `root / name`, so that its files do not mix with an earlier one's."""
        if (root / name).exists():
            (earlier := root / "earlier" / name).mkdir(parents=True, exist_ok=True)
            (root / name).rename(next(path for n in count(1) if not (path := earlier / str(n)).exists()))

    def _move_to_new_attempt(self, paths: Iterable[Path], copied: Iterable[Path] = ()) -> Path | None:
        paths = list(paths)
        if not paths:
            return None
        attempts = self.path / "attempts"
        taken = [int(folder.name) for folder in attempts.glob("*") if folder.name.isdecimal()]
        attempt = attempts / str(max(taken, default=0) + 1)
        attempt.mkdir(parents=True)
        for path in filter(Path.exists, copied):  # first, because it is what a full disk can refuse
            (copy := attempt / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
        for path in paths:
            (moved := attempt / path.relative_to(self.path)).parent.mkdir(exist_ok=True)
            path.rename(moved)
        return attempt


def _has_other_lock(folder: int, ours: os.stat_result) -> bool:
    try:
        return not os.path.samestat(os.stat(".lock", dir_fd=folder), ours)
    except OSError:
        return False


def _is_at(path: Path, opened: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), opened)
    except OSError:
        return False
