"""The config dict as frozen, typed settings, so that nothing deeper digs in dicts.

The fields' docstrings become docs/reference/config-keys.md. Run `make reference` after changing one.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, field_validator, model_validator

from framework.config import readers
from framework.config.batch_sizes import BatchSizes
from framework.config.inheritance import DEFAULT_OPTIMIZER
from framework.config.intervals import Interval, as_count_of_tokens, as_whole_number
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
_DDP_ARGUMENTS_TAKEN = {
    "find_unused_parameters": "Samerun finds unused parameters itself",
    "static_graph": "a resumed run would add gradients in another order",
    **dict.fromkeys(("broadcast_buffers", "forward_sync_buffers"), "Samerun moves the buffers itself, once a step"),
    **dict.fromkeys(("module", "device_ids", "output_device", "process_group"), "the launch decides that"),
}


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", arbitrary_types_allowed=True)


class OpenSection(Section):
    """A section whose other keys are someone else's."""

    model_config = ConfigDict(extra="allow")


class FoldSettings(Section):
    count: Annotated[Count, Field(ge=2, le=1000)]
    """The number of folds."""
    groups: Annotated[Any, PlainValidator(readers.name_or_function)] = None
    """Samples with the same value, such as one patient's, stay in one fold. Give the name of a column or an attribute
    of the training set, or a function that gets that set and returns a value for each sample."""
    stratify: Annotated[Any, PlainValidator(readers.name_or_function)] = None
    """Each fold gets about the same share of each of these classes. It is given like `groups`, and `"targets"` names
    the dataset's own."""
    fold: Natural = 0
    """The fold that this run holds out as the split `val`, counted from 0. A study runs them all."""

    @model_validator(mode="after")
    def _check_together(self) -> "FoldSettings":
        if self.fold >= self.count:
            raise UsageError(f"train.folds.fold should be from 0 to {self.count - 1}, not {self.fold}.")
        return self


