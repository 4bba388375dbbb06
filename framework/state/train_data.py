"""The training set's loader, and its position in a checkpoint."""

from collections.abc import Generator
from contextlib import closing
from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset

from framework.checkpoint.store import Checkpoint
from framework.config.settings import Settings
from framework.data.batch_plan import BatchPlan
from framework.data.datasets.classes import class_names
from framework.data.datasets.sampling import Mixture
from framework.data.grouping import per_sample
from framework.data.loading import Batch
from framework.data.no_dataset import NoDatasetLoader, Numbers
from framework.data.training import Deviate, IndexedLoader, TrainLoader
from framework.data.training_streams import IterableLoader
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.seeding import generators_kept
from framework.state.objects.dataset_watch import DatasetWatch
from framework.state.objects.holders import Holders
from framework.trainer_protocol import TrainerProtocol


class TrainData:
    """The loader is built on first use, and seeks only once training begins, so that evaluating needs no such data."""

    def __init__(self, trainer: TrainerProtocol, settings: Settings, plan: BatchPlan, context: ProcessContext) -> None:
        self._trainer, self._settings, self._plan, self._context = trainer, settings, plan, context
        self._loaded: dict[str, Any] | None = None
        self.saved_classes: list[Any] | None = None  # so that a prediction can name them without the training set

    @cached_property
    def loader(self) -> TrainLoader:
        trainer = self._trainer
        with generators_kept(self._context.device):
            arguments = trainer.train_data, self._settings, self._plan, self._context, trainer.collate
            if isinstance(trainer.train_data, IterableDataset):
                return IterableLoader(*arguments)
            if isinstance(trainer.train_data, Numbers):
                return NoDatasetLoader(*arguments)
            return IndexedLoader(*arguments, trainer.epoch_indices)

    def seek(self, deviate: Deviate) -> None:
        if self._loaded is not None:
            self.loader.load_state_dict(self._loaded, deviate, self._position)
        self._loaded = None

    def steps(self, iterations: range, position: int, holders: Holders) -> Generator[list[Batch], None, None]:
        """This rank's micro-batches for each iteration, from the dataset as it is when they are asked for.

        Loader workers have a copy of it and read ahead. So they start again whenever it has changed.
        """
        while iterations:
            watching = DatasetWatch(holders, self.loader.dataset) if self._settings.data.num_workers else None
            with closing(self.loader.steps(iterations, position)) as steps:
                for batches in steps:
                    yield batches
                    iterations, position = iterations[1:], position + self._plan.batch_size_at(position)
                    self._check_is_the_same_set()
                    if watching is not None and watching.has_changed():
                        self.loader.forget_orders(position + self._plan.shift)
                        break

    def _check_is_the_same_set(self) -> None:
        dataset, length = self._trainer.train_data, self.loader.length
        if dataset is not self.loader.dataset:
            raise UsageError(
                "self.train_data was assigned during training, and Samerun would go on with the former dataset. "
                "Change the attributes of that one instead."
            )
        if isinstance(self.loader, IndexedLoader) and len(dataset) != length:
            raise UsageError(
                f"The training set had {length} samples, and has {len(dataset)} now. A position in the run can only be "
                "found if the length stays. To train on a part of the samples, choose them in epoch_indices."
            )

    def state_dict(self) -> dict[str, Any]:
        dataset = self.loader.dataset
        data, classes = self.loader.state_dict(), class_names(dataset)
        if isinstance(dataset, Mixture):
            data["mixture"] = dataset.stretches
        if self._plan.start:  # in a later stage
            data |= {"shift": self._plan.shift} | ({"orders": dataset.orders} if isinstance(dataset, Mixture) else {})
        return {"data": data} | ({"classes": classes} if classes else {})

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self._loaded = checkpoint["data"]
        self.saved_classes = checkpoint.get("classes")
        self._position = int(checkpoint["num_samples"]) + self._plan.shift
        if (
            self._loaded
            and self._settings.trains
            and "order" in self._loaded
            and isinstance(self.loader, IndexedLoader)
        ):
            self.loader.stream.order = self._loaded["order"]
            self.loader.forget_orders(0)
        if self._loaded and self._settings.trains and isinstance(mixture := self._trainer.train_data, Mixture):
            position, length = self._position, self.loader.epoch_length or 1
            if self._settings.train.batch_tokens or per_sample(mixture, "batch_groups") is not None:
                position += -position % length  # the steps of this epoch were cut from all of it
            mixture.go_on(self._loaded.get("mixture"), position)
            if len(self._loaded.get("orders", ())) == len(mixture.orders):
                mixture.keep_orders(self._loaded["orders"], self._settings.seed)
            self.loader.forget_orders(0)
