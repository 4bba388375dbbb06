"""A checksum of the whole file, kept inside it.

A checkpoint is a zip archive, and the seal is that archive's comment. So it is renamed and copied with the file,
`torch.load` passes over it, and a file that a user edits and saves again is simply unsealed.
"""

import os
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

from framework.errors import DamagedCheckpoint

_MARK = b"samerun crc32 "
_LENGTH = len(_MARK) + 8
_END_RECORD, _END_RECORD_LENGTH = b"PK\x05\x06", 22  # its last two bytes are the length of the comment


def checksum_of(path: Path) -> str:
    """For a file that cannot hold its own."""
    with path.open("rb") as file:
        return f"{_checksum(file, path.stat().st_size):08x}"


def _seal_for(file: BinaryIO, length: int) -> bytes:
    return _MARK + b"%08x" % _checksum(file, length)


def _checksum(file: BinaryIO, length: int) -> int:
    file.seek(0)
    checksum = 0
    while block := file.read(min(length, 2**22)):
        checksum, length = zlib.crc32(block, checksum), length - len(block)
    return checksum


def seal(file: BinaryIO) -> None:
    """Seal an archive that `torch.save` has just written to a file open for reading and writing."""
    file.seek(-2, os.SEEK_END)
    file.write(struct.pack("<H", _LENGTH))
    file.write(_seal_for(file, file.tell()))


def check_seal(path: Path) -> None:
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _END_RECORD_LENGTH, 0))
        tail = file.read()
        unsealed = (tail[:4], tail[-2:]) == (_END_RECORD, b"\0\0") if is_archive else _MARK not in tail
        if not unsealed and tail[-_LENGTH:] != _seal_for(file, max(size - _LENGTH, 0)):
            cause = "its checksum does not match" if _MARK in tail else "its end is missing or altered"
            raise DamagedCheckpoint(f"{path} is damaged: {cause}")
