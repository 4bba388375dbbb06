"""Converting a file into chunks once, and mapping them into memory from the user's cache."""

import lzma
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from framework.data.datasets.digests import file_digest
from framework.data.datasets.tables.arrow_chunks import arrow_chunks, map_in_place, parquet_chunks
from framework.data.datasets.tables.chunks import Chunk
from framework.data.datasets.tables.csv_chunks import csv_chunks
from framework.data.datasets.tables.json_chunks import json_chunks
from framework.data.datasets.text_files import suffix_of
from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError
from framework.user_cache import cache_file, one_process_at_a_time, write_to_cache

FORMATS = {".jsonl": "JSON", ".ndjson": "JSON", ".json": "JSON", ".csv": "CSV", ".tsv": "CSV"}
FORMATS |= {".parquet": "Parquet", ".arrow": "Arrow"}

_READERS = {"JSON": json_chunks, "Parquet": parquet_chunks, "Arrow": arrow_chunks}
_VERSION = 1  # part of a cached file's name. Raise it whenever a reader would give other chunks.
_END = b"complete"  # a cached file is one Arrow stream for each chunk, and then this


def read_chunks(file: Path, csv_options: Mapping[str, Any]) -> list[Chunk]:
    suffix = suffix_of(file)
    if FORMATS[suffix] == "Arrow":
        with _explaining_damage(file):
            if (table := map_in_place(file)) is not None:
                return [Chunk(file, table)]
    digest = file_digest(file)
    cached = cache_file("tables", (_VERSION, digest, suffix, csv_options))
    if not _is_complete(cached):
        with one_process_at_a_time(cached, note_background_progress):
            if not _is_complete(cached):
                write_to_cache(cached, _converted(file, digest, csv_options))
    chunks = []
    with pa.memory_map(str(cached)) as source:  # the mapping outlasts the open file, of which a process may have few
        while source.tell() < source.size() - len(_END):
            chunks.append(Chunk(file, pa.ipc.open_stream(source).read_all()))
    return chunks


def _converted(file: Path, digest: str, csv_options: Mapping[str, Any]) -> Iterator[bytes]:
    kind = FORMATS[suffix_of(file)]
    with _explaining_damage(file):
        for table in csv_chunks(file, **csv_options) if kind == "CSV" else _READERS[kind](file):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            yield sink.getvalue()
            note_background_progress()
    if file_digest(file) != digest:
        raise UsageError(f"{file} changed while it was being read. Start again when nothing writes to it any more.")
    yield _END


def _is_complete(cached: Path) -> bool:
    """A power cut can leave a file that has its name and lacks its end."""
    with suppress(OSError), cached.open("rb") as stream:
        stream.seek(-len(_END), 2)
        return stream.read() == _END
    return False


@contextmanager
def _explaining_damage(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, RecursionError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UsageError(
            f"{file} does not read as {FORMATS[suffix_of(file)]}: {cause}. "
            "Check that the file is complete, and that its name ends as its format does."
        ) from None
