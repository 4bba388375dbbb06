"""Finding the images in a folder."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from framework.data.datasets.images import NO_AVIF, readable_suffixes
from framework.errors import UsageError, abridge

logger = logging.getLogger(__name__)

USUAL_SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Pillow opens these, but they are icons, or it needs another program to decode them.
_NO_PICTURES = {"BUFR", "CUR", "EPS", "GRIB", "HDF5", "ICNS", "ICO", "IPTC", "MPEG", "WMF"}
# Pictures that Pillow reads only with a plugin.
_OTHER_PICTURES = {".heic", ".heif", ".hif", ".jxl", ".exr", ".hdr", ".dcm", ".dicom", ".svs", ".czi", ".nd2"}
_OTHER_PICTURES |= {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}  # cameras' raw files
NOTES = {".csv", ".html", ".ipynb", ".json", ".log", ".md", ".pdf", ".py", ".sh", ".txt", ".xml", ".yaml", ".yml"}
_IMAGE_START = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)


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
    names = walk(folder) if folder.is_dir() else ()
    for name in sorted(names, key=by_numbers):  # the order must not depend on the file system
        if suffix_of(name) == ".avif" and ".avif" not in suffixes:  # or the dataset would depend on the machine
            raise UsageError(f"{folder / name} is an AVIF image. {NO_AVIF}")
        (images if suffix_of(name) in suffixes or _is_unmarked_image(folder, name) else others).append(name)
    return images, others


def _is_unmarked_image(folder: Path, name: str) -> bool:
    """Downloads often lack a suffix. A name like a.jpg.bak or a.jpg~ is that of an image which was set aside."""
    if suffix_of(name) in NOTES | _OTHER_PICTURES or name.endswith("~") or suffix_of(_stem(name)) in USUAL_SUFFIXES:
        return False
    with suppress(OSError):
        if (file := folder / name).is_file():  # opening a pipe would wait
            with file.open("rb") as stream:
                return bool(_IMAGE_START.match(stream.read(12)))
    return False


def check_passed_over(folder: Path, images: Sequence[str], others: Sequence[str]) -> None:
    """A picture that cannot be read is a lost sample, unless a copy that can be read lies beside it."""
    pictures = [name for name in others if suffix_of(name) in _OTHER_PICTURES]
    converted = {*images, *map(_stem, images), *(_stem(_stem(name)) for name in images)} if pictures else set()
    if lost := [name for name in pictures if _stem(name) not in converted]:
        raise UsageError(
            f"{folder} has pictures that Pillow cannot read: {abridge(lost, 5)}. Convert them to PNG or JPEG, "
            "register a Pillow plugin for them in your config, or move them out."
        )
    if others:
        logger.info("In %s, these files are not used as images: %s", folder, abridge(others, 5))


def check_link(entry: "os.DirEntry[str] | Path") -> None:
    """A broken link may stand for a whole folder. One with a suffix is a file's, which its dataset reports."""
    if entry.is_symlink() and not suffix_of(entry.name) and not (link := Path(entry)).exists():
        raise UsageError(
            f"{link} is a link to {link.readlink()}, which does not exist. Restore that, or remove the link."
        )


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]  # noqa: PTH122


def walk(folder: Path) -> Iterator[str]:
    """The files at any depth that are not hidden, as paths from `folder`."""
    return _walk(folder, "", (folder.resolve(),))


def _walk(folder: Path, prefix: str, entered: tuple[Path, ...]) -> Iterator[str]:
    """`entered` has the real paths of the top folder, and of the links that led here."""
    try:
        entries = [entry for entry in os.scandir(folder) if not is_hidden(entry.name)]
    except PermissionError:
        if folder.name == "lost+found":  # at the top of a disk, and only for root
            return
        raise UsageError(f"You have no permission to list {folder}. Get that, or move it out of the data.") from None
    for entry in entries:
        if not entry.is_dir():
            check_link(entry)
            yield prefix + entry.name
        elif not entry.is_symlink():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", entered)
        elif not _leads_back(target := Path(entry).resolve(), entered):
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", (*entered, target))


def _leads_back(target: Path, entered: Sequence[Path]) -> bool:
    """To images that are listed anyway, or round in a circle."""
    return any(target.is_relative_to(folder) or folder.is_relative_to(target) for folder in entered)
