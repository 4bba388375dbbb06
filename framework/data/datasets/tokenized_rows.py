"""The samples that a file's rows give, tokenized once and mapped from the user's cache."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.data.datasets.conversations import SamplesOfRow, read_samples
from framework.data.datasets.digests import file_digest
from framework.data.orders import Indices
from framework.huggingface.answers import Sample
from framework.user_cache import cache_file, write_to_cache

NO_TARGET = -100
_FORMAT = 3
_SHOWN = 300  # characters at each end of a long text


class TokenizedFile:
    """Its cache has the ids, inverted in answers; each sample's line and length; and their count."""

    def __init__(self, path: Path, tokenizer: Any, samples_of: SamplesOfRow, reading: object) -> None:
        """`reading` tells apart the ways in which one file can be read."""
        self.path = path
        of_tokenizer = tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map
        cache = cache_file("chat", (_FORMAT, file_digest(path), of_tokenizer, reading))
        if not self._open(cache):
            write_to_cache(cache, (np.asarray(part, "<i4").tobytes() for part in self._pieces(samples_of)))
            self._open(cache)

    def _pieces(self, samples_of: SamplesOfRow) -> Iterator[Any]:
        table = []
        for line, sample in read_samples(self.path, samples_of):
            table.append((line, len(sample.ids)))
            yield marked(sample)
        yield from (table, [len(table)])

    def _open(self, cache: Path) -> bool:
        with suppress(OSError, ValueError):
            numbers = np.memmap(cache, "<i4", mode="r")
            self.tokens, table = np.split(numbers[:-1], [len(numbers) - 1 - 2 * int(numbers[-1])])
            lines, lengths = np.array(table, np.int64).reshape(int(numbers[-1]), 2).T
            self.rows = np.stack([lines, lengths.cumsum() - lengths, lengths], axis=1)
            return bool(lengths.sum() == len(self.tokens))
        return False


def rows_of(files: list[TokenizedFile]) -> Indices:
    """For each sample: its file's number, its line, its first token and its length."""
    return np.concatenate([np.insert(file.rows, 0, number, axis=1) for number, file in enumerate(files)])


def tokens_at(files: list[TokenizedFile], row: Indices) -> Indices:
    file, _, start, length = row.tolist()
    return np.array(files[file].tokens[start : start + length], np.int64)


def marked(sample: Sample) -> Indices:
    """Its ids, inverted in answers."""
    return np.where(sample.is_answer, np.invert(sample.ids), sample.ids)


def ids_and_labels(marked_ids: Indices) -> dict[str, torch.Tensor]:
    tokens = torch.from_numpy(marked_ids)
    labels = torch.where(tokens < 0, ~tokens, NO_TARGET)
    labels[0] = NO_TARGET  # nothing comes before a first token to predict it from
    return {"input_ids": torch.where(tokens < 0, ~tokens, tokens), "labels": labels}


def shown(marked_ids: Indices, tokenizer: Any) -> str:
    """The text, with its answers between « and »."""
    parts = []
    for is_answer, tokens in itertools.groupby(marked_ids.tolist(), lambda token: token < 0):
        ids = [~token if is_answer else token for token in tokens]
        text = _printable(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
        parts.append(f"«{text}»" if is_answer else text)
    return "".join(parts)


def _printable(text: str) -> str:
    """Without the middle of a long text, and without characters that a terminal would act on."""
    if len(text) > 2 * _SHOWN:
        text = f"{text[:_SHOWN]} [{len(text) - 2 * _SHOWN:,} more characters] {text[-_SHOWN:]}"
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