class TrainSettings(Section):
    batch_size: Annotated[BatchSizes | None, PlainValidator(BatchSizes.parse)] = None
    """The number of samples in one step, over all processes together. Required, unless you give `batch_tokens`. It can
    be a schedule: with `{0: 32, 50_000: 64}`, steps that start at or after sample 50,000 have 64. The limit is 100
    million samples, in at most a million micro-batches."""
    micro_batch_size: Annotated[int | Literal["auto"] | None, PlainValidator(readers.micro_batch_size)] = None
    """The number of samples in one forward pass. A process that gets several micro-batches accumulates their gradients.
    By default each process gets one. `"auto"` finds the largest size that fits in memory. See
    docs/promise.md#how-a-batch-is-cut."""
    batch_tokens: Count | None = None
    """A budget of tokens for one step, in place of `batch_size`. See docs/guides/batching.md."""
    micro_batch_tokens: Count | None = None
    """A budget of tokens for one forward pass, in place of `micro_batch_size`."""
    max_unreadable: Natural = 0
    """How many different training samples may fail to load. Each is replaced by another sample. See
    docs/guides/large-data.md#samples-that-cannot-be-read."""
    skip_samples: Annotated[dict[int, int], PlainValidator(readers.skipped_samples)] = {}
    """Dataset indices to leave out, like `[17, 40]`. `{17: 500}` leaves sample 17 out from iteration 500 on. See
    docs/guides/debugging.md#continue-without-a-sample-or-a-step."""
    skip_steps: Annotated[list[range], PlainValidator(readers.skipped_steps)] = []
    """Iterations that make no update, like `[312, [500, 520]]`. A pair is a first and a last iteration."""
    overfit_batch: bool = False
    """Give every step the batch of the first step, to see whether the model can learn at all."""
    epochs: Positive | None = None
    """The length of the run in epochs. Give either this or `iters`. Every batch is full, so the last one may reach into
    the next epoch."""
    iters: Count | None = None
    """The length of the run in iterations. One iteration is one call of `take_step`, and by default one optimizer
    step."""
    tokens: Annotated[Count | None, BeforeValidator(as_count_of_tokens)] = None
    """The length of the run in tokens, like `2e9` or `"2Btok"`, in place of `epochs` or `iters`. See
    docs/reference/configs.md#intervals."""
    stages: Any = None
    """The parts of the run, in place of `epochs` or `iters`. Each has its length, and the config keys that change at
    its start: `[{"iters": 800}, {"iters": 200, "optim": {"scheduler": "linear"}}]`. See docs/guides/stages.md."""
    folds: FoldSettings | None = None
    """Cross-validate, as with `{"count": 5, "groups": "patient"}`. See docs/guides/folds.md."""
    log_every: Every = Interval.parse(50)
    """How often to write the training loss. See docs/reference/configs.md#intervals."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """`"fp32"`, `"bf16"` or `"fp16"`. fp16 uses a loss scaler, which makes every step wait for the GPU unless the
    optimizer is fused."""
    compile: Annotated[dict[str, Any] | None, PlainValidator(readers.compile_arguments)] = None
    """Use `torch.compile`. Give `True`, one of its modes, or a dict of its arguments. See
    docs/guides/faster.md#compile-the-model."""
    activation_checkpointing: Annotated[list[str] | None, PlainValidator(readers.blocks)] = None
    """Save memory by computing blocks again in the backward pass. Give `True`, or patterns of modules. See
    docs/guides/large-models.md#activation-checkpointing."""
    channels_last: bool = False
    """Keep the weights of convolutions in the channels-last layout. This is usually faster. But it breaks code that
    calls `.view` on their outputs, and it changes the dropout masks."""
    tf32: bool | None = None
    """Whether a GPU may use TF32 for float32 matrix products and convolutions. By default that stays as torch or your
    code has it. torch uses TF32 only for convolutions."""
    cudnn_benchmark: bool = True
    """Let cuDNN try out its algorithms and take the fastest. It is off under `deterministic` and `bitwise`."""
    profile: Annotated[range | None, PlainValidator(readers.iteration_range)] = None
    """The first and the last iteration to trace with `torch.profiler`, like `[10, 14]`."""
    peak_flops: Positive | None = None
    """The FLOP/s of one device, like `989e12`, for `time/mfu`. Common GPUs are known by their names. See
    docs/guides/pre-training.md#watch-it."""
    flops_per_token: Positive | None = None
    """The FLOPs that training on one token takes, for `time/mfu`. By default they are estimated from the model."""
    deterministic: Annotated[bool | Literal["warn"], PlainValidator(readers.deterministic)] = False
    """Use only torch's deterministic algorithms. Some GPU operations have none, such as the backward pass of CTC or
    `grid_sample`, and the run then stops and names the operation. With `"warn"` it continues, and is repeatable only up
    to rounding."""
    bitwise: bool = False
    """Get the same bits on any number of processes. It needs `micro_batch_size`. See docs/promise.md#the-guarantees."""
    on_nonfinite: Literal["stop", "skip"] = "stop"
    """What to do when the loss or the gradient is NaN or infinite: `"stop"` the run, or `"skip"` the step. See
    docs/guides/debugging.md#skip-bad-steps-automatically."""
    on_deviation: Literal["warn", "stop"] = "stop"
    """What to do when the run turns out to differ from the one that its config describes: `"stop"` or `"warn"`. See
    docs/resume-check.md#deviations."""
    callbacks: Annotated[list[Any], BeforeValidator(readers.as_list)] = []
    """A list of entries for callbacks. See docs/guides/callbacks.md."""
    auxiliary_models: dict[str, Any] = {}
    """Entries for models that no optimizer trains, by name, like `{"teacher": {"name": MyNet, "pretrained": path}}`.
    `None` in place of an entry drops that model. See docs/guides/auxiliary-models.md."""

    @model_validator(mode="after")
    def _check_together(self) -> "TrainSettings":
        if self.batch_size is None and self.batch_tokens is None:
            raise UsageError(
                'train.batch_size is missing. A config needs at least "train": {"batch_size": 64, "epochs": 10}.'
            )
        if sum(length is not None for length in (self.epochs, self.iters, self.tokens)) != 1:
            raise UsageError("The run needs one length. Set either train.epochs, train.iters or train.tokens.")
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
    def length_key(self) -> str:
        return "iters" if self.iters else "epochs" if self.epochs else "tokens"

    @property
    def auxiliary_entries(self) -> dict[str, Any]:
        """Those of `auxiliary_models`, less those set to None."""
        return {name: entry for name, entry in self.auxiliary_models.items() if entry is not None}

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
    """An entry for the training set. See docs/reference/datasets.md. `None` trains with no dataset, as in
    docs/guides/special-losses.md#no-dataset."""
    evaluate: dict[str, Any] | None = None
    """An entry for each evaluation split, like `{"val": ...}`. `None` in place of an entry drops that split. A split
    cannot be called `train`, `time` or `best`."""
    # Unchecked until a prediction reads it, because the key may be the user's own.
    predict: Any = None
    """The data to predict: one entry, or an entry for each split. The default is the evaluation splits. See
    docs/guides/predicting.md."""
    root: Folder | None = None
    """A folder that is passed to every dataset that has a `root` argument. A relative path starts from the working
    directory."""
    num_workers: Natural = 0
    """The number of loader workers for each process. It does not change the result, except for a stream."""
    allow_length_change: bool = False
    """Resume even though the training set now has another length."""

    @property
    def has_no_dataset(self) -> bool:
        """By the user's word, and not because `train` was left out."""
        return self.train is None and "train" in self.model_fields_set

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
    """Patterns for the parameters that this rule applies to. The other keys of the rule are options of the optimizer,
    like `weight_decay`."""
    lr_scale: Positive = 1.0
    """Multiply the learning rate of those parameters by this."""
    optimizer: Any = None
    """Another optimizer for those parameters, on the same backward pass: a name, or an entry with its arguments. See
    docs/guides/fine-tuning.md#another-optimizer-for-some-parameters."""


