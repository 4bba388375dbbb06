"""`"data": {"train": None}`: training whose loss needs no data, or draws its own."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from framework.config.settings import Settings
from framework.data.batch_plan import BatchPlan
from framework.data.loading import Batch, BatchRequest, Collate, Source
from framework.data.training import TrainLoader
from framework.distributed.context import ProcessContext
from framework.seeding import seed_generators


class Numbers(Dataset[int]):
    """Stands in for a dataset. Its samples are their own numbers, so that `len(batch)` is a micro-batch's size."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> int:
        return range(self._length)[index]


class NoDatasetLoader(TrainLoader):
    """It has no epochs, and its only cursor is the run's count of samples."""

    def __init__(
        self, dataset: Any, settings: Settings, plan: BatchPlan, context: ProcessContext, collate: Collate
    ) -> None:
        super().__init__(dataset, settings, plan, context, collate)
        settings.check_without_epochs()
        self.length = self.epoch_length = None

    def _source(self) -> Source:
        return _Counting(self._collate)


class _Counting:
    def __init__(self, collate: Collate) -> None:
        self._collate = collate

    def fetch(self, request: BatchRequest) -> Batch:
        numbers = np.arange(request.start, request.stop)
        if hasattr(self._collate, "only_stacks"):
            return Batch(request.number, len(numbers), torch.from_numpy(numbers))
        seed_generators(request.collate_key)
        return Batch(request.number, len(numbers), self._collate(numbers.tolist()))
