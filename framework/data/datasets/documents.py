"""The dataset `documents`: raw text to pre-train on, tokenized once and packed into rows."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.chat_entries import fast_tokenizer
from framework.data.datasets.corpus.cache import Corpus
from framework.data.datasets.corpus.reading import corpus_files
from framework.data.datasets.fields import Paths
from framework.data.datasets.origins import parts_of
from framework.data.datasets.source_files import Chosen, SourceFiles
from framework.distributed.context import ProcessContext
from framework.errors import UsageError, abridge


class Documents(Dataset[dict[str, torch.Tensor]]):
    """A sample is `length` tokens and the one after them, with which the next begins. The last may be shorter.

    If `separate`, it has `position_ids` that begin anew with each document.
    """

    def __init__(
        self,
        path: Paths,
        length: int,
        column: str = "text",
        tokenizer: Any = None,
        separate: bool = True,
        separator: str | None = None,
        held_out: float = 0,
        split: str = "train",
        root: str | Path | None = None,
        to_predict: bool = False,
    ) -> None:
        """`to_predict` begins a sample with each document, and leaves out the end tokens."""
        _check_arguments(length, column, separate, separator, held_out, split)
        files = corpus_files(path, root)
        self.tokenizer = fast_tokenizer(tokenizer, "documents")
        self.tokens_per_sample, self.is_packed = length, separate and not to_predict
        self.held_out, self.split = held_out, split
        self._corpus = corpus = Corpus(files, column, separator, self.tokenizer)
        # For each document that is used: its number in the corpus, and where it ends among the tokens that are used.
        self._numbers: Any = range(len(corpus.documents))
        self._ends = corpus.documents["end"]
        if held_out:
            part = corpus.part(held_out, is_held_out=split == "val")
            self._numbers, self._ends = part["number"], part["end"]
            if not len(part):
                raise UsageError(
                    f'With "held_out" at {held_out}, none of the {len(corpus.documents):,} documents in {corpus.name} '
                    f"is in the split {split!r}. Change it. A text file is one document, unless you give a "
                    '"separator", such as "\\n\\n" for a blank line.'
                )
        self._last_samples = None  # to predict: for each document, the number of samples up to its end
        if to_predict:
            self._last_samples = np.maximum(-(-(np.diff(self._ends, prepend=0) - 2) // length), 1).cumsum()

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [self._corpus.listing]

    def __len__(self) -> int:
        if self._last_samples is not None:
            return int(self._last_samples[-1])
        return -(-(int(self._ends[-1]) - 1) // self.tokens_per_sample)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        parts = [self._corpus.tokens[start:stop] for _, start, stop in self._stretches(index)]
        sample = {"input_ids": torch.from_numpy(np.concatenate(parts, dtype=np.int64))}
        if self.is_packed:
            sample["position_ids"] = torch.from_numpy(np.concatenate([np.arange(len(part)) for part in parts]))
        return sample

    def file_of(self, index: int) -> str:
        """The file and the line of each of its documents."""
        records = (self._corpus.documents[number] for number, _, _ in self._stretches(index))
        return abridge((f"{self._corpus.listing.names[record['file']]}:{record['line']}" for record in records), 8)

    def _span(self, index: int) -> tuple[int, int]:
        """Where a sample lies among the tokens that are used."""
        index, length = range(len(self))[index], self.tokens_per_sample
        if self._last_samples is None:
            return index * length, min((index + 1) * length + 1, int(self._ends[-1]))
        place = bisect.bisect_right(self._last_samples, index)
        start = (
            int(self._ends[place - 1] + (index - self._last_samples[place - 1]) * length) if place else index * length
        )
        return start, max(min(start + length + 1, int(self._ends[place]) - 1), start + 1)

    def _stretches(self, index: int) -> Iterator[tuple[int, int, int]]:
        """For each document in a sample: its number, and where the sample's part of it lies in the corpus."""
        start, stop = self._span(index)
        place = bisect.bisect_right(self._ends, start)  # NumPy's search would copy the column
        while start < stop:
            number, end = int(self._numbers[place]), int(self._ends[place])
            shift = int(self._corpus.documents["end"][number]) - end
            yield number, start + shift, min(end, stop) + shift
            start, place = end, place + 1


def _check_arguments(length: Any, column: Any, separate: Any, separator: Any, held_out: Any, split: Any) -> None:
    for name, value, is_right, wanted in (
        ("length", length, type(length) is int and length > 0, "a number of tokens"),
        ("column", column, isinstance(column, str), "the name of one column"),
        ("separate", separate, isinstance(separate, bool), "True or False"),
        ("separator", separator, separator is None or (isinstance(separator, str) and separator), 'text like "\\n\\n"'),
        ("held_out", held_out, isinstance(held_out, int | float) and 0 <= held_out < 1, "a fraction, like 0.01"),
        ("split", split, split in ("train", "val"), '"train" or "val"'),
    ):
        if not is_right:
            raise UsageError(f'The documents dataset\'s "{name}" should be {wanted}, not {value!r}.')
    if split == "val" and not held_out:
        raise UsageError('The split "val" of documents is the part that is held out. Give its size: "held_out": 0.01.')


def _documents_in(datasets: Iterable[Any]) -> list[Documents]:
    return [part for dataset in datasets for part in parts_of(dataset) if isinstance(part, Documents)]


def token_checksums(dataset: Any) -> list[int]:
    """The same files give other tokens if the tokenizer has changed."""
    return [part._corpus.checksum for part in _documents_in([dataset])]


def wait_for_tokenizing(datasets: Iterable[Any], context: ProcessContext) -> None:
    """A collective. A host with a cache of its own may need hours more than the others."""
    if _documents_in(datasets):
        context.patient_barrier()


def check_held_out(train: Any, splits: Mapping[str, Any]) -> None:
    """What a split holds out of some files must not be trained on."""
    for name, dataset in splits.items():
        for evaluated, trained in itertools.product(_documents_in([dataset]), _documents_in([train])):
            if (fix := _fix_for_leak(trained, evaluated)) and (
                shared := trained._corpus.shared_files(evaluated._corpus)
            ):
                raise UsageError(
                    f"The split {name!r} has documents of {abridge(shared, 2)}, and the training set has some of them "
                    f"too. {fix}"
                )


def _fix_for_leak(trained: Documents, evaluated: Documents) -> str | None:
    """None if they keep apart in a file that both read, or if neither is meant to."""
    if trained.held_out and not evaluated.held_out:
        return f'Give the split "held_out": {trained.held_out} too, and for training documents "split": "train".'
    if evaluated.split != "val":
        return None
    if trained.split != "train" or trained.held_out < evaluated.held_out:
        return f'Give the training set "held_out": {evaluated.held_out} as well, and no "split".'
    return None if trained._corpus.cuts_like(evaluated._corpus) else 'Give both the same "separator".'
