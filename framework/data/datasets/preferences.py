"""Pairs of a chosen and a rejected answer to one prompt."""

import functools
import logging
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.chat_entries import chat_tokenizer, check_length_options, too_long_error
from framework.data.datasets.conversations import RowReader
from framework.data.datasets.fields import Paths, expand
from framework.data.datasets.preference_rows import SIDES, pair_of
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.data.datasets.tokenized_rows import TokenizedFile, ids_and_labels, rows_of, shown, tokens_at
from framework.data.orders import Indices
from framework.distributed.launchers import placement

logger = logging.getLogger(__name__)


class Preferences(Dataset[dict[str, dict[str, torch.Tensor]]]):
    """A sample has `chosen` and `rejected`. Each is like a sample of `chat`, with the prompt and that answer."""

    def __init__(
        self,
        path: Paths,
        tokenizer: Any = None,
        max_length: int = 2048,
        too_long: str = "error",
        template: str | bool | None = None,
        root: str | Path | None = None,
        to_predict: bool = False,
    ) -> None:
        """`to_predict` keeps each row, whole."""
        check_length_options("preferences", max_length, too_long)
        self.tokenizer = chat_tokenizer(tokenizer, template, "preferences")
        samples_of = functools.partial(pair_of, RowReader(self.tokenizer))
        self._files = [TokenizedFile(file, self.tokenizer, samples_of, "pairs") for file in expand(path, root)]
        pairs = rows_of(self._files).reshape(-1, 2, 4)
        self._pairs = pairs if to_predict else self._within(pairs, max_length, too_long)
        self.lengths = 2 * self._pairs[:, :, 3].max(1)  # for a budget of tokens: the shorter answer is padded

    def _within(self, pairs: Indices, most: int, too_long: str) -> Indices:
        lengths = pairs[:, :, 3].max(1)
        if not len(over := np.flatnonzero(lengths > most)):
            return pairs
        account = f"{len(over)} of {len(pairs)} pairs are over max_length, which is {most} tokens."
        if too_long == "error":
            file, line, _, _ = pairs[over[0], 0].tolist()
            raise too_long_error(account, self._files[file].path, line, lengths[over], '"cut" or "drop"')
        pairs[:, :, 3] = pairs[:, :, 3].clip(max=most)
        dropped = [n for n in over if too_long == "drop" or not self._can_be_compared(pairs[n])]
        if placement().rank == 0:
            logger.info("%s %d are cut, and %d are dropped.", account, len(over) - len(dropped), len(dropped))
        return np.delete(pairs, dropped, axis=0)

    def _can_be_compared(self, pair: Indices) -> bool:
        chosen, rejected = (tokens_at(self._files, row) for row in pair)
        return bool((chosen < 0).any() and (rejected < 0).any() and not np.array_equal(chosen, rejected))

    @property
    def longest_input(self) -> int:
        return int(self._pairs[:, :, 3].max(initial=1)) - 1

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [large_files([file.path for file in self._files])]

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> dict[str, dict[str, torch.Tensor]]:
        rows = zip(SIDES, self._pairs[index], strict=True)
        return {side: ids_and_labels(tokens_at(self._files, row)) for side, row in rows}

    def file_of(self, index: int) -> str:
        file, line, _, _ = self._pairs[index, 0].tolist()
        return f"{self._files[file].path.name}:{line}"

    def _trained_text(self, index: int) -> str:
        file, line, _, _ = self._pairs[index, 0].tolist()
        texts = (shown(tokens_at(self._files, row), self.tokenizer) for row in self._pairs[index])
        sides = (f"\n  {side}:\n{textwrap.indent(text, '    ')}" for side, text in zip(SIDES, texts, strict=True))
        return f"Line {line} of {self._files[file].path.name}, with what is compared between « and »:{''.join(sides)}"
