"""The spec of a study from Python: lists are the grid, callables are sampled, and the rest is constant."""

import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

from framework.config.plain import to_plain
from framework.errors import UsageError
from framework.run_folder.json_files import Row
from framework.search.algorithms.planning import Grid, InOrder, identity
from framework.search.space.distributions import Choice
from framework.search.specs.study_file import dotted


class Spec:
    """A `config_spec`, split into the grid's axes, the sampled keys and the constants."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        if not isinstance(spec, Mapping) or not all(isinstance(key, str) for key in spec):
            raise UsageError(f"config_spec should be a dict by name, like {{'lr': [0.1, 0.01]}}, not {spec!r:.60}.")
        self._spec, self._axes, self._sampled = spec, dict[str, Choice](), set[str]()
        for key, value in dotted(spec):
            if _is_sampled(value):
                self._sampled.add(key)
                continue
            self._axes[key] = axis = Choice(value if isinstance(value, list | range) else [value])
            names = {identity(self.recorded({key: item})) for item in axis.values[:10_000]}
            if not names or len(names) < min(axis.size, 10_000):
                problem = "has two values that print alike" if names else "is an empty list"
                raise UsageError(f"config_spec's {key} {problem}. List each once, and repeat a grid with run(-k).")

    @staticmethod
    def recorded(config: Mapping[str, Any]) -> Row:
        """As plain data, by dotted key."""
        return dict(dotted(to_plain(config)))

    def planner(self, passes: int | None, shuffle: bool) -> InOrder:
        def points() -> Iterator[Iterator[Row]]:
            for turn in itertools.islice(itertools.count(), passes):
                yield Grid(self._axes).walk(random.Random(turn) if shuffle else None)

        return InOrder(points(), self._point_of)

    def _point_of(self, values: Row) -> str:
        """What a trial shares with the others of its grid point."""
        flat = self.recorded(values)
        return identity({k: flat[k] for k in flat if not any(f"{k}.".startswith(f"{s}.") for s in self._sampled)})

    def complete(self, point: Row) -> Row:
        """A trial's config, nested as the spec is, with its samples drawn."""

        def fill(node: Any, key: str) -> Any:
            if key in point:
                return point[key]
            return node() if key in self._sampled else {name: fill(node[name], f"{key}.{name}") for name in node}

        return {name: fill(node, name) for name, node in self._spec.items()}


def _is_sampled(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)