class OptimSettings(OpenSection):
    name: Any = DEFAULT_OPTIMIZER
    """The optimizer: a class of `torch.optim` by name, or any other by its dotted path. Every key of `optim` that is
    not in this table is passed to it, like `lr`, `weight_decay` or `fused`. `"Muon"` takes the hidden matrices, and
    leaves the rest to AdamW."""
    scheduler: Any = None
    """An entry for the learning-rate scheduler. It steps once in every iteration. See
    docs/reference/configs.md#schedules."""
    warmup: Length = None
    """How long the learning rate takes to rise to its full value: iterations, or like `"0.5ep"` or `"50000sap"`."""
    clip_grad_norm: Positive | None = None
    """Clip the gradient of the whole step to this norm."""
    clip_grad_value: Positive | None = None
    """Clip each element of the whole step's gradient to this size."""
    groups: list[GroupSettings] = []
    """Rules that give some parameters other options. See docs/guides/fine-tuning.md#parameter-groups."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """Each layer's learning rate is this factor times that of the next, and the head has the full rate. See
    docs/guides/fine-tuning.md#layer-wise-decay."""
    freeze: Patterns = []
    """Patterns for the parameters that must not train."""
    parts: dict[str, "OptimSettings"] = {}
    """An optimizer for each of several submodules, by their names. See
    docs/guides/special-losses.md#several-optimizers."""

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
    """`False` turns this off for all of training, also at its end and on a stop signal. So does giving `False` for the
    whole section."""
    every: Every = Interval.parse("1ep")
    """How often to save or evaluate. The end of the run does both too. For training data with no length, the default
    is 1,000 iterations. See docs/reference/configs.md#intervals."""

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, bool) else value

    def interval(self, epoch_length: int | None) -> Interval | None:
        if not self.enabled:
            return None
        return Interval.parse(1000) if epoch_length is None and "every" not in self.model_fields_set else self.every


class CheckpointSettings(PeriodicSection):
    keep: Count | None = None
    """Keep only this many of the newest checkpoints, and the best one. By default all are kept. For each stage that has
    ended, its last checkpoint and the one that was best then stay too."""
    backup_every: Every = Interval.parse("15min")
    """Also save when this much time has passed since the last save. Such a backup is deleted once there is a later
    checkpoint, and does not count for `keep`. `None` turns it off."""
    save_frozen: bool = True
    """`False` leaves frozen weights out of the checkpoints. That is the default with `model.lora`. See
    docs/guides/fine-tuning.md#small-checkpoints."""
    mirror: Annotated[str | None, PlainValidator(readers.url)] = None
    """A URL to copy the run to while it trains, like `s3://bucket/runs/name`. See docs/guides/spot-instances.md."""

    @model_validator(mode="after")
    def _check_backups(self) -> "CheckpointSettings":
        if self.backup_every is not None and not self.backup_every.timed:
            raise UsageError('checkpoint.backup_every should be a time, like "15min". For steps, use checkpoint.every.')
        return self


