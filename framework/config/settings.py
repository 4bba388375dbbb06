"""The config dict as frozen, typed settings, so that nothing deeper digs in dicts."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, field_validator, model_validator

from framework.config.batch_sizes import BatchSizes
from framework.config.inheritance import DEFAULT_OPTIMIZER
from framework.config.intervals import Interval, as_whole_number
from framework.errors import UsageError

Count = Annotated[int, BeforeValidator(as_whole_number), Field(gt=0)]
Natural = Annotated[int, BeforeValidator(as_whole_number), Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Folder = Annotated[Path, Field(strict=False)]
Every = Annotated[Interval | None, PlainValidator(lambda value: None if value is None else Interval.parse(value))]
Length = Annotated[Interval | None, PlainValidator(lambda value: Interval.parse_length(value) if value else None)]
Patterns = Annotated[
    list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), Field(strict=False)
]

_MOST_MICRO_BATCHES = 10**6
LATEST_ARITHMETIC = 2
EACH_EPOCH = Interval.parse("1ep")
_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_DDP_ARGUMENTS_TAKEN = {
    **dict.fromkeys(("find_unused_parameters", "static_graph"), "a resumed run would add gradients in another order"),
    **dict.fromkeys(("broadcast_buffers", "forward_sync_buffers"), "Samerun moves the buffers itself, once a step"),
    **dict.fromkeys(("module", "device_ids", "output_device", "process_group"), "the launch decides that"),
}


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", arbitrary_types_allowed=True)


class OpenSection(Section):
    """A section whose other keys are someone else's."""

    model_config = ConfigDict(extra="allow")


def _micro_batch_size(value: Any) -> Any:
    value = as_whole_number(value)
    if value in (None, "auto") or (type(value) is int and value > 0):
        return value
    raise ValueError('should be a positive integer or "auto"')


def _compile_arguments(value: Any) -> dict[str, Any] | None:
    if isinstance(value, dict) and "modules" in value:
        patterns = [value["modules"]] if isinstance(value["modules"], str) else value["modules"]
        if not (isinstance(patterns, list | tuple) and all(isinstance(pattern, str) for pattern in patterns)):
            raise ValueError('should have paths or class names as its "modules", like ["generator", "Block"]')
        return value | {"modules": list(patterns)}
    if isinstance(value, dict) or value is None:
        return value
    if isinstance(value, bool):
        return {} if value else None
    if value in _COMPILE_MODES:
        return {"mode": value}
    raise ValueError(
        f"should be true, false, a dict of torch.compile's arguments or one of {', '.join(_COMPILE_MODES)}"
    )


def _deterministic(value: Any) -> Any:
    if isinstance(value, bool) or value == "warn":
        return value
    raise ValueError('should be true, false or "warn"')


def _iteration_range(value: Any) -> range | None:
    if value is None:
        return None
    edges = [as_whole_number(edge) for edge in value] if isinstance(value, list | tuple) else []
    if [type(edge) for edge in edges] != [int, int] or not 1 <= edges[0] <= edges[1]:
        raise ValueError("should be the first and the last iteration to trace, like [10, 14]")
    return range(edges[0], edges[1] + 1)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _blocks(value: Any) -> list[str] | None:
    """No patterns stand for the model's repeated blocks."""
    if isinstance(value, bool) or value in (None, [], ()):
        return [] if value is True else None
    if all(isinstance(pattern, str) for pattern in _as_list(value)):
        return _as_list(value)
    raise ValueError('should be true, false or patterns of modules, like ["blocks.*"]')


def _shard_group(value: Any) -> Any:
    value = as_whole_number(value)
    if value in ("job", "node") or (type(value) is int and value > 0):
        return value
    raise ValueError('should be "job", "node" or a number of processes')


def _skipped_samples(value: Any) -> dict[int, int]:
    """From each dataset index to the first iteration that goes without it."""
    pairs = value.items() if isinstance(value, dict) else ((index, 1) for index in _numbers(value))
    found = {int(index) if str(index).isdecimal() else -1: as_whole_number(first) for index, first in pairs}
    if -1 in found or not all(type(first) is int and first > 0 for first in found.values()):
        raise ValueError("should be dataset indices, like [17, 40], or each with its first iteration, like {17: 500}")
    return found


