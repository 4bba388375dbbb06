"""Where a new stage begins in its training set, given how far the stages before have read theirs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from framework.data.datasets.sampling import Mixture
from framework.data.mixing import Stretch
from framework.data.orders import OWN_ORDER
from framework.data.training import IndexedLoader, TrainLoader

Row = dict[str, Any]


class Source(NamedTuple):
    """A training set that is simply shuffled, or one set of a weighted mixture, and how far it has been read."""

    size: int
    order: int  # which series of shuffles its passes follow
    drawn: int


def sources_of(loader: TrainLoader, position: int) -> list[Source]:
    """None for a set that chooses its own samples, because nothing says what it has given."""
    if not isinstance(loader, IndexedLoader):
        return []
    if loader.grouped:  # the steps of this epoch were cut from all of it
        position += -position % loader.stream.epoch_length
    if isinstance(mixture := loader.dataset, Mixture) and mixture.stretches:
        drawn = Stretch._make(mixture.stretches[-1]).followed_by(position, mixture.counts).drawn
        return list(map(Source, mixture.sizes, mixture.orders, drawn))
    return [] if loader.stream.is_chosen else [Source(len(loader.dataset), loader.stream.order, position)]


def first_position(loader: TrainLoader, entry: Any, earlier: Sequence[Row], is_same: Callable[[Row], bool]) -> Row:
    """The loader's state to begin with, and under "position" the place in its samples.

    `entry` is the set's in the config. Each of `earlier` has a stage's "entry", its loader's last "state" and
    "position", its "sources" and its "epoch". `is_same` tells whether that stage had the very samples that this has.
    """
    fresh, dataset = loader.state_dict(), loader.dataset
    is_mixture = isinstance(dataset, Mixture) and bool(dataset.stretches)
    is_plain = not is_mixture and bool(sources_of(loader, 0))
    for then in earlier[-1:] if is_mixture else earlier[::-1]:
        if then["entry"] == entry and is_same(then):
            same_cuts = then["state"].get("grouped") == fresh.get("grouped")
            position = then["position"] if same_cuts else _next_epoch(then["position"], loader)
            return {
                **then["state"],
                **({"grouped": fresh["grouped"]} if "grouped" in fresh else {}),
                "position": position,
            }
        if is_plain and then["state"].get("mixture") and (source := _find(entry, 0, len(dataset), [then])):
            position = _next_epoch(source.drawn, loader) if loader.grouped else source.drawn
            return fresh | {"order": source.order, "position": position}
    if not isinstance(loader, IndexedLoader):
        return fresh | {"position": 0}
    # A new set begins with a whole epoch. The count of epochs goes on, so that no order of the run comes twice.
    position = math.ceil(earlier[-1]["epoch"]) * loader.stream.epoch_length
    if not is_mixture:
        return fresh | {"position": position}
    sources = _sources_in(dataset, entry, earlier)
    unread = Stretch(0, dataset.counts, [0] * len(sources))
    stretches = [unread, Stretch(position, dataset.counts, [source.drawn for source in sources])]
    orders = [source.order for source in sources]
    return fresh | {"mixture": list(map(list, stretches)), "orders": orders, "position": position}


def _next_epoch(position: int, loader: TrainLoader) -> int:
    return position + -position % (loader.epoch_length or 1)


def _sources_in(mixture: Mixture, entry: Any, earlier: Sequence[Row]) -> list[Source]:
    unused = 1 + max((Source._make(source).order for then in earlier for source in then["sources"]), default=OWN_ORDER)
    sources = list[Source]()
    for number, (own, size) in enumerate(zip(_entries_in(entry, len(mixture.sizes)), mixture.sizes, strict=True)):
        found = _find(own, number, size, earlier)
        sources.append(Source(size, unused + number, 0) if found is None or (own and found in sources) else found)
    return sources


def _find(entry: Any, number: int, size: int, earlier: Sequence[Row]) -> Source | None:
    """As the latest stage that had it left it. Where the user's code builds a mixture, a set is known by its place."""
    for then in reversed(earlier):
        sources, was_mixture = list(map(Source._make, then["sources"])), bool(then["state"].get("mixture"))
        entries = _entries_in(then["entry"], len(sources)) if was_mixture else [then["entry"]]
        for place, (theirs, source) in enumerate(zip(entries, sources, strict=False)):
            if theirs == entry and source.size == size and (entry is not None or place == number):
                return source
    return None


def _entries_in(entry: Any, count: int) -> list[Any]:
    listed = entry.get("datasets") if isinstance(entry, Mapping) else None
    return listed if isinstance(listed, list) and len(listed) == count else [None] * count
