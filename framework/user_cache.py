"""The user's cache, which keeps what outlasts a run, such as what datasets work out once from their files."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from framework.atomic_files import replacing
from framework.errors import UsageError


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samerun", kind)


def cache_file(kind: str, identity: object) -> Path:
    """`identity` has all that the content follows from."""
    name = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
    return cache_folder(kind) / name


def write_to_cache(file: Path, content: Iterable[bytes]) -> None:
    """Other ranks may be at the same file."""
    with explaining_failed_writes(file.parent):
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft, draft.open("wb") as stream:
            stream.writelines(content)


@contextmanager
def explaining_failed_writes(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write to the cache in {folder}: {error.strerror}. Point XDG_CACHE_HOME at a folder with room."
        ) from None


@contextmanager
def one_process_at_a_time(cached: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    """The others wait until the first is done, or dead. On a disk with no locks, all go ahead."""
    with ExitStack() as stack:
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(cached.with_suffix(".lock").open("ab"))
            while not _try_to_lock(lock.fileno()):
                while_waiting()
                time.sleep(0.1)
        yield


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
