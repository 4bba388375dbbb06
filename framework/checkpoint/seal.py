"""A checksum of the whole file, kept inside it.

A checkpoint is a zip archive, and the seal is that archive's comment. So it is renamed and copied with the file,
`torch.load` passes over it, and a file that a user edits and saves again is simply unsealed.

The archive's own CRCs would not do. They leave out its directory, where one flipped bit can make `torch.load` return
a tensor that it never filled, and `torch.serialization.set_crc32_options` turns them off.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch

from framework.errors import DamagedCheckpoint

_MARK = b"samerun crc32 "
_BLOCK = 2**22  # bytes, which stay in the processor's cache between the checksum and the write
_LENGTH = len(_MARK) + 8
_END_RECORD, _END_RECORD_LENGTH = b"PK\x05\x06", 22  # its last two bytes are the length of the comment


def checksum_of(path: Path) -> str:
    """For a file that cannot hold its own."""
    with path.open("rb") as file:
        return f"{_checksum(file, path.stat().st_size):08x}"


def _seal_of(checksum: int) -> bytes:
    return _MARK + b"%08x" % checksum


def _checksum(file: BinaryIO, length: int) -> int:
    file.seek(0)
    checksum = 0
    while block := file.read(min(length, _BLOCK)):
        checksum, length = zlib.crc32(block, checksum), length - len(block)
    return checksum


def save_sealed(content: Any, file: BinaryIO) -> None:
    """`torch.save`, with the checksum taken as the bytes go by."""
    stream = _Sealing(file)
    torch.save(content, stream)  # type: ignore[arg-type]
    stream.seal()


class _Sealing:
    """A stream that checksums what it writes, and holds back the last two bytes: the length of the zip comment."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum, self._held = file, 0, b""

    def write(self, data: bytes | memoryview) -> int:
        rest = memoryview(data) if len(data) >= 2 else self._held + data
        if len(data) >= 2:
            self._pass_on(self._held)
        for start in range(0, len(rest) - 2, _BLOCK):
            self._pass_on(rest[start : min(start + _BLOCK, len(rest) - 2)])
        self._held = bytes(rest[-2:])
        return len(data)

    def _pass_on(self, block: bytes | memoryview) -> None:
        self._checksum = zlib.crc32(block, self._checksum)
        self._file.write(block)

    def flush(self) -> None:
        self._file.flush()

    def seal(self) -> None:
        self._pass_on(struct.pack("<H", _LENGTH))
        self._file.write(_seal_of(self._checksum))


def check_seal(path: Path) -> None:
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _END_RECORD_LENGTH, 0))
        tail = file.read()
        unsealed = (tail[:4], tail[-2:]) == (_END_RECORD, b"\0\0") if is_archive else _MARK not in tail
        if not unsealed and tail[-_LENGTH:] != _seal_of(_checksum(file, max(size - _LENGTH, 0))):
            cause = "its checksum does not match" if _MARK in tail else "its end is missing or altered"
            raise DamagedCheckpoint(f"{path} is damaged: {cause}")
