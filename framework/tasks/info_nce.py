"""InfoNCE (van den Oord et al., 2018), in blocks of rows, so that no N x N matrix is ever held."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.checkpoint import checkpoint

MOST_SCORES = 2**24  # in a block


class InfoNCE(nn.Module):
    """Each anchor must pick its positive from among the positives and hard negatives of all samples."""

    def __init__(self, temperature: float, is_learnt: bool, is_symmetric: bool, similarity: str) -> None:
        super().__init__()
        self._first_temperature, self._is_symmetric, self._similarity = temperature, is_symmetric, similarity
        # It starts at 0, so weight decay pulls towards the given temperature, and not towards 1.
        self.log_factor = nn.Parameter(torch.zeros(())) if is_learnt else None

    @property
    def temperature(self) -> Tensor:
        return self._first_temperature * (torch.ones(()) if self.log_factor is None else self.log_factor.exp())

    def forward(self, embeddings: Sequence[Tensor], ids: Sequence[Tensor] | None = None) -> Tensor:
        """With `ids`, duplicates are no negatives."""
        anchors, *others = (comparable(column, self._similarity) for column in embeddings)
        matches = None if ids is None else Matches(ids[0], torch.cat(list(ids[1:])))
        loss = _one_way(anchors / self.temperature, torch.cat(others), matches)
        if not self._is_symmetric:
            return loss
        matches = None if ids is None else Matches(ids[1], ids[0])
        return (loss + _one_way(others[0] / self.temperature, anchors, matches)) / 2


def comparable(embeddings: Tensor, similarity: str) -> Tensor:
    """Such that their dot products are the similarities."""
    return normalize(embeddings, dim=1) if similarity == "cosine" else embeddings


class Matches:
    """Which candidates are right for which queries, by their ids. Query i is paired with candidate i."""

    def __init__(self, queries: Tensor, candidates: Tensor) -> None:
        self.queries, self.candidates = queries, candidates
        self.distinct, self._places = candidates.unique(return_inverse=True)

    def among_distinct(self, queries: Tensor) -> Tensor:
        """A row for each of these, which marks the candidates that any sample pairs with it."""
        rows, samples = (queries[:, None] == self.queries).nonzero(as_tuple=True)
        marks = queries.new_zeros(len(queries), len(self.distinct), dtype=torch.bool)
        marks[rows, self._places[samples]] = True
        return marks

    @cached_property
    def _has_duplicate(self) -> Tensor:
        """For each pair, whether its query or its candidate occurs again. Mostly few do."""
        _, places, counts = torch.cat([self.queries, self.candidates]).unique(return_inverse=True, return_counts=True)
        return (counts[places[: 2 * len(self.queries)]] > 1).view(2, -1).any(0)  # type: ignore[no-any-return]

    def false_negatives(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """As places in these queries' scores: each right candidate but its own, and each copy of the query itself."""
        [some] = self._has_duplicate[rows].nonzero(as_tuple=True)
        queries = self.queries[rows[some]]
        marks = self.among_distinct(queries)[:, self._places] | (queries[:, None] == self.candidates)
        among_some, columns = marks.scatter_(1, rows[some, None], False).nonzero(as_tuple=True)
        return some[among_some], columns


def rows_in_a_block(columns: int) -> int:
    return max(MOST_SCORES // columns, 1)


def _one_way(queries: Tensor, candidates: Tensor, matches: Matches | None) -> Tensor:
    def total_of(block: Tensor, rows: Tensor) -> Tensor:
        scores = block @ candidates.T
        if matches is not None:
            scores[matches.false_negatives(rows)] = -torch.inf
        return cross_entropy(scores, rows, reduction="sum")

    size, rows = rows_in_a_block(len(candidates)), torch.arange(len(queries), device=queries.device)
    if len(queries) <= size:
        return total_of(queries, rows) / len(queries)
    blocks = zip(queries.split(size), rows.split(size), strict=True)
    # The backward pass computes each block's scores again.
    return torch.stack([checkpoint(total_of, *block, use_reentrant=False) for block in blocks]).sum() / len(queries)
