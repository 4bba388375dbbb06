"""Images in a folder for each class."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.data.datasets.image_files import (
    NOTES,
    check_link,
    check_passed_over,
    image_suffixes,
    is_hidden,
    list_images,
    suffix_of,
)
from framework.data.datasets.image_files import by_numbers as by_numbers
from framework.data.datasets.images import decode_image
from framework.data.datasets.samples import as_input, build_transform, locate
from framework.data.datasets.source_files import Chosen, SourceFiles
from framework.errors import UsageError, abridge, import_extra, suggest

logger = logging.getLogger(__name__)

_FEWEST_LOOSE_SAMPLES = 10


def open_image(path: Path, index: int) -> Any:
    return decode_image(path, f"Sample {index}, {path},")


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


def _list_classes(folder: Path, classes: Sequence[str]) -> list[list[str]]:
    """Each class's images, as paths from `folder`."""
    files, passed_over = [], []
    for name in classes:
        images, others = list_images(folder / name)
        files.append([f"{name}/{file}" for file in images])
        passed_over += [f"{name}/{file}" for file in others]
    check_passed_over(folder, [file for group in files for file in group], passed_over)
    if not any(files):
        raise UsageError(f"{folder} is empty: it should have a folder of images for each class, like cat/1.jpg.")
    if empty := [name for name, group in zip(classes, files, strict=True) if not group and (folder / name).is_dir()]:
        _check_empty_classes(folder, empty, passed_over)
        logger.warning("In %s, these classes have a number and a folder but no images: %s", folder, abridge(empty, 8))
    return files


def _check_empty_classes(folder: Path, empty: Sequence[str], others: Sequence[str]) -> None:
    """An empty folder keeps the numbers of a split that lacks a class. One with an archive or videos has lost it."""
    if unread := [file for file in others if file.partition("/")[0] in empty and suffix_of(file) not in {"", *NOTES}]:
        raise UsageError(
            f"In {folder}, a class has no images, but has {abridge(unread, 5)}. Unpack or convert those, or move them "
            "out."
        )


def _check_loose_images(folder: Path, smallest_class: int, classes_are_listed: bool) -> None:
    """A few are previews or figures. Enough for a class are probably samples."""
    suffixes = image_suffixes()
    loose = [entry.name for entry in folder.glob("*") if suffix_of(entry.name) in suffixes and entry.is_file()]
    loose = sorted(name for name in loose if not is_hidden(name))
    if len(loose) >= max(smallest_class, _FEWEST_LOOSE_SAMPLES) and not classes_are_listed:
        raise UsageError(
            f"{folder} has {len(loose)} images that are in no class's folder: {abridge(loose, 5)}. Move each into the "
            'folder of its class. To leave them out, list the "classes" in the dataset\'s entry.'
        )
    if loose:
        logger.warning("Skipped in %s: %s. Move each into the folder of its class.", folder, abridge(loose, 5))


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
        for entry in folder.glob("[!.]*"):
            check_link(entry)
        present = sorted(entry.name for entry in folder.glob("*") if entry.is_dir() and not is_hidden(entry.name))
        self.classes, self.classes_are_folders = list(classes or present), not classes
        for name in present:
            if name not in self.classes:
                raise UsageError(f'{folder / name} is not among the "classes". {suggest(name, self.classes)}')
        files = _list_classes(folder, self.classes)
        _check_loose_images(folder, min(len(group) for group in files if group), bool(classes))
        # Arrays, because a forked worker gets its own copy of every Python object that it touches.
        self._files = np.array([file for group in files for file in group])
        self.targets = np.repeat(np.arange(len(files)), [len(group) for group in files])
        self._transform = build_transform(transform)

    def __len__(self) -> int:
        return len(self._files)

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [
            SourceFiles(self._folder, self._files[chosen].tolist(), labels=np.asarray(self.targets)[chosen].tolist())
        ]

    def __getitem__(self, index: int) -> tuple[Any, torch.Tensor]:
        image = open_image(self._folder / self._files[index], index)
        return self._transform(image_to_tensor(image, self._channels, self._size)), torch.tensor(self.targets[index])

    def file_of(self, index: int) -> str:
        return str(self._files[index])


class Images(Dataset[Any]):
    """Those in a folder at any depth, with no targets."""

    def __init__(
        self,
        path: str | Path = ".",
        size: int | Sequence[int] | None = None,
        channels: int = 3,
        transform: Any = None,
        root: str | Path | None = None,
    ) -> None:
        self._size, self._channels = check_image_options(channels, size), channels
        self._folder, self._transform = locate(path, root), build_transform(transform)
        self._files = np.array(unlabelled_images(self._folder))

    def __len__(self) -> int:
        return len(self._files)

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        return [SourceFiles(self._folder, self._files[chosen].tolist())]

    def __getitem__(self, index: int) -> Any:
        image = open_image(self._folder / self._files[index], index)
        return self._transform(image_to_tensor(image, self._channels, self._size))

    def file_of(self, index: int) -> str:
        return str(self._files[index])


def unlabelled_images(folder: Path) -> list[str]:
    images, others = list_images(folder)
    check_passed_over(folder, images, others)
    if not images:
        raise UsageError(f"{folder} is not a folder with images in it. Correct the path.")
    return images