class EvalSettings(PeriodicSection):
    batch_size: Count | None = None
    """The number of samples in one forward pass. The default is `train.micro_batch_size`, or else the first
    `train.batch_size`."""
    monitor: str | None = None
    """The metric that picks the best checkpoint. The default is the loss of the split that is called `val`, `valid`,
    `validation` or `dev`, or else of the only split, unless that is a test set. Each new best is saved."""
    mode: Literal["min", "max"] | None = None
    """`"max"` or `"min"`: whether a higher or a lower value is better. It is needed only if the name of the metric does
    not make that clear."""
    patience: Count | None = None
    """Finish early after this many scheduled evaluations in a row without a new best."""
    max_batches: Count | None = None
    """Evaluate only this many batches from the start of each split."""
    generate: dict[str, Any] = {}
    """Arguments for generating text. See docs/guides/language-models.md#generating-text."""


class PretrainedSettings(Section):
    path: Folder
    """A checkpoint, its folder, a run's folder (for its newest checkpoint), a plain state dict, a `.safetensors`
    file, or the `.safetensors.index.json` of several."""
    key: str | None = None
    """Where in the file the state dict is. The default is `"model"` or `"state_dict"`, if the file has one of them.
    `"ema"` takes the moving average from a checkpoint."""
    take: str = ""
    """Use only the weights under this module path in the file. By default all are used."""
    into: str = ""
    """Load into this submodule. By default the weights go into the whole model."""
    strict: bool = True
    """`False` loads what fits, and logs the keys that are missing, unexpected or of another shape. If nothing fits,
    that is still an error."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value


class EmaSettings(Section):
    decay: Annotated[float, Field(gt=0, lt=1)] = 0.999
    """The share of the average that is kept at each step."""
    warmup: bool = True
    """Use a decay of at most `(1 + n) / (10 + n)` at step `n`, so that the first steps are forgotten quickly."""
    evaluate: bool = True
    """Evaluate the average, and so choose the best checkpoint by it. `False` evaluates the trained weights."""


class ShardSettings(Section):
    modules: Patterns = []
    """The modules to shard as units, by class name or by a pattern for their paths, like `["Block",
    "decoder.layers.*"]`. The default is the model's repeated blocks."""
    within: Annotated[Literal["job", "node"] | int, PlainValidator(readers.shard_group)] = "job"
    """`"job"` shards over all processes. `"node"` shards over the processes of each machine, so that every machine has
    a whole copy and no weights cross the network. A number makes groups of that size. If the processes cannot be
    divided into equal groups, they all form one group."""
    reshard_after_forward: bool = True
    """`False` keeps each unit's weights gathered until its backward pass. That takes more memory, and half as many
    gathers."""
    cpu_offload: bool = False
    """Keep the shards in the memory of the host, and run the optimizer there. This also works on one GPU, but not with
    fp16."""
    param_dtype: Literal["bf16", "fp16"] | None = None
    """`"bf16"` or `"fp16"`, the same as `train.precision`. The weights are gathered in that type, and units get their
    inputs in it. The shards stay in full precision. It cannot be combined with `train.bitwise`."""
    meta_init: bool = True
    """Only rank 0 builds the real weights. See docs/guides/large-models.md#how-the-model-is-built."""


