"""Refusing a key whose new value could not take effect on a resume. It builds trainers on the CPU to find out."""

import copy
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from framework.config.overrides import with_values
from framework.config.settings import Settings
from framework.errors import UsageError
from framework.launch.project import load_project
from framework.launch.request import LaunchRequest
from framework.nested import fingerprint
from framework.optim.schedules import by_name
from framework.run_folder.json_files import Row
from framework.search.pbt.evolution import first_round
from framework.search.pbt.file import PbtFile
from framework.trainer import Trainer

_FIXED = {
    r"seed": "all members must see the same data order",
    r"train\.(iters|epochs)": "all members must have the same length",
    r"pretrained(\..*)?": "loading a checkpoint overwrites the first weights",
    r"optim(\.parts\.[^.]+)?\.name": "one optimizer's state does not fit another",
    r"(eval|checkpoint|track|data\.evaluate)(\..*)?": "it does not shape training",
}
_MOST_EXAMPLES, _STEPS = 8, 3


@dataclass(frozen=True)
class _Built:
    shapes: dict[str, Any]
    state: str
    length: int | None
    groups: list[list[dict[str, Any]]]  # the optimizers' hyperparameters at the first steps

    @classmethod
    def of(cls, trainer: Trainer) -> "_Built":
        weights, run, groups = trainer.model.state_dict(), trainer._run, []
        shapes = {name: getattr(value, "shape", None) for name, value in weights.items()}
        state = fingerprint({"model": weights, "extra": trainer.state_dict()})
        for _ in range(min(_STEPS, run.total_iterations)):
            now = [group for schedule in run.schedules.values() for group in schedule.optimizer.param_groups]
            groups.append([copy.deepcopy({key: group[key] for key in group if key != "params"}) for group in now])
            run.schedules.advance()
        return cls(shapes, state, run.feed.epoch_length, groups)


def check_population(request: LaunchRequest, file: PbtFile) -> Row:
    """Returns the values that every member needs, to be one."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    trainer_class, configs, _ = load_project(request)
    if not issubclass(trainer_class, Trainer):
        raise UsageError(f"A population pauses its members, so {trainer_class.__name__} must inherit from Trainer.")
    varied = [key for key, distribution in file.parameters.items() if distribution.size != 1]
    for key in varied:
        for pattern, reason in _FIXED.items():
            if re.fullmatch(pattern, key):
                raise _refusal(key, reason)
    first = first_round(file)[0].values
    configs = with_values(configs, first.items())
    on_the_cpu = with_values(configs, [("train.precision", "fp32"), ("train.compile", False)])
    trainer = trainer_class(configs=on_the_cpu)
    settings, base = trainer._run.settings, _Built.of(trainer)
    _check_lengths(settings, file, "train.batch_size" in varied)
    for key in varied:
        others = [value for value in file.parameters[key].examples()[:_MOST_EXAMPLES] if value != first[key]]
        for value in others:
            other = trainer_class(configs=with_values(on_the_cpu, [(key, value)]))
            for reason in _obstacles(key, base, _Built.of(other), settings):
                raise _refusal(key, reason)
            if key.startswith("optim.") and _resumes(trainer, trainer) and not _resume_each_other(trainer, other):
                raise _refusal(key, f"the optimizer's state for {first[key]!r} does not fit {value!r}")
        for bound in file.parameters[key].extremes():
            try:
                trainer_class(configs=with_values(on_the_cpu, [(key, bound)]))
            except Exception as error:
                raise UsageError(f"{key} can be pushed to its bound {bound}, so narrow its range: {error}") from None
    saves = configs.get("checkpoint")
    every = {"every": saves["every"]} if isinstance(saves, dict) and "every" in saves else {}
    patience = {"eval.patience": None} if settings.eval.patience else {}
    return {"track": [], "checkpoint": every | {"keep": 1, "save_frozen": settings.checkpoint.save_frozen}, **patience}


def _refusal(key: str, reason: str) -> UsageError:
    return UsageError(f"{key} cannot change while training: {reason}. Take it out, or search it with samerun study.")


def _check_lengths(settings: Settings, file: PbtFile, batch_size_varies: bool) -> None:
    if batch_size_varies and (file.rules.interval.unit == "iter") != (settings.train.iters is not None):
        length, fix = ("iters", "a number of iterations") if settings.train.iters else ("epochs", "like 1ep or 5000sap")
        raise UsageError(
            f"The batch size varies and the run's length is train.{length}, so with this interval the members would "
            f"end in different rounds. Give the interval as {fix}."
        )


def _obstacles(key: str, base: _Built, other: _Built, settings: Settings) -> Iterator[str]:
    if base.shapes != other.shapes:
        name = next(name for name in base.shapes | other.shapes if base.shapes.get(name) != other.shapes.get(name))
        yield f"it changes the weights' shapes, such as that of {name}"
    if base.state != other.state:
        yield "it acts through the first weights, buffers or state, which loading a checkpoint overwrites"
    if base.length != other.length and not settings.data.allow_length_change:
        yield "it changes the training set's length, and so the data order"
    option = next(step for step in reversed(key.split(".")) if not step.isdecimal())
    if key.startswith("optim.") and ".scheduler." not in key and any(option in group for group in base.groups[0]):
        ours, theirs = ([[group.get(option) for group in step] for step in built.groups] for built in (base, other))
        if ours == theirs:
            yield f"the scheduler, or the trainer's own code, overwrites the optimizer's {option}"


def _resume_each_other(one: Trainer, other: Trainer) -> bool:
    return _resumes(one, other) and _resumes(other, one)


def _resumes(donor: Trainer, taker: Trainer) -> bool:
    """Whether the taker can step from the optimizer state that a step of the donor leaves."""

    def step(trainer: Trainer) -> None:
        for parameter in trainer.model.parameters():
            parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        for optimizer in by_name(trainer.optimizer).values():
            optimizer.step()

    try:
        for trainer in (donor, taker):
            for optimizer in by_name(trainer.optimizer).values():
                optimizer.state.clear()
            trainer._run.schedules.start(trainer.total_iterations, trainer.build_scheduler)
        step(donor)
        taker._run.schedules.load_state_dict(copy.deepcopy(donor._run.schedules.state_dict()), 0)
        step(taker)
    except Exception:
        return False
    return True
