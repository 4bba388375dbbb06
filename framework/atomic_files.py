"""Writing files so that they appear whole, and outlast a power cut."""

import errno
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_HOST_TOKEN = uuid.uuid4().hex[:12]  # hosts that share a disk may have the same thread ids
_LONGEST_STEM = 40  # characters, so that a file with the longest name allowed can have a draft too


@contextmanager
def replacing(path: Path, *, durable: bool = False, draft: Path | None = None) -> Iterator[Path]:
    """Gives a draft to write, and then renames it to `path`. Readers see the old file or the new one, never a part.

    If `durable`, so does a reader after a power cut. By default each thread has a draft of its own, so several may
    write the same file. It has the same name each time, so one that was left in a folder that moved is used again.
    """
    draft = draft or path.with_name(f".{path.name[:_LONGEST_STEM]}.{_HOST_TOKEN}-{threading.get_native_id()}.tmp")
    try:
        yield draft
        if durable:
            sync(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):  # which would hide why the write failed
            draft.unlink()


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        is_unsupported = error.errno in (errno.EINVAL, errno.ENOTSUP)
        if not (is_unsupported and path.is_dir()):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
