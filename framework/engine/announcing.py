"""What the log says before the first step of a launch or of a stage."""

import logging

from torch import nn

from framework.config.plain import describe_changes
from framework.config.stages import LENGTH_KEYS
from framework.data.datasets.sampling import Mixture
from framework.data.no_dataset import Numbers
from framework.data.token_counts import describe_mixture
from framework.engine.run import Run
from framework.errors import abridge
from framework.optim.combined import Combined, describe_members
from framework.state.run_state import RunState
from framework.torch_compat import unwrapped

logger = logging.getLogger(__name__)


def announce_stage(run: Run) -> None:
    state, stage, data = run.state, run.state.stage, run.trainer.train_data
    if stage.has_just_begun:
        _announce_changes(state)
    if stage.is_listed and state.stage_has_ended and not stage.is_last:
        return
    _announce_optimizers(state, run.trainer.model)
    if run.folds:
        logger.info("%s", run.folds.describe())
    _announce_length(state, has_epochs=not isinstance(data, Numbers))
    if isinstance(data, Mixture):
        _announce_mixture(state, data)
    if not stage.has_just_begun:
        for text in stage.later_mixtures:
            logger.info("%s", text)


def _announce_changes(state: RunState) -> None:
    changes = describe_changes(state.stage.earlier[-1]["config"], state.provenance.config)
    listed = "".join(f"\n  {change}" for change in changes if not change.startswith(LENGTH_KEYS))
    logger.info("Stage %d begins after iteration %d.%s", state.stage.number, state.progress.iteration, listed)
    if names := state.attributes.set_anew:
        logger.info("The stage gives these attributes new values: %s", abridge(dict.fromkeys(names), 12))
    if warmup := max(schedule.warmup for schedule in state.optimizers.schedules.values()):
        logger.info("The learning rate warms up from zero, for %d iterations. See optim.warmup.", warmup)


def _announce_optimizers(state: RunState, model: nn.Module) -> None:
    for optimizer in state.optimizers.by_name.values():
        if isinstance(optimizer, Combined):
            for line in describe_members(optimizer, unwrapped(model)):
                logger.info("%s", line)


def _announce_length(state: RunState, has_epochs: bool) -> None:
    stage, progress = state.stage, state.progress
    length = f"Stage {stage.number} trains up to iteration %d" if stage.is_listed else "Training for %d iterations"
    layout, epoch = state.plan.layout_at(progress.samples), state.plan.epoch_length
    logger.info(
        f"{length}. The next has %d samples, in %d micro-batch(es).%s",
        *(progress.total_iterations, layout.batch_size, len(layout.micro_batches)),
        f" An epoch has {epoch or 'an unknown number of'} samples." if has_epochs else "",
    )


def _announce_mixture(state: RunState, mixture: Mixture) -> None:
    stage, plan = state.stage, state.plan
    samples = plan.position_after(state.progress.total_iterations - plan.start_iteration) - plan.start
    span = f"stage {stage.number}" if stage.is_listed else "the whole run"
    logger.info("In %s, the sets will give:%s", span, "".join(describe_mixture(mixture, samples)))
