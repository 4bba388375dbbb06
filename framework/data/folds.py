"""`train.folds`: cutting the training set into the part that a run trains on and the part that it holds out."""

import hashlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from framework.config.settings import DataSettings, FoldSettings
from framework.data.datasets.origins import parts_of
from framework.data.datasets.sampling import Mixture, Weighted
from framework.data.datasets.source_files import is_all_files, source_files
from framework.data.loading import check_dataset
from framework.data.orders import Indices
from framework.data.same_samples import Glimpse
from framework.data.sample_labels import TARGETS, labels_of, numbered, stored_labels
from framework.errors import UsageError, import_extra

VAL = "val"
_FOR_OTHER_DATA = 'If it is other data, give that split another name, such as "test".'


class Folds:
    """The splits are scikit-learn's, so that a baseline made with that library can have the same."""

    def __init__(self, settings: FoldSettings, data: DataSettings) -> None:
        self._settings, self._entry, self._reads_in_worker = settings, data.train, data.num_workers > 0
        self._whole: Any = None
        self._of_sample: Indices | None = None
        self.held_out: Subset[Any] | None = None

    def training_part(self, whole: Any) -> Any:
        if isinstance(whole, IterableDataset) or not check_dataset(whole, "The training set"):
            raise UsageError("train.folds needs a training set with random access, and this one is a stream.")
        self._whole, self._of_sample = whole, _assign(whole, self._settings)
        self._glimpse = Glimpse(whole, self._reads_in_worker)
        return _only(whole, np.flatnonzero(self._of_sample != self._settings.fold))

    def with_held_out(self, splits: Mapping[str, Any]) -> dict[str, Any]:
        """Once the training set has been cut. A `val` among the splits is the whole set without augmentation."""
        if self._of_sample is None:
            raise UsageError("train.folds cuts what build_train_data returns. Do not assign self.train_data yourself.")
        if VAL in splits:
            self._check_has_same_samples(splits[VAL])
        elif self._glimpse.is_augmented or _has_transform(self._entry, self._whole):
            raise UsageError(
                "With train.folds, the held-out samples would get the training set's transform or its random "
                "augmentation. Give data.evaluate.val the same samples, as they should be evaluated."
            )
        for name in (name for name in splits if name != VAL and "train" not in name and self._is_whole(splits[name])):
            raise UsageError(
                f"The split {name!r} has the samples of the training set, and train.folds cuts only the split val. So "
                'most of them would be trained on. Name it "val".'
            )
        indices = np.flatnonzero(self._of_sample == self._settings.fold)
        self.held_out = Subset(splits.get(VAL, self._whole), indices.tolist())
        return {VAL: self.held_out} | {name: dataset for name, dataset in splits.items() if name != VAL}

    def _agreement(self, dataset: Any) -> list[bool]:
        """A transform may change the inputs in any way."""
        first_part = int(_has_transform(self._entry, self._whole))
        return self._glimpse.agreement(Glimpse(dataset, self._reads_in_worker), first_part)

    def _is_whole(self, dataset: Any) -> bool:
        """Equal labels alone say little: two sets may both be sorted by class."""
        if isinstance(dataset, IterableDataset) or len(dataset) != len(self._whole):
            return False
        agreement, files = self._agreement(dataset), source_files(dataset)
        has_same_files = is_all_files(dataset) and is_all_files(self._whole) and files == source_files(self._whole)
        return all(agreement) and (len(agreement) > 1 or has_same_files)

    def _check_has_same_samples(self, val: Any) -> None:
        opening = "With train.folds, the split val must be the whole training set, from which the fold is then cut."
        if isinstance(val, IterableDataset) or len(val) != len(self._whole):
            found = "is a stream" if isinstance(val, IterableDataset) else f"has {len(val)}"
            raise UsageError(f"{opening} That has {len(self._whole)} samples, and val {found}. {_FOR_OTHER_DATA}")
        for name in (self._settings.groups, self._settings.stratify, TARGETS):
            both = [stored_labels(dataset, name) for dataset in (self._whole, val)] if isinstance(name, str) else [None]
            if None not in both and repr(both[0]) != repr(both[1]):
                raise UsageError(f"{opening} But their {name!r} differ, or are in another order. {_FOR_OTHER_DATA}")
        if not all(self._agreement(val)):
            raise UsageError(
                f"{opening} But their samples differ, or are in another order. If your code shuffles them, give it a "
                f"fixed seed. {_FOR_OTHER_DATA}"
            )

    @property
    def record(self) -> dict[str, Any] | None:
        """By which a checkpoint and a study know the cut again. None if there is no training set here."""
        if self._of_sample is None:
            return None
        labels = repr(self._glimpse.labels).encode()  # which show if the samples have come in another order
        digest = hashlib.sha256(self._of_sample.astype("<i4").tobytes() + labels).hexdigest()[:16]
        return {"fold": self._settings.fold, "count": self._settings.count, "digest": digest}

    def describe(self) -> str:
        assert self._of_sample is not None
        settings, held = self._settings, int((self._of_sample == self._settings.fold).sum())
        return (
            f"Fold {settings.fold} of 0 to {settings.count - 1}: {len(self._of_sample) - held:,} samples to train on, "
            f"and {held:,} held out as val. `samerun study` runs all the folds."
        )


