"""From samples to columns of anchors, positives and hard negatives, and from those to embeddings with their ids."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from framework.data.datasets.origins import parts_of
from framework.data.datasets.table import Table
from framework.errors import UsageError, abridge, suggest
from framework.huggingface.text_embedding import TextEmbedding

Columns = list[Any]  # what the model takes for each

_ANCHOR = re.compile(r"anchor|query|question", re.IGNORECASE)
_NEGATIVE = re.compile(r"(hard[_ ]?)?neg(ative)?s?[_ ]?\d*", re.IGNORECASE)
_NO_INPUT = re.compile(r"|(.*_)?(id|idx|index)|[qp]id|labels?|scores?|unnamed: \d+", re.IGNORECASE)
_UNCOMPARED = 0  # the id of an input that is taken to be unlike all others


def collate_columns(
    samples: list[Any], names: list[str] | None, texts: Callable[[], TextEmbedding], all_texts: bool, to_predict: bool
) -> Columns:
    """With `all_texts`, a number is a text too. To predict, a column that the samples lack is None."""
    rows = [_by_column(sample, names, to_predict) for sample in samples]
    for row in (row for row in rows if row.keys() != rows[0].keys()):
        raise UsageError(f"One sample has {len(rows[0])} columns, and another has {len(row)}. Give all the same.")
    if not to_predict and len(rows[0]) < 2:
        raise UsageError(
            f"A sample needs an anchor and a positive, and this has only one: {str(samples[0])[:100]}. Give a tuple or "
            "a dict with both."
        )
    batch: Columns = [None] * (max(rows[0]) + 1)
    for column in rows[0]:
        values = [row[column] for row in rows]
        for sample, value in zip(samples, values, strict=True):
            _check_value(value, sample)
        is_text = any(isinstance(value, str) or (all_texts and isinstance(value, int | float)) for value in values)
        batch[column] = texts().tokenize(list(map(str, values)), column) if is_text else default_collate(values)
    return batch


def _check_value(value: Any, sample: Any) -> None:
    if value is None:
        raise UsageError(f"A sample has an empty column: {str(sample)[:200]}. Fill it in, or take the sample out.")
    if isinstance(value, list | tuple) and (not value or isinstance(value[0], str)):
        raise UsageError(
            f"A sample has a list where one text belongs: {str(sample)[:200]}. Give each hard negative a column of its "
            "own, like negative_1, and each positive a sample of its own."
        )


def _by_column(sample: Any, names: list[str] | None, to_predict: bool) -> dict[int, Any]:
    """A lone input is a document, unless its name says otherwise."""
    if not isinstance(sample, Mapping):
        return dict(enumerate(sample)) if isinstance(sample, list | tuple) else {1: sample}
    if names and to_predict and not sample.keys().isdisjoint(names):
        return {column: sample[name] for column, name in enumerate(names) if name in sample}
    if names and not to_predict:
        for name in (name for name in names if name not in sample):
            raise UsageError(f"contrastive.columns: a sample has no {name!r}. {suggest(name, sample)}")
        return {column: sample[name] for column, name in enumerate(names)}
    found = _by_convention([name for name in sample if not (to_predict and _NO_INPUT.fullmatch(str(name)))], sample)
    first = 1 if len(found) == 1 and not _ANCHOR.fullmatch(str(found[0])) else 0
    return {column: sample[name] for column, name in enumerate(found, first)}


def _by_convention(names: list[Any], sample: Mapping[Any, Any]) -> list[Any]:
    """In their order, as sentence-transformers takes them, except where a name shows that this would be wrong."""
    negatives = [name for name in names if _NEGATIVE.fullmatch(str(name))]
    pair = sorted((name for name in names if name not in negatives), key=lambda name: not _ANCHOR.fullmatch(str(name)))
    is_plain = len(pair) == 2 or (len(pair) == 1 and not negatives)
    if not is_plain or any(_NO_INPUT.fullmatch(str(name)) for name in pair):
        raise UsageError(
            f"A sample has the columns {abridge(sample, 8)}. Name the anchor, the positive and any hard negatives in "
            'contrastive.columns, like ["question", "answer"]. Each sample is taken as a match, whatever its label.'
        )
    return pair + negatives


def keep_texts(datasets: Iterable[Any]) -> None:
    """A table's column of texts may look like numbers."""
    for part in (part for dataset in datasets for part in parts_of(dataset) if isinstance(part, Table)):
        part.keep_as_text(part.column_names)


