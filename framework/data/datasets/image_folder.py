"""Images in a folder for each class."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.samples import as_input, build_transform, locate
from framework.errors import UsageError, import_extra, suggest

_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def is_hidden(name: str) -> bool:
    """What file managers, archives and notebooks leave among the data."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def list_images(folder: Path) -> list[str]:
    """The images at any depth, as sorted paths from `folder`: the order must not depend on the file system."""
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.suffix.lower() in _SUFFIXES)
    return sorted((str(path) for path in found if not any(map(is_hidden, path.parts))), key=by_numbers)


def by_numbers(name: str) -> tuple[list[str | int], str]:
    """A key that sorts 2.png before 10.png."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))], name


def open_image(path: Path, index: int) -> Any:
    """The image of sample `index`, turned upright as a viewer would show it."""
    pil = import_extra("PIL.Image", "pillow", "Reading images")
    from PIL import ImageOps

    try:
        with pil.open(path) as image:
            if image.format == "TIFF" and image.n_frames > 1:
                raise UsageError(f"Sample {index}, {path}, is a stack of {image.n_frames} pages. Save a file for each.")
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, pil.DecompressionBombError) as error:
        raise UsageError(f"Sample {index}, {path}, is not a readable image ({error}). Replace or remove it.") from None


def image_to_tensor(image: Any, channels: int, size: tuple[int, int] | None) -> torch.Tensor:
    """Channels, height, width. Integers are scaled to [0, 1], and floats keep their values."""
    full_scale = {"I": 65535, "F": 1}.get(image.mode[0])  # deep greys, which Pillow's own conversion would clip
    image = image.convert("F" if full_scale else "RGB" if channels == 3 else "L")
    if size is not None:
        image = image.resize(size[::-1])
    if full_scale:
        return as_input(image).div_(full_scale).repeat(channels, 1, 1)
    return as_input(image, channels_last=channels == 3)


def check_image_options(channels: int, size: int | Sequence[int] | None) -> tuple[int, int] | None:
    """Returns the size as height and width."""
    import_extra("PIL.Image", "pillow", "Reading images")
    if channels not in (1, 3):
        raise UsageError(f'An image dataset\'s "channels" should be 1 or 3, not {channels!r}.')
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise UsageError(f'An image dataset\'s "size" should be a number of pixels or [height, width], not {size!r}.')
    return sides


class ImageFolder(Dataset[tuple[Any, torch.Tensor]]):
    def __init__(
        self,
        path: str | Path = ".",
        size: int | Sequence[int] | None = None,
        channels: int = 3,
        classes: Sequence[str] | None = None,
        transform: Any = None,
        root: str | Path | None = None,
    ) -> None:
        self._size, self._channels = check_image_options(channels, size), channels
        self._folder = folder = locate(path, root)
        present = sorted(entry.name for entry in folder.glob("*") if entry.is_dir() and not is_hidden(entry.name))
        self.classes = list(classes or present)
        for name in present:
            if name not in self.classes:
                raise UsageError(f'{folder / name} is not among the "classes". {suggest(name, self.classes)}')
        files = [[f"{name}/{file}" for file in list_images(folder / name)] for name in self.classes]
        if not any(files):
            raise UsageError(f"{folder} is empty: it should have a folder of images for each class, like cat/1.jpg.")
        # Arrays, because a forked worker gets its own copy of every Python object that it touches.
        self._files = np.array([file for group in files for file in group])
        self.targets = np.repeat(np.arange(len(files)), [len(group) for group in files])
        self._transform = build_transform(transform)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> tuple[Any, torch.Tensor]:
        image = open_image(self._folder / self._files[index], index)
        return self._transform(image_to_tensor(image, self._channels, self._size)), torch.tensor(self.targets[index])
