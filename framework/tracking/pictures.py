"""Writing tensors and figures as pictures."""

import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.nn import functional

from framework.atomic_files import replacing
from framework.errors import UsageError, import_extra
from framework.run_folder.curves import PICTURE_LABELS

_SMALLEST_SIDE = 48
_MARGIN = 4
_CHANNELS = (1, 3, 4)
_LONGEST_NAME = 200


def save_grid(
    images: Sequence[torch.Tensor] | torch.Tensor,
    columns: int,
    path: Path | BinaryIO,
    labels: Mapping[str, Any] | None = None,
) -> None:
    """Equally sized images in [0, 1], channels first. Tiny ones are enlarged, and odd channel counts show the first.

    `labels` go into the file as text, for the report to show in a font that has every alphabet.
    """
    tiles = torch.stack([image if len(image) == 3 else image[:1].expand(3, -1, -1) for image in images]).float().cpu()
    zoom = math.ceil(_SMALLEST_SIDE / min(tiles.shape[-2:]))
    tiles = functional.pad(functional.interpolate(tiles, scale_factor=zoom), [_MARGIN] * 4, value=0.25)
    tiles = torch.cat([tiles, tiles.new_zeros(-len(tiles) % columns, *tiles.shape[1:])])
    grid = torch.cat([torch.cat(list(row), dim=2) for row in tiles.split(columns)], dim=1)
    texts = import_extra("PIL.PngImagePlugin", "pillow", "Saving pictures").PngInfo()
    if labels:
        texts.add_text(PICTURE_LABELS, json.dumps(labels))
    as_picture(grid).save(path, "PNG", pnginfo=texts)


def as_picture(image: torch.Tensor) -> Any:
    """A PIL image, from one or three channels in [0, 1]."""
    pixels = image.float().nan_to_num().clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).squeeze(2)
    return import_extra("PIL.Image", "pillow", "Saving pictures").fromarray(pixels.cpu().numpy())


def file_stem(name: str, kind: str = "picture", longest: int = _LONGEST_NAME) -> str:
    """The name of a picture or a text, as one that stays in its folder on any file system."""
    stem = re.sub(r"[^\w. -]", "_", str(name)).strip(". ")
    if not 0 < len(stem.encode()) <= longest:
        raise UsageError(f"A {kind} cannot be named {name!r}. Give it a name of 1 to {longest} bytes.")
    return stem


def to_png(image: Any) -> bytes:
    """From a matplotlib figure, a PIL image, or a tensor or array with one picture or a batch of them."""
    file = io.BytesIO()
    if hasattr(image, "savefig"):
        image.savefig(file, format="png")
    elif hasattr(image, "getbands"):
        image.convert("RGBA" if "A" in image.getbands() else "RGB").save(file, "PNG")
    else:
        batch = _as_batch(image)
        save_grid(batch, math.ceil(math.sqrt(len(batch))), file)
    return file.getvalue()


def _as_batch(image: Any) -> torch.Tensor:
    """Channels first, and in [0, 1]."""
    pixels = torch.from_numpy(image.copy()) if isinstance(image, np.ndarray) else image
    if isinstance(pixels, torch.Tensor) and 2 <= pixels.ndim <= 4 and pixels.numel():
        batch = pixels.detach().reshape((1,) * (4 - pixels.ndim) + pixels.shape).cpu()
        if batch.shape[1] not in _CHANNELS and batch.shape[3] in _CHANNELS:
            batch = batch.movedim(3, 1)
        if batch.shape[1] in _CHANNELS:
            batch = batch[:, :3] / 255 if batch.dtype == torch.uint8 else batch[:, :3].float()
            low, high = batch.nan_to_num(0, 1, 0).aminmax()
            return batch if 0 <= low <= high <= 1 else (batch - low) / (high - low)
    what = f"one of shape {tuple(image.shape)}" if hasattr(image, "shape") else f"a {type(image).__name__}"
    raise UsageError(
        f"log_image cannot draw {what}. Give a figure, a PIL image, or a tensor or array of shape (H, W), (C, H, W) "
        "or (N, C, H, W), with 1, 3 or 4 channels."
    )


def write_png(png: bytes, path: Path, replace: bool) -> None:
    """Several ranks may write the same file, of which one has the last word."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if replace:
        with replacing(path) as draft:
            draft.write_bytes(png)
    else:
        with suppress(FileExistsError), path.open("xb") as file:
            file.write(png)
