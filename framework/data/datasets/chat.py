"""Conversations to fine-tune a language model on. They are tokenized once, and mapped from the user's cache."""

import bisect
import logging
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.chat_entries import chat_tokenizer, check_length_options, too_long_error
from framework.data.datasets.conversations import RowReader
from framework.data.datasets.fields import Paths, expand
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.data.datasets.tokenized_rows import NO_TARGET, TokenizedFile, ids_and_labels, rows_of, shown, tokens_at
from framework.data.orders import Indices
from framework.distributed.launchers import placement
from framework.errors import UsageError

logger = logging.getLogger(__name__)

PACKED = "conversation_lengths"  # the key of a sample that has several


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
        check_length_options("chat", max_length, too_long)
        if not isinstance(pack, bool):
            raise UsageError(f'The chat dataset\'s "pack" should be True or False, not {pack!r}.')
        self.tokenizer = chat_tokenizer(tokenizer, template)
        reader = RowReader(self.tokenizer)
        samples_of = reader.to_predict if to_predict else reader.to_train
        self._files = [TokenizedFile(file, self.tokenizer, samples_of, to_predict) for file in expand(path, root)]
        rows = rows_of(self._files)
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
        account = f"{len(over)} of {len(rows)} conversations are over max_length, which is {most} tokens."
        if too_long == "error":
            file, line, _, _ = rows[over[0]].tolist()
            raise too_long_error(account, self._files[file].path, line, rows[over, 3], '"cut" or "drop"')
        rows[over, 3] = most
        dropped = [n for n in over if too_long == "drop" or not (self._tokens(rows[n])[1:] < 0).any()]
        if placement().rank == 0:
            logger.info("%s %d are cut, and %d are dropped.", account, len(over) - len(dropped), len(dropped))
        return np.delete(rows, dropped, axis=0)

    def _tokens(self, row: Indices) -> Indices:
        return tokens_at(self._files, row)

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [large_files([file.path for file in self._files])]

    def __len__(self) -> int:
        return len(self._starts) - 1

    def _rows_of(self, index: int) -> Indices:
        index = range(len(self))[index]
        return self._rows[self._starts[index] : self._starts[index + 1]]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        rows = self._rows_of(index)
        sample, lengths = ids_and_labels(np.concatenate(list(map(self._tokens, rows)))), torch.tensor(rows[:, 3])
        sample["labels"][lengths.cumsum(0) - lengths] = NO_TARGET  # the first token of each conversation
        return sample | {PACKED: lengths} if self.is_packed else sample

    def file_of(self, index: int) -> str:
        return " ".join(f"{self._files[file].path.name}:{line}" for file, line, _, _ in self._rows_of(index).tolist())

    def _trained_text(self, index: int) -> str:
        """Of a pack, the first conversation."""
        row = self._rows_of(index)[0]
        text = textwrap.indent(shown(self._tokens(row), self.tokenizer), "    ")
        return f"Line {row[1]} of {self._files[row[0]].path.name}, with what is trained on between « and »:\n{text}"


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
