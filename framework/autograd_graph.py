"""Walking the graph that autograd has recorded."""

from collections.abc import Callable, Iterable
from typing import Any


def inputs_of(node: Any) -> list[Any]:
    return [inner for inner, _ in node.next_functions if inner is not None]


def nodes_behind(
    roots: Iterable[Any], passes: Callable[[Any], bool] | None = None, most: int | None = None
) -> list[Any]:
    """These `grad_fn`s and the nodes that lead to them, the nearest first.

    The walk goes on only through nodes that pass, and only until it has found `most`.
    """
    found = list(dict.fromkeys(root for root in roots if root is not None))
    seen = {None, *found}
    for node in found:  # which grows meanwhile
        if most is not None and len(found) >= most:
            break
        if passes is None or passes(node):
            for inner, _ in node.next_functions:
                if inner not in seen:
                    seen.add(inner)
                    found.append(inner)
    return found
