"""Where each sample's files lie in a tar shard. The index is made once, cached, and read row by row."""

import json
import os
import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from framework.data.datasets.digests import file_digest
from framework.data.datasets.image_files import is_hidden
from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError
from framework.user_cache import cache_file, write_to_cache

_FORMAT = 2
_METADATA = re.compile(r"__[^/]*__(/|$)")  # WebDataset keeps such top-level names for what is no sample
_LITTER_FOLDERS = {"__MACOSX", "@eaDir", ".AppleDouble", ".ipynb_checkpoints"}
Members = dict[str, tuple[int, int]]  # the offset and the size of each field's bytes


class TarIndex:
    """Its file is a line of JSON, and then a row for each sample. Its name follows the shard's content."""

    def __init__(self, shard: Path) -> None:
        self.shard, self._stamp = str(shard.absolute()), _stamp(shard.stat())
        self._digest = file_digest(shard)
        self.file = cache_file("tar", (_FORMAT, self._digest))
        if not self._open():
            self._build()
            self._open()

    def _open(self) -> bool:
        with suppress(OSError, ValueError, LookupError, TypeError), self.file.open("rb") as file:
            header = json.loads(file.readline())
            self.fields: list[str] = header["fields"]
            self.count: int = header["count"]
            self.skipped: int = header["skipped"]  # files that belong to no sample
            self._row, self._start = _row_type(header["key"], len(self.fields)), file.tell()
            return bool(self.file.stat().st_size == self._start + self.count * self._row.itemsize)
        return False

    def _build(self) -> None:
        samples, skipped = _samples_in(self.shard)
        fields = sorted({field for members in samples.values() for field in members})
        keys = [os.fsencode(key) for key in samples]
        header = {"fields": fields, "count": len(samples), "skipped": skipped, "key": max(map(len, keys), default=1)}
        rows = np.zeros(len(samples), _row_type(max(map(len, keys), default=1), len(fields)))
        for row, key, members in zip(rows, keys, samples.values(), strict=True):
            row["key"], row["spans"] = key, [members.get(field, (0, 0)) for field in fields]
        write_to_cache(self.file, [json.dumps(header).encode(), b"\n", rows.tobytes()])

    def read(self, number: int, wanted: set[str] | None) -> tuple[str, dict[str, bytes]]:
        """A sample's key, and the bytes of those of its fields."""
        try:
            index = os.open(self.file, os.O_RDONLY)
        except FileNotFoundError:  # the cache has been cleared
            TarIndex(Path(self.shard))
            self._check(Path(self.shard).stat())
            index = os.open(self.file, os.O_RDONLY)
        size = self._row.itemsize
        key, spans = np.frombuffer(os.pread(index, size, self._start + number * size), self._row)[0].item()
        os.close(index)
        with open(self.shard, "rb", buffering=0) as shard:  # noqa: PTH123
            self._check(os.fstat(shard.fileno()))
            return os.fsdecode(key), {
                field: os.pread(shard.fileno(), length, offset)
                for field, (offset, length) in zip(self.fields, spans.tolist(), strict=True)
                if offset and (wanted is None or field in wanted)
            }

    def _check(self, stat: os.stat_result) -> None:
        if _stamp(stat) == self._stamp:
            return
        if file_digest(Path(self.shard)) != self._digest:
            raise UsageError(f"{self.shard} has changed while the run reads it. Launch again, and it is indexed anew.")
        self._stamp = _stamp(stat)  # it was only touched, as people do to keep a scratch disk from purging it


def _stamp(stat: os.stat_result) -> tuple[int, int, int]:
    """Without the inode, which a mounted bucket may change at any time."""
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _row_type(key_length: int, fields: int) -> np.dtype[np.void]:
    return np.dtype([("key", f"S{key_length}"), ("spans", "<i8", (fields, 2))])


def _samples_in(shard: str) -> tuple[dict[str, Members], int]:
    """Files whose names agree up to the first dot are one sample, wherever in the shard they lie. Counts the rest."""
    samples: dict[str, Members] = {}
    skipped = 0
    for member in _files_in(shard):
        folder, _, name = member.name.removeprefix("./").rpartition("/")
        stem, dot, field = name.partition(".")
        if not dot or _METADATA.match(member.name) or is_hidden(name) or _LITTER_FOLDERS & set(folder.split("/")):
            skipped += 1
            continue
        members = samples.setdefault(f"{folder}/{stem}".lstrip("/"), {})
        if field.lower() in members:
            raise UsageError(f"{shard} has {member.name} twice. Give each sample in a shard a name of its own.")
        members[field.lower()] = member.offset_data, member.size
    return samples, skipped


def _files_in(shard: str) -> Iterator[tarfile.TarInfo]:
    try:
        with tarfile.open(shard, "r:") as archive:
            for member in archive:
                note_background_progress()
                if member.islnk():  # tar stores a second name of one file so
                    target = archive.getmember(member.linkname)
                    member.offset_data, member.size = target.offset_data, target.size
                elif member.issym() or member.issparse():
                    raise UsageError(f"{member.name} in {shard} is a link or sparse. Pack it with: tar --dereference")
                if not member.isdir():
                    yield member
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it breaks off before its end")
    except (tarfile.TarError, OSError, KeyError) as error:
        raise UsageError(
            f"{shard} is damaged, or not a plain tar file ({error}). Fetch it again, or unpack it if it is compressed: "
            "random access needs that."
        ) from None
