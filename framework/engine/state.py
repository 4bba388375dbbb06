"""Everything that a run is, beside the trainer's own objects: what a checkpoint saves, and `load_ckpt` restores."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from framework.checkpoint.names import unwrapped
from framework.checkpoint.reading import FORMAT, read_checkpoint
from framework.config.identity import deciding_keys
from framework.config.plain import describe_changes, for_the_record
from framework.config.validation import parse_settings
from framework.data.loading import Batch
from framework.data.training import Deviate, Feed, training_feed
from framework.distributed.collectives import gather_objects
from framework.distributed.context import join_if_launched, world
from framework.engine.numerics import build_scaler
from framework.engine.protocol import Task
from framework.engine.selection import Selection
from framework.engine.train_flags import TrainFlags
from framework.engine.weights import Weights
from framework.errors import UsageError, abridge
from framework.nested import copy_to_host, fingerprint
from framework.optim.saved_state import unsaved_inner_optimizers
from framework.optim.schedule import Schedule
from framework.optim.schedules import Schedules, by_name
from framework.run_folder.checkpoints import folder_name
from framework.run_folder.deviations import Deviations
from framework.seeding import derive_key, generators_kept, seed_generators
from framework.source.record import Code

logger = logging.getLogger(__name__)

EXTRA = "The trainer's state_dict()"
# The keys, ours and our tasks', that only act through training steps. A user's own may be anything, such as a date.
_SHAPES_TRAINING = re.compile(
    r"(model|optim|train|data\.train|ema\.decay|criterion|gan|graph|segmentation\.losses)[.:]"
)


@dataclass
class Bookkeeping:
    evaluation_due: bool = False  # a scheduled evaluation that a signal put off
    evaluated_at: int = 0
    paused_at: int | None = None  # of the latest evaluation, if only a pause brought it about
    last: dict[str, float] = field(default_factory=dict)


class RunState:
    weights: Weights  # set once the trainer has its model

    def __init__(self, task: Task, configs: Mapping[str, Any]) -> None:
        self.task, self.token = task, object()  # the token stands for the trainer where that must not be kept alive
        self.settings = parse_settings(configs)
        join_if_launched(
            self.settings.distributed.timeout, self.settings.distributed.backend, self.settings.train.is_deterministic
        )
        self.config = for_the_record(configs)
        self.num_iterations = self.num_samples = 0
        self.books = Bookkeeping()
        self.selection = Selection(self.settings.eval)
        self.fits_micro_batch = self.settings.train.micro_batch_size == "auto"
        self.found_micro_batch_size: int | None = None
        self.scaler = build_scaler(self.settings.train)
        self.deviations = Deviations(warns=world().rank == 0)
        self.flags: TrainFlags | None = None  # once training has begun
        self.overrides: list[str] | None = None  # the launch's --set values, with secrets masked
        self.code_changes: list[str] = []  # since the checkpoint
        # What the trainer sees of the work in hand.
        self.batch: Batch | None = None
        self.phase: str | None = None
        self.notes: dict[str, Any] = {}
        self.eval_dir: Callable[[], Path] | None = None
        self.evaluators: Mapping[str, Any] = {}

        self.weights_file: Path | None = None  # the checkpoint that has the present weights, if one has
        self.origin: Path | None = None  # the checkpoint that has the present position, if one has
        self._loaded: dict[str, Any] = {}  # the parts of that checkpoint that only training needs

    # These two are built on first use, so that evaluating needs no training data.

    @cached_property
    def feed(self) -> Feed:
        with generators_kept(world().device):
            return training_feed(self.task.train_data, self.settings, self.task.collate, self.task.epoch_indices)

    @cached_property
    def schedules(self) -> Schedules:
        schedules = Schedules()
        names = self.weights.parameter_names()
        for name, optimizer in by_name(self.task.optimizer).items():
            schedules[name] = Schedule(optimizer, self.warmup(name), self.settings.optim.part(name).scheduler, names)
        schedules.start(self.total_iterations, self._build_scheduler)
        return schedules

    def _build_scheduler(self, optimizer: Optimizer) -> Any:
        name = next(name for name, candidate in by_name(self.task.optimizer).items() if candidate is optimizer)
        with self.seeded_aside("build", "scheduler", name):
            return self.task.build_scheduler(optimizer)

    @cached_property
    def code(self) -> Code:
        return Code.of_this_process()

    @property
    def total_iterations(self) -> int:
        return self.settings.train.total_iterations(self.feed.epoch_length, self.num_iterations, self.num_samples)

    @property
    def at_pause(self) -> bool:
        pause = self.settings.pause_at
        return pause is not None and pause.is_reached(self.num_iterations, self.num_samples, self.feed.epoch_length)

    @property
    def is_finished(self) -> bool:
        return self.num_iterations >= self.total_iterations or self.selection.out_of_patience

    def warmup(self, optimizer_name: str) -> int:
        warmup = self.settings.optim.part(optimizer_name).warmup
        return self.settings.train.in_iterations(warmup, self.feed.epoch_length) if warmup else 0

    @property
    def epoch(self) -> float:
        return self.num_samples / self.feed.epoch_length if self.feed.epoch_length else 0.0

    @property
    def checkpoint_name(self) -> str:
        return folder_name(int(self.epoch), self.num_iterations, self.num_samples)

    def take_micro_batch_size(self, size: int) -> None:
        """Put it in the place of "auto"."""
        train = self.settings.train.model_copy(update={"micro_batch_size": size})
        self.found_micro_batch_size, self.settings = size, self.settings.model_copy(update={"train": train})
        if "feed" in vars(self):
            self.feed.cut(size)

    def seed_for(self, *place: int | str) -> None:
        seed_generators(derive_key(self.settings.seed, *place), world().device)

    @contextmanager
    def seeded_aside(self, *place: int | str) -> Iterator[None]:
        """For the user's code that runs on first use, in the middle of other code with a seed of its own."""
        with generators_kept(world().device):
            self.seed_for(*place)
            yield

    @contextmanager
    def own_state_kept(self) -> Iterator[None]:
        """For work that is no part of the run, and must leave no trace in the trainer's `state_dict` or its log."""
        extra, notes, self.notes = copy_to_host(self.task.state_dict(), EXTRA), self.notes, {}
        try:
            yield
        finally:
            self.notes = notes
        if extra:
            self.task.load_state_dict(extra)

    def deviate(self, kind: str, message: str) -> None:
        self.deviations.add(self.num_iterations, kind, message)

    def finish_step(self) -> None:
        self.num_iterations += 1
        self.num_samples += self.settings.train.batch_size.at(self.num_samples)
        self.weights_file = self.origin = None
        self.schedules.advance()

    def collect(self) -> dict[str, Any]:
        """A checkpoint's content, sharing the live tensors. A collective."""
        self.seed_for("checkpoint", self.num_iterations)  # so that `load_random` has a state to go back to
        return {
            "format": FORMAT,
            **self.weights.state_dict(),
            **self.schedules.state_dict(),
            "scaler": self.scaler.state_dict(),
            "num_iterations": self.num_iterations,
            "num_samples": self.num_samples,
            "seed": self.settings.seed,
            "config": self.config,
            "world_size": world().size,
            "micro_batch_size": self.settings.train.known_micro_batch_size,
            "data": self.feed.state_dict(),
            "books": asdict(self.books),
            "selection": self.selection.state_dict(),
            "extra": self._collect_extra(),
            "flags": self.flags and self.flags.state_dict(),
            "overrides": self.overrides,
            "code": self.code.identity() if world().rank == 0 else None,
            "deviations": self.deviations.found,
            "unsaved": self.unsaved_optimizers(),
        }

    def unsaved_optimizers(self) -> list[str]:
        return [
            f"{type(optimizer).__name__}.state_dict() leaves out the state of its inner optimizer ({attribute})"
            for optimizer in by_name(self.task.optimizer).values()
            for attribute in unsaved_inner_optimizers(optimizer)
        ]

    def _collect_extra(self) -> list[dict[str, Any]]:
        """The trainer's own state: one copy if the ranks agree on it, or else one for each."""
        mine = self.task.state_dict()
        if world().size > 1 and len(set(gather_objects(fingerprint(mine, EXTRA)))) > 1:  # waits for every rank
            return gather_objects(copy_to_host(mine, EXTRA))
        return [mine]

    def load(self, path: Path, model: bool, schedule: bool, random: bool, optimize: bool) -> None:
        saved = read_checkpoint(path)
        if self.settings.trainer_mode == "eval":  # weights are enough for that
            saved = {"num_iterations": 0, "num_samples": 0} | saved
        needed = ("num_iterations", "num_samples") * schedule + ("optimizer", "num_iterations") * optimize
        if missing := [key for key in needed if saved.get(key) is None]:
            raise UsageError(f"{path} has no {missing[0]!r}, so a run cannot go on from it. Use a whole checkpoint.")
        seed = saved.get("seed", self.settings.seed)
        if schedule and random and seed != self.settings.seed:
            raise UsageError(
                f"The seed has changed from {seed} to {self.settings.seed}, which cannot take effect on a run under "
                "way. Change it back, or start a new run."
            )
        if schedule:
            self.deviations = Deviations(saved.get("deviations", ()), warns=world().rank == 0)
        deviate = functools.partial(self.deviations.add, int(saved.get("num_iterations") or 0))
        if model:
            self.weights.load_state_dict(saved, path)
            self._load_extra(saved.get("extra", []) if "format" in saved else [], deviate)
            self.weights_file = path
        if schedule:
            self._load_position(saved)
            self.origin = path
        if optimize:
            self._load_optimizers(saved, deviate)
            if model:
                self.weights.load_training_weights(saved)
        if random:
            seed_generators(derive_key(seed, "checkpoint", saved.get("num_iterations", 0)), world().device)

    def _load_extra(self, by_rank: list[dict[str, Any]], deviate: Deviate) -> None:
        if len(by_rank) not in (0, 1, world().size):
            deviate(
                "rank_state", f"{EXTRA} differed between the {len(by_rank)} ranks that saved it. All now take rank 0's."
            )
        if by_rank and (mine := by_rank[world().rank if len(by_rank) == world().size else 0]):
            with self.seeded_aside("load_state_dict"):
                self.task.load_state_dict(mine)

    def _load_position(self, saved: Mapping[str, Any]) -> None:
        self.num_iterations, self.num_samples = int(saved["num_iterations"]), int(saved["num_samples"])
        self.books, self.selection = Bookkeeping(evaluated_at=self.num_iterations), Selection(self.settings.eval)
        self._loaded = {}
        if self.fits_micro_batch and saved.get("micro_batch_size"):
            self.take_micro_batch_size(saved["micro_batch_size"])
        if "format" in saved:
            self.books = Bookkeeping(**saved["books"])
            self.selection.load_state_dict(saved["selection"])
            self._loaded = {key: saved.get(key) for key in ("data", "config", "world_size", "flags", "code")}

    def _load_optimizers(self, saved: Mapping[str, Any], deviate: Deviate) -> None:
        self.refuse_if_past_end()
        if self.weights.criterion is not None and "criterion" not in saved:
            for parameter in self.task.optimizer.param_groups.pop()["params"]:
                parameter.requires_grad_(False)
                self.task.optimizer.state.pop(parameter, None)
            self.weights.criterion = None
            vars(self).pop("schedules", None)
            deviate(
                "criterion", "This run began without training its criterion's parameters, so they stay as they are."
            )
        self.schedules.start(self.total_iterations, self._build_scheduler)
        self.schedules.load_state_dict(saved, int(saved["num_iterations"]), self.weights.retyped_since(saved))
        self.weights.schedule_free.train(by_name(self.task.optimizer).values())
        if saved.get("scaler") and self.scaler.is_enabled():
            self.scaler.load_state_dict(saved["scaler"])
        for account in saved.get("unsaved", ()):
            deviate("optimizer_state", f"{account}, which starts anew at iteration {saved['num_iterations']}.")

    def refuse_if_past_end(self) -> None:
        if self.total_iterations < self.num_iterations:
            key = "train.iters" if self.settings.train.iters else "train.epochs"
            raise UsageError(
                f"The run has done {self.num_iterations} iterations, more than {key} now allows. Raise it, or go "
                "back to an earlier checkpoint with --resume_from."
            )

    def take_up_position(self) -> None:
        """Before training goes on from a checkpoint: say what has changed since."""
        self.refuse_if_past_end()
        if self.origin is not None:
            logger.info("Resuming from %s, at iteration %d.", self.origin, self.num_iterations)
        if loaded := self._loaded:
            self._refuse_changes_if_finished(loaded["config"])
            for change in describe_changes(loaded["config"], self.config):
                logger.info("Changed since the checkpoint: %s", change)
            if loaded["world_size"] != world().size:
                logger.info("Changed since the checkpoint: processes: %d -> %d", loaded["world_size"], world().size)
            if loaded["code"] and world().rank == 0:
                self.code_changes = self.code.announce_changes(loaded["code"])

    @contextmanager
    def flags_restored(self) -> Iterator[None]:
        """Around `before_training`."""
        self.flags = self.flags or TrainFlags(unwrapped(self.task.model), self.settings.optim.freeze)
        with self.flags.restored(self._loaded["flags"] if self._loaded else self.flags.state_dict()):
            yield

    def seek_data(self) -> None:
        if self._loaded:
            self.feed.load_state_dict(self._loaded["data"], self.deviate)
        self._loaded = {}

    def _refuse_changes_if_finished(self, before: dict[str, Any]) -> None:
        """No step would run, and the run's files would then name a config that did not make its results."""
        if not self.is_finished:
            return
        changes = describe_changes(deciding_keys(before), deciding_keys(self.config))
        length = ("train.iters:", "train.epochs:")
        if changes := [
            change for change in changes if _SHAPES_TRAINING.match(change) and not change.startswith(length)
        ]:
            raise UsageError(
                f"The run has finished, so this cannot take effect: {abridge(changes, 4)}. Make the run longer too, "
                "go back with --resume_from, or start a new one."
            )
