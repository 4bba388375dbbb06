"""What the built-in datasets share: finding their files, and turning stored arrays into tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.errors import UsageError, nearest
from framework.registry import Factories, build_function

Transform = Callable[[torch.Tensor], Any]


def locate(path: str | Path, root: str | Path | None) -> Path:
    """A relative path starts from `root`, if there is one."""
    full = Path(root or "").expanduser() / Path(path).expanduser()
    if not full.exists():
        match = nearest(full.name, [entry.name for entry in full.parent.glob("*")], cutoff=0.8)
        hint = (
            f"Did you mean {match!r}?" if match else "Correct the path, or say where the data is: --set data.root=..."
        )
        raise UsageError(f"{full.absolute()} does not exist. {hint}")
    return full


def build_steps(spec: Any, arity: int, known: Factories) -> list[Callable[..., Any]]:
    """A `transform` is a callable, a config entry for one, or a list of those to apply in order."""
    specs = spec if isinstance(spec, list | tuple) else [] if spec is None else [spec]
    return [build_function(entry, "transform", arity, known) for entry in specs]


def build_transform(spec: Any) -> Transform:
    steps = build_steps(spec, 1, known={})

    def apply(value: Any) -> Any:
        for step in steps:
            value = step(value)
        return value

    return apply


def as_inputs(rows: Any, channels_last: bool = False) -> torch.Tensor:
    """A sample of bytes with two or more axes is an image: scaled to [0, 1], channels first. Others stay as is."""
    if channels_last:
        rows = np.moveaxis(rows, -1, -3)
    values = np.array(rows, dtype=np.float32, order="C")
    if rows.dtype == np.uint8 and rows.ndim >= 3:
        values /= 255
        return torch.from_numpy(values[:, None] if rows.ndim == 3 else values)
    return torch.from_numpy(values)


def as_input(array: Any, channels_last: bool = False) -> torch.Tensor:
    return as_inputs(np.asarray(array)[None], channels_last)[0]


def as_targets(rows: Any) -> torch.Tensor:
    """Whole numbers become int64, as torch's losses want them. A column of class numbers counts as a list."""
    if rows.dtype.kind == "f":
        return torch.from_numpy(rows.astype(np.float32))
    return torch.from_numpy((rows[:, 0] if rows.shape[1:] == (1,) else rows).astype(np.int64))


def check_same_length(inputs: str, input_rows: int, targets: str, target_rows: int) -> None:
    if input_rows != target_rows:
        raise UsageError(
            f"{inputs} has {input_rows} rows, but {targets} has {target_rows}. Name inputs and targets of the same "
            "split, with one sample a row."
        )
