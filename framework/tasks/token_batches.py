"""From sequences of token ids to the inputs and targets of next-token prediction."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from framework.data.datasets.chat import PACKED
from framework.data.datasets.tokenized_rows import NO_TARGET
from framework.errors import UsageError

POSITION_KEYS = ("position_ids", PACKED, "seq_lengths")  # the others have the lengths of the documents, TRL's the last
_MASKS_OF_TRL = ("completion_mask", "assistant_masks")  # 1 for the tokens to train on


class TokenSample(NamedTuple):
    """As in transformers, a label lies at the place of its own token."""

    ids: Tensor
    labels: Tensor
    positions: Tensor | None  # None if they just count up from 0, as the model assumes

    @property
    def prompt(self) -> Tensor:
        """All before the last answer. If every token is a target, or none is, the whole sample.

        Of a pack, only its last document counts, whose first token is never a target.
        """
        is_target, first = self.labels != NO_TARGET, 0
        starts = (is_target[1:] & ~is_target[:-1]).nonzero().flatten()
        if self.positions is not None:
            first = max((self.positions == 0).nonzero().flatten().tolist(), default=0)
            starts = starts[starts > first]
        return self.ids[first : int(starts[-1]) + 1 if len(starts) else None]

    @property
    def first_prompt(self) -> Tensor:
        """All before the first target."""
        return self.ids[: max(int((self.labels != NO_TARGET).int().argmax()), 1)]


def token_sample(sample: Any) -> TokenSample:
    """What `attention_mask` hides is taken out."""
    fields = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    ids, given = torch.as_tensor(fields["input_ids"], dtype=torch.int64), fields.get("labels")
    has_labels = isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0  # or else a class, for another task
    labels = _for_each_token(given, "labels", ids) if has_labels else ids
    if has_labels and not _agree(labels, ids) and _agree(labels[:-1], ids[1:]):  # they are shifted already
        labels = torch.cat([ids[:1], labels[:-1]])
    for key in _MASKS_OF_TRL:
        if fields.get(key) is not None:
            labels = labels.where(_for_each_token(fields[key], key, ids).bool(), NO_TARGET)
    kept = slice(None) if (mask := fields.get("attention_mask")) is None else torch.as_tensor(mask).bool()
    if (positions := _positions(fields, ids)) is None:
        return TokenSample(ids[kept], labels[kept], None)
    if not has_labels:  # a document's first token does not follow from the document before it
        labels = torch.cat([labels[:1], labels.where(positions != 0, NO_TARGET)[1:]])
    positions = positions[kept]
    counts_up = PACKED not in fields and positions.equal(torch.arange(len(positions)))
    return TokenSample(ids[kept], labels[kept], None if counts_up else positions)


def _positions(fields: Mapping[str, Any], ids: Tensor) -> Tensor | None:
    key = next((key for key in POSITION_KEYS if fields.get(key) is not None), None)
    if key is None:
        return None
    values = torch.as_tensor(fields[key])
    positions = values if key == "position_ids" else torch.cat([torch.arange(length) for length in values.tolist()])
    return _for_each_token(positions, "positions", ids)


def _for_each_token(values: Any, name: str, ids: Tensor) -> Tensor:
    tensor = torch.as_tensor(values, dtype=torch.int64)
    if tensor.shape != ids.shape:
        fix = ", with -100 for those not to train on" if name == "labels" else ""
        raise UsageError(
            f"A sample has {len(tensor)} {name} for its {len(ids)} input_ids. Give one for each token{fix}."
        )
    return tensor


def _agree(labels: Tensor, ids: Tensor) -> bool:
    return bool(((labels == ids) | (labels == NO_TARGET)).all())


def inputs_and_targets(samples: Sequence[TokenSample]) -> tuple[Tensor, Tensor]:
    """The inputs are padded with 0."""
    return _padded([s.ids for s in samples])[:, :-1].clamp(min=0), _padded([s.labels for s in samples])[:, 1:]


def _padded(rows: list[Tensor]) -> Tensor:
    """With one more row meanwhile, of two places, so that a batch of single tokens still has an input."""
    return pad_sequence([*rows, torch.full((2,), NO_TARGET)], batch_first=True, padding_value=NO_TARGET)[:-1]


def padded_positions(samples: Sequence[TokenSample], width: int) -> Tensor:
    """The padding of a pack counts from 0, as one more document."""
    counting = torch.arange(width)
    return torch.stack(
        [counting if s.positions is None else torch.cat([s.positions, counting])[:width] for s in samples]
    )


def with_labels(
    inputs: Tensor, targets: Tensor, positions: Tensor | None = None, in_one_row: bool = False
) -> tuple[dict[str, Tensor], Tensor | None]:
    """A batch as the arguments of a Hugging Face model that computes its own loss, in which padding must not count.

    If its rows are joined into one, the second result says which of their places are in that.
    """
    ids = torch.cat([inputs, targets[:, -1:].clamp(min=0)], dim=1)
    labels = torch.cat([torch.full_like(targets[:, :1], NO_TARGET), targets], dim=1)
    is_text = ((ids != 0) | (labels != NO_TARGET)).flip(1).cumsum(1).flip(1) > 0
    is_text[:, 0].fill_(True)
    if positions is None:
        return {"input_ids": ids, "labels": labels, "attention_mask": is_text.long()}, None
    positions = torch.cat([positions, positions[:, -1:] + 1], dim=1)
    arguments = {"input_ids": ids, "labels": labels, "position_ids": positions}
    if not in_one_row and is_text.all():  # the mask of one long row would grow with the square of the batch size
        return arguments, None
    # Given a mask, transformers would not keep the documents apart. So the rows are joined, without their padding.
    return {key: value[is_text][None] for key, value in arguments.items()}, is_text
