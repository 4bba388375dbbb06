"""A corpus in the user's cache: finding it, having one process make it, and mapping it into memory."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from framework.atomic_files import replacing
from framework.data.datasets.corpus.encoding import Encoder
from framework.data.datasets.corpus.reading import format_of
from framework.data.datasets.corpus.tokenizing import (
    DOCUMENT,
    DOCUMENTS,
    PROGRESS,
    TOKENS,
    TOTALS,
    Progress,
    Sources,
    tokenize,
)
from framework.data.datasets.digests import Stamp
from framework.data.datasets.file_fingerprints import content_digest
from framework.data.datasets.source_files import large_files
from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError, abridge
from framework.user_cache import cache_file, explaining_failed_writes, one_process_at_a_time, write_to_cache

logger = logging.getLogger(__name__)

_VERSION = 1  # part of a corpus's name in the cache. Raise it whenever the same files would give other bytes there.
_MANY_FILES = 1024  # more than these share the files that keep their hashes
_LOG_EVERY = 10.0  # seconds
_CHUNK = 2**20  # documents
_CHOSEN = np.dtype([("end", "<i8"), ("number", "<i8")])


@contextmanager
def _always_logged() -> Iterator[None]:
    """Stages are first built in silence, and speak when they begin. This work may take hours, and is not done again."""
    silenced = logging.root.manager.disable
    logging.disable(logging.NOTSET)
    try:
        yield
    finally:
        logging.disable(silenced)


class Corpus:
    """`tokens` has all documents in the order of their files, and `documents` has a record of each."""

    def __init__(self, files: list[Path], column: str, separator: str | None, tokenizer: Any) -> None:
        self.files, self.name = files, abridge(files, 2)
        self.listing = large_files(files)._replace(are_large=len(files) <= _MANY_FILES)
        self._sources = sources = Sources(files, list(map(_stamp, files)), column, separator)
        encoder, formats = Encoder(tokenizer), list(map(format_of, files))
        identity = _VERSION, self._digest(sources), formats, column, separator, encoder.identity
        self.folder = cache_file("documents", identity)
        totals = Progress.read(self.folder / TOTALS) or self._make(sources, encoder)
        if not totals.documents:
            raise UsageError(f'There is no text in {self.name}. Check "path" and "column".')
        self.checksum = totals.checksum
        self.tokens = _mapped(self.folder / TOKENS, totals.dtype)[: totals.tokens]
        self.documents = _mapped(self.folder / DOCUMENTS, DOCUMENT)[: totals.documents]

    def cuts_like(self, other: "Corpus") -> bool:
        """Whether a file that both have gives both the same documents, if it gives them the same text at all."""
        return self._sources.separator == other._sources.separator or self._sources.column != other._sources.column

    def shared_files(self, other: "Corpus") -> list[Path]:
        theirs = set(other._sources.stamps)  # which know a file under any of its names
        return [file for file, stamp in zip(self.files, self._sources.stamps, strict=True) if stamp in theirs]

    def _digest(self, sources: Sources) -> str:
        """Of the files' content. One process reads them, and then it holds for as long as their stamps do."""
        note = cache_file("digests", (str(self.listing.folder), self.listing.names, sources.stamps))
        if digest := _read_digest(note):
            return digest
        with one_process_at_a_time(note, note_background_progress), _always_logged():
            if not (digest := _read_digest(note)):
                digest = content_digest(self.listing)
                sources.check_unchanged(range(len(self.files)))
                write_to_cache(note, [digest.encode()])
        return digest

    @_always_logged()
    def _make(self, sources: Sources, encoder: Encoder) -> Progress:
        size = sum(stamp.size for stamp in sources.stamps)
        logger.info("Tokenizing %s (%.1f MB) into %s", self.name, size / 1e6, self.folder)
        report = _Report(self.folder)
        with one_process_at_a_time(self.folder, report), explaining_failed_writes(self.folder):
            while not (totals := Progress.read(self.folder / TOTALS)):
                self.folder.mkdir(parents=True, exist_ok=True)
                tokenize(sources, encoder, self.folder, report)
        documents = "1 document" if totals.documents == 1 else f"{totals.documents:,} documents"
        logger.info("Tokenized: %s with %s tokens.", documents, f"{totals.tokens:,}")
        return totals

    def part(self, held_out: float, is_held_out: bool) -> npt.NDArray[Any]:
        """For each document of one part: its `number`, and its `end` among the tokens of that part."""
        limit = round(held_out * 2**32)
        file = self.folder / f"{'below' if is_held_out else 'from'}-{limit}.bin"
        if not file.exists():
            with one_process_at_a_time(file, note_background_progress), explaining_failed_writes(self.folder):
                if not file.exists():
                    with replacing(file, durable=True) as draft, draft.open("wb") as stream:
                        stream.writelines(self._chosen(limit, is_held_out))
        return _mapped(file, _CHOSEN)

    def _chosen(self, limit: int, is_below: bool) -> Iterator[bytes]:
        start = total = 0
        for first in range(0, len(self.documents), _CHUNK):
            chunk = self.documents[first : first + _CHUNK]
            numbers = np.flatnonzero((chunk["text_hash"].astype(np.int64) < limit) == is_below)
            lengths = np.diff(chunk["end"], prepend=start)[numbers]
            yield np.stack([total + lengths.cumsum(), first + numbers], axis=1).astype("<i8").tobytes()
            start, total = chunk["end"][-1], total + lengths.sum()


class _Report:
    """Logs now and then how far the work has come, whichever process does it."""

    def __init__(self, folder: Path) -> None:
        self._file, self._logged = folder / PROGRESS, time.monotonic()
        self._before = Progress.read(self._file)
        if self._before:
            logger.info("Going on from the %s tokens that are there already.", f"{self._before.tokens:,}")

    def __call__(self) -> None:
        note_background_progress()
        if (seconds := time.monotonic() - self._logged) > _LOG_EVERY and (now := Progress.read(self._file)):
            rate = (now.tokens - (self._before.tokens if self._before else 0)) / seconds
            logger.info(
                "Tokenizing: %d%% done, %s tokens, %s a second.", 100 * now.share, f"{now.tokens:,}", f"{rate:,.0f}"
            )
            self._logged, self._before = time.monotonic(), now


def _stamp(file: Path) -> Stamp:
    try:
        return Stamp.of(file.stat())
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}. Restore it, or take it out.") from None


def _read_digest(note: Path) -> str | None:
    with suppress(OSError, ValueError):
        return f"{int(note.read_text(), 16):032x}"
    return None


def _mapped(file: Path, dtype: Any) -> npt.NDArray[Any]:
    count = file.stat().st_size // np.dtype(dtype).itemsize
    return np.memmap(file, dtype, mode="r", shape=count) if count else np.empty(0, dtype)
