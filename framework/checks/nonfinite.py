"""Keeping NaN and infinity out of checkpoints, and saying where they came from."""

import logging
import math
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from framework.checkpoint.names import with_plain_names
from framework.config.settings import Settings
from framework.distributed.context import ProcessContext
from framework.errors import Diverged, abridge
from framework.metrics.step_result import StepResult
from framework.optim.schedules import ONLY
from framework.shards import local
from framework.state.run_state import RunState

logger = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 100
_SMALLEST_LOSS_SCALE = 2.0**-24  # fp16's smallest number


class NonFiniteGuard:
    """Every rank sees the same sums, so all of them raise together. Of a sharded state, each checks its own rows."""

    def __init__(self, state: RunState, settings: Settings, context: ProcessContext) -> None:
        self._weights, self._optimizers, self._progress = state.weights, state.optimizers, state.progress
        self._loader, self._settings, self._context = state.data.loader, settings, context
        self._can_replay = state.provenance.overrides is not None  # a script's run has no config file
        self._plan, self._skips_in_a_row = state.plan, 0
        names = state.weights.parameter_names()
        self._parameter_names = {  # in the order in which each optimizer's state dict numbers them
            part: [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
            for part, optimizer in state.optimizers.by_name.items()
        }
        # An attention mask may hold -inf on purpose.
        self._exempt = set(_not_finite(self._model_tensors(self._present_weights())))

    def check_step(self, result: StepResult, loss: float, grad_norm: float) -> None:
        """`loss` and `grad_norm` are sums over the ranks."""
        if result.spike and math.isfinite(loss):
            if self._context.is_main:
                logger.warning("Iteration %d was skipped: %s.", result.iteration, result.spike)
            return
        self._skips_in_a_row = self._skips_in_a_row + 1 if result.skipped else 0
        overflow_is_routine = self._optimizers.scaler.is_enabled()
        if not result.skipped and abs(loss + (0 if overflow_is_routine else grad_norm)) < float("inf"):
            return
        account = self._explain(result)
        if not result.skipped:
            raise Diverged(
                f"{account} No checkpoint holds this step. Look at those samples and the learning rate, or skip "
                f"such steps with --set train.on_nonfinite=skip.{self._how_to_replay(result.iteration)}"
            )
        if self._skips_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            replay = self._how_to_replay(result.iteration - self._skips_in_a_row + 1)
            raise Diverged(
                f"{account} That makes {self._skips_in_a_row} steps in a row, so the run has diverged.{replay}"
            )
        if self._context.is_main and result.updated:
            stepped = abridge(dict.fromkeys(result.updated), 8)
            logger.warning(
                "%s The update of %s came before that and stays, and the rest was skipped.", account, stepped
            )
        elif self._context.is_main:
            logger.warning("%s The step was skipped.", account)

    def check_state(self) -> None:
        """Before an evaluation. Waits for the device."""
        others = {"scaler": self._optimizers.scaler.state_dict(), "num_iterations": self._progress.iteration}
        self.check_saved(self._present_weights() | self._optimizers.schedules.state_dict() | others)

    def _present_weights(self) -> dict[str, Any]:
        """Laid out as in a checkpoint."""
        auxiliary = self._weights.auxiliary_by_own_name
        return {
            "model": with_plain_names(self._weights.model.state_dict()),
            "auxiliary_models": {name: {"model": with_plain_names(m.state_dict())} for name, m in auxiliary.items()},
        }

    @staticmethod
    def _model_tensors(content: Mapping[str, Any]) -> dict[str, Any]:
        tensors = dict(content["model"])
        for name, saved in content["auxiliary_models"].items():
            tensors |= {f"{key} of the auxiliary model {name!r}": value for key, value in saved["model"].items()}
        return tensors

    def check_saved(self, content: Mapping[str, Any]) -> None:
        """For a checkpoint's copy of the state. The thread that writes it calls this, so training need not wait."""
        tensors, saved = self._model_tensors(content), content["optimizer"]
        for part, names in self._parameter_names.items():
            for number, moments in (saved if part == ONLY else saved[part]).get("state", {}).items():
                if isinstance(number, int):  # some optimizers keep more there
                    tensors |= {f"the optimizer's {key} for {names[number]}": value for key, value in moments.items()}
        broken = [name for name in _not_finite(tensors) if name not in self._exempt]
        if content["scaler"].get("scale", 1) < _SMALLEST_LOSS_SCALE:
            broken.append("the gradient, at any loss scale,")
        if broken:
            raise Diverged(
                f"After iteration {content['num_iterations']}, {abridge(broken, 4)} is not finite. No checkpoint "
                "holds this state. Look at the learning rate and the range of the inputs."
                + self._how_to_replay(content["num_iterations"])
            )

    def _how_to_replay(self, iteration: int) -> str:
        if not (self._can_replay and iteration):
            return ""
        return f" To look into it:\n  samerun replay {shlex.quote(str(self._settings.out_dir))} --iter {iteration}"

    def _explain(self, result: StepResult) -> str:
        mine = {micro.number: names for micro in result.losses if (names := list(_not_finite(micro.terms)))}
        by_rank = self._context.all_gather_object(mine)  # waits for every rank's look
        culprits = {number: names for theirs in by_rank for number, names in theirs.items()}
        layout = result.layout
        spans = [layout.micro_batches[number] for number in sorted(culprits)] or [range(layout.batch_size)]
        start = 0 if self._settings.train.overfit_batch else result.position + self._plan.shift
        indices = [self._loader.indices_in_step(result.iteration, start + s.start, start + s.stop) for s in spans]
        if indices[0] is None:
            samples = "positions in the stream: " + abridge((start + i for s in spans for i in s), 512)
        else:
            samples = "dataset indices: " + abridge((index for part in indices for index in part), 512)  # type: ignore[union-attr]
        terms = sorted({name for names in culprits.values() for name in names} - {"loss"})
        what = f"loss{f' ({abridge(terms, 8)})' if terms else ''}" if culprits else "gradient"
        return f"The {what} is not finite at iteration {result.iteration}. The samples involved, by {samples}."


def _not_finite(values: dict[str, Any]) -> Iterator[str]:
    tensors = {name: local(v) for name, v in values.items() if isinstance(v, torch.Tensor) and v.is_floating_point()}
    tensors = {name: t.coalesce().values() if t.is_sparse else t for name, t in tensors.items()}
    # A sum is one quick pass, and finite only if its terms are. All are queued first, so a GPU is waited for once.
    sums = {name: tensor.sum() for name, tensor in tensors.items()}
    return (name for name, total in sums.items() if not (math.isfinite(total.item()) or tensors[name].isfinite().all()))
