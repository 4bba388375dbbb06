"""From what `predict_step` returns to a line of JSON for each sample, and files for what is too large for that."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from framework.errors import UsageError
from framework.run_folder.json_files import strict
from framework.tracking.pictures import file_stem

MOST_NUMBERS = 1024  # of an array that stays in its row


@dataclass
class EncodedBatch:
    """A batch's rows as they go into the file, and the files that they name."""

    size: int
    lines: bytes = b""
    files: dict[str, bytes] = field(default_factory=dict)  # by their path from the folder of the rows


def encode_batch(values: Any, split: str, indices: Sequence[int]) -> EncodedBatch:
    if not isinstance(values, Mapping):
        raise UsageError(f'predict_step gave a {type(values).__name__}. Return a dict, like {{"label": labels}}.')
    if "index" in values:
        raise UsageError('Samerun writes the "index" of each row itself. Give that value of predict_step another name.')
    columns = {name: _by_sample(name, column, len(indices)) for name, column in values.items()}
    encoded, lines = EncodedBatch(len(indices)), []
    for place, index in enumerate(indices):
        row = _encode({name: column[place] for name, column in columns.items()}, f"{split}/{index}", encoded.files)
        lines.append(json.dumps(strict({"index": index, **row}), ensure_ascii=False) + "\n")
    encoded.lines = "".join(lines).encode(errors="backslashreplace")  # which JSON reads back as the lone surrogate
    return encoded


def _by_sample(name: str, column: Any, size: int) -> Any:
    column = _as_array(column) if isinstance(column, torch.Tensor) else column
    is_sequence = isinstance(column, list | tuple) or (isinstance(column, np.ndarray) and column.ndim > 0)
    if not is_sequence or len(column) != size:
        found = f"{len(column)} values" if is_sequence else f"one {type(column).__name__}"
        raise UsageError(
            f"predict_step gave {found} as {name!r}, for a batch of {size} samples. Give a tensor, an array or a list "
            "with an entry for each sample."
        )
    return column


def _as_array(tensor: torch.Tensor) -> Any:
    is_short_float = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16
    return (tensor.float() if is_short_float else tensor).numpy(force=True)


def _encode(value: Any, stem: str, files: dict[str, bytes]) -> Any:
    """`stem` begins the name of its file, if it gets one."""
    value = _as_array(value) if isinstance(value, torch.Tensor) else value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        if value.size <= MOST_NUMBERS:
            # Through text, so that a float32 reads 0.1 and not 0.10000000149011612.
            return (value.astype(str).astype(np.float64) if value.dtype == np.float32 else value).tolist()
        np.save(content := io.BytesIO(), np.ascontiguousarray(value))
        return _keep(content.getvalue(), f"{stem}.npy", files)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _encode(item, f"{stem}.{key}", files) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_encode(item, f"{stem}.{place}", files) for place, item in enumerate(value)]
    if isinstance(value, bytes):
        return _keep(value, f"{stem}.bin", files)
    if hasattr(value, "getbands"):  # a PIL image
        value.save(content := io.BytesIO(), "PNG")
        return _keep(content.getvalue(), f"{stem}.png", files)
    raise UsageError(
        f"predict_step gave a {type(value).__name__} as {stem.partition('/')[2].partition('.')[2]!r}, which Samerun "
        "cannot write. Give numbers, text, tensors, arrays, PIL images or bytes, or lists and dicts of those."
    )


def _keep(content: bytes, path: str, files: dict[str, bytes]) -> str:
    split, _, name = path.partition("/")
    if (path := f"{split}/{file_stem(name)}") in files:
        raise UsageError(f"Two values of predict_step would both be written to {path}. Rename one.")
    files[path] = content
    return path
