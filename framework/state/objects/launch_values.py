"""The fields of a saved dict or object that are still as `before_training` made them.

In `{"alpha": configs["alpha"], "steps": 7}`, the count is state and the weight is not. An edit must reach the weight.
"""

from collections.abc import Iterator
from typing import Any

Field = tuple[Any, ...]  # the keys and attributes that lead to it


def plain_fields(encoded: Any) -> dict[Field, Any]:
    return {field: holder[place] for field, holder, place in _slots(encoded, ())}


def unchanged_fields(encoded: Any, made: dict[Field, Any]) -> list[Field]:
    return [field for field, value in plain_fields(encoded).items() if field in made and made[field] == value]


def take_fields(encoded: Any, fields: list[Field], made: dict[Field, Any]) -> None:
    wanted = made.keys() & fields
    for field, holder, place in _slots(encoded, ()):
        if field in wanted:
            holder[place] = made[field]


def _slots(encoded: Any, field: Field) -> Iterator[tuple[Field, Any, Any]]:
    if not isinstance(encoded, dict):
        return
    named = [(name, encoded["attributes"], name) for name in encoded.get("attributes", ())]
    if encoded["kind"] == "dict":
        items, count = encoded["items"], len(encoded["items"]) // 2
        named += [(key, items, count + place) for place, key in enumerate(items[:count]) if isinstance(key, str)]
    if encoded["kind"] == "deque":
        named.append(("maxlen", encoded, "maxlen"))
    for name, holder, place in named:
        if isinstance(holder[place], dict):
            yield from _slots(holder[place], (*field, name))
        else:
            yield (*field, name), holder, place
