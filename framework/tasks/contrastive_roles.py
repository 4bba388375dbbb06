"""Which part of a sample is the anchor, which the positive, and which are hard negatives."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from framework.errors import UsageError, abridge, suggest

_ANCHOR = re.compile(r"anchor|query|question", re.IGNORECASE)
_POSITIVE = re.compile(r"pos(itive)?|doc(ument)?|passage|answer", re.IGNORECASE)
_NEGATIVE = re.compile(r"(hard[_ ]?)?neg(ative)?s?[_ ]?\d*", re.IGNORECASE)
_NO_INPUT = re.compile(r"|(.*_)?(id|idx|index)|[qp]id|labels?|scores?|unnamed: \d+", re.IGNORECASE)


class Roles(NamedTuple):
    """Gives the parts of a sample by their columns. The anchor is column 0."""

    names: list[str] | None = None  # `contrastive.columns`
    pairs: Sequence[list[Any]] = ()  # the names of the anchor and the positive in each dataset, the training set first

    def to_train(self, sample: Any) -> dict[int, Any]:
        if not isinstance(sample, Mapping):
            return dict(enumerate(sample)) if isinstance(sample, list | tuple) else {0: sample}
        for name in (name for name in self.names or () if name not in sample):
            raise UsageError(f"contrastive.columns: a sample has no {name!r}. {suggest(name, sample)}")
        return {column: sample[name] for column, name in enumerate(self.names or self._in_order(list(sample), sample))}

    def to_predict(self, sample: Any, prompts_differ: Callable[[], bool]) -> dict[int, Any]:
        """It may lack some columns. A lone input is a document, if nothing tells and no prompt depends on it."""
        if isinstance(sample, list | tuple):
            return dict(enumerate(sample))
        if not isinstance(sample, Mapping):
            if isinstance(sample, str) and prompts_differ():
                raise _no_role(f"the text {sample[:60]!r}")
            return {1: sample}
        if self.names and not sample.keys().isdisjoint(self.names):
            return {column: sample[name] for column, name in enumerate(self.names) if name in sample}
        names = self._in_order([name for name in sample if not _NO_INPUT.fullmatch(str(name))], sample)
        column = self._column_of(names[0])
        if column is None or (column == 1 and len(names) > 1 and names[:2] not in self.pairs):
            is_one_record = 1 < len(names) < len(sample)  # like an id, a title and a text
            if isinstance(sample[names[0]], str) and (is_one_record or prompts_differ()):
                raise _no_role(f"the columns {abridge(sample, 8)}")
        return {n: sample[name] for n, name in enumerate(names, 1 if len(names) == 1 and column != 0 else 0)}

    def _column_of(self, name: Any) -> int | None:
        for pair in (pair for pair in self.pairs if name in pair):
            return pair.index(name)
        if _ANCHOR.fullmatch(str(name)):
            return 0
        return 1 if _POSITIVE.fullmatch(str(name)) else None

    def _in_order(self, names: list[Any], sample: Mapping[Any, Any]) -> list[Any]:
        """As sentence-transformers takes them, except where a name shows that this would be wrong."""
        negatives = [name for name in names if _NEGATIVE.fullmatch(str(name))]
        pair = sorted((n for n in names if n not in negatives), key=lambda name: not _ANCHOR.fullmatch(str(name)))
        is_plain = len(pair) == 2 or (len(pair) == 1 and not negatives)
        if not is_plain or any(_NO_INPUT.fullmatch(str(name)) for name in pair):
            raise UsageError(
                f"A sample has the columns {abridge(sample, 8)}. Name the anchor, the positive and any hard negatives "
                'in contrastive.columns, like ["question", "answer"]. Each sample is taken as a match, whatever its '
                "label."
            )
        return next((known for known in self.pairs if set(known) == set(pair)), pair) + negatives

    def knowing(self, samples: Iterable[Any]) -> "Roles":
        """With the order of these samples' names, which all others that have the same names then follow."""
        roles = self
        for sample in (sample for sample in samples if isinstance(sample, Mapping) and not self.names):
            with suppress(UsageError):  # which the first batch will raise
                if len(pair := roles._in_order(list(sample), sample)[:2]) == 2:
                    roles = roles._replace(pairs=[*roles.pairs, pair])
        return roles


def _no_role(what: str) -> UsageError:
    return UsageError(
        f"A sample to predict has {what}, and nothing says what is a query and what a document. Give it as "
        '{"query": ...} or {"document": ...}, or name its column in contrastive.columns: the first is the query.'
    )


def first_sample(dataset: Any) -> Any:
    """None for a stream, which looking at could use up."""
    with suppress(Exception):  # the loader knows what to do about a sample that cannot be read
        return None if isinstance(dataset, IterableDataset) else dataset[0]
    return None
