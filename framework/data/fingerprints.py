"""A few numbers by which to know a sample again, even on a machine that rounds its augmentation differently."""

import math
import re
import zlib
from itertools import islice
from typing import Any

import numpy as np
import torch

from framework.nested import leaves

Fingerprint = list[list[Any]]  # for each leaf: its shape or checksum, a weighted sum of its values, and their norm

_MOST_LEAVES, _MOST_VALUES = 32, 1024
_WEIGHTS = np.cos(np.arange(_MOST_VALUES) ** 2.0)
_PATH = re.compile(r"(\.{0,2}|~|\w+:/)/.*|[^\n]*/[^\n]*\.\w{1,5}")  # changes when the data is moved


def fingerprint_sample(sample: Any) -> Fingerprint:
    """It takes as long for a large sample as for a small one."""
    try:
        return [_of_leaf(leaf) for leaf in islice(leaves(sample), _MOST_LEAVES)]
    except (TypeError, ValueError, RuntimeError):  # a kind of tensor that gives no numbers goes unchecked
        return []


def _of_leaf(leaf: Any) -> list[Any]:
    if isinstance(leaf, str | bytes | None):
        text = leaf if isinstance(leaf, bytes) else str(leaf).encode(errors="replace")
        return [0 if isinstance(leaf, str) and _PATH.fullmatch(leaf[:4096]) else zlib.crc32(text[: 2**16]), 0.0, 0.0]
    array = leaf.detach() if isinstance(leaf, torch.Tensor) else np.asarray(leaf)
    flat = array.reshape(-1)
    some = flat[:: (len(flat) // _MOST_VALUES + 1) | 1]  # an odd stride, or it could stay in one column of an image
    values = some.cpu().double().numpy() if isinstance(some, torch.Tensor) else some.astype(np.float64)
    values = np.where(np.isfinite(values), values, 0)
    return [list(array.shape), float(values @ _WEIGHTS[: len(values)]), math.sqrt(values @ values)]


def are_alike(one: Fingerprint, other: Fingerprint, tolerance: float, arrays_only: bool) -> bool:
    """Beside its arrays, a sample may carry what is new each time, such as the time that it took to load."""
    if arrays_only and any(map(_is_array, one)):
        one, other = (list(filter(_is_array, leaves)) for leaves in (one, other))
    return len(one) == len(other) and all(_leaves_alike(*pair, tolerance) for pair in zip(one, other, strict=True))


def _is_array(leaf: list[Any]) -> bool:
    return isinstance(leaf[0], list) and len(leaf[0]) > 0


def _leaves_alike(one: list[Any], other: list[Any], tolerance: float) -> bool:
    (shape, total, norm), (other_shape, other_total, other_norm) = one, other
    if None in (*one, *other):  # too large to be finite
        return bool(shape == other_shape)
    return bool(shape == other_shape and max(abs(total - other_total), abs(norm - other_norm)) <= tolerance * norm)
