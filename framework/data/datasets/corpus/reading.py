"""Finding the files of a corpus, and reading the documents in them."""

import json
import logging
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from framework.data.datasets.fields import Paths, expand
from framework.data.datasets.image_files import by_numbers, walk
from framework.data.datasets.json_rows import JsonRows
from framework.data.datasets.text_files import check_utf8, open_text, suffix_of
from framework.errors import UsageError, abridge, import_extra, suggest

logger = logging.getLogger(__name__)

_BLOCK = 2**18  # characters
_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".arrow")
_NOTE = re.compile(r"(readme|licen[cs]e)(\.(md|rst|txt))?", re.IGNORECASE)
_OTHER_FILES = 'If it is no part of the corpus, name the others with a glob, like "corpus/*.txt".'


class Fragment(NamedTuple):
    """A document, or a stretch of one that may be too long to hold."""

    text: str
    line: int  # on which the document begins. In Parquet, its row.
    is_last: bool
    share_read: float  # of the file


def corpus_files(path: Paths, root: str | Path | None) -> list[Path]:
    files = expand(path, root, _files_in)
    for file in files:
        if suffix_of(file) in _TABLES:
            raise UsageError(f"{file} is a table that documents cannot read. Save it as JSONL or as Parquet.")
    return files


def _files_in(folder: Path) -> list[Path]:
    names = sorted(walk(folder), key=by_numbers)  # the order must not depend on the file system
    if notes := [name for name in names if _NOTE.fullmatch(name)]:
        logger.info("In %s, these files are not used as documents: %s", folder, abridge(notes, 5))
    if len(notes) == len(names):
        raise UsageError(f"{folder} has no files of documents. Name a folder of JSONL, Parquet or text files.")
    return [folder / name for name in names if name not in notes]


def format_of(file: Path) -> str:
    suffix = suffix_of(file)
    return "JSON" if suffix in _JSON else "Parquet" if suffix == ".parquet" else "text"


def read_fragments(file: Path, column: str, separator: str | None) -> Iterator[Fragment]:
    kind = format_of(file)
    try:
        size = max(file.stat().st_size, 1)
        with file.open("rb") as raw:
            if kind == "Parquet":
                yield from _of_parquet(raw, file, column)
                return
            with open_text(file, newline=None, raw=raw) as stream:
                texts = _of_json(stream, file, column) if kind == "JSON" else _of_text(stream, file, column, separator)
                for text, line, is_last in texts:
                    yield Fragment(text, line, is_last, 1 if raw.closed else raw.tell() / size)
    except PermissionError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}. Check its permissions.") from None
    except (OSError, EOFError, ValueError, RecursionError, lzma.LZMAError, zlib.error) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UsageError(
            f"{file} does not read as {kind}: {cause}. "
            "Check that the file is complete, and that its name ends as its format does."
        ) from None


def _of_json(stream: TextIO, file: Path, column: str) -> Iterator[tuple[str, int, bool]]:
    for line, row in JsonRows(stream, file).rows():
        if column not in row:
            raise UsageError(
                f'Line {line} of {file} has no {column!r}. Correct it, or "column". {suggest(column, row)}'
            )
        yield _checked(row[column], "Line", line, file, column), line, True


def _of_parquet(raw: BinaryIO, file: Path, column: str) -> Iterator[Fragment]:
    parquet = import_extra("pyarrow.parquet", "pyarrow", "A Parquet file")
    source, number = parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False), 0
    if column not in (names := source.schema_arrow.names):
        raise UsageError(
            f'{file} has no column {column!r}. Name the one with the text in "column". {suggest(column, names)}'
        )
    total = source.metadata.num_rows
    for group in range(source.num_row_groups):
        for batch in source.iter_batches(128, row_groups=[group], columns=[column], use_threads=False):
            for value in batch.column(0).to_pylist():
                number += 1
                yield Fragment(_checked(value, "Row", number, file, column), number, True, number / total)


def _checked(value: Any, unit: str, number: int, file: Path, column: str) -> str:
    if value is None:
        return ""
    try:
        if isinstance(value, bytes):  # as some writers of Parquet store text
            return value.decode()
        if isinstance(value, str):
            value.encode()  # JSON can spell half of a surrogate pair, which is no character
            return value
    except UnicodeError as error:
        raise UsageError(
            f"{unit} {number} of {file} has a broken character at place {error.start} of {column!r}. "  # type: ignore[attr-defined]
            "Correct it, or take it out."
        ) from None
    raise UsageError(
        f'{unit} {number} of {file} has {ascii(value)[:60]} in {column!r}, which is not text. Correct it, or "column".'
    )


def _of_text(stream: TextIO, file: Path, column: str, separator: str | None) -> Iterator[tuple[str, int, bool]]:
    """The line ends beside a separator belong to neither document."""
    pattern = separator and re.compile(r"\n[ \t]*\n" if separator == "\n\n" else re.escape(separator))
    edge = "\n" if separator else ""
    rest, line = "", 1  # what has been read and not given out, and the line on which that begins
    first_line = None  # of a document of which a stretch has been given out

    def fragment(text: str, is_last: bool) -> tuple[str, int, bool]:
        nonlocal line, first_line
        kept = text if first_line else text.lstrip(edge)
        begins = first_line or line + len(text) - len(kept)
        line, first_line = line + text.count("\n"), None if is_last else begins
        return kept.rstrip(edge) if is_last else kept, begins, is_last

    block = stream.read(_BLOCK)
    _check_is_plain_text(block, file, column)
    while block:
        check_utf8(block, file, line + rest.count("\n"))
        rest, start = rest + block, 0
        for found in pattern.finditer(rest) if pattern else ():
            yield fragment(rest[start : found.start()], True)
            line, start = line + found[0].count("\n"), found.end()
        if len(rest) - start > 2 * _BLOCK:  # the end stays, since a separator may have begun in it
            yield fragment(rest[start:-_BLOCK], False)
            start = len(rest) - _BLOCK
        rest, block = rest[start:], stream.read(_BLOCK)
    yield fragment(rest, True)


def _check_is_plain_text(start: str, file: Path, column: str) -> None:
    """Any file that is not named as another format is read as text, and a model would train on whatever it holds."""
    if start.count("\0", 0, 512) > 3 or start.startswith("%PDF-"):  # real text has a stray NUL at most
        raise UsageError(f"{file} is not text in UTF-8. Save it as that. {_OTHER_FILES}")
    if start.startswith("version https://git-lfs"):
        raise UsageError(f"{file} is only a pointer of Git LFS. Fetch its content with: git lfs pull")
    with suppress(ValueError):
        if start.startswith("{") and column in json.loads(start.partition("\n")[0]):
            raise UsageError(f"{file} holds rows of JSON, and would be read as plain text. Let its name end in .jsonl.")
