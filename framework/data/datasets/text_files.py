"""Opening a text file that may be compressed."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError, import_extra

_OPENERS: dict[str, Callable[[Any], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_OPENERS[".zst"] = lambda file: import_extra("pyarrow", "pyarrow", "A .zst file").input_stream(file, compression="zstd")


def suffix_of(file: Path) -> str:
    """The one that tells the format, in lower case: `.csv` for `a.CSV.gz`."""
    return (Path(file.stem) if file.suffix.lower() in _OPENERS else file).suffix.lower()


def open_text(file: Path, newline: str | None, raw: BinaryIO | None = None) -> TextIO:
    """Bytes that are not UTF-8 are let through, so that `check_utf8` can say on which line they are.

    `raw` is the file, if the caller has opened it to see how far the reading is.
    """
    opener = _OPENERS.get(file.suffix.lower())
    stream = opener(raw or str(file)) if opener else raw or file.open("rb")
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape", newline=newline)


def check_utf8(text: str, file: Path, first_line: int) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise UsageError(f"Line {line} of {file} is not UTF-8. Save the file in that encoding.") from None


def read_lines(file: Path) -> Iterator[str]:
    """Each has its line end as it is in the file."""
    with open_text(file, newline="") as stream:
        for number, line in enumerate(stream, start=1):
            if not line.isascii():
                check_utf8(line, file, number)
            if number % 10_000 == 0:
                note_background_progress()
            yield line
