"""`samerun check`: reading every sample of a config's datasets, to find those that cannot be read."""

import functools
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from tqdm import tqdm

from framework.config.plain import to_plain
from framework.config.stages import has_stages
from framework.data.datasets.origins import trained_text
from framework.data.dealing import deal
from framework.data.loading import Batch, BatchRequest, IndexedSource, load
from framework.data.no_dataset import Numbers
from framework.engine.stages import Stages
from framework.errors import UsageError
from framework.launching.devices import available_cores
from framework.launching.project import load_project
from framework.launching.request import LaunchRequest
from framework.nested import leaves
from framework.source.usage import own_methods
from framework.trainer import Trainer

_AT_ONCE = 32  # samples that a worker is given
_MOST_OF_A_STREAM = 10**7


def check_data(request: LaunchRequest, workers: int | None) -> Iterator[tuple[bool, str]]:
    """Lines to print, and whether each tells of a fault."""
    request.check()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    trainer_class, configs, _ = load_project(request)
    if not issubclass(trainer_class, Trainer):
        raise UsageError(f"{trainer_class.__name__} has a loop of its own. Only a samerun.Trainer can be checked.")
    for name, dataset in _datasets(trainer_class, configs):
        count = faults = 0
        is_stream = isinstance(dataset, IterableDataset)
        yield from ((False, f"{name}: {text}") for text in _shown_samples(dataset))
        findings = (
            _of_stream(dataset)
            if is_stream
            else _of_indexed(dataset, available_cores() if workers is None else workers)
        )
        for fault in tqdm(findings, name, None if is_stream else len(dataset), leave=False, disable=None):
            count, faults = count + 1, faults + bool(fault)
            if fault:
                yield True, f"{name}: {fault}"
        yield (
            False,
            f"{name}: read {count:,} samples, " + (f"of which {faults:,} have a fault." if faults else "all sound."),
        )


def _datasets(trainer_class: type[Trainer], configs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Of every stage, by name. An entry that several stages have is read once."""
    is_staged, seen = has_stages(configs), list[Any]()
    has_builder = bool(own_methods(trainer_class, "build_train_data", "build_eval_data"))
    for trainer in (
        Stages.of_class(trainer_class, configs).each_built() if is_staged else [trainer_class(configs=configs)]
    ):
        data = trainer.settings.data
        for name, dataset in {"train": trainer.train_data, **trainer.eval_data}.items():
            entry = name, to_plain(data.train if name == "train" else data.splits.get(name))
            if (has_builder or entry not in seen) and not isinstance(dataset, Numbers):
                yield f"{name} of stage {trainer.stage}" if is_staged else name, dataset
            seen.append(entry)


def _shown_samples(dataset: Any) -> Iterator[str]:
    """The first, the middle and the last, if they are conversations."""
    count = 0 if isinstance(dataset, IterableDataset) else len(dataset)
    places = sorted({0, count // 2, count - 1}) if count else []
    return filter(None, (trained_text(dataset, index) for index in places))


def _of_indexed(dataset: Any, workers: int) -> Iterator[str | None]:
    spans = ((start, min(start + _AT_ONCE, len(dataset))) for start in range(0, len(dataset), _AT_ONCE))
    requests = (BatchRequest(number, *span, collate_key=0) for number, span in enumerate(spans))
    for batch in load(_Checking(dataset), requests, workers, pin_memory=False):
        yield from batch.data


class _Checking:
    def __init__(self, dataset: Any) -> None:
        self._read = functools.partial(IndexedSource(dataset, list, key=0).sample, key=0)

    def fetch(self, request: BatchRequest) -> Batch:
        return Batch(request.number, 0, list(map(self._fault, range(request.start, request.stop))))

    def _fault(self, index: int) -> str | None:
        try:
            return _not_finite(self._read(index), index)
        except (UsageError, RuntimeError) as error:
            return str(error)


def _of_stream(dataset: Any) -> Iterator[str | None]:
    """It may be endless, and it cannot go on after an error."""
    place = -1
    try:
        for place, sample in enumerate(itertools.islice(deal(dataset, 1).dataset, _MOST_OF_A_STREAM)):
            yield _not_finite(sample, place)
    except Exception as error:
        yield f"The stream breaks off at sample {place + 1}: {error!r}"


def _not_finite(sample: Any, index: int) -> str | None:
    for leaf in leaves(sample):
        is_dense = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.is_floating_point()
        is_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f"
        if (
            (is_dense and not leaf.isfinite().all())
            or (is_array and not np.isfinite(leaf).all())
            or (isinstance(leaf, float) and not math.isfinite(leaf))
        ):
            return f"Sample {index} has a value that is not finite."
    return None
