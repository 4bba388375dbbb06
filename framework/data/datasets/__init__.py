"""The datasets that a config can name, and building any dataset from its entry."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, Subset

from framework.data.datasets.arrays import npy_dataset
from framework.data.datasets.chat import Chat
from framework.data.datasets.chat_entries import WITH_TURNS
from framework.data.datasets.documents import Documents
from framework.data.datasets.hdf5 import hdf5_dataset
from framework.data.datasets.idx import idx_dataset
from framework.data.datasets.image_folder import ImageFolder, Images
from framework.data.datasets.masks import MaskFolder, MaskHDF5
from framework.data.datasets.preferences import Preferences
from framework.data.datasets.prompts import Prompts
from framework.data.datasets.sampling import Mixture, Weighted
from framework.data.datasets.table import Table
from framework.data.datasets.tar_shards import webdataset
from framework.data.datasets.tokens import TokenWindows
from framework.data.loading import check_dataset
from framework.errors import UsageError
from framework.registry import build_entry

DATASETS = {
    "chat": Chat,
    "documents": Documents,
    "hdf5": hdf5_dataset,
    "idx": idx_dataset,
    "image_folder": ImageFolder,
    "images": Images,
    "mask_folder": MaskFolder,
    "mask_hdf5": MaskHDF5,
    "npy": npy_dataset,
    "preferences": Preferences,
    "prompts": Prompts,
    "table": Table,
    "tokens": TokenWindows,
    "webdataset": webdataset,
}


def build_dataset(
    spec: Any,
    where: str,
    root: Path | None,
    leaf: Callable[[Any, str], Any] | None = None,
    for_chat: Mapping[str, Any] | None = None,
) -> Any:
    """A dataset that has a `root` argument is given `data.root`. `leaf` builds the entries that combine no others.

    `for_chat` has defaults for the arguments of `chat`, which the other datasets of text take too.
    """
    if leaf and not (isinstance(spec, Mapping) and spec.get("name") in ("subset", "concat", "weighted")):
        return leaf(spec, where)
    if not isinstance(spec, Mapping | str) and not callable(spec):
        return spec  # built in the config

    def inner(entry: Any, key: str) -> Any:
        dataset = build_dataset(entry, f"{where}.{key}", root, leaf, for_chat)
        if isinstance(dataset, IterableDataset) or hasattr(type(dataset), "epoch_indices"):
            raise UsageError(f"{where}.{key} has an order of its own, which would be lost. Make it the outer entry.")
        check_dataset(dataset, f"{where}.{key}")
        return dataset

    def subset(dataset: Any, start: int | None = None, stop: int | None = None) -> Subset[Any]:
        return _slice(inner(dataset, "dataset"), start, stop, where)

    def concat(datasets: Sequence[Any], weights: Any = None, epoch_length: int | None = None, names: Any = None) -> Any:
        if not isinstance(datasets, list | tuple) or not datasets:
            raise UsageError(f"{where}.datasets should be a list of dataset entries, not {datasets!r}.")
        return Mixture(
            [inner(entry, f"datasets.{n}") for n, entry in enumerate(datasets)], weights, epoch_length, where, names
        )

    def weighted(dataset: Any, weights: Any, epoch_length: int | None = None) -> Weighted:
        return Weighted(inner(dataset, "dataset"), weights, epoch_length, where)

    known = {**DATASETS, "subset": subset, "concat": concat, "weighted": weighted}
    offered: dict[str, Any] = {"root": root.expanduser()} if root else {}
    if isinstance(spec, Mapping) and spec.get("name") in WITH_TURNS:
        offered |= for_chat or {}
    if isinstance(spec, Mapping) and spec.get("name") == "documents":
        offered |= for_chat or {}
        if spec.get("held_out") and where.startswith(("data.evaluate", "data.predict")):
            offered["split"] = "val"
    return build_entry(spec, where, known=known, offered=offered)  # type: ignore[arg-type]


def _slice(dataset: Any, start: int | None, stop: int | None, where: str) -> Subset[Any]:
    for name, edge in (("start", start), ("stop", stop)):
        if edge is not None and (not isinstance(edge, int) or abs(edge) > len(dataset)):
            raise UsageError(f"{where}.{name} should be an integer within the {len(dataset)} samples, not {edge!r}.")
    return Subset(dataset, range(len(dataset))[start:stop])
