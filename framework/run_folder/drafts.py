"""Replacing a file by writing a draft and renaming it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path, draft: Path, durable: bool, private: bool = False) -> Iterator[BinaryIO]:
    """Readers see the old file or the new one, never a part. If `durable`, so does a reader after a power cut.

    A `private` file is readable by its owner alone.
    """
    try:
        if private:
            draft.unlink(missing_ok=True)
            draft.touch(mode=0o600)
        with draft.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