def _skipped_steps(value: Any) -> list[range]:
    items = map(as_whole_number, _numbers(value))
    try:
        return [
            _iteration_range(item if isinstance(item, list | tuple) else [item, item]) or range(0) for item in items
        ]
    except ValueError:
        raise ValueError("should be iterations, or pairs of a first and a last one, like [312, [500, 520]]") from None


def _numbers(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [] if value is None else [value]


class TrainSettings(Section):
    batch_size: Annotated[BatchSizes | None, PlainValidator(BatchSizes.parse)] = None
    micro_batch_size: Annotated[int | Literal["auto"] | None, PlainValidator(_micro_batch_size)] = None
    batch_tokens: Count | None = None
    micro_batch_tokens: Count | None = None
    max_unreadable: Natural = 0
    skip_samples: Annotated[dict[int, int], PlainValidator(_skipped_samples)] = {}
    skip_steps: Annotated[list[range], PlainValidator(_skipped_steps)] = []
    overfit_batch: bool = False
    epochs: Positive | None = None
    iters: Count | None = None
    log_every: Every = Interval.parse(50)
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: Annotated[dict[str, Any] | None, PlainValidator(_compile_arguments)] = None
    activation_checkpointing: Annotated[list[str] | None, PlainValidator(_blocks)] = None
    channels_last: bool = False
    tf32: bool = True
    cudnn_benchmark: bool = True
    profile: Annotated[range | None, PlainValidator(_iteration_range)] = None
    deterministic: Annotated[bool | Literal["warn"], PlainValidator(_deterministic)] = False
    bitwise: bool = False
    bitwise_arithmetic: Annotated[Count, Field(le=LATEST_ARITHMETIC)] | None = None
    on_nonfinite: Literal["stop", "skip"] = "stop"
    on_deviation: Literal["warn", "stop"] = "warn"
    callbacks: Annotated[list[Any], BeforeValidator(_as_list)] = []

    @model_validator(mode="after")
    def _check_together(self) -> "TrainSettings":
        if self.batch_size is None and self.batch_tokens is None:
            raise UsageError(
                'train.batch_size is missing. A config needs at least "train": {"batch_size": 64, "epochs": 10}.'
            )
        if (self.epochs is None) == (self.iters is None):
            raise UsageError("The run needs one length. Set either train.epochs or train.iters, and not both.")
        if self.overfit_batch and len(self.batch_sizes) > 1:
            raise UsageError("train.overfit_batch repeats one batch, so give train.batch_size as one number.")
        if self.batch_tokens or self.micro_batch_tokens:
            return self._check_budgets()
        if (self.known_micro_batch_size or 0) > max(self.batch_sizes):
            raise UsageError(
                f"train.micro_batch_size ({self.micro_batch_size}) is larger than train.batch_size "
                f"({max(self.batch_sizes)}), the global batch that micro-batches are cut from. Lower it."
            )
        if max(self.batch_sizes) > _MOST_MICRO_BATCHES * (self.known_micro_batch_size or math.inf):
            raise UsageError(
                f"train.batch_size ({max(self.batch_sizes):,}) would be cut into more than "
                f"{_MOST_MICRO_BATCHES:,} micro-batches. Lower it, or raise train.micro_batch_size."
            )
        if self.bitwise and self.micro_batch_size is None:
            raise UsageError(
                "train.bitwise needs train.micro_batch_size: without it, the way a batch is cut depends on the "
                "number of processes. Set it to train.batch_size divided by the most processes you will use."
            )
        return self

    def _check_budgets(self) -> "TrainSettings":
        if self.batch_size or self.micro_batch_size or not self.batch_tokens:
            raise UsageError(
                "train.batch_tokens and train.micro_batch_tokens take the place of train.batch_size and "
                "train.micro_batch_size. Give budgets or sizes, and not some of each."
            )
        if self.tokens_in_one_pass > self.batch_tokens:
            raise UsageError(
                f"train.micro_batch_tokens ({self.micro_batch_tokens}) is larger than train.batch_tokens "
                f"({self.batch_tokens}), the budget of the whole step. Lower it."
            )
        if self.bitwise and self.micro_batch_tokens is None:
            raise UsageError(
                "train.bitwise needs train.micro_batch_tokens: without it, the way a step is cut depends on the "
                "number of processes. Set it to train.batch_tokens divided by the most processes you will use."
            )
        return self

    def skips_step(self, iteration: int) -> bool:
        """Counted from 1."""
        return bool(self.skip_steps) and any(iteration in steps for steps in self.skip_steps)

    @property
    def batch_sizes(self) -> list[int]:
        """Those of the run, in order. None under a budget of tokens."""
        return list(self.batch_size.sizes) if self.batch_size else []

    @property
    def tokens_in_one_pass(self) -> int:
        """The most that a forward pass has, or 0 without a budget."""
        return self.micro_batch_tokens or self.batch_tokens or 0

    @property
    def is_deterministic(self) -> bool:
        """On a GPU, where `bitwise` implies it."""
        return bool(self.deterministic) or self.bitwise

    @property
    def known_micro_batch_size(self) -> int | None:
        """None while "auto" has yet to be tried out."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size


class DataSettings(OpenSection):
    train: Any = None
    evaluate: dict[str, Any] | None = None
    predict: Any = None  # unchecked until a prediction reads it, because the key may be the user's own
    root: Folder | None = None
    num_workers: Natural = 0
    allow_length_change: bool = False

    @property
    def splits(self) -> dict[str, Any]:
        """The entries of `evaluate`, less those set to None."""
        return {split: spec for split, spec in (self.evaluate or {}).items() if spec is not None}

    @property
    def predicted_splits(self) -> dict[str, Any]:
        """`predict` is a dict of entries by split, or one entry, whose split is then called "predict"."""
        is_one = not isinstance(self.predict, dict) or "name" in self.predict
        entries = {"predict": self.predict} if is_one else self.predict
        return {split: spec for split, spec in entries.items() if spec is not None}


class GroupSettings(OpenSection):
    match: Patterns
    lr_scale: Positive = 1.0


class OptimSettings(OpenSection):
    name: Any = DEFAULT_OPTIMIZER
    scheduler: Any = None
    warmup: Length = None
    clip_grad_norm: Positive | None = None
    clip_grad_value: Positive | None = None
    groups: list[GroupSettings] = []
    freeze: Patterns = []
    parts: dict[str, "OptimSettings"] = {}

    @model_validator(mode="after")
    def _check_parts(self) -> "OptimSettings":
        for name, part in self.parts.items():
            if part.parts or part.freeze:
                raise UsageError(f"optim.parts.{name} cannot have freeze or parts of its own. Move them up to optim.")
        return self

    def part(self, name: str) -> "OptimSettings":
        """The settings of one of several optimizers: its own keys over the common ones."""
        if name not in self.parts:
            return self
        own = self.parts[name]
        fields = {key: getattr(own if key in own.model_fields_set else self, key) for key in OptimSettings.model_fields}
        common_arguments = self.model_extra if fields["name"] == self.name else None
        return OptimSettings.model_construct(**fields, **(common_arguments or {}) | (own.model_extra or {}))

    @property
    def optimizer(self) -> dict[str, Any]:
        """The optimizer's own entry."""
        return {"name": self.name, **(self.model_extra or {})}


class PeriodicSection(Section):
    """Something that recurs during training, unless the whole section is `False`."""

    enabled: bool = True
    every: Every = EACH_EPOCH

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, bool) else value

    def interval(self, epoch_length: int | None) -> Interval | None:
        if not self.enabled:
            return None
        return Interval.parse(1000) if epoch_length is None and "every" not in self.model_fields_set else self.every


