"""Checks of the columns that a config's `table` entries choose. A model knows its inputs only by their places."""

from collections.abc import Iterator, Mapping
from typing import Any

from framework.errors import UsageError, abridge


def table_entries(spec: Any) -> Iterator[Mapping[str, Any]]:
    """Those in an entry, or in a dict of entries."""
    if isinstance(spec, Mapping) and spec.get("name") == "table":
        yield spec
    elif isinstance(spec, Mapping):
        for key, value in spec.items():
            for inner in value if key == "datasets" and isinstance(value, list | tuple) else [value]:
                yield from table_entries(inner)


def _names(entry: Mapping[str, Any], key: str) -> list[str]:
    """None if the entry has a transform, which may move or hide any input."""
    names = None if entry.get("transform") else entry.get(key)
    return [names] if isinstance(names, str) else list(names or ())


def check_same_order(trained: Any, other: Any, where: str, reference: str = "data.train") -> None:
    """Of the same columns. A table with other targets may be mirrored on purpose, as for the two sides of a game."""
    for entry in table_entries(other):
        targets = sorted(_names(entry, "targets"))
        alike = [e for e in table_entries(trained) if not targets or sorted(_names(e, "targets")) in (targets, [])]
        for key in ("inputs", "targets"):
            names = _names(entry, key)
            orders = [_names(e, key) for e in alike if sorted(_names(e, key)) == sorted(names)]
            if orders and names not in orders:
                raise UsageError(
                    f'A table of {where} has the "{key}" {abridge(names, 8)}, and {reference} has them in another '
                    f"order: {abridge(orders[0], 8)}. The model knows a column only by its place. List them alike."
                )


def check_targets_are_hidden(spec: Any) -> None:
    """If most inputs are targets too, the model is an autoencoder."""
    for entry in table_entries(spec):
        inputs = _names(entry, "inputs")
        shown = [name for name in _names(entry, "targets") if name in inputs]
        if shown and 2 * len(shown) <= len(inputs):
            raise UsageError(
                f'A table has {shown[0]!r} among both its "inputs" and its "targets", so the model would be shown the '
                'answer. Take it out of "inputs".'
            )
