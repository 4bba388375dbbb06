"""From samples to columns of anchors, positives and hard negatives, and from those to embeddings with their ids."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from framework.data.datasets.origins import parts_of
from framework.data.datasets.table import Table
from framework.errors import UsageError
from framework.huggingface.text_embedding import TextEmbedding
from framework.tasks.contrastive_roles import Roles
from framework.tasks.table_entries import table_entries

Columns = list[Any]  # what the model takes for each

_TEXT_IDS = "text_ids"  # beside the tokens of an evaluation
_UNCOMPARED = 0  # the id of an input that is taken to be unlike all others


def collate_columns(
    samples: list[Any],
    roles: Roles,
    texts: Callable[[], TextEmbedding],
    all_texts: bool,
    purpose: Literal["train", "evaluate", "predict"],
) -> Columns:
    """With `all_texts`, a number in a dict is a text too. To predict, a column that the samples lack is None."""
    to_predict = purpose == "predict"
    rows = [roles.to_predict(s, lambda: texts().prompts_differ) if to_predict else roles.to_train(s) for s in samples]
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
            _check_value(value, sample, all_texts, to_predict)
        is_text = any(isinstance(value, str) or (all_texts and isinstance(value, int | float)) for value in values)
        batch[column] = texts().tokenize(list(map(str, values)), column) if is_text else default_collate(values)
        if is_text and purpose == "evaluate":  # texts that the tokenizer cannot tell apart are still not the same
            batch[column][_TEXT_IDS] = _hashes((str(value).encode() for value in values), b"text")
    return batch


def model_inputs(column: Any) -> Any:
    if isinstance(column, Mapping) and _TEXT_IDS in column:
        return {name: value for name, value in column.items() if name != _TEXT_IDS}
    return column


def _check_value(value: Any, sample: Any, all_texts: bool, to_predict: bool) -> None:
    if value is None or (isinstance(value, str) and not value.strip() and not to_predict):
        raise UsageError(f"A sample has an empty column: {str(sample)[:200]}. Fill it in, or take the sample out.")
    if isinstance(value, list | tuple) and (not value or isinstance(value[0], str)):
        raise UsageError(
            f"A sample has a list where one text belongs: {str(sample)[:200]}. Give each hard negative a column of its "
            "own, like negative_1, and each positive a sample of its own."
        )
    if all_texts and isinstance(value, Real) and isinstance(sample, list | tuple):
        raise UsageError(
            f"A sample has the number {value} where a text belongs: {str(sample)[:200]}. Leave out ids and labels: "
            "each sample is taken as a match, whatever its label. If the number is a text, give it as a string."
        )


def refuse_targets(data: Any) -> None:
    """For a model of texts. A table would number its targets as classes."""
    for entry in (entry for entry in table_entries(data) if entry.get("targets") is not None):
        raise UsageError(
            'For the task contrastive, a table of texts takes no "inputs" and "targets". Leave them out, and set '
            f"contrastive.columns to {[entry.get('inputs', 'query'), entry['targets']]}."
        )


def keep_texts(datasets: Iterable[Any]) -> None:
    """A table's column of texts may look like numbers."""
    for part in (part for dataset in datasets for part in parts_of(dataset) if isinstance(part, Table)):
        part.keep_as_text(part.column_names)


class Encoded(NamedTuple):
    """Some samples' embeddings and ids, by column. Equal texts have equal ids, and so have equal integers."""

    embeddings: list[Tensor]
    ids: list[Tensor]

    @classmethod
    def of(cls, batch: Columns, embeddings: list[Any], compares_floats: bool) -> "Encoded":
        """In float32 at least, which the loss needs at a low temperature."""
        for column, rows in enumerate(embeddings):
            _check_rows(rows, column)
            if len(rows) != len(embeddings[0]):
                raise UsageError(f"encode gave {len(embeddings[0])} anchors, and {len(rows)} rows for column {column}.")
        ids = [_ids(batch[n], n, len(rows), compares_floats).to(rows.device) for n, rows in enumerate(embeddings)]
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


def _ids(inputs: Any, column: int, count: int, compares_floats: bool) -> Tensor:
    """A step does not compare floats: they are large, and two views of one picture differ anyway."""
    if isinstance(inputs, Mapping) and _TEXT_IDS in inputs:
        return inputs[_TEXT_IDS]  # type: ignore[no-any-return]
    is_dense = torch.is_tensor(inputs) and inputs.layout == torch.strided
    if isinstance(inputs, Mapping) and inputs.keys() <= {"input_ids", "attention_mask", "token_type_ids"}:
        tokens = inputs["input_ids"].cpu()
        masks = inputs.get("attention_mask", torch.ones_like(tokens)).cpu().bool()
        rows, kind = [row[mask] for row, mask in zip(tokens, masks, strict=True)], b"text"
    elif is_dense and (compares_floats or inputs.dtype in (torch.int32, torch.int64)) and len(inputs) == count:
        rows, kind = list(inputs.detach().cpu()), b"other" if column else b"anchor"  # user 5 is not item 5
    else:
        return torch.full((count,), _UNCOMPARED)
    return _hashes(((row.double() if row.is_floating_point() else row.long()).numpy().tobytes() for row in rows), kind)


def _hashes(values: Iterable[bytes], kind: bytes) -> Tensor:
    """All are positive."""
    digests = (hashlib.blake2b(value, digest_size=8, person=kind).digest() for value in values)
    return torch.tensor([1 + int.from_bytes(digest, "little") // 4 for digest in digests])


def named_embeddings(by_column: Mapping[int, Any]) -> dict[str, Tensor]:
    """For the rows of a prediction."""
    for column, rows in by_column.items():
        _check_rows(rows, column)
    if len(by_column) == 1:
        return {"embedding": next(iter(by_column.values()))}
    return {("anchor", "positive")[n] if n < 2 else f"negative_{n - 1}": rows for n, rows in by_column.items()}
