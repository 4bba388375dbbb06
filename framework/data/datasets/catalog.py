"""Datasets in detectron2's `DatasetCatalog`. Only the detection task imports this."""

import codecs
import contextlib
import io
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, DatasetFromList, DatasetMapper, MetadataCatalog
from detectron2.data.datasets.coco import convert_to_coco_json, load_coco_json
from detectron2.data.detection_utils import SizeMismatchError
from detectron2.structures import BoxMode
from torch.utils.data import ConcatDataset, Dataset, Subset

from framework.data.datasets.image_folder import unlabelled_images
from framework.data.datasets.missing_images import find_missing
from framework.data.datasets.samples import locate
from framework.data.datasets.short_jpeg import complete_jpeg
from framework.data.datasets.source_files import Chosen, SourceFiles, large_files
from framework.data.datasets.voc import annotation_files, read_voc
from framework.errors import UsageError, abridge, suggest
from framework.registry import build_entry

Record = dict[str, Any]
_numbers = itertools.count()
_scratch: list[object] = []
# By name in the catalog: the folder of the images, and the annotations. What the user registers may come from anywhere.
_sources: dict[str, tuple[Path, list[SourceFiles]]] = {}


def register_entry(spec: Any, where: str, root: Path | None) -> str:
    """The catalog's name for a config entry: a name that is registered there already, or files to register."""
    if isinstance(spec, str):
        if spec not in DatasetCatalog:
            raise UsageError(f"{where}: DatasetCatalog has no {spec!r}. {suggest(spec, DatasetCatalog.list())}")
        return spec
    name = f"samerun_{next(_numbers)}"  # the catalog lasts as long as the process, and a name can be used only once
    records = build_entry(
        spec, where, known={"voc": _voc, "coco": _coco, "images": _images}, offered={"root": root, "catalog": name}
    )
    DatasetCatalog.register(name, lambda: records)
    return name


def _voc(catalog: str, split: str, classes: Sequence[str], path: str = ".", root: Path | None = None) -> list[Record]:
    records = read_voc(folder := locate(path, root), split, classes)
    _sources[catalog] = folder, [SourceFiles(folder, annotation_files(folder, split))]
    for record in records:
        for annotation in record["annotations"]:
            annotation["bbox_mode"] = BoxMode.XYXY_ABS
    MetadataCatalog.get(catalog).set(thing_classes=list(classes))
    return records


def _coco(catalog: str, annotations: str, images: str = ".", root: Path | None = None) -> list[Record]:
    file, folder = locate(annotations, root), locate(images, root)
    MetadataCatalog.get(catalog).set(json_file=str(file), image_root=str(folder))
    _sources[catalog] = folder, [large_files([file])]
    return _load_coco(catalog)


def _images(catalog: str, path: str = ".", root: Path | None = None) -> list[Record]:
    """To predict. They have no annotations, and so no classes of their own."""
    MetadataCatalog.get(catalog).set(thing_classes=None)
    folder = locate(path, root)
    _sources[catalog] = folder, []
    return [{"file_name": str(folder / name), "image_id": n} for n, name in enumerate(unlabelled_images(folder))]


def _load_coco(name: str) -> list[Record]:
    file = (metadata := MetadataCatalog.get(name)).json_file
    try:
        _drop_byte_order_mark(metadata)
        with contextlib.redirect_stdout(io.StringIO()):
            records: list[Record] = load_coco_json(metadata.json_file, metadata.image_root, name)
    except (OSError, ValueError, KeyError, AssertionError) as error:
        cause = f"{type(error).__name__}: {error}"  # the repr of a UnicodeDecodeError holds the whole file
        raise UsageError(f"{file} does not load as COCO annotations: {cause}. Correct the file.") from None
    for record in records:
        edges = (edge for annotation in record["annotations"] for edge in annotation.get("bbox") or ())
        for value in (record["width"], record["height"], *edges):
            if not (isinstance(value, int | float) and math.isfinite(value)):
                raise UsageError(
                    f"In {file}, image {record['image_id']} has {value!r} in its size or in a box. Make it a number, "
                    "without quotes."
                )
    return records


def _load_records(name: str) -> list[Record]:
    try:
        return DatasetCatalog.get(name)  # type: ignore[no-any-return]
    except FileNotFoundError as error:
        raise UsageError(f"The dataset {name!r} lacks a file: {error}. Check where it is registered.") from None
    except json.JSONDecodeError as error:
        if getattr(DatasetCatalog[name], "__qualname__", "").startswith("register_coco_instances."):
            return _load_coco(name)  # which is all that its own loader does
        raise UsageError(f"The dataset {name!r} has a file that does not load as JSON: {error}. Correct it.") from None


