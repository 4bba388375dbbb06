"""How many tokens a training set's samples have, and what each set of a mixture will give."""

from typing import Any

from torch.utils.data import ConcatDataset, Subset

from framework.data.datasets.chat import Chat
from framework.data.datasets.origins import parts_of
from framework.data.datasets.sampling import Mixture, Weighted
from framework.data.datasets.tokens import TokenWindows
from framework.data.grouping import per_sample
from framework.data.orders import Indices


def tokens_per_sample(dataset: Any) -> int | None:
    """If all have the same number. A dataset says so in its attribute of this name."""
    if type(own := getattr(dataset, "tokens_per_sample", None)) is int:
        return own
    if isinstance(dataset, TokenWindows):
        return dataset.context
    if isinstance(dataset, Subset | Weighted):
        return tokens_per_sample(dataset.dataset)
    counts = set(map(tokens_per_sample, dataset.datasets)) if isinstance(dataset, ConcatDataset) else set()
    return counts.pop() if len(counts) == 1 else None


def token_lengths(dataset: Any, has_budget: bool) -> Indices | None:
    """Those of uneven samples. Without a budget of tokens, a user's `lengths` may be anything, and is left alone."""
    leaves = [part for part in parts_of(dataset) if not isinstance(part, ConcatDataset | Subset | Weighted)]
    return per_sample(dataset, "lengths") if has_budget or all(isinstance(part, Chat) for part in leaves) else None


def describe_mixture(dataset: Any, samples: int) -> list[str]:
    """A line for each set: what it gives of so many samples. No line for another kind of dataset."""
    if not isinstance(dataset, Mixture):
        return []
    lines = []
    for name, source, count in zip(dataset.names, dataset.datasets, dataset.counts, strict=True):
        share = count / sum(dataset.counts)
        drawn, each = round(samples * share), tokens_per_sample(source)
        amount = f"{drawn * each:,} tokens" if each else f"{drawn:,} samples"
        lines.append(f"\n  {name}: {share:.1%}, {amount}, {drawn / len(source):.3g} passes")  # type: ignore[arg-type]
    return lines
