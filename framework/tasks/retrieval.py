"""Retrieval over a whole split: each distinct anchor looks for its positives among all the split's candidates."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from framework.tasks.contrastive_batches import Encoded
from framework.tasks.info_nce import Matches, comparable, rows_in_a_block

_DEPTH = 10
_TIE = 1e-6  # scores that differ by a smaller share do so by rounding


class Retrieval:
    """An evaluator. Every rank scores all the embeddings in their order, so the process count changes nothing."""

    def __init__(self, similarity: str, device: torch.device) -> None:
        self._similarity, self._device = similarity, device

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
        scores = self._scores(whole)
        # The loss picks the best checkpoint and a study's winner. That of training would vary with the batch size and
        # the temperature, whatever the model.
        return {"loss": 1 - scores[f"ndcg@{_DEPTH}"]} | scores

    def _scores(self, whole: Encoded) -> dict[str, float]:
        anchors, *others = (comparable(column, self._similarity) for column in whole.embeddings)
        matches = Matches(whole.ids[0], torch.cat(whole.ids[1:]))
        corpus, hits, wanted = torch.cat(others)[_first_of_each(matches.candidates)], [], []
        for rows in _first_of_each(matches.queries).split(rows_in_a_block(len(matches.candidates))):
            is_right = matches.among_distinct(matches.queries[rows])
            similarities = anchors[rows] @ corpus.T
            margin = _TIE * similarities.abs().amax(1, keepdim=True).clamp(min=_TIE)
            best = (similarities - is_right * margin).topk(min(_DEPTH, len(corpus))).indices  # a tie is lost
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
