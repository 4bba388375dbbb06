"""Scores of generated text, over a whole split."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from framework.errors import UsageError, import_extra
from framework.registry import build_function, parse_entry

Score = Callable[[list[str], list[str]], Any]


def exact_match(texts: list[str], references: list[str]) -> float:
    return sum(text.strip() == wanted.strip() for text, wanted in zip(texts, references, strict=True)) / len(texts)


_OF_TORCHMETRICS = {"bleu": "SacreBLEUScore", "chrf": "CHRFScore", "rouge": "ROUGEScore", "wer": "WordErrorRate"}


def build_scores(specs: Any, where: str) -> dict[str, Score]:
    """Each is a function of all the texts and all their references, or a torchmetrics class."""
    if isinstance(specs, list | tuple) and all(isinstance(name, str) for name in specs):
        specs = {name.rpartition(".")[2]: name for name in specs}
    if not isinstance(specs, Mapping):
        raise UsageError(f'{where} should be a list of names, or like {{"bleu2": {{"name": "bleu", "n_gram": 2}}}}.')
    return {name: _build_score(spec, f"{where}.{name}") for name, spec in specs.items()}


def _build_score(spec: Any, where: str) -> Score:
    known: dict[str, Any] = {"exact_match": exact_match, **dict.fromkeys(_OF_TORCHMETRICS, object)}
    if (name := spec.get("name") if isinstance(spec, Mapping) else spec) in tuple(_OF_TORCHMETRICS):
        known[name] = getattr(import_extra("torchmetrics.text", "torchmetrics", where), _OF_TORCHMETRICS[name])
    factory, options = parse_entry(spec, where, known)
    if not (isinstance(factory, type) and hasattr(factory, "compute")):
        return build_function(spec, where, 2, known)
    metric: Any = build_function({"name": factory, "sync_on_compute": False, **options}, where, 2, known)
    # Those that allow several references would read a lone one letter by letter.
    takes_several = re.search(r"Sequence\[[\w.]*Sequence", str(inspect.signature(metric.update)))

    def score(texts: list[str], references: list[str]) -> Any:
        metric.reset()
        metric.update(texts, [[wanted] for wanted in references] if takes_several else references)
        return metric.compute()

    return score


class GeneratedTexts:
    """An evaluator. Rank 0 scores all the texts in their order, so the process count changes nothing."""

    def __init__(self, scores: Mapping[str, Score], folder: Callable[[], Path]) -> None:
        self._scores, self._folder = scores, folder

    def reset(self) -> None:
        self._rows: list[tuple[int, str, str]] = []

    def add(self, places: Sequence[int], texts: Sequence[str], references: Sequence[str]) -> None:
        self._rows += zip(places, texts, references, strict=True)

    def evaluate(self) -> dict[str, Any]:
        rows = self._rows
        if dist.is_initialized() and dist.get_world_size() > 1:
            by_rank: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(by_rank, rows)  # waits for every rank
            rows = [] if dist.get_rank() else [row for of_rank in by_rank for row in of_rank]
        if not rows:
            return {}
        _, texts, references = map(list, zip(*sorted(rows), strict=True))
        lines = (json.dumps({"index": n, "text": t, "reference": r}, ensure_ascii=False) for n, t, r in sorted(rows))
        (self._folder() / "generated.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
        return {name: score(texts, references) for name, score in self._scores.items()}
