"""A key that is given both as a group and by its dotted keys, like `model` and `model.dropout`."""

from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from framework.run_folder.json_files import Row

T = TypeVar("T")


def outer_first(pairs: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    """As in Hydra, a group is set before the keys inside it. Nothing else moves, because draws follow the order."""
    ordered: list[tuple[str, T]] = []
    for key, value in pairs:
        inner = (place for place, (other, _) in enumerate(ordered) if other.startswith(f"{key}."))
        ordered.insert(next(inner, len(ordered)), (key, value))
    return ordered


def as_group(key: str, value: Any, keys: Collection[str]) -> Any:
    """A bare name is short for an entry with that name, and only the long form has room for further keys."""
    return {"name": value} if isinstance(value, str) and any(other.startswith(f"{key}.") for other in keys) else value


def with_groups_first(values: Row) -> Row:
    return {key: as_group(key, value, values) for key, value in outer_first(values.items())}