def _drop_byte_order_mark(metadata: Any) -> None:
    """pycocotools opens the file itself, and refuses the mark. So the catalog is pointed at a copy without it."""
    if not (file := Path(metadata.json_file)).is_file():
        return
    with file.open("rb") as stream:
        if stream.read(3) == codecs.BOM_UTF8:
            (copy := _scratch_file()).write_bytes(stream.read())
            del metadata.json_file  # detectron2 lets no value be changed
            metadata.json_file = str(copy)


def _scratch_file() -> Path:
    _scratch.append(folder := tempfile.TemporaryDirectory(prefix="samerun-"))
    return Path(folder.name, "annotations.json")


def ensure_coco_file(name: str) -> None:
    """COCO's evaluator reads the truth from a file, whose path the catalog keeps for as long as the process lasts."""
    if hasattr(metadata := MetadataCatalog.get(name), "json_file"):
        _drop_byte_order_mark(metadata)
    else:
        metadata.json_file = str(_scratch_file())
        convert_to_coco_json(name, metadata.json_file)


def check_images_exist(dataset: Any, where: str, indices: Sequence[int] | None = None) -> None:
    """Of the samples that are used: a subset may leave out those whose images were never fetched."""
    indices = range(len(dataset)) if indices is None else indices
    if isinstance(dataset, MappedRecords):
        dataset.check_images_exist(where, indices)
    elif isinstance(dataset, Subset):
        check_images_exist(dataset.dataset, where, [dataset.indices[index] for index in indices])
    elif isinstance(dataset, ConcatDataset):
        for number, part in enumerate(dataset.datasets):
            check_images_exist(part, f"{where}.datasets.{number}")
    elif hasattr(dataset, "dataset"):
        check_images_exist(dataset.dataset, where)


class MappedRecords(Dataset[Record]):
    """A catalog's dataset, seen through a mapper."""

    def __init__(self, name: str, mapper: Callable[[Record], Record], skip_empty: bool = False) -> None:
        records = _load_records(name)
        if not hasattr(MetadataCatalog.get(name), "thing_classes"):  # only now: some learn them as they load
            raise UsageError(f"The dataset {name!r} has no classes. Set MetadataCatalog.get({name!r}).thing_classes.")
        if skip_empty:
            records = [r for r in records if any(not a.get("iscrowd") for a in r.get("annotations", [{}]))]
        if not records:
            raise UsageError("A detection dataset is empty, or has no image with a box. Check its list of images.")
        self._records, self._mapper = DatasetFromList(records, copy=False), mapper  # packed, so workers share them
        self.name, self._sources = name, _sources.get(name)
        self.has_masks = any("segmentation" in a for record in records for a in record.get("annotations", ()))
        self.classes = MetadataCatalog.get(name).thing_classes

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Record:
        record = self._records[index]
        try:
            return self._map(record)
        except (OSError, SizeMismatchError) as error:
            raise UsageError(
                f"Sample {index}, {record.get('file_name')}, is missing, unreadable or not of its annotated size "
                f"({error}). Replace the image, or take it out of the split."
            ) from None

    def _source_files(self, chosen: Chosen) -> list[SourceFiles]:
        if self._sources is None:
            return []
        folder, annotations = self._sources
        images = [self.file_of(index).removeprefix(f"{folder}/") for index in np.arange(len(self))[chosen].tolist()]
        return [*annotations, SourceFiles(folder, images)]

    def file_of(self, index: int) -> str:
        return str(self._records[index].get("file_name"))

    def check_images_exist(self, where: str, indices: Sequence[int]) -> None:
        named = ((index, str(self._records[index].get("file_name", ""))) for index in indices)
        files = [(index, file) for index, file in named if file and "://" not in file]
        missing = find_missing(files)
        # To a mapper of the user's own, the names may be keys into some store.
        if missing and (len(missing) < len(files) or type(self._mapper) is DatasetMapper):
            (index, file), others = missing[0], [Path(file).name for _, file in missing[1:]]
            raise UsageError(
                f"Sample {index}, {file}, is missing from {where}{f', like {abridge(others, 3)}' if others else ''}. "
                "Correct the folder of images, restore the files, or take them out of the split."
            )

    def _map(self, record: Record) -> Record:
        """A mapper opens the image itself, so it gets a short JPEG as a completed copy."""
        try:
            return self._mapper(record)
        except OSError:
            file = Path(record.get("file_name", ""))
            if not file.is_file() or (completed := complete_jpeg(file.read_bytes())) is None:
                raise
        with tempfile.TemporaryDirectory(prefix="samerun-") as folder:
            (copy := Path(folder, file.name)).write_bytes(completed)
            mapped = self._mapper(record | {"file_name": str(copy)})
        return mapped | {"file_name": record["file_name"]} if "file_name" in mapped else mapped
