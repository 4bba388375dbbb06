"""Prompts for a model to answer, each with the other columns of its row."""

import functools
import json
import logging
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from framework.data.datasets.chat_entries import chat_tokenizer, check_length_options, too_long_error
from framework.data.datasets.chat_rows import Row, conversation_of
from framework.data.datasets.conversations import RowReader, read_rows, without_nulls
from framework.data.datasets.fields import Paths, expand
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.data.datasets.tokenized_rows import TokenizedFile, rows_of, shown, tokens_at
from framework.distributed.launchers import placement
from framework.errors import abridge
from framework.huggingface.answers import Sample

logger = logging.getLogger(__name__)

PROMPT_IDS = "prompt_ids"
_OF_PROMPT = ("prompt", "system", "system_prompt", "tools", "chat_template_kwargs")


def prompt_of(reader: RowReader, row: Row) -> list[Sample]:
    """One sample, which awaits its answer. It raises ValueError."""
    own = without_nulls({key: row.get(key) for key in _OF_PROMPT})
    if not isinstance(own.get("prompt"), str | list) or not own["prompt"]:
        raise ValueError(f'it has the keys {abridge(map(repr, row), 6) or "none"}, and no "prompt" to answer. Add one')
    if not reader.is_plain(own) and conversation_of(own)[0].messages[-1]["role"] == "assistant":
        raise ValueError('its "prompt" ends with an answer already. Move that message to another column')
    reader.refuse_misread(row, ["prompt"])
    return reader.to_predict(own)


class Prompts(Dataset[Row]):
    """A sample is a row as the file has it, with `prompt_ids` added. A column that only other rows have is None."""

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
        """`to_predict` keeps each row."""
        check_length_options("prompts", max_length, too_long, may_cut=False)
        self.tokenizer = chat_tokenizer(tokenizer, template, "prompts")
        samples_of = functools.partial(prompt_of, RowReader(self.tokenizer))
        self._files = [TokenizedFile(file, self.tokenizer, samples_of, "prompts") for file in expand(path, root)]
        columns, texts = dict[str, None](), []
        for _, row in (found for file in self._files for found in read_rows(file.path)):
            columns |= dict.fromkeys(row)
            texts.append(json.dumps(row))  # as text, a row is small, and no reward function can change it
        rows = rows_of(self._files)
        is_kept = np.full(len(rows), True) if to_predict else rows[:, 3] <= max_length
        if len(over := rows[~is_kept]):
            account = f"{len(over)} of {len(rows)} prompts are over max_length, which is {max_length} tokens."
            if too_long == "error":
                raise too_long_error(account, self._files[over[0, 0]].path, over[0, 1], over[:, 3], '"drop"')
            if placement().rank == 0:
                logger.info("%s They are dropped.", account)
        self.columns, self._rows = tuple(columns), rows[is_kept]
        self._texts = tuple(text for text, keep in zip(texts, is_kept, strict=True) if keep)

    @property
    def longest_input(self) -> int:
        return int(self._rows[:, 3].max(initial=0))

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [large_files([file.path for file in self._files])]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        row: Row = json.loads(self._texts[index])
        return dict.fromkeys(self.columns) | row | {PROMPT_IDS: tokens_at(self._files, self._rows[index]).tolist()}

    def file_of(self, index: int) -> str:
        file, line, _, _ = self._rows[index].tolist()
        return f"{self._files[file].path.name}:{line}"

    def _trained_text(self, index: int) -> str:
        file, line, _, _ = (row := self._rows[index]).tolist()
        text = textwrap.indent(shown(tokens_at(self._files, row), self.tokenizer), "    ")
        return f"Line {line} of {self._files[file].path.name}, as the model is prompted:\n{text}"
