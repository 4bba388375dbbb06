"""Methods that are named as another framework's hooks are, and that nothing here would ever call."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from framework.callbacks.building import POINTS
from framework.errors import suggest
from framework.source.imported import is_users
from framework.source.usage import Usage

_OF_OTHERS = {  # Lightning's and the Hugging Face Trainer's, with ours
    "training_step": "compute_loss",
    **dict.fromkeys(("validation_step", "test_step"), "eval_step"),
    "optimizer_step": "take_step",
    "configure_optimizers": "build_optimizer",
    "configure_gradient_clipping": "before_update",
    "train_dataloader": "build_train_data",
    **dict.fromkeys(("val_dataloader", "test_dataloader"), "build_eval_data"),
    **dict.fromkeys(("on_fit_start", "on_train_start", "on_train_begin"), "before_training"),
    **dict.fromkeys(("on_before_optimizer_step", "on_after_backward", "on_pre_optimizer_step"), "before_update"),
    **dict.fromkeys(("on_train_batch_end", "on_step_end", "on_train_batch_start", "on_step_begin"), "after_step"),
    **dict.fromkeys(
        ("on_train_epoch_end", "on_train_epoch_start", "training_epoch_end", "on_epoch_end", "on_epoch_begin"),
        'after_step, under `if self.is_due("1ep"):`',
    ),
    **dict.fromkeys(
        ("on_validation_epoch_end", "on_validation_end", "validation_epoch_end", "on_test_epoch_end", "on_evaluate"),
        "after_evaluation",
    ),
    **dict.fromkeys(("on_fit_end", "on_train_end"), "after_training"),
    "on_save_checkpoint": "state_dict",
    "on_load_checkpoint": "load_state_dict",
}
_OF_TRAINER = tuple(point for point in POINTS if point not in ("setup", "before_evaluation"))
_LIKE_A_HOOK = re.compile(
    r"on_(fit|train|validation|val|test|predict|before|after|epoch|batch|step)(_.*)?"
    r"|(before|after)_(train|training|fit|epoch|step|batch|update|backward|eval|evaluate|evaluation|validation)"
)


def uncalled_hooks(trainer: Any, callbacks: Iterable[Any], own_code: Usage) -> Iterator[str]:
    """A sentence for each. One that the user's own code names is called by that."""
    for owner, points in ((trainer, _OF_TRAINER), *((callback, POINTS) for callback in callbacks)):
        members = {name: value for base in type(owner).__mro__ if is_users(base) for name, value in vars(base).items()}
        for name in sorted(name for name, value in members.items() if callable(value) and name not in points):
            is_like_one = name in _OF_OTHERS or _LIKE_A_HOOK.fullmatch(name)
            if not (is_like_one or (owner is not trainer and name.startswith("on_"))) or _is_named(name, own_code):
                continue
            fix = f"Move its code into {_OF_OTHERS[name]}." if name in _OF_OTHERS else suggest(name, points)
            if name == "before_evaluation":
                fix = "Move it into a callback."
            yield f"Nothing calls {type(owner).__name__}.{name}, because Samerun has no such hook there. {fix}"


def _is_named(name: str, usage: Usage) -> bool:
    """Also by its start, as in `getattr(self, f"on_{event}")`."""
    starts = (text for text in usage.strings if text.endswith("_") and "getattr" in usage.global_names)
    return usage.names(name) or any(map(name.startswith, starts))
