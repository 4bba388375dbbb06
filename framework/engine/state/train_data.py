"""The training set's loader, and its position in a checkpoint."""

from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset

from framework.checkpoint.store import Checkpoint
from framework.config.settings import Settings
from framework.data.batch_plan import BatchPlan
from framework.data.datasets.classes import class_names
from framework.data.training import Deviate, IndexedLoader, TrainLoader
from framework.data.training_streams import IterableLoader
from framework.distributed.context import ProcessContext
from framework.engine.trainer_protocol import TrainerProtocol
from framework.seeding import generators_kept


class TrainData:
    """The loader is built on first use, and seeks only once training begins, so that evaluating needs no such data."""

    def __init__(self, trainer: TrainerProtocol, settings: Settings, plan: BatchPlan, context: ProcessContext) -> None:
        self._trainer, self._settings, self._plan, self._context = trainer, settings, plan, context
        self._loaded: dict[str, Any] | None = None
        self.saved_classes: list[Any] | None = None  # so that a prediction can name them without the training set
        self.checked_splits: set[str] = set()  # the streams among the evaluation sets whose readers have been compared

    @cached_property
    def loader(self) -> TrainLoader:
        trainer = self._trainer
        with generators_kept(self._context.device):
            arguments = trainer.train_data, self._settings, self._plan, self._context, trainer.collate
            if isinstance(trainer.train_data, IterableDataset):
                return IterableLoader(*arguments)
            return IndexedLoader(*arguments, trainer.epoch_indices)

    def seek(self, deviate: Deviate) -> None:
        if self._loaded is not None:
            self.loader.load_state_dict(self._loaded, deviate, self._position)
        self._loaded = None

    def state_dict(self) -> dict[str, Any]:
        classes = class_names(self.loader.dataset)
        return {"data": self.loader.state_dict()} | ({"classes": classes} if classes else {})

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self._loaded = checkpoint["data"] if checkpoint.is_ours else None
        self.saved_classes = checkpoint.get("classes") if checkpoint.is_ours else None
        self._position = int(checkpoint["num_samples"])
