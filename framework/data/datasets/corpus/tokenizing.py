"""Writing a corpus's tokens on all cores, so that a process which is killed loses only seconds of work."""

import itertools
import json
import os
import time
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from framework.atomic_files import replacing
from framework.data.datasets.corpus.encoding import PIECE, Encoder, Piece
from framework.data.datasets.corpus.reading import read_fragments
from framework.data.datasets.digests import Stamp
from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError

# The files of a corpus in the cache. The last is written last.
TOKENS, DOCUMENTS, PROGRESS, TOTALS = "tokens.bin", "documents.bin", "progress.json", "totals.json"
DOCUMENT = np.dtype([("end", "<i8"), ("line", "<i8"), ("file", "<u4"), ("text_hash", "<u4")])

_SAVE_EVERY = 2.0  # seconds


@dataclass(frozen=True)
class Sources:
    """The files of a corpus as they were found, and how to read them."""

    files: list[Path]
    stamps: list[Stamp]
    column: str
    separator: str | None

    def check_unchanged(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            file = self.files[number]
            if not file.exists() or Stamp.of(file.stat()) != self.stamps[number]:
                raise UsageError(f"{file} changed while it was being read. Start again when nothing writes to it.")


@dataclass
class Progress:
    """How much is written."""

    dtype: str
    tokens: int = 0
    documents: int = 0
    checksum: int = 0  # of the tokens
    file: int = 0
    pieces: int = 0  # of that file
    share: float = 0  # of all the files' bytes

    @classmethod
    def read(cls, file: Path) -> "Progress | None":
        """None unless all that it counts is there."""
        with suppress(OSError, ValueError, TypeError):
            progress = cls(**json.loads(file.read_bytes()))
            if all(file.with_name(name).stat().st_size >= size for name, size in progress.sizes().items()):
                return progress
        return None

    def write(self, file: Path) -> None:
        with replacing(file, durable=True) as draft:
            draft.write_text(json.dumps(asdict(self)))

    def sizes(self) -> dict[str, int]:
        return {TOKENS: self.tokens * np.dtype(self.dtype).itemsize, DOCUMENTS: self.documents * DOCUMENT.itemsize}


class _Place(NamedTuple):
    file: int
    pieces: int  # of that file, up to and with this one


_Batch = list[tuple[_Place, Piece]]


def tokenize(sources: Sources, encoder: Encoder, folder: Path, report: Callable[[], None]) -> None:
    """Goes on from what the folder has. A byte's place decides its value, so two writers would do no harm."""
    progress = Progress.read(folder / PROGRESS) or Progress(encoder.dtype)
    sizes = np.array([stamp.size for stamp in sources.stamps])
    shares = np.concatenate([[0], sizes.cumsum()]) / max(sizes.sum(), 1)
    batches = _batches(sources, encoder, _Place(progress.file, progress.pieces))
    saved, unchecked = time.monotonic(), progress.file
    with (
        _opened(folder / TOKENS, progress) as tokens,
        _opened(folder / DOCUMENTS, progress) as documents,
        closing(_encoded(batches, encoder)) as results,
    ):

        def make_durable(last_file: int) -> None:
            sources.check_unchanged(range(unchecked, last_file + 1))
            for stream in (tokens, documents):
                stream.flush()
                os.fsync(stream.fileno())

        for batch, (ids, lengths) in results:
            ends = (progress.tokens + np.cumsum(lengths)).tolist()
            ended = [
                (end, piece.line, place.file, piece.text_hash)
                for end, (place, piece) in zip(ends, batch, strict=True)
                if piece.text_hash is not None
            ]
            tokens.write(ids.data)
            documents.write(np.array(ended, DOCUMENT).tobytes())
            (progress.file, progress.pieces), piece = batch[-1]
            progress.tokens, progress.documents = ends[-1], progress.documents + len(ended)
            progress.checksum = zlib.crc32(ids.data, progress.checksum)
            before, after = shares[progress.file : progress.file + 2].tolist()
            progress.share = before + piece.share_read * (after - before)
            if time.monotonic() - saved > _SAVE_EVERY:
                make_durable(progress.file)
                progress.write(folder / PROGRESS)
                saved, unchecked = time.monotonic(), progress.file
                report()
        make_durable(len(sources.files) - 1)
    progress.write(folder / TOTALS)


def _opened(file: Path, progress: Progress) -> BinaryIO:
    file.touch()
    stream = file.open("r+b")
    stream.seek(progress.sizes()[file.name])
    return stream


def _batches(sources: Sources, encoder: Encoder, start: _Place) -> Iterator[_Batch]:
    """A compressed file cannot be entered in the middle. So the first is read again up to `start`."""
    batch, characters = _Batch(), 0
    for number in range(start.file, len(sources.files)):
        pieces = encoder.pieces(read_fragments(sources.files[number], sources.column, sources.separator))
        for count, piece in itertools.islice(enumerate(pieces, 1), start.pieces if number == start.file else 0, None):
            batch.append((_Place(number, count), piece))
            characters += len(piece.text) + 20  # a piece has a cost of its own
            if characters >= PIECE:
                note_background_progress()
                yield batch
                batch, characters = [], 0
    if batch:
        yield batch


def _encoded(batches: Iterable[_Batch], encoder: Encoder) -> Generator[tuple[_Batch, Any], None, None]:
    """In their order, with a few in work at a time.

    The threads are our own and end here. The tokenizer's would stay, and a loader worker forked later could hang.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pending = deque[tuple[_Batch, Future[Any]]]()
    with ThreadPoolExecutor(cores) as pool:
        for batch in batches:
            pending.append((batch, pool.submit(encoder.encode, [piece for _, piece in batch])))
            if len(pending) > 2 * cores:
                oldest, future = pending.popleft()
                yield oldest, future.result()
        yield from ((batch, future.result()) for batch, future in pending)