def _url(value: Any) -> str | None:
    if value is None or value is False:
        return None
    if re.search(r"/attempts/\d+/*$|/epc\[[^/]*/*$", str(value)):
        raise ValueError("should be a whole mirror. To go on from an attempt or a checkpoint, use --resume_from")
    if isinstance(value, str) and re.fullmatch(r"[a-z][a-z0-9+]*://.*[^/\s].*", value.strip()):
        return value.strip().rstrip("/")
    raise ValueError("should be a URL, such as s3://bucket/runs/name or file:///mnt/runs/name")


class CheckpointSettings(PeriodicSection):
    keep: Count | None = None
    save_frozen: bool = True
    mirror: Annotated[str | None, PlainValidator(_url)] = None


class EvalSettings(PeriodicSection):
    batch_size: Count | None = None
    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: Count | None = None
    max_batches: Count | None = None
    generate: dict[str, Any] = {}


class PretrainedSettings(Section):
    path: Folder
    key: str | None = None
    take: str = ""
    into: str = ""
    strict: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value


class EmaSettings(Section):
    decay: Annotated[float, Field(gt=0, lt=1)] = 0.999
    warmup: bool = True
    evaluate: bool = True


class ShardSettings(Section):
    modules: Patterns = []
    within: Annotated[Literal["job", "node"] | int, PlainValidator(_shard_group)] = "job"
    reshard_after_forward: bool = True
    cpu_offload: bool = False
    param_dtype: Literal["bf16", "fp16"] | None = None
    meta_init: bool = True