class Encoded(NamedTuple):
    """Some samples' embeddings and ids, by column. Equal texts have equal ids, and so have equal integers."""

    embeddings: list[Tensor]
    ids: list[Tensor]

    @classmethod
    def of(cls, batch: Columns, embeddings: list[Any]) -> "Encoded":
        """In float32 at least, which the loss needs at a low temperature."""
        for column, rows in enumerate(embeddings):
            _check_rows(rows, column)
            if len(rows) != len(embeddings[0]):
                raise UsageError(f"encode gave {len(embeddings[0])} anchors, and {len(rows)} rows for column {column}.")
        ids = [_ids(batch[column], column, len(rows)).to(rows.device) for column, rows in enumerate(embeddings)]
        return cls([rows.to(torch.promote_types(rows.dtype, torch.float32)) for rows in embeddings], ids)

    @classmethod
    def join(cls, parts: Sequence["Encoded"]) -> "Encoded":
        if len(counts := {len(part.ids) for part in parts}) > 1:
            raise UsageError(f"One sample has {min(counts)} columns, and another has {max(counts)}. Give all the same.")
        embeddings = [torch.cat(column) for column in zip(*(part.embeddings for part in parts), strict=True)]
        ids = torch.cat([torch.stack(part.ids) for part in parts], 1)
        unlike_all = -1 - torch.arange(ids.numel(), device=ids.device).view_as(ids)
        return cls(embeddings, list(ids.where(ids != _UNCOMPARED, unlike_all)))

    def to(self, device: torch.device | str) -> "Encoded":
        return Encoded(*([column.to(device) for column in part] for part in self))


def _check_rows(rows: Any, column: int) -> None:
    if not (torch.is_tensor(rows) and rows.ndim == 2):
        found = f"a tensor of shape {tuple(rows.shape)}" if torch.is_tensor(rows) else f"a {type(rows).__name__}"
        raise UsageError(
            f"Encoding column {column} gave {found}, and not one vector for each sample. Change the model, or override "
            "encode(self, inputs, column)."
        )


def _ids(inputs: Any, column: int, count: int) -> Tensor:
    """Positive hashes. Floats are not compared: they are large, and two views of one picture differ anyway."""
    if isinstance(inputs, Mapping) and inputs.keys() <= {"input_ids", "attention_mask", "token_type_ids"}:
        tokens = inputs["input_ids"].cpu()
        masks = inputs.get("attention_mask", torch.ones_like(tokens)).cpu().bool()
        rows, kind = [row[mask] for row, mask in zip(tokens, masks, strict=True)], b"text"
    elif torch.is_tensor(inputs) and inputs.dtype in (torch.int32, torch.int64) and len(inputs) == count:
        rows, kind = list(inputs.cpu()), b"other" if column else b"anchor"  # user 5 is not item 5
    else:
        return torch.full((count,), _UNCOMPARED)
    digests = (hashlib.blake2b(row.long().numpy().tobytes(), digest_size=8, person=kind).digest() for row in rows)
    return torch.tensor([1 + int.from_bytes(digest, "little") // 4 for digest in digests])


def named_embeddings(by_column: Mapping[int, Any]) -> dict[str, Tensor]:
    """For the rows of a prediction."""
    for column, rows in by_column.items():
        _check_rows(rows, column)
    if len(by_column) == 1:
        return {"embedding": next(iter(by_column.values()))}
    return {("anchor", "positive")[n] if n < 2 else f"negative_{n - 1}": rows for n, rows in by_column.items()}
