"""From the checkpoint at the end of a stage to the state with which the next begins."""

from collections.abc import Callable
from typing import NamedTuple

from framework.checkpoint.store import Checkpoint
from framework.config.identity import canonical
from framework.config.plain import MISSING, value_at
from framework.data.cursors import first_position, sources_of
from framework.optim.carrying import Outline
from framework.run_folder.checkpoints import CheckpointRef
from framework.run_folder.json_files import Row
from framework.state.run_state import RunState


class StageEnd(NamedTuple):
    """What the next stage needs of the one that has ended, beside its checkpoint."""

    checkpoint: CheckpointRef
    stages: list[Row]  # the ends of all so far, as later checkpoints record them
    optimizers: dict[str, Outline]
    first_values: dict[str, str]  # of the user's attributes

    @classmethod
    def of(cls, state: RunState) -> "StageEnd":
        """A collective."""
        assert state.origin is not None, "the end of a stage is saved"
        progress, best = state.progress, state.best.evaluation
        position = progress.in_data
        sources = list(map(list, sources_of(state.data.loader, position)))
        end = {
            "iter": progress.iteration,
            "samples": progress.samples,
            "tokens": state.tokens.total(progress.samples),
            "checkpoint": progress.checkpoint_name,
            "best": best and best["checkpoint"],
            "config": state.provenance.config,
            "data": {"position": position, "epoch": progress.epoch, "sources": sources},
        }
        return cls(
            state.origin, [*state.stage.earlier, end], state.optimizers.outlines(), state.attributes.first_values()
        )


def for_next_stage(checkpoint: Checkpoint, state: RunState, end: StageEnd, is_same_set: Callable[[Row], bool]) -> None:
    """Rewrites it so that it loads into `state`, which has been built with the next stage's config. A collective.

    `is_same_set` compares the training set with a record of the data check.
    """
    *before, last = end.stages
    read = {"state": checkpoint["data"], "check": checkpoint["datasets"].pop("train")}
    checkpoint["stages"] = stages = [*before, last | {"data": last["data"] | read}]
    state.stage.has_just_begun = True
    checkpoint["earlier_optimizers"] = end.optimizers

    earlier = [stage["data"] | {"entry": _entry_in(stage["config"])} for stage in stages]
    entry = _entry_in(state.provenance.config)
    data = first_position(state.data.loader, entry, earlier, lambda then: is_same_set(then["check"]))
    shift = data.pop("position") - last["samples"]
    checkpoint["data"] = data | {"shift": 0 if state.plan.repeats_one_batch else shift}
    if read["state"]["length"] != data["length"]:  # what the steps had noted in the former set does not fit this one
        saved = checkpoint["attributes"]
        for entries in (saved["shared"], *saved["by_rank"]):
            for path in [path for path in entries if path.startswith("self.train_data")]:
                del entries[path]

    state.attributes.drop_those_set_anew(checkpoint, end.first_values)
    checkpoint["tokens"] = last["tokens"] or 0
    checkpoint.pop("classes", None)
    checkpoint["selection"] |= {"to_beat": None, "without_gain": 0}  # each stage has the whole of eval.patience
    checkpoint["micro_batch_size"] = checkpoint["arithmetic"] = None  # "auto" is found anew, and kernels may change


def _entry_in(config: Row) -> object:
    entry = value_at(("data", "train"), config)
    return None if entry is MISSING else canonical(entry)
