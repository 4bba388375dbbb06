"""Whether each stage can go on from the one before, as their newly built trainers show."""

from typing import Any, NamedTuple

from framework.checkpoint.names import with_plain_names
from framework.config.plain import to_plain
from framework.errors import UsageError, abridge
from framework.nested import fingerprint, plain_name
from framework.optim.carrying import Outline, check_can_carry
from framework.shards import is_sharded
from framework.state.objects.hooks import steering_hooks
from framework.state.run_state import RunState
from framework.trainer_protocol import TrainerProtocol


class BuiltStage(NamedTuple):
    """What is left to compare of a trainer that has been built, and has taken no step."""

    shapes: dict[str, Any]
    saved_settings: dict[str, Any]  # digests of what a constructor fills from the config and a checkpoint overwrites
    optimizers: dict[str, Outline]
    set_up: dict[str, Any]  # what a script may change in a trainer after it has made it

    @classmethod
    def of(cls, trainer: TrainerProtocol, state: RunState) -> "BuiltStage":
        models = state.weights.by_name(with_auxiliary=False)
        shapes = {
            f"{prefix}.{name}": tuple(getattr(value, "shape", ()))
            for prefix, model in models.items()
            for name, value in with_plain_names(model.state_dict()).items()
        }
        model = state.weights.model
        kept = {name.partition(".")[2] for name in shapes}
        saved = {
            f"{kind} {plain_name(name)}": fingerprint(tensor)
            for kind, named in (("the buffer", model.named_buffers()), ("the parameter", model.named_parameters()))
            for name, tensor in named
            if plain_name(name) in kept and (kind == "the buffer" or (tensor.numel() == 1 and not is_sharded(tensor)))
        }
        saved |= {
            f"{key!r} of the trainer's state_dict": fingerprint(value)
            for key, value in trainer.state_dict().items()
            if isinstance(value, int | float)
        }
        optimizers = state.optimizers.outlines()
        set_up = {
            "which parameters train": [parameter.requires_grad for parameter in model.parameters()],
            "the model's layers": to_plain(model),
            "the model's hooks": sorted(steering_hooks(state.attributes.find_holders().modules).values()),
            "the optimizer": repr(
                [(outline.kinds, outline.members, outline.options) for outline in optimizers.values()]
            ),
            "the training set": (type(trainer.train_data), state.data.loader.length),
            "the evaluation sets": [(split, type(dataset)) for split, dataset in trainer.eval_data.items()],
        }
        return cls(shapes, saved, optimizers, set_up)


def check_follows(before: BuiltStage, after: BuiltStage, may_set_state: bool) -> None:
    """`may_set_state` says that the later stage changes a key which the user's code or the model reads."""
    names = [name for name in before.shapes | after.shapes if before.shapes.get(name) != after.shapes.get(name)]
    if names:
        raise UsageError(
            f"The model has other weights than in the stage before, and so cannot load those: {abridge(names, 4)}. "
            "Give it all its parts from the start, and keep those that come later in optim.freeze."
        )
    check_can_carry(before.optimizers, after.optimizers)
    then, now = before.saved_settings, after.saved_settings
    if may_set_state and (overwritten := [name for name in then if then[name] != now.get(name, then[name])]):
        raise UsageError(
            f"The stage's keys change {abridge(overwritten, 4)}, which the stage before then overwrites with its own, "
            "so they would have no effect. Keep such a setting in a plain attribute, or in a buffer with "
            "persistent=False."
        )


def check_is_as_built(of_script: BuiltStage, built: BuiltStage, has_same_samples: bool) -> None:
    for name, value in of_script.set_up.items():
        if built.set_up[name] != value or (name == "the training set" and not has_same_samples):
            raise UsageError(
                f"The script has changed {name} since it made the trainer. Each of train.stages builds the trainer "
                "anew, so that would be lost. Do it in the config, or in the trainer's constructor or build methods."
            )
