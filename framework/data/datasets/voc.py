"""Pascal VOC annotations, as the records that detectron2 works with."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from framework.data.datasets.samples import locate
from framework.errors import UsageError, abridge, suggest

logger = logging.getLogger(__name__)


def read_voc(folder: Path, split: str, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Boxes are corner to corner, counted from 0. detectron2's own reader fails on NumPy 1.24 and later."""
    listing = locate(f"ImageSets/Main/{split}.txt", folder)
    try:
        names = [line.strip() for line in listing.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise UsageError(f"{listing} is not UTF-8 text. Save it as that, with one image's name a line.") from None
    records, flat = [], []
    for index, name in enumerate(names):
        file = folder / "Annotations" / f"{name}.xml"
        try:
            record, dropped = _read_record(ElementTree.parse(file).getroot(), classes)
        except (OSError, ElementTree.ParseError, ValueError) as error:
            raise UsageError(f"Sample {index} of {listing} has no usable annotation in {file}: {error}") from None
        records.append(record | {"image_id": index, "file_name": str(folder / "JPEGImages" / f"{name}.jpg")})
        flat += [file.name] * dropped
    if flat:
        logger.info("Left out %d box(es) with no area, in %s", len(flat), abridge(flat, 8))
    return records


def _read_record(root: ElementTree.Element, classes: Sequence[str]) -> tuple[dict[str, Any], int]:
    objects, kept = root.findall("object"), []
    for element in objects:
        label = element.findtext("name", "").strip()
        if label not in classes:
            raise ValueError(f'{label!r} is not among the "classes". {suggest(label, classes)}')
        left, top, right, bottom = (_number(element, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax"))
        if right > left and bottom > top:  # VOC counts pixels from 1, and includes both ends
            kept.append({"category_id": classes.index(label), "bbox": [left - 1, top - 1, right, bottom]})
    size = {side: int(_number(root, f"size/{side}")) for side in ("height", "width")}
    return {**size, "annotations": kept}, len(objects) - len(kept)


def _number(element: ElementTree.Element, path: str) -> float:
    try:
        return float(element.findtext(path, ""))
    except ValueError:
        raise ValueError(f"{path} is {element.findtext(path)!r}. Make it a number.") from None
