"""What the datasets of named fields share: finding their files, choosing fields, and measuring lengths."""

import glob
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from framework.data.datasets.image_files import by_numbers
from framework.data.datasets.samples import build_transform, locate
from framework.errors import UsageError, import_extra
from framework.registry import build_function

Paths = str | Path | Sequence[str | Path]
_MOST_FILES = 10**6


def expand(paths: Paths, root: str | Path | None, files_in: Callable[[Path], list[Path]] | None = None) -> list[Path]:
    """Each is a file, a glob like `train-*.tar`, or a range like `train-{000..146}.tar`. `files_in` lists a folder."""
    files: list[Path] = []
    for given in map(str, [paths] if isinstance(paths, str | Path) else paths):
        if "://" in given or given.startswith("pipe:"):
            raise UsageError(
                f"{given} is not a local file, and random access needs one. Download it, or mount its bucket."
            )
        base = Path(root or "").expanduser()
        for pattern in [given] if (base / Path(given).expanduser()).exists() else _without_braces(given):
            full = Path(glob.escape(str(base))) / Path(pattern).expanduser()
            is_glob = glob.has_magic(pattern) and not (base / pattern).exists()
            found = sorted(glob.glob(str(full), recursive=True), key=by_numbers) if is_glob else []  # noqa: PTH207
            named = list(map(Path, found)) or [locate(pattern, root)]
            if files_in:  # a glob with ** gives both a folder and its files
                named = list(dict.fromkeys(f for path in named for f in (files_in(path) if path.is_dir() else [path])))
            files += named
            if len(files) > _MOST_FILES:
                raise UsageError(f"{given} names more than {_MOST_FILES:,} files. Pack the samples into fewer.")
    if not files:
        raise UsageError("The dataset's list of files is empty. Name a file, a glob or a range.")
    for file in filter(Path.is_dir, files):
        raise UsageError(f"{file} is a folder. Name the files in it with a glob, like {file / '*'}.")
    if len(set(files)) < len(files):
        raise UsageError(f"{paths} names a file twice, whose samples would count double. Name each once.")
    return files


def _without_braces(pattern: str) -> Any:
    if "{" not in pattern:
        return [pattern]
    try:
        return import_extra("braceexpand", "braceexpand", "A range of files").braceexpand(pattern, escape=False)
    except ValueError:
        raise UsageError(f"The braces in {pattern} do not match. Write a range like train-{{000..146}}.tar.") from None


class FieldDataset(Dataset[Any]):
    """A sample is a dict of all its fields. With `inputs` it is that one, and with `targets` too it is the pair."""

    def __init__(self, inputs: Any, targets: Any, lengths: Any, transform: Any) -> None:
        if targets is not None and inputs is None:
            raise UsageError(
                'The dataset has "targets" and no "inputs". Give both, or neither for samples that are dicts.'
            )
        self._inputs, self._targets, self._measure = inputs, targets, lengths
        self._transform = build_transform(transform)

    def __len__(self) -> int:
        raise NotImplementedError

    def _read(self, index: int, names: Sequence[Any] | None) -> list[Any]:
        """These fields of a sample. For None, one dict of them all."""
        raise NotImplementedError

    def _lengths_of(self, field: str) -> Any:
        return np.array([length_of(self._read(index, [field])[0]) for index in range(len(self))])

    def __getitem__(self, index: int) -> Any:
        names = [name for name in (self._inputs, self._targets) if name is not None]
        first, *rest = self._read(range(len(self))[index], names or None)
        return (self._transform(first), *rest) if rest else self._transform(first)

    @cached_property
    def lengths(self) -> Any:
        """From a field, or from a function of the finished sample."""
        if self._measure is None:
            return None
        if isinstance(self._measure, str):
            return self._lengths_of(self._measure)
        is_entry = isinstance(self._measure, Mapping)
        measure: Callable[[Any], int] = build_function(self._measure, "lengths", 1, {}) if is_entry else self._measure
        return np.array([measure(self[index]) for index in range(len(self))])


def length_of(value: Any) -> int:
    """A number stands for itself."""
    return len(value) if getattr(value, "ndim", 1) and hasattr(value, "__len__") else int(value)
