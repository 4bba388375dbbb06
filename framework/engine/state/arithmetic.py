"""Which arithmetic a run under `train.bitwise` uses. A run keeps the one that it began with.

Version 1 has torch's fused optimizers and torch's norm, whose rounding depends on where in a tensor an element lies.
Version 2 gives the same bits whether or not, and however, the tensors are sharded.
"""

from typing import Any

from framework.checkpoint.store import Checkpoint
from framework.config.settings import LATEST_ARITHMETIC, Settings
from framework.data.training import Deviate
from framework.distributed.context import ProcessContext
from framework.errors import abridge


class Arithmetic:
    def __init__(self, settings: Settings, context: ProcessContext) -> None:
        train, shard = settings.train, settings.distributed.shard
        self.version = (train.bitwise_arithmetic or LATEST_ARITHMETIC) if train.bitwise else None
        self._is_chosen = train.bitwise_arithmetic is not None
        # Settings that are meant to change no result, where they do change the kernels.
        self.kernels: dict[str, Any] = {}
        if train.compile is not None and shard is not None:
            self.kernels["distributed.shard under train.compile"] = shard.modules
        if train.compile is not None and train.activation_checkpointing is not None:
            self.kernels["train.activation_checkpointing under train.compile"] = train.activation_checkpointing
        if shard is not None and shard.cpu_offload and context.on_accelerator:
            self.kernels["distributed.shard.cpu_offload"] = True
        self._saved_kernels = self.kernels

    @property
    def is_shard_invariant(self) -> bool:
        return self.version == 2

    def settle(self, is_sharded: bool, deviate: Deviate) -> None:
        """Before training."""
        if is_sharded and self.version == 1:
            self.version = 2
            deviate(
                "arithmetic",
                "This run began with version 1 of train.bitwise's arithmetic, which cannot be sharded. It goes on with "
                "version 2, which rounds differently. To keep its bits, resume without distributed.shard.",
            )
        then, self._saved_kernels = self._saved_kernels, self.kernels
        if changed := [key for key in then | self.kernels if then.get(key) != self.kernels.get(key)]:
            deviate("arithmetic", f"The change of {abridge(changed, 3)} gives other kernels, and so other bits.")

    def state_dict(self) -> dict[str, Any]:
        return {"arithmetic": {"version": self.version, "kernels": self.kernels}} if self.version else {}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        was_bitwise = checkpoint.is_ours and checkpoint.get("config", {}).get("train", {}).get("bitwise")
        saved = checkpoint.get("arithmetic", {"version": 1, "kernels": {}} if was_bitwise else None)
        if self.version and saved:
            self.version, self._saved_kernels = self.version if self._is_chosen else saved["version"], saved["kernels"]
