"""Datasets in detectron2's `DatasetCatalog`. Only the detection task imports this."""

import contextlib
import io
import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, DatasetFromList, MetadataCatalog
from detectron2.data.datasets.coco import convert_to_coco_json, load_coco_json
from detectron2.data.detection_utils import SizeMismatchError
from detectron2.structures import BoxMode
from torch.utils.data import Dataset

from framework.data.datasets.samples import locate
from framework.data.datasets.voc import read_voc
from framework.errors import UsageError, suggest
from framework.registry import build_entry

Record = dict[str, Any]
_numbers = itertools.count()
_scratch: list[object] = []


def register_entry(spec: Any, where: str, root: Path | None) -> str:
    """The catalog's name for a config entry: a name that is registered there already, or files to register."""
    if isinstance(spec, str):
        if spec not in DatasetCatalog:
            raise UsageError(f"{where}: DatasetCatalog has no {spec!r}. {suggest(spec, DatasetCatalog.list())}")
        return spec
    name = f"samerun_{next(_numbers)}"  # the catalog lasts as long as the process, and a name can be used only once
    records = build_entry(spec, where, known={"voc": _voc, "coco": _coco}, offered={"root": root, "catalog": name})
    DatasetCatalog.register(name, lambda: records)
    return name


def _voc(catalog: str, split: str, classes: Sequence[str], path: str = ".", root: Path | None = None) -> list[Record]:
    records = read_voc(locate(path, root), split, classes)
    for record in records:
        for annotation in record["annotations"]:
            annotation["bbox_mode"] = BoxMode.XYXY_ABS
    MetadataCatalog.get(catalog).set(thing_classes=list(classes))
    return records


def _coco(catalog: str, annotations: str, images: str = ".", root: Path | None = None) -> list[Record]:
    file, folder = locate(annotations, root), locate(images, root)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            records: list[Record] = load_coco_json(str(file), str(folder), catalog)
    except (ValueError, KeyError, AssertionError) as error:
        raise UsageError(f"{file} does not load as COCO annotations: {error!r}. Correct the file.") from None
    MetadataCatalog.get(catalog).set(json_file=str(file), image_root=str(folder))
    return records


def ensure_coco_file(name: str) -> None:
    """COCO's evaluator reads the truth from a file, whose path the catalog keeps for as long as the process lasts."""
    if not hasattr(metadata := MetadataCatalog.get(name), "json_file"):
        _scratch.append(folder := tempfile.TemporaryDirectory(prefix="samerun-"))
        metadata.json_file = f"{folder.name}/annotations.json"
        convert_to_coco_json(name, metadata.json_file)


class MappedRecords(Dataset[Record]):
    """A catalog's dataset, seen through a mapper."""

    def __init__(self, name: str, mapper: Callable[[Record], Record], skip_empty: bool = False) -> None:
        try:
            records = DatasetCatalog.get(name)
        except FileNotFoundError as error:
            raise UsageError(f"The dataset {name!r} lacks a file: {error}. Check where it is registered.") from None
        if not hasattr(MetadataCatalog.get(name), "thing_classes"):  # only now: some learn them as they load
            raise UsageError(f"The dataset {name!r} has no classes. Set MetadataCatalog.get({name!r}).thing_classes.")
        if skip_empty:
            records = [r for r in records if any(not a.get("iscrowd") for a in r.get("annotations", [{}]))]
        if not records:
            raise UsageError("A detection dataset is empty, or has no image with a box. Check its list of images.")
        self._records, self._mapper = DatasetFromList(records, copy=False), mapper  # packed, so workers share them
        self.name = name
        self.has_masks = any("segmentation" in a for record in records for a in record.get("annotations", ()))
        self.classes = MetadataCatalog.get(name).thing_classes

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        record = self._records[index]
        try:
            return self._mapper(record)
        except (OSError, SizeMismatchError) as error:
            raise UsageError(
                f"Sample {index}, {record.get('file_name')}, is missing, unreadable or not of its annotated size "
                f"({error}). Replace the image, or take it out of the split."
            ) from None
