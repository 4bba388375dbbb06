"""The model's weights through a run: where they start, their average, and what a checkpoint keeps of them."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from framework.checkpoint.frozen import FrozenWeights, recover_frozen
from framework.checkpoint.pretrained import load_pretrained
from framework.checkpoint.reading import load_weights, unwrapped
from framework.config.settings import Settings
from framework.errors import UsageError
from framework.optim.averaging import MovingAverage
from framework.optim.groups import freeze

logger = logging.getLogger(__name__)


class Weights:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        """Loads the pretrained weights, and freezes."""
        self._model, self._settings = unwrapped(model), settings
        # A run that has moved to another machine has its checkpoint, and need not bring what it started from.
        self._awaits_checkpoint = bool(settings.pretrained and not settings.pretrained.path.expanduser().exists())
        self._account = None
        if settings.pretrained and not self._awaits_checkpoint:
            self._account = load_pretrained(self._model, settings.pretrained)
        freeze(self._model, settings.optim.freeze)
        self._frozen = None if settings.checkpoint.save_frozen else FrozenWeights(self._model)
        self._average = MovingAverage(self._model, settings.ema) if settings.ema else None

    def announce(self) -> None:
        """Once the log is there to take it: where the weights come from, unless a checkpoint has replaced them."""
        self._check_pretrained_exists()
        if self._account:
            logger.info(self._account)

    def _check_pretrained_exists(self) -> None:
        if self._awaits_checkpoint and self._settings.pretrained:
            path = self._settings.pretrained.path
            raise UsageError(f"pretrained.path {path} does not exist. Name a checkpoint, a state dict or safetensors.")

    def after_update(self) -> None:
        if self._average:
            self._average.update()

    def for_evaluation(self) -> AbstractContextManager[None]:
        averaged = self._settings.ema and self._settings.ema.evaluate
        return self._average.swapped_in() if self._average and averaged else nullcontext()

    def state_dict(self) -> dict[str, Any]:
        weights = self._model.state_dict()
        frozen = {"frozen": self._frozen.split(weights)} if self._frozen else {}
        return {"model": weights, **frozen, **(self._average.state_dict(weights) if self._average else {})}

    def load_state_dict(self, saved: Mapping[str, Any], path: Path) -> None:
        if saved.get("frozen"):
            self._check_pretrained_exists()
            saved["model"].update(recover_frozen(self._model, saved["frozen"], path))
        load_weights(self._model, saved["model"], path)
        self._awaits_checkpoint, self._account = False, None
        if self._average:
            self._average.load_state_dict(saved)
