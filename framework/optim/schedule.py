"""An optimizer with its warm-up and scheduler, and what becomes of them when a resume changes the config."""

import copy
import logging
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from framework.config.plain import to_plain
from framework.errors import UsageError
from framework.nested import fingerprint, plain_name
from framework.optim.combined import name_of_kind
from framework.optim.deques import deques_as_dicts, with_deques
from framework.optim.fusing import IMPLEMENTATION
from framework.optim.saved_state import load_with_groups, saved_groups_of
from framework.optim.step_counts import had_torchs_lengths

logger = logging.getLogger(__name__)

SCHEDULED = ("lr", "momentum", "betas")  # what torch's schedulers write to


class Schedule:
    """The rate rises in a line for `warmup` steps. The scheduler then counts its own steps from zero."""

    def __init__(self, optimizer: Optimizer, warmup: int, entry: Any, names: Mapping[Any, str]) -> None:
        """`entry` is the scheduler's config, and `names` are the parameters'. They tell a resume what has changed."""
        self.optimizer, self.warmup, self._entry = optimizer, warmup, entry
        members = [[names.get(p) for p in group["params"]] for group in optimizer.param_groups]
        self._members = fingerprint([[name and plain_name(name) for name in group] for group in members])
        self.scheduler: Any = None
        self.pristine = hyperparameters(optimizer)

    def start(self, total_steps: int, build_scheduler: Callable[[], Any]) -> None:
        """Go to step 0 of a run of this length."""
        _set_hyperparameters(self.optimizer, self.pristine)
        self.scheduler = build_scheduler()
        self._steps = 0
        self._scores: list[tuple[int, float]] = []  # what a plateau scheduler has seen, for a replay
        self._full_rates = [group["lr"] for group in hyperparameters(self.optimizer)]
        self._recipe = to_plain(
            {
                "optimizer": name_of_kind(self.optimizer),
                "members": self._members,
                "groups": list(map(without_implementation, self.pristine)),
                "warmup": self.warmup,
                "scheduler": self.scheduler and [self._entry, total_steps, self._scheduler_state()],
            }
        )
        self._warm_up()

    @property
    def follows_metric(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def advance(self) -> None:
        """Set the rates for the next step."""
        self._steps += 1
        if self._steps <= self.warmup:
            self._warm_up()
        elif self.scheduler is not None and not self.follows_metric:
            if self._steps > self.warmup + 1:
                self.scheduler.step()
                return
            with warnings.catch_warnings():  # a replay, or a skipped first step, looks to torch like the wrong order
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.scheduler.step()

    def observe(self, score: float) -> None:
        """Show a plateau scheduler the monitored metric."""
        if self.follows_metric and self._steps >= self.warmup:
            self._scores.append((self._steps, score))
            self.scheduler.step(score)

    def _warm_up(self) -> None:
        if self.warmup:
            fraction = min((self._steps + 1) / self.warmup, 1)
            for group, rate in zip(self.optimizer.param_groups, self._full_rates, strict=True):
                group["lr"] = rate * fraction

    def _scheduler_state(self) -> dict[str, Any] | None:
        if self.scheduler is None:
            return None
        return {
            key: deques_as_dicts(value) for key, value in self.scheduler.state_dict().items() if not callable(value)
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": deques_as_dicts(self.optimizer.state_dict()),
            "scheduler": self._scheduler_state(),
            "schedule": {"recipe": self._recipe, "scores": self._scores},
        }

    def load_state_dict(self, state: Mapping[str, Any], steps: int, retyped: Collection[Any]) -> None:
        """Go from step 0 to `steps`. If the config has changed, its values beat the saved ones.

        `retyped` are the parameters that had another dtype in the checkpoint.
        """
        saved_groups = list(map(without_implementation, saved_groups_of(self.optimizer, state["optimizer"])))
        record = state.get("schedule") or {"recipe": self._unknown_recipe(saved_groups), "scores": []}
        recipe, scores = record["recipe"], [(step, score) for step, score in record["scores"]]
        self._check_same_optimizer(recipe["optimizer"], saved_groups)
        recipe = {"members": self._members} | recipe  # which not every checkpoint knows
        if recipe["members"] != self._members:
            raise UsageError(
                "The optimizer's groups hold other parameters than the checkpoint's, so its state does not fit. "
                "Change the patterns of optim.groups back, or start a new run."
            )
        if had_torchs_lengths(recipe, self._recipe):  # the saved scheduler's state brings them back
            logger.warning(
                "The run keeps the length that its scheduler began with, torch's 5 steps. Set total_iters to change it."
            )
            recipe = self._recipe
        # A plateau scheduler cannot be replayed without its scores, which a hand-written launcher did not keep.
        if recipe == self._recipe or ("schedule" not in state and self.follows_metric and state.get("scheduler")):
            self._steps, self._scores = steps, scores
            # Groups saved by another version of torch may lack some of this one's keys.
            groups = [now | saved for now, saved in zip(hyperparameters(self.optimizer), saved_groups, strict=True)]
            if self.scheduler is not None:
                self.scheduler.load_state_dict(with_deques(state["scheduler"]))
        else:
            logger.info("Replaying the config's schedule up to step %d, in place of the saved one.", steps)
            self._replay(steps, dict(scores))
            then, now = recipe["groups"], self._recipe["groups"]
            groups = list(map(_merge, saved_groups, then, now, self.optimizer.param_groups))
        load_with_groups(self.optimizer, state["optimizer"], groups, retyped)

    def _unknown_recipe(self, saved_groups: list[dict[str, Any]]) -> dict[str, Any]:
        """For a hand-written launcher's checkpoint, which names no optimizer. The commonest mix-up still shows."""
        alike = ("betas" in saved_groups[0]) == ("betas" in self.pristine[0])
        return {"optimizer": self._recipe["optimizer"] if alike else "another kind", "groups": [{}] * len(saved_groups)}

    def _replay(self, steps: int, scores: Mapping[int, float]) -> None:
        """Step the new scheduler up to here. Patching the fields of the saved one goes wrong with most of torch's."""
        while self._steps < steps:
            self.advance()
            if self._steps in scores:
                self.observe(scores[self._steps])

    def _check_same_optimizer(self, name: str, saved_groups: list[dict[str, Any]]) -> None:
        before = f"{name} over groups of {[len(group['params']) for group in saved_groups]} tensors"
        sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        now = f"{self._recipe['optimizer']} over groups of {sizes} tensors"
        if before != now:
            fix = 'Set optim.name to "torch.optim.Muon"' if name == "Muon" else "Change optim back"
            raise UsageError(
                f"The checkpoint's optimizer is {before}, and its state does not fit {now}. "
                f"{fix}, or start a new run. To change it from here on, use train.stages."
            )


def _merge(
    saved: dict[str, Any], then: dict[str, Any], now: dict[str, Any], replayed: dict[str, Any]
) -> dict[str, Any]:
    """The replayed group, but for what the optimizer itself keeps there (a step count, say) and no change touches."""
    kept = [key for key in now if key in saved and key not in SCHEDULED and key in then and then[key] == now[key]]
    return replayed | {key: saved[key] for key in (*kept, "params")}


def without_implementation(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in IMPLEMENTATION}


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [copy.deepcopy({k: v for k, v in group.items() if k != "params"}) for group in optimizer.param_groups]


def _set_hyperparameters(optimizer: Optimizer, values: list[dict[str, Any]]) -> None:
    for group, wanted in zip(optimizer.param_groups, copy.deepcopy(values), strict=True):
        parameters = group["params"]
        group.clear()
        group.update(wanted, params=parameters)
