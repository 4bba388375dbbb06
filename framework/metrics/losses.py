"""From the mean losses of micro-batches to the mean over the global batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from framework.data.batch_plan import StepLayout
from framework.data.loading import Batch
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.shards import is_sharded
from framework.torch_compat import is_view

_EVERY_TERM = "*"
# By term: a micro-batch's part of the step's items. A float where the host knows it without waiting for a GPU.
Shares = dict[str, float | torch.Tensor]


def named_terms(loss: Any, device: torch.device, lone_name: str = "loss") -> dict[str, torch.Tensor]:
    """What `compute_loss` returned, as a dict of scalars."""
    terms = dict(loss) if isinstance(loss, Mapping) else {lone_name: loss}
    terms = terms or {lone_name: 0.0}
    for name, term in terms.items():
        if isinstance(term, int | float):
            terms[name] = torch.full((), float(term), device=device)
        elif not isinstance(term, torch.Tensor) or term.numel() != 1:
            what = f"a tensor of shape {tuple(term.shape)}" if isinstance(term, torch.Tensor) else type(term).__name__
            raise UsageError(
                f"compute_loss gave {what} for {name!r}. Return the batch's mean loss as one number in a tensor, or a "
                "dict of such terms. Record other values with self.log."
            )
        elif is_sharded(term):
            raise UsageError(
                f"compute_loss has made {name!r} from the shards of a weight, outside the call of its unit. For a "
                "penalty on all weights, use the optimizer's weight_decay. Or do not shard that module."
            )
        elif term.device != device:  # such as torch.tensor(0.0), for a batch with nothing to learn from
            moved = term.to(device) if term.requires_grad else torch.full((), term.item(), device=device)
            terms[name] = moved.squeeze()
        elif term.ndim or isinstance(term, torch.nn.Parameter) or is_view(term):
            terms[name] = term.squeeze().clone()  # it may share a parameter's memory, and is read after the update
    return terms


def _named_counts(count: Any) -> dict[str, Any]:
    return {} if count is None else dict(count) if isinstance(count, Mapping) else {_EVERY_TERM: count}


def loss_as_metrics(loss: Any, count: Any, device: torch.device) -> dict[str, Any]:
    """Each term for a `MetricAverager`, and their total as "loss"."""
    counts, values = _named_counts(count), dict[str, Any]()
    for name, term in named_terms(loss, device).items():
        items = counts.get(name, counts.get(_EVERY_TERM))
        if items is None:
            values[name] = term
        else:
            items = torch.as_tensor(items, device=term.device)
            values[name] = torch.where(items > 0, term.double() * items, 0), items  # a mean of nothing is NaN
    return values | {"loss": values}


class LossWeights:
    """Each micro-batch's share of one loss: by its samples, or by the items that `loss_count` counts."""

    def __init__(self, context: ProcessContext) -> None:
        self._context = context
        self._names: list[str] | None = None

    @property
    def counted(self) -> list[str]:
        """The terms that `loss_count` names, with "*" for a count of all."""
        return self._names or []

    def shares(self, batches: Sequence[Batch], given: Sequence[Any], layout: StepLayout) -> list[Shares]:
        """For this rank's micro-batches, from what `loss_count` has given. A collective, if that counts anything."""
        counts = list(map(_named_counts, given))
        if self._names is None:  # waits for rank 0, once: a rank with no micro-batch cannot know the names
            self._names = self._context.on_main(lambda: sorted(counts[0]))
        by_samples: list[Shares] = [{_EVERY_TERM: batch.size / layout.batch_size} for batch in batches]
        if any(sorted(count) != self._names for count in counts):
            raise UsageError("loss_count must count the same terms for every batch. Give 0 for a term with no items.")
        if not self._names:
            return by_samples
        # Each cell comes from one rank alone, so that the totals are added in the same order on any number of them.
        table = torch.zeros(
            len(layout.micro_batches), len(self._names), dtype=torch.float64, device=self._context.device
        )
        for batch, count in zip(batches, counts, strict=True):
            for column, name in enumerate(self._names):
                if isinstance(items := count[name], torch.Tensor) and not items.is_cpu:
                    table[batch.number, column] = items
                else:  # assigning a number from the host would wait for the device
                    table[batch.number, column].fill_(float(items))
        self._context.all_reduce_sum(table)  # waits for the other ranks' counts
        table = (table / table.sum(0)).nan_to_num(0)
        rows: Any = table.tolist() if table.is_cpu else table.float()
        return [
            default | dict(zip(self._names, rows[batch.number], strict=True))
            for batch, default in zip(batches, by_samples, strict=True)
        ]


def weighted(terms: Mapping[str, torch.Tensor], shares: Shares) -> dict[str, torch.Tensor]:
    """The terms, scaled so that their sum over all micro-batches is the global mean."""
    scaled = {}
    for name, term in terms.items():
        share = shares.get(name, shares[_EVERY_TERM])
        term = term.float() if term.element_size() < 4 else term
        if isinstance(share, torch.Tensor):
            scaled[name] = torch.where(share > 0, term * share, 0)
        elif share == 0:  # a mean of nothing is NaN, and so may be its gradient
            scaled[name] = torch.zeros_like(term)
        else:
            scaled[name] = term if share == 1 else term * share
    return scaled
