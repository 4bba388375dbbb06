"""`samerun.build`, with which a user's own code builds an entry."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn

from framework.data.datasets import DATASETS, build_dataset
from framework.registry import build_entry, registered, subclasses_in

_WHERE = "samerun.build"
_COMBINATIONS = ("subset", "concat", "weighted")
_data_root = ContextVar[Path | None]("data_root", default=None)


def build(spec: Any, *args: Any) -> Any:
    """Build what a config entry describes, passing `args` before the entry's own keys.

    It knows the names of `torch.nn` and of the built-in datasets. While a trainer builds its data, the relative paths
    of those datasets start from `data.root`.
    """
    name = spec.get("name") if isinstance(spec, Mapping) else spec
    modules, root = subclasses_in(nn, nn.Module), _data_root.get()
    if not isinstance(name, str) or name in registered():
        return build_entry(spec, _WHERE, *args, known=modules)
    if name in _COMBINATIONS and not args:
        return build_dataset(spec, _WHERE, root)
    offered = {"root": root} if root and name in DATASETS else None
    return build_entry(spec, _WHERE, *args, known={**modules, **DATASETS}, offered=offered)  # type: ignore[dict-item]


@contextmanager
def data_root(root: Path | None) -> Iterator[None]:
    """Within this, `build` gives `root` to the built-in datasets."""
    token = _data_root.set(root.expanduser() if root else None)
    try:
        yield
    finally:
        _data_root.reset(token)
