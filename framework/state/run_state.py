"""What a checkpoint holds: a map from a name to a part that saves and loads itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from framework.checkpoint.reading import FORMAT
from framework.checkpoint.store import Checkpoint
from framework.errors import UsageError
from framework.run_folder.checkpoints import CheckpointRef


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]:
        """Its own keys of the checkpoint. Those are the file format, so it spells them out. May be a collective."""

    def load_state_dict(self, checkpoint: Checkpoint) -> None: ...


class LoadSwitches(NamedTuple):
    """The arguments of `Trainer.load_ckpt`."""

    load_model: bool = True
    load_schedule: bool = True
    load_random: bool = True
    load_optimize: bool = True


# Every other part belongs to the run's position, and is loaded by `load_schedule`.
_SWITCH_OF = {
    "weights": "load_model",
    "attributes": "load_model",
    "trainer": "load_model",
    "callbacks": "load_model",
    "optimizers": "load_optimize",
}


class Checkpointer:
    def __init__(self, parts: Mapping[str, Stateful]) -> None:
        """The parts are loaded in their order."""
        self._parts = parts
        self.origin: CheckpointRef | None = None  # the checkpoint that has the present position, if one has
        self.weights_origin: CheckpointRef | None = None  # and the one that has the present weights

    def state_dict(self) -> dict[str, Any]:
        content = {"format": FORMAT}
        for part in self._parts.values():
            content |= part.state_dict()
        return content

    def load(self, checkpoint: Checkpoint, switches: LoadSwitches) -> None:
        needed = ["num_iterations", "num_samples"] if switches.load_schedule else []
        needed += ["optimizer", "num_iterations"] if switches.load_optimize else []
        if missing := [key for key in needed if checkpoint.get(key) is None]:
            raise UsageError(
                f"{checkpoint.ref} has no {missing[0]!r}, so a run cannot go on from it. Use a whole checkpoint."
            )
        for name, part in self._parts.items():
            if getattr(switches, _SWITCH_OF.get(name, "load_schedule")):
                part.load_state_dict(checkpoint)
        if switches.load_model:
            self.weights_origin = checkpoint.ref
        if switches.load_schedule:
            self.origin = checkpoint.ref

    def note_saved(self, checkpoint: CheckpointRef) -> None:
        self.origin = self.weights_origin = checkpoint

    def note_step(self) -> None:
        self.origin = self.weights_origin = None
