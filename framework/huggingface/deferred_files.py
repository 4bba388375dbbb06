"""Safetensors files whose matrices stay on disk until each is needed."""

import functools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from framework.errors import UsageError, import_extra
from framework.huggingface.deferred import Deferred

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def is_safetensors(path: Path) -> bool:
    return path.name.endswith((".safetensors", ".safetensors.index.json"))


def read_safetensors(path: Path, is_deferred: bool) -> dict[str, torch.Tensor]:
    """From one file, or from those that an index lists."""
    safetensors = import_extra("safetensors.torch", "safetensors", f"Reading {path.name}")
    weights: dict[str, torch.Tensor] = {}
    for file in _listed_files(path) if path.suffix == ".json" else [path]:
        try:
            weights |= _DeferredFile(file).tensors() if is_deferred else safetensors.load_file(file)
        except Exception as error:  # its own kind, from Rust
            raise UsageError(f"{file} is not a whole safetensors file ({error}). Fetch it again.") from None
    return weights


def _listed_files(index: Path) -> list[Path]:
    try:
        files = sorted({index.parent / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(f'{index} is no index of safetensors files, with a "weight_map". Fetch it again.') from None
    if missing := next((file for file in files if not file.is_file()), None):
        raise UsageError(f"{index} lists {missing.name}, which is missing. Put it beside the index.")
    return files


@contextmanager
def deferred_in_transformers() -> Iterator[None]:
    """`from_pretrained` finds its files as ever, and gets deferred tensors from them."""
    from transformers import modeling_utils

    own, vars(modeling_utils)["safe_open"] = vars(modeling_utils)["safe_open"], _DeferredFile
    try:
        yield
    finally:
        vars(modeling_utils)["safe_open"] = own


class _DeferredFile:
    """It stands in for `safetensors.safe_open`, and stays open as long as one of its tensors is kept."""

    def __init__(self, path: str | Path, **options: Any) -> None:
        safetensors = import_extra("safetensors", "safetensors", f"Reading {path}")
        self._open = functools.partial(safetensors.safe_open, path, framework="pt")
        try:  # the pages of a mapped file count as the process's, and Linux maps none that is larger than its memory
            self._file, self._is_mapped = self._open(backend="pread"), False
        except TypeError:  # before safetensors 0.8
            self._file, self._is_mapped = self._open(), True
        self.keys, self.metadata = self._file.keys, self._file.metadata

    def __enter__(self) -> "_DeferredFile":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def tensors(self) -> dict[str, torch.Tensor]:
        return {key: self.get_tensor(key) for key in self.keys()}

    def get_tensor(self, key: str) -> torch.Tensor:
        described = self._file.get_slice(key)
        shape, dtype = described.get_shape(), _DTYPES.get(described.get_dtype())
        if len(shape) < 2 or dtype is None:
            return self._read(key)
        return Deferred.like(torch.empty(shape, dtype=dtype, device="meta"), lambda: self._read(key))

    def get_slice(self, key: str) -> "_Slice":
        return _Slice(self.get_tensor(key), self._file.get_slice(key))

    def _read(self, key: str) -> torch.Tensor:
        return self._open().get_tensor(key).clone() if self._is_mapped else self._file.get_tensor(key)  # type: ignore[no-any-return]


class _Slice:
    def __init__(self, tensor: torch.Tensor, described: Any) -> None:
        self._tensor, self.get_shape, self.get_dtype = tensor, described.get_shape, described.get_dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor[index]
