"""Models that no optimizer trains, such as a teacher or a reference: building them, and saving what has changed."""

import copy
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from torch import nn

from framework.checkpoint.frozen import FrozenWeights, differing_from
from framework.checkpoint.names import with_plain_names
from framework.checkpoint.pretrained import load_pretrained
from framework.checkpoint.reading import load_weights
from framework.checkpoint.store import Checkpoint
from framework.checkpoint.structure import BuiltStructure
from framework.config.settings import PretrainedSettings, Settings
from framework.config.validation import validate
from framework.distributed.context import ProcessContext
from framework.errors import UsageError, abridge, suggest
from framework.seeding import Seeder
from framework.state.deviations import Deviations

logger = logging.getLogger(__name__)

BuildEntry = Callable[[Any, str], nn.Module]


class AuxiliaryEntries:
    """Those of `train.auxiliary_models`. One with no name is a copy of the model."""

    def __init__(self, entries: Mapping[str, Any], seeder: Seeder, loads_pretrained: bool) -> None:
        self._entries, self._seeder, self._loads_pretrained = entries, seeder, loads_pretrained
        self._are_built = False

    def build(self, model: nn.Module, build_entry: BuildEntry) -> dict[str, nn.Module]:
        built, self._are_built = {}, True
        for name, entry in self._entries.items():
            with self._seeder.aside("build", "auxiliary_models", name):  # so that a further entry changes no other
                built[name] = self._build_one(entry, f"train.auxiliary_models.{name}", model, build_entry)
        return built

    def _build_one(self, entry: Any, where: str, model: nn.Module, build_entry: BuildEntry) -> nn.Module:
        if isinstance(entry, Path) or (isinstance(entry, str) and "/" in entry):
            raise UsageError(
                f'{where} is a path. For a copy of the model with its weights, write {{"pretrained": ...}}.'
            )
        pretrained = None
        if isinstance(entry, Mapping) and isinstance(entry.get("pretrained"), str | Path | Mapping):  # timm's is a bool
            entry = dict(entry)
            pretrained = validate(PretrainedSettings, entry.pop("pretrained"), (*where.split("."), "pretrained"))
        built = copy.deepcopy(model) if entry == {} else build_entry(entry, where)
        if pretrained is not None and self._loads_pretrained:
            if not pretrained.path.expanduser().exists():
                raise UsageError(f"{where}.pretrained: {pretrained.path} does not exist. Every launch needs that file.")
            logger.info("%s: %s", where, load_pretrained(built, pretrained))
        return built

    def check_are_among(self, models: Mapping[str, nn.Module]) -> None:
        """An override of `build_auxiliary_models` may not pass over what the config asks for."""
        passed_over = [
            name for name, entry in self._entries.items() if name not in models or (entry != {} and not self._are_built)
        ]
        if passed_over:
            raise UsageError(
                f"train.auxiliary_models has {abridge(passed_over, 4)}, which build_auxiliary_models leaves out. Add "
                "what super().build_auxiliary_models() returns to yours, or take the entry out."
            )


def freeze_auxiliary_models(built: object, model: nn.Module) -> "AuxiliaryModels":
    """Checks what `build_auxiliary_models` has returned, and freezes it."""
    if not isinstance(built, Mapping):
        raise UsageError(
            f'build_auxiliary_models gave a {type(built).__name__}. Return a dict, like {{"teacher": module}}.'
        )
    taken = {*model.modules(), *model.parameters()}
    for name, auxiliary in built.items():
        if not isinstance(name, str) or "." in name or not isinstance(auxiliary, nn.Module):
            raise UsageError(
                f"The auxiliary model {name!r} is a {type(auxiliary).__name__}. Give a torch.nn.Module, under a name "
                "with no dot."
            )
        own = {*auxiliary.parameters(), *(m for m in auxiliary.modules() if m in taken and _has_state(m))}
        if own & taken:
            raise UsageError(
                f"The auxiliary model {name!r} shares layers with self.model or with another auxiliary model, so "
                "freezing or changing one would change both. Give it its own, as with copy.deepcopy(self.model)."
            )
        taken |= own
        auxiliary.requires_grad_(False)
    return AuxiliaryModels(built)


def _has_state(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) or next(module.buffers(), None) is not None


class AuxiliaryModels(dict[str, nn.Module]):
    """`Trainer.auxiliary_models`, whose members are those that are placed, sharded and saved."""

    def __missing__(self, name: str) -> NoReturn:
        raise UsageError(f"There is no auxiliary model {name!r}. {suggest(name, self)}")

    def _refuse_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "The members of self.auxiliary_models cannot be assigned. Return every such model from "
            "build_auxiliary_models, and change its weights in place, as with load_state_dict."
        )

    __setitem__ = __delitem__ = __ior__ = update = setdefault = pop = _refuse_change


class AuxiliaryWeights:
    """A checkpoint holds those that have changed since they were built, and a fingerprint of each of the others."""

    def __init__(
        self, models: Mapping[str, nn.Module], settings: Settings, deviations: Deviations, context: ProcessContext
    ) -> None:
        """A collective, if the models are sharded."""
        self._models, self._deviations, pretrained = models, deviations, settings.pretrained
        lacks_first_weights = pretrained is not None and not pretrained.path.expanduser().exists()
        self._may_leave_out = lacks_first_weights and settings.trainer_mode == "predict"
        self._frozen = {name: FrozenWeights(model, context, with_buffers=True) for name, model in models.items()}
        self._built = {name: BuiltStructure(model) for name, model in models.items()}

    def state_dict(self) -> dict[str, Any]:
        saved = {}
        for name, model in self._models.items():
            weights = with_plain_names(model.state_dict())
            frozen, changed_buffers = self._frozen[name].split(weights), self._built[name].changed_buffers()
            saved[name] = {"model": weights, "frozen": frozen, "changed_buffers": changed_buffers}
        return {"auxiliary_models": saved}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        for name, saved in checkpoint["auxiliary_models"].items():
            if (model := self._models.get(name)) is None:
                logger.info("The auxiliary model %r is not built here, so its saved weights are left behind.", name)
                continue
            differing = differing_from(model, saved["frozen"])
            if differing and self._may_leave_out and isinstance(self._models, AuxiliaryModels):
                logger.info("The auxiliary model %r is left out, because the config's `pretrained` is not here.", name)
                dict.__delitem__(self._models, name)
                continue
            if differing:
                self._deviations.require_acceptance(
                    "auxiliary_model",
                    f"The auxiliary model {name!r} is not the one that the checkpoint was saved with: "
                    f"{abridge(differing, 4)} differs. Build it from the same files, `pretrained` and seed as that "
                    "run did. To go on with this one, give --accept_deviation.",
                    checkpoint.iteration,
                )
            if saved["model"]:
                present, weights = with_plain_names(model.state_dict()), saved["model"]
                weights.update({key: present[key] for key in saved["frozen"] if key in present})
                load_weights(model, weights, checkpoint.ref.file, saved["changed_buffers"])
