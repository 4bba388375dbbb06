"""Hashes of files' content. Each is kept in the user's cache, for as long as nothing has written to its file."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError
from framework.user_cache import cache_file, write_to_cache

# Bytes. A longer file is hashed in pieces, which ranks can share and a preempted launch does not lose.
PIECE = 2**30
_BLOCK = 2**20
# Seconds within which two writes may get the same time: the kernel's tick, or that of a disk with whole seconds.
_TICK, _COARSE_TICK = 0.02, 2.0

Progress = Callable[[int], None]  # is told how many more bytes have been read


class Stamp(NamedTuple):
    """Tools restore a file's modification time, but none can set the time of its last change."""

    size: int
    modified: int
    changed: int
    inode: int

    @classmethod
    def of(cls, stat: os.stat_result) -> "Stamp":
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def file_digest(file: Path) -> str:
    """For naming a cache by what it was made from."""
    try:
        pieces = [piece_digest(file, number, lambda _: note_background_progress()) for number in pieces_of(file)]
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}. Check the file and its permissions.") from None
    return hashlib.sha256("".join(pieces).encode()).hexdigest()


def pieces_of(file: Path) -> range:
    return range(max(1, -(-file.stat().st_size // PIECE)))


def piece_digest(file: Path, number: int, progress: Progress) -> str:
    identity, stamp = (str(file.resolve()), number, PIECE), Stamp.of(file.stat())
    digest, known_stamp = _load(identity).get("", ("", None))
    if known_stamp != stamp:
        _wait_out_tick(stamp)
        digest = _read(str(file), number * PIECE, PIECE, progress)
        _store(identity, {"": (digest, stamp)})
    return digest


def digests_in(folder: Path, names: Sequence[str], group: int, progress: Progress) -> list[str | None]:
    """Of many small files, which share one file in the cache: that of their `group`. None for an unreadable one."""
    known = _load(identity := (str(folder.resolve()), group))
    digests, has_news, base = list[str | None](), False, str(folder)
    for name in names:
        file = os.path.join(base, name)  # noqa: PTH118, a Path for each of a million files is slow
        progress(0)
        try:
            stamp = Stamp.of(os.stat(file))  # noqa: PTH116
            if name not in known or known[name][1] != stamp:
                _wait_out_tick(stamp)
                known[name], has_news = (_read(file, 0, stamp.size, progress), stamp), True
            digests.append(known[name][0])
        except OSError:  # its dataset reports that, or train.max_unreadable allows it
            digests.append(None)
    if has_news:
        _store(identity, known)
    return digests


def _wait_out_tick(stamp: Stamp) -> None:
    """After this, any write gives the file another stamp. So a stamp that still holds vouches for what was read."""
    tick = _TICK if stamp.changed % 10**9 else _COARSE_TICK
    if -tick < (age := time.time() - stamp.changed / 1e9) < tick:
        time.sleep(tick - age)


def _read(file: str, start: int, length: int, progress: Progress) -> str:
    digest = hashlib.sha256()
    with open(file, "rb", buffering=0) as stream:  # noqa: PTH123
        stream.seek(start)
        while length and (block := stream.read(min(length, _BLOCK))):
            digest.update(block)
            length -= len(block)
            progress(len(block))
    return digest.hexdigest()[:32]


def _load(identity: object) -> dict[str, tuple[str, Stamp]]:
    """Nothing, if the cache is missing or damaged, or the user has no home."""
    with suppress(OSError, RuntimeError, ValueError, TypeError, AttributeError):
        rows = json.loads(cache_file("digests", identity).read_bytes())
        return {name: (digest, Stamp(*stamp)) for name, (digest, stamp) in rows.items()}
    return {}


def _store(identity: object, known: dict[str, tuple[str, Stamp]]) -> None:
    with suppress(UsageError, RuntimeError):  # with no cache, the next launch reads the files again
        write_to_cache(cache_file("digests", identity), [json.dumps(known).encode()])
