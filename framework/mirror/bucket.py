"""The objects below a URL, through fsspec. Only its calls that take a name literally: the others glob `epc[1]`."""

import io
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from framework.config.secrets import masked
from framework.errors import RunFailure, UsageError, import_extra, is_disk_full
from framework.mirror import durable_files

_CREATE_TRIES, _CREATE_PAUSE = 5, 0.2  # the pause is in seconds


class Unreachable(RunFailure):
    """The storage has failed or refused a request."""


class NotMounted(Unreachable):
    """The folder that a `file://` mirror should lie in is not there."""


def is_url(path: object) -> bool:
    return "://" in str(path)


class Bucket:
    """Reads, writes and lists the objects below one URL."""

    def __init__(self, url: str, home: str | None = None) -> None:
        """`home` is for a writer: the URL that the user gave. No folder above that is ever made."""
        self.url: str = masked(url.rstrip("/"))  # fit to show
        fsspec = import_extra("fsspec", "fsspec", "A mirror")
        try:
            self._fs, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
            # A large upload takes all of its client's connections, and a claim's renewals must not wait for one.
            self._writing_fs = fsspec.core.url_to_fs(url, skip_instance_cache=True)[0]
        except ImportError as error:
            raise UsageError(f"Cannot open {self.url}: {error}.") from None
        except ValueError as error:
            raise UsageError(f"Cannot open {self.url}: {error}. Give a URL such as s3://bucket/runs/name.") from None
        self._root = root.rstrip("/")
        self._has_folders = not self._fs.async_impl  # for an object store, making one would make the bucket
        self._is_local = isinstance(self._fs, fsspec.get_filesystem_class("file"))
        self._parent = Path(fsspec.core.url_to_fs(home)[1]).parent if home and self._is_local else None

    def check_answers(self, seconds: float) -> None:
        """Storage that has fallen silent takes minutes to fail a request, and a dead mount never does."""
        future: Future[object] = Future()

        def ask() -> None:
            try:
                self._check_mounted()
                future.set_result(self.names_in("writers"))
            except Unreachable as error:
                future.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        if not wait([future], seconds).done:
            raise Unreachable(f"The mirror {self.url} has not answered for {seconds:.0f} s.")
        future.result()

    def _check_mounted(self) -> None:
        """Without its disk, the mirror would be written to the very machine that it is meant to outlive."""
        with self._request():
            is_missing = self._parent is not None and not self._parent.is_dir()
        if is_missing:
            raise NotMounted(
                f"The mirror {self.url} should lie in {self._parent}, and there is no such folder, so its disk is "
                "probably not mounted. Mount it, or make that folder."
            )

    def has(self, name: str) -> bool:
        with self._request(), suppress(FileNotFoundError):
            return bool(self._fs.info(self._path(name)))
        return False

    def read(self, name: str) -> bytes:
        with self._request(FileNotFoundError):
            return self._fs.cat_file(self._path(name))  # type: ignore[no-any-return]

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        """Unless it is `durable`, a power cut may undo it."""
        with self._request():
            if self._is_local:
                durable_files.replace(self._local_path(name), io.BytesIO(data), durable)
            else:
                self._writing_fs.pipe_file(self._new_path(name), data)

    def create(self, name: str, data: bytes) -> None:
        """Raises FileExistsError for all but the first who tries."""
        if self._is_local:
            with self._request(FileExistsError):
                durable_files.create(self._local_path(name), data)
            return
        for tries_left in reversed(range(_CREATE_TRIES)):
            try:
                with self._request(FileExistsError):
                    self._fs.pipe_file(self._new_path(name), data, mode="create")
                return
            except Unreachable:
                # Servers report a lost race in several ways, and S3 may turn away both of two simultaneous writers.
                with suppress(FileNotFoundError):
                    if self.read(name):
                        raise FileExistsError(name) from None
                if not tries_left:
                    raise
                time.sleep(_CREATE_PAUSE)

    def upload(self, file: BinaryIO, name: str) -> None:
        """By its descriptor, because it may be pruned or moved meanwhile."""
        with self._request():
            if self._is_local:
                file.seek(0)
                durable_files.replace(self._local_path(name), file)
            else:
                self._fs.put_file(f"/dev/fd/{file.fileno()}", self._new_path(name))

    def download(self, name: str, file: Path) -> None:
        with self._request(FileNotFoundError):
            self._fs.get_file(self._path(name), str(file))

    def delete(self, name: str) -> None:
        with self._request(), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))
        for folder in Path(name).parents[:2] if self._has_folders else ():
            with suppress(OSError):  # unless it is empty
                self._fs.rmdir(self._path(str(folder)))

    def names_in(self, folder: str) -> list[str]:
        with self._request(), suppress(FileNotFoundError):
            return [path.rpartition("/")[2] for path in self._fs.ls(self._path(folder), detail=False)]
        return []

    def names_below(self, folder: str = "") -> list[str]:
        """At any depth, by their path from that folder."""
        top = self._path(folder)
        with self._request(), suppress(FileNotFoundError):
            return [path.removeprefix(f"{top}/") for path in self._fs.find(top)]
        return []

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _local_path(self, name: str) -> Path:
        self._check_mounted()
        return Path(self._path(name))

    def _new_path(self, name: str) -> str:
        if self._has_folders:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

    @contextmanager
    def _request(self, *expected: Any) -> Iterator[None]:
        self._fs.invalidate_cache()  # others write here too
        try:
            yield
        except (NotMounted, *expected):
            raise
        except Exception as error:  # each back end has classes of its own
            cause = error.strerror if isinstance(error, OSError) and is_disk_full(error) else str(error).rstrip(".")
            raise Unreachable(f"Cannot use the mirror {self.url}: {masked(cause) or type(error).__name__}.") from error
