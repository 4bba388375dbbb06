"""Precision and determinism."""

import functools
import os
import platform
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from framework import __version__
from framework import device as devices
from framework.config.settings import Settings, TrainSettings
from framework.distributed.context import ProcessContext
from framework.shards import Sharding
from framework.torch_compat import HAS_FP32_PRECISION, ddp_splits_graphs, set_ddp_splits_graphs

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# FlashAttention ignores torch's deterministic mode. With this variable, transformers asks it for repeatable kernels.
_FLASH_ATTENTION_SWITCH = "FLASH_ATTENTION_DETERMINISTIC"

# These are torch's settings for the whole process, and a script may have several trainers.
_in_force: "Numerics | None" = None
_undo: list[Callable[[], None]] = []


class Numerics:
    """Sets torch up to compute as the config says, and knows what the bits of a result depend on."""

    def __init__(self, settings: Settings, context: ProcessContext, sharding: Sharding | None) -> None:
        self._settings, self._context, self._sharding = settings.train, context, sharding
        self._distributed = settings.distributed

    def apply(self) -> None:
        """Before anything is built, because initialising weights does arithmetic too, and again before any work."""
        global _in_force
        if _in_force is self:
            return
        while _undo:
            _undo.pop()()
        _in_force, settings, on_gpu = self, self._settings, self._context.on_accelerator
        deterministic = settings.deterministic or (settings.bitwise and on_gpu)
        if on_gpu:
            torch.backends.cudnn.benchmark = settings.cudnn_benchmark and not deterministic
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is not repeatable without it
            _set(_flash_attention_switch, _set_flash_attention_switch, "1")
            _set(_deterministic_mode, _set_deterministic_mode, (True, deterministic == "warn"))
        if settings.bitwise:  # a rank's share of the cores depends on the process count, and sums on the threads
            _set(torch.get_num_threads, torch.set_num_threads, 1)
        if self._context.world_size > 1:
            # Each piece of a graph draws its own seeds, so dropout masks would depend on the process count. The price
            # is that a compiled backward pass does not overlap with the all-reduce.
            _set(ddp_splits_graphs, set_ddp_splits_graphs, False)

    def apply_for_work(self) -> None:
        self.apply()
        if self._context.on_accelerator:
            set_tf32(self._settings)
        if self._computes_as_sharded:  # torch leaves that path as soon as a layer has a hook, as a unit does
            _set(torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False)

    @property
    def _computes_as_sharded(self) -> bool:
        return self._sharding is not None or self._settings.bitwise

    def forward_pass(self) -> AbstractContextManager[None]:
        """Mixed precision, and TorchScript held to one way of running.

        Left alone, it rewrites a scripted function after a few calls, so a resumed run would round its first steps
        differently. On a GPU that is a trade against speed, like the others that `train.deterministic` settles.
        """
        may_optimize = self._context.on_accelerator and not self._settings.is_deterministic
        scripts = nullcontext() if may_optimize else torch.jit.optimized_execution(False)
        return scripts if self._settings.precision == "fp32" else self._in_mixed_precision(scripts)

    @contextmanager
    def _in_mixed_precision(self, scripts: AbstractContextManager[None]) -> Iterator[None]:
        cache = False if self._computes_as_sharded else None  # it would keep a half-precision copy of every unit
        dtype = HALF_DTYPES[self._settings.precision]
        with scripts, torch.autocast(self._context.device.type, dtype, cache_enabled=cache):
            yield

    @property
    def is_repeatable(self) -> bool:
        """Whether the same step gives the same bits, under the same conditions."""
        settings = self._settings
        return not self._context.on_accelerator or (settings.is_deterministic and settings.deterministic != "warn")

    @property
    def rounding_tolerance(self) -> float:
        """How far one loss can move, as a share, through rounding alone. A GPU may round fp32 to TF32's ten bits."""
        return 5e-2 if self._settings.precision != "fp32" else 1e-2 if self._context.on_accelerator else 1e-4

    def kernels(self) -> dict[str, Any]:
        """The settings that are meant to change no result, where they do change the kernels."""
        train, shard, found = self._settings, self._distributed.shard, dict[str, Any]()
        if train.compile is not None and shard is not None:
            found["distributed.shard under train.compile"] = shard.modules
        if train.compile is not None and train.activation_checkpointing is not None:
            found["train.activation_checkpointing under train.compile"] = train.activation_checkpointing
        if shard is not None and shard.cpu_offload and self._context.on_accelerator:
            found["distributed.shard.cpu_offload"] = True
        return found

    def conditions(self) -> dict[str, Any]:
        """What the promise of the same bits takes for granted."""
        context, bitwise = self._context, self._settings.bitwise
        conditions = {
            "device": devices.name(context.device) if context.on_accelerator else platform.machine(),
            "processor": devices.processor(),
            "torch": torch.__version__,
            "Samerun": __version__,
            "threads": torch.get_num_threads(),
            "processes": None if bitwise else context.world_size,
            "sharding": None if bitwise or self._sharding is None else self._sharding.count,
            **self.kernels(),
        }
        if not bitwise:  # these change no result, and so excuse no difference. But they may change the rounding.
            conditions["distributed"] = repr([self._distributed.ddp, self._distributed.shard])
        if context.on_accelerator and context.world_size > 2 and not bitwise:  # a ring's order follows the hardware
            job = os.environ.get("SLURM_JOB_NODELIST"), os.environ.get("CUDA_VISIBLE_DEVICES")
            conditions["placement"] = f"{socket.gethostname()} {job}"
        return conditions


def _deterministic_mode() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_deterministic_mode(mode: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(mode[0], warn_only=mode[1])


def _flash_attention_switch() -> str | None:
    return os.environ.get(_FLASH_ATTENTION_SWITCH)


def _set_flash_attention_switch(value: str | None) -> None:
    if value is None:
        del os.environ[_FLASH_ATTENTION_SWITCH]
    else:
        os.environ[_FLASH_ATTENTION_SWITCH] = value


def set_tf32(settings: TrainSettings) -> None:
    """Once everything is built. Without `train.tf32`, it stays as torch or the user's code has it.

    torch has an old and a new way to say this, and its getter raises once they disagree. Inductor calls that getter.
    """
    if settings.tf32 is None:
        return
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision if HAS_FP32_PRECISION else "tf32" if matmul.allow_tf32 else "none"
    if before == "none":
        matmul.allow_tf32 = settings.tf32
        _undo.append(_forget_tf32)
    elif settings.tf32 != (before == "tf32"):  # this sets both ways, for every back end
        torch.set_float32_matmul_precision("high" if settings.tf32 else "highest")
    if not settings.tf32:  # convolutions use TF32 unless told otherwise
        torch.backends.cudnn.allow_tf32 = False
        _undo.append(functools.partial(setattr, torch.backends.cudnn, "allow_tf32", True))


def _forget_tf32() -> None:
    torch.backends.cuda.matmul.allow_tf32 = False
    if HAS_FP32_PRECISION:
        torch.backends.cuda.matmul.fp32_precision = "none"


def _set(get: Callable[[], Any], put: Callable[[Any], None], value: Any) -> None:
    def undo() -> None:
        if get() == value:  # or else the user has set it since
            put(before)

    if (before := get()) != value:
        put(value)
        _undo.append(undo)
