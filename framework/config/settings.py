"""The config dict as frozen, typed settings. It is checked here, once, so that nothing deeper digs in dicts."""

import logging
import math
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)

from framework.config.intervals import Interval, as_whole_number
from framework.errors import UsageError, nearest, suggest

logger = logging.getLogger(__name__)

Count = Annotated[int, BeforeValidator(as_whole_number), Field(gt=0)]
Natural = Annotated[int, BeforeValidator(as_whole_number), Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Folder = Annotated[Path, Field(strict=False)]
Every = Annotated[Interval | None, PlainValidator(lambda value: None if value is None else Interval.parse(value))]

EACH_EPOCH = Interval.parse("1ep")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid")


class OpenSection(Section):
    """A section whose other keys are someone else's."""

    model_config = ConfigDict(extra="allow")


class TrainSettings(Section):
    batch_size: Count
    micro_batch_size: Count | None = None
    epochs: Positive | None = None
    iters: Count | None = None
    log_every: Every = Interval.parse(50)
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: bool = False
    deterministic: bool = False
    bitwise: bool = False
    on_nonfinite: Literal["stop", "skip"] = "stop"

    @model_validator(mode="after")
    def _check_together(self) -> "TrainSettings":
        if (self.epochs is None) == (self.iters is None):
            raise UsageError("The run needs one length. Set either train.epochs or train.iters, and not both.")
        if self.micro_batch_size and self.micro_batch_size > self.batch_size:
            raise UsageError(
                f"train.micro_batch_size ({self.micro_batch_size}) is larger than train.batch_size "
                f"({self.batch_size}), the global batch that micro-batches are cut from. Lower it."
            )
        if self.bitwise and self.micro_batch_size is None:
            raise UsageError(
                "train.bitwise needs train.micro_batch_size: without it, the way a batch is cut depends on the "
                "number of processes. Set it to train.batch_size divided by the most processes you will use."
            )
        return self

    def total_iterations(self, epoch_length: int | None, iterations_done: int, samples_done: int) -> int:
        """The iteration at which the run ends. The part already done may have had another batch size."""
        if self.iters is not None:
            return self.iters
        assert epoch_length is not None, "Settings.check_without_epochs refuses this"
        return iterations_done + math.ceil((Fraction(str(self.epochs)) * epoch_length - samples_done) / self.batch_size)


class DataSettings(OpenSection):
    train: Any = None
    evaluate: dict[str, Any] | None = None
    root: Folder | None = None
    num_workers: Natural = 0
    allow_length_change: bool = False


class OptimSettings(OpenSection):
    name: Any = "AdamW"
    scheduler: Any = None
    warmup: Every = None
    clip_grad_norm: Positive | None = None
    clip_grad_value: Positive | None = None

    @field_validator("warmup", mode="wrap")
    @classmethod
    def _check_warmup(cls, value: Any, _: Any) -> Interval | None:
        warmup = Interval.parse(value) if value else None
        if warmup and warmup.unit in ("s", "list"):
            raise ValueError('should be a number of iterations, or like "0.5ep" or "50000sap"')
        return warmup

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
        return Interval.parse(1000) if epoch_length is None and self.every is EACH_EPOCH else self.every


class CheckpointSettings(PeriodicSection):
    keep: Count | None = None


class EvalSettings(PeriodicSection):
    batch_size: Count | None = None
    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: Count | None = None


class DistributedSettings(Section):
    timeout: Positive = 600


class Settings(OpenSection):
    train: TrainSettings
    seed: Natural = 0
    model: Any = None
    data: DataSettings = DataSettings()
    optim: OptimSettings = OptimSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    distributed: DistributedSettings = DistributedSettings()
    out_dir: Folder | None = None
    trainer_mode: Literal["train_attmpt", "train", "train_resume", "eval"] = "train_attmpt"

    @property
    def eval_batch_size(self) -> int:
        return self.eval.batch_size or self.train.micro_batch_size or self.train.batch_size

    def check_without_epochs(self) -> None:
        """Refuse whatever counts in epochs, for training data that has no length."""
        intervals = {
            "train.log_every": self.train.log_every,
            "optim.warmup": self.optim.warmup,
            "checkpoint.every": self.checkpoint.interval(None),
            "eval.every": self.eval.interval(None),
        }
        keys = ["train.epochs"] if self.train.epochs else []
        keys += [key for key, interval in intervals.items() if interval and interval.unit == "ep"]
        if keys:
            raise UsageError(
                f"The training set has no length, so {' and '.join(keys)} cannot count in epochs. "
                "Count in iterations (train.iters for the run's length), or give the dataset a __len__."
            )


def parse_settings(configs: Mapping[str, Any]) -> Settings:
    try:
        settings = Settings.model_validate(dict(configs))
    except ValidationError as error:
        # A misspelt key also makes the right one go missing; the misspelling is the cause.
        problems = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"] or error.errors()
        raise UsageError("\n".join(_explain(problem) for problem in problems)) from None
    _warn_of_near_misses(settings, "")
    _warn_of_near_misses(settings.data, "data.")
    return settings


def _explain(problem: Mapping[str, Any]) -> str:
    *parents, key = problem["loc"]
    path, value = ".".join(map(str, problem["loc"])), problem["input"]
    if problem["type"] == "missing":
        return f'{path} is missing. A config needs at least "train": {{"batch_size": 64, "epochs": 10}}.'
    if problem["type"] == "extra_forbidden":
        return f"Unknown config key {path}. {suggest(key, _section(parents).model_fields)}"
    if problem["type"] == "literal_error":
        choices = [get_args(part) or (part,) for part in get_args(_section(parents).model_fields[key].annotation)]
        return f"{path} cannot be {value!r}. {suggest(value, [c for g in choices for c in g if isinstance(c, str)])}"
    if problem["type"] == "model_type":
        return f"{path} should be a dict, not {value!r}."
    return f"{path} {problem['msg'].removeprefix('Value error, ').removeprefix('Input ')}, not {value!r}."


def _section(path: list[Any]) -> Any:
    return Settings.model_fields[path[0]].annotation if path else Settings


def _warn_of_near_misses(section: OpenSection, prefix: str) -> None:
    """Other keys are the user's, so "optimizer" for "optim" cannot be an error. It would be costly in silence."""
    unset = type(section).model_fields.keys() - section.model_fields_set
    for key in section.model_extra or {}:
        if meant := nearest(key, unset, cutoff=0.7):
            logger.warning("Samerun does not read the config key %s. Did you mean %s?", prefix + key, prefix + meant)


def timeout_of(configs: Mapping[str, Any]) -> float:
    """`distributed.timeout` alone, for the process group, which is made before the trainer checks the rest."""
    try:
        return DistributedSettings.model_validate(configs.get("distributed", {})).timeout
    except ValidationError:
        return 0
