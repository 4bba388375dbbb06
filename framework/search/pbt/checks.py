"""Refusing a key whose new value could not take effect on a resume. It builds trainers on the CPU to find out."""

import copy
import os
import re
from collections.abc import Iterator

import torch

from framework.config.overrides import with_values
from framework.config.settings import Settings
from framework.config.stages import has_stages
from framework.config.validation import parse_settings
from framework.errors import UsageError
from framework.launching.project import load_project
from framework.launching.request import LaunchRequest
from framework.nested import fingerprint
from framework.optim.schedules import Schedules, by_name
from framework.run_folder.json_files import Row
from framework.search.pbt.evolution import first_round
from framework.search.pbt.file import PbtFile
from framework.trainer import Trainer

_FIXED = {
    r"seed": "all members must see the same data order",
    r"train\.(iters|epochs)": "all members must have the same length",
    r"train\.batch_tokens": "an epoch is cut into steps as a whole",
    r"pretrained(\..*)?": "loading a checkpoint overwrites the first weights",
    r"optim(\.parts\.[^.]+)?\.name": "one optimizer's state does not fit another",
    r"(eval|checkpoint|track|data\.evaluate)(\..*)?": "it does not shape training",
}
_MOST_EXAMPLES, _STEPS = 8, 3


class _Built:
    """A trainer, with what a resume would overwrite in it or hold it to."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.settings, weights = trainer, parse_settings(trainer.configs), trainer.model.state_dict()
        self.shapes = {name: getattr(value, "shape", None) for name, value in weights.items()}
        self.state = fingerprint({"model": weights, "extra": trainer.state_dict()})
        plan = trainer._run.state.plan
        self.length = plan.epoch_length
        names = {parameter: name for name, parameter in trainer.model.named_parameters()}
        self.schedules = Schedules.of(by_name(trainer.optimizer), self.settings.optim, plan.in_iterations, names)
        self.restart()
        self.groups = []  # the optimizers' hyperparameters at the first steps
        for _ in range(min(_STEPS, trainer.total_iterations)):
            now = [group for schedule in self.schedules.values() for group in schedule.optimizer.param_groups]
            self.groups.append([copy.deepcopy({key: group[key] for key in group if key != "params"}) for group in now])
            self.schedules.advance()

    def restart(self) -> None:
        for optimizer in by_name(self.trainer.optimizer).values():
            optimizer.state.clear()
        self.schedules.start(self.trainer.total_iterations, self.trainer.build_scheduler)

    def step(self) -> None:
        for parameter in self.trainer.model.parameters():
            parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        for optimizer in by_name(self.trainer.optimizer).values():
            optimizer.step()


def check_population(request: LaunchRequest, file: PbtFile) -> Row:
    """Returns the values that every member needs, to be one."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    trainer_class, configs, _ = load_project(request)
    if not issubclass(trainer_class, Trainer):
        raise UsageError(f"A population pauses its members, so {trainer_class.__name__} must inherit from Trainer.")
    if has_stages(configs):
        raise UsageError(
            "A population finds its own schedule, which train.stages would overrule at each change. Give the config "
            "train.iters or train.epochs, or search the stages with samerun study."
        )
    varied = [key for key, distribution in file.parameters.items() if distribution.size != 1]
    for key in varied:
        for pattern, reason in _FIXED.items():
            if re.fullmatch(pattern, key):
                raise _refusal(key, reason)
    first = first_round(file)[0].values
    configs = with_values(configs, first.items())
    on_the_cpu = with_values(configs, [("train.precision", "fp32"), ("train.compile", False)])
    base = _Built(trainer_class(configs=on_the_cpu))
    settings = base.settings
    _check_lengths(settings, file, "train.batch_size" in varied)
    for key in varied:
        others = [value for value in file.parameters[key].examples()[:_MOST_EXAMPLES] if value != first[key]]
        for value in others:
            other = _Built(trainer_class(configs=with_values(on_the_cpu, [(key, value)])))
            for reason in _obstacles(key, base, other, settings):
                raise _refusal(key, reason)
            if (
                key.startswith("optim.")
                and _resumes(base, base)
                and not (_resumes(base, other) and _resumes(other, base))
            ):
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


def _resumes(donor: _Built, taker: _Built) -> bool:
    """Whether the taker can step from the optimizer state that a step of the donor leaves."""
    try:
        donor.restart()
        taker.restart()
        donor.step()
        taker.schedules.load_state_dict(copy.deepcopy(donor.schedules.state_dict()), 0)
        taker.step()
    except Exception:
        return False
    return True
