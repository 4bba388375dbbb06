"""The rows of a JSON file: one object on each line, or an array of them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from framework.data.datasets.text_files import check_utf8
from framework.errors import UsageError

_BLOCK = 2**20  # characters
_LONGEST_ROW = 2**26
_LONGEST_TOKEN = len("-Infinity")
_SPACE = re.compile(r"[ \t\n\ufeff]*")  # files that were joined may each have had a byte order mark


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is there twice")
    return result


class JsonRows:
    """Hands `json` one row at a time, so that an array need not fit in memory and each row has a line number."""

    def __init__(self, stream: TextIO, file: Path) -> None:
        self._stream, self._file = stream, file
        self._decoder = json.JSONDecoder(object_pairs_hook=_as_object)
        self._text, self._position, self._line = "", 0, 1
        self.characters = 0  # how many it has passed

    def rows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        if self._take("["):
            yield from self._items()
            if self._peek():
                raise self._error("more follows the array of rows. Write one array, or one object on each line")
        while self._peek():
            line, row = self._line, self._value()
            if not isinstance(row, dict):
                raise self._error('a row should be an object, like {"text": "Hello"}', line)
            yield line, row

    def _items(self) -> Iterator[tuple[int, dict[str, Any]]]:
        if self._take("]"):
            return
        while True:
            self._peek()
            line, item = self._line, self._value()
            yield line, item if isinstance(item, dict) else {"text": item}  # as Hugging Face's `datasets` names it
            if self._take("]"):
                return
            if not self._take(","):
                raise self._error("a comma or the array's closing bracket should come here")

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_go_on = error.pos + _LONGEST_TOKEN >= len(self._text) or error.msg.startswith("Unterminated")
                if may_go_on and self._read_more():
                    continue
                line = self._line + self._text.count("\n", self._position, error.pos)
                near = self._text[max(self._position, error.pos - 20) : error.pos + 20]
                where = f"near {near!r}" if line == self._line else f"on line {line}, near {near!r}"
                raise self._error(f"{error.msg.removesuffix(' at')} {where}") from None
            except ValueError as error:
                raise self._error(str(error)) from None
            if end + _LONGEST_TOKEN < len(self._text) or not self._read_more():  # a number may have been cut short
                self._advance(end)
                return value

    def _peek(self) -> str:
        """Passes over white space, and gives the next character. At the end of the file, that is empty."""
        while True:
            self._advance(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _take(self, character: str) -> bool:
        is_next = self._peek() == character
        if is_next:
            self._advance(self._position + 1)
        return is_next

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self.characters += position - self._position
        self._position = position

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        if len(rest) > _LONGEST_ROW:
            raise self._error(f"the row is over {_LONGEST_ROW:,} characters long")
        block = self._stream.read(max(_BLOCK, len(rest)))  # doubling, so that a very long row is parsed few times
        if block:
            check_utf8(block, self._file, self._line + rest.count("\n"))
            self._text, self._position = rest + block, 0
        return bool(block)

    def _error(self, cause: str, line: int | None = None) -> UsageError:
        return UsageError(f"Line {line or self._line} of {self._file} does not read as JSON: {cause}. Correct it.")