class DistributedSettings(Section):
    timeout: Annotated[Positive, Field(le=10**9)] = 600
    """End the job after this many seconds without progress. The limit is a billion, because beyond it the clocks of the
    back ends overflow."""
    backend: Literal["nccl", "gloo"] | None = None
    """`"nccl"` or `"gloo"`. The default is NCCL on GPUs, and gloo on the CPU."""
    ddp: dict[str, Any] = {}
    """Arguments for torch's DDP, like `{"bucket_cap_mb": 100}`. Those that would break the promise are refused.
    `train.bitwise` reads only `bucket_cap_mb`."""
    shard: ShardSettings | None = None
    """Split the model over the processes with FSDP2. Give `True`, or a dict of the keys below. See
    docs/guides/large-models.md."""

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
    """Dotted keys or patterns that count for the hash, although they are left out by default."""
    ignore: Patterns = []
    """Dotted keys or patterns that change no result, and so should not count."""
    unmask: Patterns = []
    """Dotted keys that look like secrets and are none. They are recorded, and count, like any other setting. See
    docs/reference/configs.md#secrets."""


def changes_frozen_weights(init_lora_weights: Any) -> bool:
    """PiSSA and its kin take the first weights of a LoRA adapter out of the frozen ones, by a decomposition."""
    return isinstance(init_lora_weights, str) and init_lora_weights.lower() not in ("gaussian", "eva", "orthogonal")


class Settings(OpenSection):
    train: TrainSettings
    """The size of a step, the length of the run, and how steps are computed."""
    seed: Natural = 0
    """Decides all the randomness of the run."""
    model: Any = None
    """An entry for the network, like `{"name": MyNet, "width": 64}`. See docs/reference/configs.md#entries."""
    pretrained: PretrainedSettings | None = None
    """Weights to start from: a path, or a dict of the keys below. See docs/guides/fine-tuning.md."""
    ema: EmaSettings | None = None
    """Keep an exponential moving average of the weights. `{}` takes the defaults. See
    docs/guides/fine-tuning.md#a-moving-average."""
    data: DataSettings = DataSettings()
    """The datasets. Any other key in this section is yours to use."""
    optim: OptimSettings = OptimSettings()
    """The optimizer and its schedule."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """When to save. A stop signal and a new best evaluation save too."""
    eval: EvalSettings = EvalSettings()
    """When and how to evaluate."""
    distributed: DistributedSettings = DistributedSettings()
    """How the processes work together."""
    track: Annotated[list[Any], BeforeValidator(readers.as_list)] = []
    """A list of trackers, such as TensorBoard, W&B or MLflow. See docs/guides/trackers.md."""
    params_hash: HashSettings = HashSettings()
    """Which keys identify a config. See docs/reference/configs.md#params_hash."""
    out_dir: Folder | None = None
    """The folder for the run's files. The launcher sets it from `--out_dir`. In a script, you set it."""
    trainer_mode: Literal["train_attmpt", "train", "train_resume", "eval", "predict"] = "train_attmpt"
    """What to do. The launcher sets it from `--trainer_mode`. See docs/reference/launching.md#modes."""
    pause_at: Length = None
    """Where to pause. The launcher sets it from `--pause_at`."""
    accept_deviation: bool = False
    """Let this one launch go on past a deviation. The launcher sets it from `--accept_deviation`."""

    @model_validator(mode="before")
    @classmethod
    def _without_dataset(cls, configs: Any) -> Any:
        """Such a run needs no batch size. Its step is then one call of the loss."""
        data, train = configs.get("data"), configs.get("train")
        if not (isinstance(data, dict) and data.get("train", True) is None and isinstance(train, dict)):
            return configs
        return configs if "batch_tokens" in train else configs | {"train": {"batch_size": 1} | train}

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
    def split_names(self) -> list[str]:
        """A run with folds, or with no dataset, has a split `val` unasked."""
        has_val = self.train.folds or (self.data.has_no_dataset and self.data.evaluate is None)
        return list(dict.fromkeys([*(["val"] if has_val else []), *self.data.splits]))

    @property
    def saves_frozen(self) -> bool:
        """Unless the config says, a model with LoRA leaves its frozen weights out, if loading it gives them again.

        Those that PiSSA computes have other last bits on another machine, or with another number of threads.
        """
        if "save_frozen" in self.checkpoint.model_fields_set:
            return self.checkpoint.save_frozen
        is_entry = isinstance(self.model, dict) and self.model.get("name") == "huggingface"
        lora = self.model.get("lora") if is_entry else None
        return lora in (None, False) or (
            isinstance(lora, dict) and changes_frozen_weights(lora.get("init_lora_weights"))
        )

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
