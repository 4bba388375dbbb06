"""Completing a JPEG that lacks its last few bytes, as some cameras and interrupted copies leave it."""

import io
import random
import re

import numpy as np

_START, _END, _SCAN = b"\xff\xd8", b"\xff\xd9", b"\xff\xda"
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # the markers that a length follows
_NOISE = random.Random(0).randbytes(4096).replace(b"\xff", b"\x55")
# Stands in for lost bytes. The restart markers carry a decoder that waits for them on to the next blocks.
_FILLER = b"".join(_NOISE + bytes([0xFF, 0xD0 + number % 8]) for number in range(128))

_MOST_LOST_SHARE, _MOST_LOST_PIXELS = 0.02, 64 * 64
# However small a picture is, its last bytes reach this many pixels: two blocks of brightness, and one of colour.
_LAST_BLOCKS = {"L": 2 * 8 * 8, "RGB": 17 * 17}


def complete_jpeg(data: bytes) -> bytes | None:
    """The file with an end marker. None if it is no short JPEG, or has lost more than the last blocks of its picture.

    What is lost are the pixels that change when other bytes follow. Pillow's own switch for short files holds for the
    whole process, and accepts any loss.
    """
    from PIL import Image

    if not data.startswith(_START) or data.endswith(_END):
        return None
    data = data.removesuffix(b"\xff")
    try:
        for mode, last_blocks in _LAST_BLOCKS.items():
            with Image.open(io.BytesIO(data + _END)) as ended, Image.open(io.BytesIO(data + _FILLER + _END)) as filled:
                if _coefficients_begun(data) < 64 * len(ended.getbands()):
                    return None
                ended.draft(mode, ended.size)
                filled.draft(mode, filled.size)
                lost = np.atleast_3d(np.asarray(ended.convert(mode)) != np.asarray(filled.convert(mode))).any(2)
            if lost.sum() > max(last_blocks, min(_MOST_LOST_SHARE * lost.size, _MOST_LOST_PIXELS)):
                return None
    except (OSError, SyntaxError):
        return None
    return data + _END


def _coefficients_begun(data: bytes) -> int:
    """A progressive JPEG may have lost whole scans. A band has 64 coefficients, each with one scan for its last bit."""
    count = position = 0
    while marker := _SEGMENT.search(data, position):
        position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        header = data[marker.end() + 2 : position]
        if marker.group() == _SCAN and position <= len(data) and len(header) >= 6:
            bands, (first, last, bits) = header[0], header[-3:]
            count += 0 if bits & 0x0F else bands * (last - first + 1)
    return count
