"""Writing the objects of a `file://` mirror, so that each is whole and on the disk before the next step begins.

Object storage promises that by itself. fsspec's local file system writes in place and never syncs.
"""

import shutil
from pathlib import Path
from typing import BinaryIO

from framework.atomic_files import replacing, sync

_CHUNK = 2**20  # bytes


def replace(path: Path, content: BinaryIO, durable: bool = True) -> None:
    """If `durable`, the new name is synced too, so the file is there after a power cut."""
    _make_folder(path.parent)
    with replacing(path, durable=durable) as draft, draft.open("wb") as file:
        shutil.copyfileobj(content, file, _CHUNK)
    if durable:
        sync(path.parent)


def create(path: Path, data: bytes) -> None:
    """Raises FileExistsError for all but the first who tries. A reader may find the file empty for a moment."""
    _make_folder(path.parent)
    with path.open("xb", buffering=0) as file:
        try:
            file.write(data)
            sync(path)
        except OSError:
            path.unlink()
            raise
    sync(path.parent)


def _make_folder(folder: Path) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)
