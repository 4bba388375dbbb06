"""The model's weights through a run: where they start, their average, and what a checkpoint keeps of them."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from framework.callbacks.moving_average import MovingAverage
from framework.checkpoint.frozen import FrozenWeights, recover_frozen
from framework.checkpoint.mapped import release
from framework.checkpoint.names import named_like, with_plain_names
from framework.checkpoint.parking import parked
from framework.checkpoint.pretrained import load_pretrained
from framework.checkpoint.reading import load_weights
from framework.checkpoint.store import Checkpoint
from framework.checkpoint.structure import BuiltStructure
from framework.config.settings import PretrainedSettings, Settings
from framework.distributed.context import ProcessContext
from framework.errors import UsageError, suggest
from framework.nested import map_tensors, plain_name
from framework.optim.groups import freeze
from framework.optim.schedule_free import ScheduleFree
from framework.parallel.parallelism import MODEL, as_one_module
from framework.shards import laid_out_like, local
from framework.state.current import Current
from framework.torch_compat import unwrapped

logger = logging.getLogger(__name__)


# The keys of a checkpoint under which a tensor may stand by a parameter's name.
_BY_NAME = ("ema", "training_weights", "callbacks", "extra")


def named_auxiliary(models: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """By what a trainer calls them, so that no name can be taken for the model's."""
    return {f"auxiliary_models[{name!r}]": unwrapped(model) for name, model in models.items()}


class FirstWeights:
    """Loads the pretrained weights, unless another rank does that for all."""

    def __init__(
        self, model: nn.Module, settings: PretrainedSettings | None, loads: bool, beside: Mapping[str, Any]
    ) -> None:
        """`beside` has the trainer's attributes, among which `build_model` may have left a copy of the model."""
        self._settings = settings
        # A run that has moved to another machine has its checkpoint, and need not bring what it started from.
        self._is_missing = bool(loads and settings and not settings.path.expanduser().exists())
        copies = [name for name, value in beside.items() if _is_copy(value, model)] if loads and settings else []
        self._account = load_pretrained(model, settings) if loads and settings and not self._is_missing else None
        self._left_behind = [name for name in copies if self._account and not _is_copy(beside[name], model)]

    def check_copies(self, refuse: Callable[[str], None]) -> None:
        for name in self._left_behind:
            refuse(
                f"self.{name} has the weights that the model had before `pretrained` was loaded, as a copy made in "
                "build_model does. Make it in build_auxiliary_models, where self.model has the pretrained weights."
            )

    def check_exist(self) -> None:
        if self._is_missing and self._settings:
            path = self._settings.path
            raise UsageError(f"pretrained.path {path} does not exist. Name a checkpoint, a state dict or safetensors.")

    def announce(self) -> None:
        """Once the log is there to take it: where the weights come from, unless a checkpoint has replaced them."""
        self.check_exist()
        if self._account:
            logger.info(self._account)

    def note_replaced(self) -> None:
        self._is_missing, self._account = False, None


def _is_copy(other: Any, model: nn.Module) -> bool:
    if not isinstance(other, nn.Module):
        return False
    theirs, ours = list(other.parameters()), list(model.parameters())
    if not ours or len(theirs) != len(ours) or any(nn.parameter.is_lazy(p) or p.is_meta for p in (*theirs, *ours)):
        return False
    return all(a is not b and torch.equal(a.cpu(), b.cpu()) for a, b in zip(theirs, ours, strict=True))


