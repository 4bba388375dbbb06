"""Writing the objects of a `file://` mirror, so that each is whole and on the disk before the next step begins.

Object storage promises that by itself. fsspec's local file system writes in place and never syncs.
"""

import errno
import os
import shutil
import uuid
from pathlib import Path
from typing import BinaryIO

from framework.run_folder.drafts import replacing

_CHUNK = 2**20  # bytes


def replace(path: Path, content: BinaryIO, durable: bool = True) -> None:
    """If `durable`, the new name is synced too, so the file is there after a power cut."""
    _make_folder(path.parent)
    with replacing(path, path.with_name(f".{uuid.uuid4().hex}.tmp"), durable) as file:
        shutil.copyfileobj(content, file, _CHUNK)
    if durable:
        _sync_folder(path.parent)


def create(path: Path, data: bytes) -> None:
    """Raises FileExistsError for all but the first who tries. A reader may find the file empty for a moment."""
    _make_folder(path.parent)
    with path.open("xb", buffering=0) as file:
        try:
            file.write(data)
            os.fsync(file.fileno())
        except OSError:
            path.unlink()
            raise
    _sync_folder(path.parent)


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
