"""The datasets that a config can name, and building any dataset from its entry."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, Subset

from framework.data.datasets.hdf5 import HDF5Dataset
from framework.data.datasets.idx import IDXDataset
from framework.data.datasets.image_folder import ImageFolder
from framework.errors import UsageError
from framework.registry import build_entry

_BUILT_IN = {"hdf5": HDF5Dataset, "idx": IDXDataset, "image_folder": ImageFolder}


def build_dataset(spec: Any, where: str, root: Path | None) -> Any:
    """A dataset that has a `root` argument is given `data.root`."""
    if not isinstance(spec, Mapping | str) and not callable(spec):
        return spec  # built in the config

    def subset(dataset: Any, start: int | None = None, stop: int | None = None) -> Subset[Any]:
        return _slice(build_dataset(dataset, f"{where}.dataset", root), start, stop, where)

    offered = {"root": root.expanduser()} if root else {}
    return build_entry(spec, where, known={**_BUILT_IN, "subset": subset}, offered=offered)


def _slice(dataset: Any, start: int | None, stop: int | None, where: str) -> Subset[Any]:
    if isinstance(dataset, IterableDataset):
        raise UsageError(f"{where}: a subset needs a dataset with random access, not an IterableDataset.")
    for name, edge in (("start", start), ("stop", stop)):
        if edge is not None and (not isinstance(edge, int) or abs(edge) > len(dataset)):
            raise UsageError(f"{where}.{name} should be an integer within the {len(dataset)} samples, not {edge!r}.")
    return Subset(dataset, range(len(dataset))[start:stop])
