"""A set of any size in a few kilobytes, from two of which the items that differ can be read back.

It is an invertible Bloom filter. An item is XORed into four cells, so what two sets share cancels out. A cell that is
left with one item shows by that item's checksum, and taking the item out may leave other cells with one. That works
for about 40 items. Each further level holds an eighth of the one before, so that of more, some can still be read.
"""

import base64
import hashlib

_LEVELS, _ROWS, _COLUMNS = 6, 4, 16
_CELLS = _ROWS * _COLUMNS  # of a level
_CHECKSUM = 7  # bytes. Four choose the cells, and three the levels.


class Sketch:
    """An item is bytes that do not end in a zero. This is part of the checkpoint format."""

    def __init__(self, text: str = "") -> None:
        cells = [int.from_bytes(base64.b64decode(cell), "little") for cell in text.split(",")]
        self._cells = cells + [0] * (_LEVELS * _CELLS - len(cells))

    def __str__(self) -> str:
        return ",".join(base64.b64encode(_as_bytes(cell)).decode() for cell in self._cells).rstrip(",")

    def toggle(self, item: bytes) -> None:
        """Adds it, or takes it out if it is there."""
        checksum = _checksum(item)
        value, draw = int.from_bytes(checksum + item, "little"), int.from_bytes(checksum[_ROWS:], "little")
        for level in range(_LEVELS):
            if draw % 8**level:
                break
            for row in range(_ROWS):
                self._cells[level * _CELLS + row * _COLUMNS + checksum[row] % _COLUMNS] ^= value

    def toggle_all(self, other: "Sketch") -> None:
        self._cells = [ours ^ theirs for ours, theirs in zip(self._cells, other._cells, strict=True)]

    def drain(self) -> list[bytes]:
        """Takes out the items that can be read."""
        items: list[bytes] = []
        while (item := self._lone_item()) and item not in items:
            items.append(item)
            self.toggle(item)
        return items

    def is_empty(self) -> bool:
        return not any(self._cells)

    def _lone_item(self) -> bytes | None:
        for cell in map(_as_bytes, filter(None, self._cells)):
            if cell[:_CHECKSUM] == _checksum(cell[_CHECKSUM:]):
                return cell[_CHECKSUM:]
        return None


def _checksum(item: bytes) -> bytes:
    return hashlib.sha256(item).digest()[:_CHECKSUM]


def _as_bytes(cell: int) -> bytes:
    return cell.to_bytes((cell.bit_length() + 7) // 8, "little")
