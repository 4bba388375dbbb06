"""All that a call of the user's code may change in a run, and putting it back."""

from collections.abc import Iterator
from contextlib import contextmanager

from framework.engine.run import Run
from framework.engine.undo.model_snapshot import ModelSnapshot
from framework.errors import abridge
from framework.seeding import generators_kept
from framework.state.objects.snapshot import Undo


@contextmanager
def no_side_effects(run: Run) -> Iterator[None]:
    """For calls that one launch makes and another does not, which would otherwise make a resumed run differ."""
    with (
        generators_kept(run.context.device),
        run.data.loader.position_kept(),
        user_state_kept(run),
        model_kept(run),
    ):
        yield


@contextmanager
def model_kept(run: Run) -> Iterator[None]:
    snapshot = ModelSnapshot(run.weights.trained, run.settings.trains)
    try:
        yield
    finally:
        snapshot.restore()
    if names := snapshot.changed_for_good():
        run.deviate(
            "parameters",
            f"A forward pass outside training has changed {abridge(names, 4)}, and the model is too large for Samerun "
            "to keep a copy. Change parameters in after_step instead.",
        )


@contextmanager
def user_state_kept(run: Run) -> Iterator[None]:
    """Whatever is logged or requested meanwhile is dropped too."""
    snapshot = UserStateSnapshot(run)
    try:
        with run.current.discarding():
            yield
    finally:
        snapshot.restore()


class UserStateSnapshot:
    """The `state_dict` of the trainer and of each callback, and all that their attributes and the model's hold."""

    def __init__(self, run: Run) -> None:
        self._attributes = Undo(run.attributes.holders.to_undo())
        self._restore_states = run.trainer_state.snapshot(), run.callbacks.snapshot_states()

    def restore(self) -> None:
        self._attributes.restore()
        for restore in self._restore_states:
            restore()