class Weights:
    """The run's models. It saves and loads the one that trains, with its criterion and its moving average."""

    def __init__(
        self,
        model: nn.Module,
        auxiliary: Mapping[str, nn.Module],
        settings: Settings,
        first: FirstWeights,
        current: Current,
        context: ProcessContext,
    ) -> None:
        """Freezes what the config says."""
        self.model, self.auxiliary, self.first = unwrapped(model), named_auxiliary(auxiliary), first
        self.auxiliary_by_own_name = auxiliary
        freeze(self.model, settings.optim.freeze)
        self._frozen = None if settings.saves_frozen else FrozenWeights(self.model, context)
        self.average = MovingAverage(self.model, settings.ema, lambda: current.step_skipped) if settings.ema else None
        self._trains = settings.trains
        self._built: BuiltStructure | None = None
        self.criterion: nn.Module | None = None  # a task's, if it has parameters. They train beside the model's.
        self.schedule_free = ScheduleFree()

    def by_name(self, with_auxiliary: bool = True) -> dict[str, nn.Module]:
        beside = {} if self.criterion is None else {"criterion": self.criterion}
        return {MODEL: self.model, **beside, **(self.auxiliary if with_auxiliary else {})}

    @property
    def trained(self) -> nn.Module:
        """All that the optimizers change."""
        return as_one_module(self.by_name(with_auxiliary=False))

    @property
    def all_models(self) -> nn.Module:
        return as_one_module(self.by_name())

    def parameter_names(self) -> dict[torch.Tensor, str]:
        beside = self.criterion.named_parameters("(criterion)") if self.criterion is not None else ()
        return {parameter: name for name, parameter in (*beside, *self.model.named_parameters())}

    @property
    def built(self) -> BuiltStructure:
        """As of the first load or the start of training, because a subclass's constructor may still change it."""
        self._built = self._built or BuiltStructure(self.model)
        return self._built

    @contextmanager
    def replaced(self, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """For a while, the model has these parameters and buffers, by name, in place of its own."""
        named = (*self.model.named_parameters(remove_duplicate=False), *self.model.named_buffers()) if values else ()
        tensors = {plain_name(name): tensor for name, tensor in named}
        for name in values:
            if plain_name(name) not in tensors:
                raise UsageError(
                    f"A callback gave weights for {name!r}, which the model lacks. {suggest(name, tensors)}"
                )
        names = {tensors[plain_name(name)]: name for name in values}  # tied weights have several
        own = parked({name: local(tensor.detach()) for tensor, name in names.items()})
        try:
            for tensor, name in names.items():
                tensor.detach().copy_(laid_out_like(tensor, values[name]))
                release(values[name])
            yield
        finally:
            for tensor, name in names.items():
                local(tensor.detach()).copy_(own[name])  # anew, because a forward pass may have assigned to its `.data`
                release(own[name])

    def state_dict(self) -> dict[str, Any]:
        """For a schedule-free optimizer, "model" has the weights to use, and "training_weights" those to train."""
        with self.schedule_free.evaluated() as moved:
            evaluated = {parameter: parameter.detach().clone() for parameter in moved}
        weights, names = self._state_of(self.model, evaluated), self.parameter_names()
        content = {"model": weights, "changed_buffers": self.built.changed_buffers()}
        if self._frozen:
            content["frozen"] = self._frozen.split(weights)
        if self.criterion is not None:
            content["criterion"] = self._state_of(self.criterion, evaluated)
        if evaluated:
            content["training_weights"] = {plain_name(names[p]): p.detach() for p in evaluated}
        return content | (self.average.to_checkpoint(weights) if self.average else {})

    def _state_of(self, module: nn.Module, replaced: Mapping[torch.Tensor, torch.Tensor]) -> dict[str, Any]:
        state = with_plain_names(module.state_dict())
        for name, parameter in module.named_parameters(remove_duplicate=False) if replaced else ():
            if parameter in replaced and plain_name(name) in state:
                state[plain_name(name)] = replaced[parameter]
        return state

    def shard_by_name(self, checkpoint: Checkpoint) -> None:
        """What an unsharded run saved under a parameter's name, such as its average, is sharded like it."""
        named = self.model.named_parameters(remove_duplicate=False)
        parameters = {f"{plain_name(name)!r}]": parameter for name, parameter in named}

        def convert(tensor: torch.Tensor, path: str) -> Any:
            return laid_out_like(parameters.get(path.rpartition("[")[2]), tensor)

        for key in checkpoint.keys() & _BY_NAME:
            checkpoint[key] = map_tensors(checkpoint[key], convert)

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        _ = self.built
        path = checkpoint.ref.file
        self.schedule_free.eval()
        if checkpoint.get("frozen"):
            self.first.check_exist()
            checkpoint["model"].update(recover_frozen(self.model, checkpoint["frozen"], path))
        load_weights(self.model, checkpoint["model"], path, checkpoint["changed_buffers"])
        if self.criterion is not None and "criterion" in checkpoint:
            load_weights(self.criterion, checkpoint["criterion"], path)
        self.first.note_replaced()
        if self.average:
            self.average.from_checkpoint(checkpoint, self._trains)

    @torch.no_grad()
    def load_training_weights(self, saved: Mapping[str, Any]) -> None:
        for parameter, name in self.parameter_names().items() if "training_weights" in saved else ():
            parameter.copy_(saved["training_weights"].get(plain_name(name), parameter))

    def retyped_since(self, saved: Mapping[str, Any]) -> set[nn.Parameter]:
        """The parameters that have another dtype in the checkpoint."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        weights = named_like(saved["model"], parameters)
        return {p for name, p in parameters.items() if name in weights and weights[name].dtype != p.dtype}
