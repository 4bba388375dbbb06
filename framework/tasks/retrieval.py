"""Retrieval over a whole split: each distinct anchor looks for its positives among all the split's candidates."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.metrics.losses import named_terms
from framework.tasks.contrastive_batches import Encoded
from framework.tasks.info_nce import Matches, comparable, rows_in_a_block

_DEPTH = 10
_BATCH_SIZE = 256  # for the loss, if the run's steps have a budget of tokens


class Retrieval:
    """An evaluator. Every rank scores all the embeddings in their order, so the process count changes nothing."""

    def __init__(
        self, similarity: str, loss: Callable[..., Any], batch_sizes: Sequence[int], device: torch.device
    ) -> None:
        """A loss grows with the number of negatives, so it is taken over batches as large as the first in training."""
        self._similarity, self._loss, self._device = similarity, loss, device
        self._batch_size = next(iter(batch_sizes), _BATCH_SIZE)

    def reset(self) -> None:
        self._batches: dict[int, Encoded] = {}

    def add(self, place: int, batch: Encoded) -> None:
        self._batches[place] = batch.to("cpu")

    def evaluate(self) -> dict[str, float]:
        batches = self._batches
        if dist.is_initialized() and dist.get_world_size() > 1:
            by_rank: list[Any] = [{}] * dist.get_world_size()
            dist.all_gather_object(by_rank, batches)  # waits for every rank
            batches = {place: batch for of_rank in by_rank for place, batch in of_rank.items()}
        whole = Encoded.join([batches[place] for place in sorted(batches)]).to(self._device)
        return self._losses(whole) | self._scores(whole)

    def _losses(self, whole: Encoded) -> dict[str, float]:
        count, means = len(whole.ids[0]), {"loss": 0.0}
        for start in range(0, count, self._batch_size):
            embeddings, ids = ([column[start : start + self._batch_size] for column in part] for part in whole)
            terms = {name: term.item() for name, term in named_terms(self._loss(embeddings, ids), self._device).items()}
            for name, value in (terms | {"loss": sum(terms.values())}).items():
                means[name] = means.get(name, 0.0) + value * len(ids[0]) / count
        return means

    def _scores(self, whole: Encoded) -> dict[str, float]:
        anchors, *others = (comparable(column, self._similarity) for column in whole.embeddings)
        matches = Matches(whole.ids[0], torch.cat(whole.ids[1:]))
        corpus, hits, wanted = torch.cat(others)[_first_of_each(matches.candidates)], [], []
        for rows in _first_of_each(matches.queries).split(rows_in_a_block(len(matches.candidates))):
            is_right = matches.among_distinct(matches.queries[rows])
            best = (anchors[rows] @ corpus.T).topk(min(_DEPTH, len(corpus))).indices
            hits.append(is_right.gather(1, best))
            wanted.append(is_right.sum(1))
        scores = _of_rankings(torch.cat(hits).cpu().double(), torch.cat(wanted).cpu())
        is_finite = all(column.isfinite().all() for column in whole.embeddings)
        return {name: values.mean().item() if is_finite else math.nan for name, values in scores.items()}


def _first_of_each(ids: Tensor) -> Tensor:
    """The place of each distinct id, in the order of `ids.unique()`."""
    in_order, places = ids.sort(stable=True)
    counts = in_order.unique_consecutive(return_counts=True)[1]
    return places[counts.cumsum(0) - counts]


def _of_rankings(hits: Tensor, wanted: Tensor) -> dict[str, Tensor]:
    """For each query, from which of its best candidates are right, and how many right ones there are."""
    ranks = torch.arange(1, hits.shape[1] + 1, dtype=hits.dtype)
    gains = 1 / (ranks + 1).log2()
    return {
        "recall@1": hits[:, 0] / wanted,
        f"recall@{_DEPTH}": hits.sum(1) / wanted,
        f"mrr@{_DEPTH}": (hits / ranks).amax(1),
        f"ndcg@{_DEPTH}": (hits * gains).sum(1) / gains.cumsum(0)[wanted.clamp(max=len(ranks)) - 1],
    }
