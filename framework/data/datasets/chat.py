"""Conversations to fine-tune a language model on. They are tokenized once, and mapped from the user's cache."""

import bisect
import itertools
import logging
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.chat_entries import chat_tokenizer
from framework.data.datasets.conversations import read_samples
from framework.data.datasets.digests import file_digest
from framework.data.datasets.fields import Paths, expand
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.data.orders import Indices
from framework.distributed.launchers import placement
from framework.errors import UsageError
from framework.user_cache import cache_file, write_to_cache

logger = logging.getLogger(__name__)

NO_TARGET = -100
PACKED = "conversation_lengths"  # the key of a sample that has several
_FORMAT = 2
_TOO_LONG = ("error", "cut", "drop")
_SHOWN = 300  # characters at each end of a long text


class Chat(Dataset[dict[str, torch.Tensor]]):
    """A sample has `input_ids`, and `labels` that are the same in the answers and -100 elsewhere."""

    def __init__(
        self,
        path: Paths,
        tokenizer: Any = None,
        max_length: int = 2048,
        too_long: str = "error",
        pack: bool = False,
        template: str | bool | None = None,
        root: str | Path | None = None,
        to_predict: bool = False,
    ) -> None:
        """`to_predict` keeps each row as a sample, whole, with an answer or without."""
        if not (type(max_length) is int and max_length > 1 and too_long in _TOO_LONG and isinstance(pack, bool)):
            raise UsageError(
                f'The chat dataset\'s "max_length" should be a number of tokens, "too_long" one of {_TOO_LONG} and '
                f'"pack" True or False, not {max_length!r}, {too_long!r} and {pack!r}.'
            )
        self.tokenizer = chat_tokenizer(tokenizer, template)
        self._files = [_Tokenized(file, self.tokenizer, to_predict) for file in expand(path, root)]
        # For each conversation: its file's number, its line, its first token and its length.
        rows = np.concatenate([np.insert(file.rows, 0, number, axis=1) for number, file in enumerate(self._files)])
        self._rows = rows if to_predict else self._within(rows, max_length, too_long)
        self.is_packed, lengths = pack and not to_predict and len(self._rows) > 0, self._rows[:, 3]
        self._starts = np.arange(len(lengths) + 1)
        if self.is_packed:
            packs = _best_fit(lengths, max_length)
            self._rows, self._starts = self._rows[np.concatenate(packs)], np.cumsum([0, *map(len, packs)])
        self.lengths = np.diff(np.concatenate([[0], self._rows[:, 3].cumsum()])[self._starts])

    def _within(self, rows: Indices, most: int, too_long: str) -> Indices:
        if not len(over := np.flatnonzero(rows[:, 3] > most)):
            return rows
        file, line, _, length = rows[over[0]].tolist()
        account = f"{len(over)} of {len(rows)} conversations are over max_length, which is {most} tokens."
        if too_long == "error":
            raise UsageError(
                f"{account} The first is line {line} of {self._files[file].path}, with {length}, and the longest has "
                f'{rows[:, 3].max()}. Raise it, or set "too_long" to "cut" or "drop".'
            )
        rows[over, 3] = most
        dropped = [n for n in over if too_long == "drop" or not (self._tokens(rows[n])[1:] < 0).any()]
        if placement().rank == 0:
            logger.info("%s %d are cut, and %d are dropped.", account, len(over) - len(dropped), len(dropped))
        return np.delete(rows, dropped, axis=0)

    def _tokens(self, row: Indices) -> Indices:
        file, _, start, length = row.tolist()
        return np.array(self._files[file].tokens[start : start + length], np.int64)

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [large_files([file.path for file in self._files])]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def _rows_of(self, index: int) -> Indices:
        index = range(len(self))[index]
        return self._rows[self._starts[index] : self._starts[index + 1]]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        rows = self._rows_of(index)
        tokens, lengths = torch.from_numpy(np.concatenate(list(map(self._tokens, rows)))), torch.tensor(rows[:, 3])
        labels = torch.where(tokens < 0, ~tokens, NO_TARGET)
        labels[lengths.cumsum(0) - lengths] = NO_TARGET  # nothing comes before a first token to predict it from
        sample = {"input_ids": torch.where(tokens < 0, ~tokens, tokens), "labels": labels}
        return sample | {PACKED: lengths} if self.is_packed else sample

    def file_of(self, index: int) -> str:
        return " ".join(f"{self._files[file].path.name}:{line}" for file, line, _, _ in self._rows_of(index).tolist())

    def _trained_text(self, index: int) -> str:
        """Of a pack, the first conversation."""
        row, parts = self._rows_of(index)[0], []
        for is_answer, tokens in itertools.groupby(self._tokens(row).tolist(), lambda token: token < 0):
            ids = [~token if is_answer else token for token in tokens]
            text = _printable(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
            parts.append(f"«{text}»" if is_answer else text)
        where = f"Line {row[1]} of {self._files[row[0]].path.name}"
        return f"{where}, with what is trained on between « and »:\n" + textwrap.indent("".join(parts), "    ")


def _printable(text: str) -> str:
    """Without the middle of a long text, and without characters that a terminal would act on."""
    if len(text) > 2 * _SHOWN:
        text = f"{text[:_SHOWN]} [{len(text) - 2 * _SHOWN:,} more characters] {text[-_SHOWN:]}"
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def _best_fit(lengths: Indices, room: int) -> list[list[int]]:
    """From the longest down, each goes to the fullest pack that has room. This is part of the checkpoint format."""
    packs, by_space, spaces = list[list[int]](), defaultdict[int, list[list[int]]](list), [room]
    for number in np.argsort(-lengths, kind="stable").tolist():
        space = spaces[bisect.bisect_left(spaces, lengths[number])]
        if space == room:
            packs.append(pack := [])
        else:
            pack = by_space[space].pop()
            if not by_space[space]:
                spaces.remove(space)
        pack.append(number)
        if not by_space[left := space - int(lengths[number])]:
            bisect.insort(spaces, left)
        by_space[left].append(pack)
    return packs


class _Tokenized:
    """A file's cache has the ids, inverted in answers; each conversation's line and length; and their count."""

    def __init__(self, path: Path, tokenizer: Any, to_predict: bool) -> None:
        self.path = path
        of_tokenizer = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
        cache = cache_file("chat", (_FORMAT, file_digest(path), of_tokenizer, to_predict))
        if not self._open(cache):
            write_to_cache(cache, (np.asarray(part, "<i4").tobytes() for part in self._pieces(tokenizer, to_predict)))
            self._open(cache)

    def _pieces(self, tokenizer: Any, to_predict: bool) -> Iterator[Any]:
        table = []
        for line, (ids, is_answer) in read_samples(self.path, tokenizer, to_predict):
            table.append((line, len(ids)))
            yield np.where(is_answer, np.invert(ids), ids)
        yield from (table, [len(table)])

    def _open(self, cache: Path) -> bool:
        with suppress(OSError, ValueError):
            numbers = np.memmap(cache, "<i4", mode="r")
            self.tokens, table = np.split(numbers[:-1], [len(numbers) - 1 - 2 * int(numbers[-1])])
            lines, lengths = np.array(table, np.int64).reshape(int(numbers[-1]), 2).T
            self.rows = np.stack([lines, lengths.cumsum() - lengths, lengths], axis=1)
            return bool(lengths.sum() == len(self.tokens))
        return False