def _assign(dataset: Any, settings: FoldSettings) -> Indices:
    """The fold that holds each sample out."""
    splitters = import_extra("sklearn.model_selection", "scikit-learn", "train.folds")
    count = settings.count
    groups, classes = (
        None if spec is None else numbered(labels_of(dataset, spec, f"train.folds.{key}"), f"train.folds.{key}")
        for key, spec in (("groups", settings.groups), ("stratify", settings.stratify))
    )
    units = len(dataset) if groups is None else groups.max() + 1
    if units < count:
        raise UsageError(
            f"There are {units} {'samples' if groups is None else 'groups'} for {count} folds. Take fewer."
        )
    if classes is not None and np.bincount(classes).max() < count:
        raise UsageError(
            f"train.folds.stratify has no class with a sample for each of the {count} folds. For a quantity, give a "
            "function that puts its values into a few bins."
        )
    if groups is None:
        kind = splitters.KFold if classes is None else splitters.StratifiedKFold
        splitter = kind(count, shuffle=True, random_state=0)
    else:
        splitter = (splitters.GroupKFold if classes is None else splitters.StratifiedGroupKFold)(count)
    of_sample = np.empty(len(dataset), np.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that a rare class cannot be in every fold
        for fold, (_, held_out) in enumerate(splitter.split(of_sample, classes, groups)):
            of_sample[held_out] = fold
    if len(np.unique(of_sample)) < count:
        raise UsageError(f"These groups and classes leave one of the {count} folds empty. Take fewer folds.")
    return of_sample


def _only(dataset: Any, indices: Indices) -> Any:
    """A dataset that chooses what an epoch holds goes on doing so, among these samples."""
    if isinstance(dataset, Weighted | Mixture):
        return dataset.only(indices)
    if hasattr(type(dataset), "epoch_indices") or hasattr(type(dataset), "fetch_batch"):
        raise UsageError(
            f"train.folds would take a Subset of the {type(dataset).__name__}, and so lose its epoch_indices or "
            "fetch_batch. Give the trainer the epoch_indices, and the dataset only a __getitem__."
        )
    return Subset(dataset, indices.tolist())


def _has_transform(entry: Any, dataset: Any) -> bool:
    """In the config's entry, or in an attribute, as torchvision's datasets have it."""
    has_attribute = any(getattr(part, name, None) for part in parts_of(dataset) for name in ("transform", "transforms"))
    return has_attribute or _names_transform(entry)


def _names_transform(entry: Any) -> bool:
    if not isinstance(entry, Mapping):
        return False
    inner = entry.get("datasets")
    return bool(entry.get("transform")) or any(
        map(_names_transform, inner if isinstance(inner, list | tuple) else [entry.get("dataset")])
    )
