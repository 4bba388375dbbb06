"""The config, seed, code and process count that a checkpoint was made with, and what has changed since."""

import logging
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from framework.checkpoint.store import Checkpoint
from framework.config.identity import deciding_keys
from framework.config.plain import describe_changes, masked_alike
from framework.config.settings import Settings
from framework.config.stages import LENGTH_KEYS
from framework.data.training import Deviate
from framework.device import processor
from framework.distributed.context import ProcessContext
from framework.errors import UsageError, abridge
from framework.source.imported import edited
from framework.source.record import Code
from framework.state.stage import Stage

logger = logging.getLogger(__name__)

# The keys, ours and our tasks', that only act through training steps. A user's own may be anything, such as a date.
_SHAPES_TRAINING = re.compile(r"(model|optim|train|data\.train|ema\.decay|distributed\.shard\.param_dtype)[.:]")
_TASK_SHAPES_TRAINING = re.compile(
    r"(criterion|gan|graph|language_model|segmentation(?=\.losses)|contrastive|distillation|dpo|grpo)[.:]"
)
_ARITHMETIC = 2  # the version of `train.bitwise`'s sums, norm and optimizers


class Provenance:
    """Records how the run is made, and compares that with the record of a checkpoint."""

    def __init__(
        self,
        config: dict[str, Any],
        stage: Stage,
        settings: Settings,
        kernels: Mapping[str, Any],
        context: ProcessContext,
        task_keys: Collection[str],
    ) -> None:
        """`kernels` are the settings that change only the rounding, which matters under `train.bitwise`."""
        self.config, self.stage, self._seed, self._context = config, stage, settings.seed, context
        self._task_keys = task_keys
        self.whole_config = stage.whole_config or config  # with all its stages, for the run's files
        self._arithmetic: dict[str, Any] | None = (
            {"version": _ARITHMETIC, "kernels": dict(kernels)} if settings.train.bitwise else None
        )
        self.code_changes: list[str] = []  # since the checkpoint
        self.overrides: list[str] | None = None  # the launch's --set values, with secrets masked. None in a script.
        self._loaded: dict[str, Any] = {}

    @cached_property
    def code(self) -> Code:
        return Code.of_this_process()

    def note_kernel(self, setting: str, value: Any) -> None:
        """A setting of a task that changes only the rounding."""
        if self._arithmetic:
            self._arithmetic["kernels"][setting] = value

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
    def is_elsewhere(self) -> bool:
        """Whether that checkpoint is from another processor, or from other versions of any library."""
        then = self._loaded.get("code") or {"packages": {}}
        return self._loaded.get("processor") != processor() or bool(edited(then["packages"], self.code.packages))

    def edited_files(self) -> list[str]:
        """The source files that are no longer as they were for that checkpoint. On rank 0."""
        then = self._loaded.get("code")
        return edited(then["files"], self.code.identity()["files"]) if then else []

    def announce_changes(self, has_ended: bool, deviate: Deviate) -> None:
        """Before training goes on from a checkpoint. `has_ended` says that its stage has no step left."""
        then, world_size = self._loaded, self._context.world_size
        if not then:
            return
        if has_ended and self.stage.is_last:
            self._refuse_changes(then["config"])
        self.stage.refuse_changes_to_past(then["config"], has_ended)
        for change in () if self.stage.has_just_begun else describe_changes(then["config"], self.config):
            logger.info("Changed since the checkpoint: %s", change)
        if then["world_size"] != world_size:
            logger.info("Changed since the checkpoint: processes: %d -> %d", then["world_size"], world_size)
        if then["code"] and self._context.is_main:
            self.code_changes = self.code.announce_changes(then["code"])
        if self._arithmetic and then["arithmetic"]:
            before, now = then["arithmetic"]["kernels"], self._arithmetic["kernels"]
            if changed := [key for key in before | now if before.get(key) != now.get(key)]:
                deviate("arithmetic", f"The change of {abridge(changed, 3)} gives other kernels, and so other bits.")
        self._loaded = {}

    def _refuse_changes(self, before: dict[str, Any]) -> None:
        """No step would run, and the run's files would then name a config that did not make its results."""
        changes = describe_changes(deciding_keys(before), deciding_keys(self.config))
        if changes := [c for c in changes if self._shapes_training(c) and not c.startswith(LENGTH_KEYS)]:
            raise UsageError(
                f"The run has finished, so this cannot take effect: {abridge(changes, 4)}. Make the run longer too, "
                "give it another stage, go back with --resume_from, or start a new one."
            )

    def _shapes_training(self, change: str) -> bool:
        of_task = _TASK_SHAPES_TRAINING.match(change)
        return bool(_SHAPES_TRAINING.match(change) or (of_task and of_task[1] in self._task_keys))

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "config": self.config,
            "world_size": self._context.world_size,
            "processor": processor(),
            "overrides": self.overrides,
            "code": self.code.identity() if self._context.is_main else None,
        } | ({"arithmetic": self._arithmetic} if self._arithmetic else {})

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self._loaded = {}
        if checkpoint["config"] is not None:
            self._loaded = {key: checkpoint.get(key) for key in ("world_size", "code", "processor", "arithmetic")}
            self._loaded["config"] = masked_alike(checkpoint["config"], self.config)