class DistributedSettings(Section):
    timeout: Annotated[Positive, Field(le=10**9)] = 600  # beyond that, the back ends' clocks overflow
    backend: Literal["nccl", "gloo"] | None = None
    ddp: dict[str, Any] = {}
    shard: ShardSettings | None = None

    @field_validator("shard", mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return {} if value is True else None if value is False else value

    @model_validator(mode="after")
    def _check_ddp(self) -> "DistributedSettings":
        for name in self.ddp.keys() & _DDP_ARGUMENTS_TAKEN:
            raise UsageError(f"distributed.ddp.{name} cannot be set: {_DDP_ARGUMENTS_TAKEN[name]}. Take it out.")
        return self


class HashSettings(Section):
    include: Patterns = []
    ignore: Patterns = []


class Settings(OpenSection):
    train: TrainSettings
    seed: Natural = 0
    model: Any = None
    pretrained: PretrainedSettings | None = None
    ema: EmaSettings | None = None
    data: DataSettings = DataSettings()
    optim: OptimSettings = OptimSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    distributed: DistributedSettings = DistributedSettings()
    track: Annotated[list[Any], BeforeValidator(_as_list)] = []
    params_hash: HashSettings = HashSettings()
    out_dir: Folder | None = None
    trainer_mode: Literal["train_attmpt", "train", "train_resume", "eval", "predict"] = "train_attmpt"
    pause_at: Length = None

    @model_validator(mode="after")
    def _check_sharding(self) -> "Settings":
        """On one process too, so that a config that works there works on any number."""
        train, shard = self.train, self.distributed.shard
        if shard is None:
            return self
        if train.micro_batch_size == "auto":
            raise UsageError(
                'With distributed.shard, train.micro_batch_size cannot be "auto": a rank that ran out of memory in a '
                "trial would leave the others waiting for its weights. Give a number."
            )
        if train.channels_last:
            raise UsageError("FSDP cannot shard weights that are channels-last. Turn train.channels_last off.")
        if shard.param_dtype and train.bitwise:
            raise UsageError("distributed.shard.param_dtype rounds the weights, which train.bitwise forbids. Drop one.")
        if shard.param_dtype not in (None, train.precision):
            raise UsageError(f'distributed.shard.param_dtype needs train.precision to be "{shard.param_dtype}" too.')
        return self

    @property
    def saves_frozen(self) -> bool:
        """Unless the config says, a model with LoRA leaves its frozen weights out."""
        is_entry = isinstance(self.model, dict) and self.model.get("name") == "huggingface"
        has_lora = is_entry and self.model.get("lora") not in (None, False)
        return self.checkpoint.save_frozen if "save_frozen" in self.checkpoint.model_fields_set else not has_lora

    @property
    def trains(self) -> bool:
        return self.trainer_mode not in ("eval", "predict")

    def check_without_epochs(self) -> None:
        """Refuse whatever counts in epochs, for training data that has no length."""
        intervals = {
            "train.log_every": self.train.log_every,
            "optim.warmup": self.optim.warmup,
            "checkpoint.every": self.checkpoint.interval(None),
            "eval.every": self.eval.interval(None),
            "--pause_at": self.pause_at,
        }
        keys = ["train.epochs"] if self.train.epochs else []
        keys += [key for key, interval in intervals.items() if interval and interval.unit == "ep"]
        if keys:
            raise UsageError(
                f"The training set has no length, so {' and '.join(keys)} cannot count in epochs. "
                "Count in iterations (train.iters for the run's length), or give the dataset a __len__."
            )
