"""Other people's names for a metric, such as `val_acc`, held against ours."""

import re
from collections.abc import Collection

_SPLITS = {
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_IN_FULL = {"acc": "accuracy", "ppl": "perplexity", "err": "error"}
_FILLERS = {"best", "epoch", "score"}
_BOUNDARY = re.compile(r"(?<=.)[\s_./-]+|(?<=[a-z]{2})(?=[A-Z])")  # a leading minus is no separator


def fitting(name: str, logged: Collection[str]) -> list[str]:
    """The logged names that it may stand for: itself, or else those with its words, or else those with its meaning."""
    if name in logged:
        return [name]
    for reduce in (_words, _meaning):
        words = reduce(name)
        if found := [ours for ours in logged if _fits(words, *map(reduce, ours.partition("/")[::2]))]:
            return sorted(found)
    return []


def has_loose_words(name: str) -> bool:
    """After its split, as `val/acc` has."""
    return any(word in _IN_FULL or word in _FILLERS for word in _words(name.partition("/")[2]))


def names_a_held_out_split(name: str) -> bool:
    """So it cannot be a metric of the training steps."""
    words = _meaning(name)
    return bool({"val", "test"} & {*words[:1], *words[-1:]})


def _fits(words: list[str], split: list[str], quantity: list[str]) -> bool:
    """The split may come first, come last, or be left out."""
    return bool(words) and "".join(words) in map("".join, (split + quantity, quantity + split, quantity))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _BOUNDARY.split(name) if word]


def _meaning(name: str) -> list[str]:
    words = [_SPLITS.get(word) or _IN_FULL.get(word, word) for word in _words(name)]
    kept = [word for word in words if word not in _FILLERS]
    return kept if set(kept) - set(_SPLITS) else words  # in val_score, the score is the quantity
