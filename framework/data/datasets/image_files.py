"""Finding the images in a folder."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from framework.data.datasets.images import NO_AVIF, readable_suffixes
from framework.errors import UsageError, abridge

logger = logging.getLogger(__name__)

USUAL_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Pillow opens these, but they are icons, or it needs another program to decode them.
_NO_PICTURES = {"BUFR", "CUR", "EPS", "GRIB", "HDF5", "ICNS", "ICO", "IPTC", "MPEG", "WMF"}


def is_hidden(name: str) -> bool:
    """What file managers, archives and notebooks leave among the data."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir") or name.lower() in ("thumbs.db", "desktop.ini")


def by_numbers(name: str) -> tuple[list[str | int], str]:
    """A key that sorts 2.png before 10.png."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))], name


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()  # noqa: PTH122, a Path for each of a million files is slow


def image_suffixes() -> set[str]:
    return USUAL_SUFFIXES | {".mpo"} | {end for end, name in readable_suffixes().items() if name not in _NO_PICTURES}


def list_images(folder: Path) -> tuple[list[str], list[str]]:
    """The images at any depth, and all else that is not hidden, as sorted paths from `folder`."""
    suffixes = image_suffixes()
    images, others = list[str](), list[str]()
    for name in sorted(_walk(folder), key=by_numbers):  # the order must not depend on the file system
        if suffix_of(name) == ".avif" and ".avif" not in suffixes:  # or the dataset would depend on the machine
            raise UsageError(f"{folder / name} is an AVIF image. {NO_AVIF}")
        (images if suffix_of(name) in suffixes else others).append(name)
    return images, others


def warn_passed_over(folder: Path, names: Sequence[str]) -> None:
    if names:
        logger.warning(
            "Skipped in %s: %s. Only images that Pillow can read count, and no links to folders are followed.",
            folder,
            abridge(names, 5),
        )


def _walk(folder: Path, prefix: str = "") -> Iterator[str]:
    if not folder.is_dir():
        return
    try:
        entries = [entry for entry in os.scandir(folder) if not is_hidden(entry.name)]
    except PermissionError:
        logger.warning("Skipped %s, because you have no permission to list it.", folder)
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name
