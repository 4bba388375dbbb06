"""Pascal VOC annotations, as the records that detectron2 works with."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

from framework.data.datasets.image_files import image_suffixes, suffix_of
from framework.data.datasets.images import upright_size
from framework.data.datasets.samples import locate
from framework.errors import UsageError, abridge, suggest

logger = logging.getLogger(__name__)


def read_voc(folder: Path, split: str, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Boxes are corner to corner, counted from 0. detectron2's own reader fails on NumPy 1.24 and later."""
    listing, lines = _read_listing(folder, split)
    records, flat, images = [], [], _Images(folder / "JPEGImages")
    for index, line in enumerate(lines):
        name, file = _find_annotation(folder / "Annotations", line)
        try:
            root = ElementTree.parse(file).getroot()
            boxes, dropped = _read_boxes(root, classes)
            image = images.find(name, root.findtext("filename", "").strip())
            width, height = _read_size(root, image)
        except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
            raise UsageError(f"Sample {index} of {listing} has no usable annotation in {file}: {error}") from None
        records.append(
            {"height": height, "width": width, "annotations": boxes, "image_id": index, "file_name": str(image)}
        )
        flat += [file.name] * dropped
    if flat:
        logger.info("Left out %d box(es) with no area, in %s", len(flat), abridge(flat, 8))
    return records


def annotation_files(folder: Path, split: str) -> list[str]:
    """As paths from `folder`. The split's list counts only by which files it names."""
    files = (_find_annotation(folder / "Annotations", line)[1] for line in _read_listing(folder, split)[1])
    return [str(file).removeprefix(f"{folder}/") for file in files]


def _read_listing(folder: Path, split: str) -> tuple[Path, list[str]]:
    listing = locate(f"ImageSets/Main/{split}.txt", folder)
    try:
        return listing, [line.strip() for line in listing.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise UsageError(f"{listing} is not UTF-8 text. Save it as that, with one image's name a line.") from None


def _find_annotation(folder: Path, line: str) -> tuple[str, Path]:
    """A line is a name. In one class's list, 1, 0 or -1 follows it, and some tools write the image's path instead."""
    bare = re.sub(r"\s+(-1|0|1)$", "", line)
    path = PureWindowsPath(bare)  # which takes either kind of slash
    for name in (line, bare, path.stem if path.suffix[1:].isalpha() else path.name):
        for suffix in (".xml", ".XML"):
            if (file := folder / f"{name}{suffix}").exists():
                return name, file
    return bare, folder / f"{bare}.xml"


class _Images:
    """Finds an image by its name, with any suffix."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._suffixes = folder, image_suffixes() | {".avif"}
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def find(self, name: str, annotated: str) -> Path:
        """The annotation's own file name only chooses among several: after a renaming it names another image."""
        usual = self._folder / f"{name}.jpg"
        found = self._by_stem(usual.parent).get(usual.stem, [])
        if usual in found or not found:
            return usual
        chosen = [file for file in found if file.name == PureWindowsPath(annotated).name] or found
        if len(chosen) > 1:
            raise ValueError(f"its image could be any of {abridge(chosen, 4)}. Keep one, or name it in <filename>.")
        return chosen[0]

    def _by_stem(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            for file in sorted(folder.glob("*")):
                if suffix_of(file.name) in self._suffixes:
                    self._listings[folder][file.stem].append(file)
        return self._listings[folder]


def _read_size(root: ElementTree.Element, image: Path) -> tuple[int, int]:
    paths = ("size/width", "size/height")
    width, height = (int(_number(root, path)) if root.findtext(path, "").strip() else 0 for path in paths)
    if width > 0 and height > 0:
        return width, height
    try:
        return upright_size(image)
    except OSError as error:
        raise ValueError(f"it has no size, and its image is missing or unreadable ({error}). Restore that.") from None


def _read_boxes(root: ElementTree.Element, classes: Sequence[str]) -> tuple[list[dict[str, Any]], int]:
    objects, kept = root.findall("object"), []
    for element in objects:
        label = element.findtext("name", "").strip()
        if label not in classes:
            raise ValueError(f'{label!r} is not among the "classes". {suggest(label, classes)}')
        left, top, right, bottom = (_number(element, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax"))
        if right > left and bottom > top:  # VOC counts pixels from 1, and includes both ends
            kept.append({"category_id": classes.index(label), "bbox": [left - 1, top - 1, right, bottom]})
    return kept, len(objects) - len(kept)


def _number(element: ElementTree.Element, path: str) -> float:
    try:
        return float(element.findtext(path, ""))
    except ValueError:
        raise ValueError(f"{path} is {element.findtext(path)!r}. Make it a number.") from None
