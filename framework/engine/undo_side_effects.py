"""Calling the trainer's code for something that is no step of the run, and undoing what that changed."""

from collections.abc import Iterator
from contextlib import contextmanager

from framework.engine.parallel.buffers import Buffers
from framework.engine.resume_check.attributes import attributes_kept
from framework.engine.run_parts import Run
from framework.seeding import generators_kept


@contextmanager
def no_side_effects(run: Run, keeps_weights: bool) -> Iterator[None]:
    """A forward pass can write even to parameters. `keeps_weights` undoes that too, at the price of a copy."""
    parameters = list(run.weights.trained.parameters()) if keeps_weights else []
    weights = [parameter.detach().to("cpu", copy=True) for parameter in parameters]
    with (
        generators_kept(run.context.device),
        run.data.loader.position_kept(),
        run.trainer_state_kept(),
        attributes_kept(run.trainer),
        Buffers(run.weights.trained, with_caches=True).unchanged(),
    ):
        try:
            yield
        finally:
            for parameter, value in zip(parameters, weights, strict=True):
                parameter.data.copy_(value)
