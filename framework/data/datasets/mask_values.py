"""From the numbers or colours that a mask stores to class numbers."""

import re
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from framework.errors import UsageError, abridge

Array = npt.NDArray[Any]

_LOSSY = ("JPEG", "MPO", "AVIF")
_NOISE = 16  # how far compression moves the inside of an area. At an edge it moves single pixels further.


class MaskValues:
    """A dataset's `values`. Its keys are all numbers, or all colours."""

    def __init__(self, values: Mapping[Any, int] | None) -> None:
        if not isinstance(values, Mapping | None) or values == {}:
            raise UsageError(f'"values" should be a dict like {{0: 0, 255: 1}}, not {values!r}.')
        self._values = {_parse_key(key): number for key, number in (values or {}).items()}
        if len({len(key) for key in self._values}) > 1:
            raise UsageError('"values" has both numbers and colours for keys. Write a grey as a colour: (9, 9, 9).')
        self.are_colours = any(len(key) == 3 for key in self._values)

    def of_image(self, mask: Any, alpha: bool | None, where: str) -> torch.Tensor:
        if alpha:
            return self.of_array(np.asarray(mask.convert("RGBA"))[..., 3], where)
        stored = self._without_alpha(mask, where)
        if alpha is None and mask.mode in ("LA", "PA", "RGBA"):
            _check_alpha(stored, np.asarray(mask)[..., -1], where)
        return self.of_array(stored, where, is_lossy=mask.format in _LOSSY)

    def of_array(self, mask: Array, where: str, is_lossy: bool = False) -> torch.Tensor:
        """Colours are on the last axis."""
        if mask.dtype.kind == "f" and (mask != mask.round()).any():
            raise UsageError(f"{where} has fractions in its mask. Store a whole number for each class.")
        stored = mask.astype(np.int64)
        if not self._values:
            return torch.from_numpy(stored)
        stored = stored if self.are_colours else stored[..., None]
        classes, known = np.empty(stored.shape[:-1], np.int64), np.zeros(stored.shape[:-1], bool)
        for value, number in self._values.items():
            classes[here := (stored == value).all(-1)] = number
            known |= here
        if known.all():
            return torch.from_numpy(classes)
        if is_lossy:
            return self._nearest(stored, where)
        raise _unlisted(stored[~known], where)

    def _without_alpha(self, mask: Any, where: str) -> Array:
        if self.are_colours:
            return np.asarray(mask.convert("RGB"))
        if mask.mode == "1" and (255,) in self._values and (1,) not in self._values:
            return np.asarray(mask.convert("L"))
        stored = np.asarray(mask)  # of a palette image, the numbers and not the colours
        if stored.ndim == 2:
            return stored
        if (stored[..., : len(mask.mode.rstrip("A"))] != stored[..., :1]).any():
            colours = _listing(np.asarray(mask.convert("RGB")).reshape(-1, 3))
            raise UsageError(
                f'{where} is a mask in colour: {colours}. Give each colour its class in "values", like '
                "{(0, 0, 0): 0, (255, 0, 0): 1}."
            )
        return stored[..., 0]

    def _nearest(self, stored: Array, where: str) -> torch.Tensor:
        values, numbers = np.array(list(self._values)), np.array(list(self._values.values()), np.int64)
        if (np.abs(values[:, None] - values).max(-1)[numbers[:, None] != numbers] < 2 * _NOISE).any():
            raise UsageError(
                f'{where} is compressed with loss, and its "values" lie too close together to tell apart. Export '
                "the masks again as PNG."
            )
        nearest, least = np.zeros(stored.shape[:-1], np.int64), np.full(stored.shape[:-1], np.inf)
        for place, value in enumerate(values):
            distance = np.square(stored - value).sum(-1)
            nearest[distance < least], least = place, np.minimum(distance, least)
        errors = np.abs(stored - values[nearest]).max(-1)
        # Noise comes from edges between values. Without any, or over a whole area, it is a value of its own.
        if nearest.min() == nearest.max() and np.ptp(stored, axis=(0, 1)).any():
            raise _unlisted(stored[errors > 0], where)
        if _has_square(errors > _NOISE, side=8 if self.are_colours else 4):  # colour is stored at half the size
            raise _unlisted(stored[errors > _NOISE], where)
        return torch.from_numpy(numbers[nearest])


def _parse_key(key: Any) -> tuple[float, ...]:
    """Text is for YAML and the command line, which have no tuples for keys."""
    if isinstance(key, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", key):
        return tuple(bytes.fromhex(key[1:]))
    if isinstance(key, str) and re.fullmatch(r"[(\[]?\s*-?\d+(\s*,\s*\d+)*\s*[)\]]?", key):
        parts = tuple(int(part) for part in re.findall(r"-?\d+", key))
    else:
        parts = key if isinstance(key, tuple) else (key,)
    if len(parts) not in (1, 3) or not all(isinstance(part, Real) for part in parts):
        raise UsageError(f'A key of "values" should be a number, or a colour like (255, 0, 0) or "#ff0000": {key!r}.')
    return parts


def _check_alpha(stored: Array, alpha: Array, where: str) -> None:
    """Transparency may be passed over if it tells nothing that the values do not."""
    clearest = alpha == alpha.min()
    if clearest.all():
        return
    codes = stored @ np.array([1 << 16, 1 << 8, 1]) if stored.ndim == 3 else stored
    if np.isin(codes[~clearest], np.unique(codes[clearest])).any():
        raise UsageError(
            f'{where} has pixels that differ only in the alpha channel. Add "alpha": True to the dataset if that '
            'channel is the mask, or "alpha": False if it means nothing.'
        )


def _has_square(pixels: Array, side: int) -> bool:
    if min(pixels.shape) < side or not pixels.any():
        return False
    return bool((functional.max_pool2d(torch.from_numpy(~pixels)[None].float(), side, stride=1) == 0).any())


def _listing(pixels: Array) -> str:
    """The commonest first."""
    values, counts = np.unique(pixels, axis=0, return_counts=True)
    rows = values[np.argsort(-counts, kind="stable")].tolist()
    return abridge((row[0] if len(row) == 1 else tuple(row) for row in rows), 6)


def _unlisted(pixels: Array, where: str) -> UsageError:
    return UsageError(
        f'{where} has mask values that "values" does not list: {_listing(pixels)}. Add them, or fix the mask.'
    )
