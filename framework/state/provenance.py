"""The config, seed, code and process count that a checkpoint was made with, and what has changed since."""

import logging
import re
from functools import cached_property
from typing import Any

from framework.checkpoint.store import Checkpoint
from framework.config.identity import deciding_keys
from framework.config.plain import describe_changes, masked_alike
from framework.device import processor
from framework.distributed.context import ProcessContext
from framework.errors import UsageError, abridge
from framework.source.imported import edited
from framework.source.record import Code

logger = logging.getLogger(__name__)

# The keys, ours and our tasks', that only act through training steps. A user's own may be anything, such as a date.
_SHAPES_TRAINING = re.compile(
    r"(model|optim|train|data\.train|ema\.decay|criterion|gan|graph|segmentation\.losses"
    r"|distributed\.shard\.param_dtype)[.:]"
)
_LENGTHS = ("train.iters:", "train.epochs:")


class Provenance:
    def __init__(self, config: dict[str, Any], seed: int, context: ProcessContext) -> None:
        self.config, self._seed, self._context = config, seed, context
        self.code_changes: list[str] = []  # since the checkpoint
        self._overrides: list[str] | None = None
        self._loaded: dict[str, Any] = {}

    @cached_property
    def code(self) -> Code:
        return Code.of_this_process()

    def note_overrides(self, overrides: list[str] | None) -> None:
        """The launch's --set values, with secrets masked."""
        self._overrides = overrides

    def check_seed(self, checkpoint: Checkpoint) -> None:
        if (seed := checkpoint.get("seed", self._seed)) != self._seed:
            raise UsageError(
                f"The seed has changed from {seed} to {self._seed}, which cannot take effect on a run under way. "
                "Change it back, or start a new run."
            )

    @property
    def saved_config(self) -> dict[str, Any]:
        """That of the checkpoint which was loaded, until the changes are announced."""
        return self._loaded.get("config") or {}

    @property
    def is_from_config_file(self) -> bool:
        return self._overrides is not None

    @property
    def is_elsewhere(self) -> bool:
        """Whether that checkpoint is from another processor, or from other versions of any library."""
        then = self._loaded.get("code") or {"packages": {}}
        return self._loaded.get("processor") != processor() or bool(edited(then["packages"], self.code.packages))

    def edited_files(self) -> list[str]:
        """The source files that are no longer as they were for that checkpoint. On rank 0."""
        then = self._loaded.get("code")
        return edited(then["files"], self.code.identity()["files"]) if then else []

    def announce_changes(self, is_finished: bool) -> None:
        """Before training goes on from a checkpoint."""
        then, world_size = self._loaded, self._context.world_size
        if not then:
            return
        if is_finished:
            self._refuse_changes(then["config"])
        for change in describe_changes(then["config"], self.config):
            logger.info("Changed since the checkpoint: %s", change)
        if then["world_size"] != world_size:
            logger.info("Changed since the checkpoint: processes: %d -> %d", then["world_size"], world_size)
        if then["code"] and self._context.is_main:
            self.code_changes = self.code.announce_changes(then["code"])
        self._loaded = {}

    def _refuse_changes(self, before: dict[str, Any]) -> None:
        """No step would run, and the run's files would then name a config that did not make its results."""
        changes = describe_changes(deciding_keys(before), deciding_keys(self.config))
        if changes := [c for c in changes if _SHAPES_TRAINING.match(c) and not c.startswith(_LENGTHS)]:
            raise UsageError(
                f"The run has finished, so this cannot take effect: {abridge(changes, 4)}. Make the run longer too, "
                "go back with --resume_from, or start a new one."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "config": self.config,
            "world_size": self._context.world_size,
            "processor": processor(),
            "overrides": self._overrides,
            "code": self.code.identity() if self._context.is_main else None,
        }

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        keys = ("config", "world_size", "code", "processor") if checkpoint.is_ours else ()
        self._loaded = {key: checkpoint.get(key) for key in keys}
        if self._loaded.get("config"):
            self._loaded["config"] = masked_alike(self._loaded["config"], self.config)
