"""All that a call of the user's code may change in a run, and putting it back."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from framework.errors import abridge
from framework.nested import plain_name
from framework.parallel.buffers import Buffers, BufferSnapshot
from framework.seeding import generators_kept
from framework.shards import local
from framework.state.objects.snapshot import Undo
from framework.state.objects.tensor_snapshot import TensorSnapshot
from framework.state.run_state import RunState
from framework.torch_compat import foreach_norm


class Rollback:
    """For calls that one launch makes and another does not, which would otherwise make a resumed run differ."""

    def __init__(self, state: RunState, device: torch.device, trains: bool, copies_shards: bool) -> None:
        """`copies_shards` is for a `take_step` of the user's. A forward pass cannot write to a shard."""
        self._state, self._device, self._trains, self._copies_shards = state, device, trains, copies_shards

    @contextmanager
    def no_side_effects(self) -> Iterator[None]:
        with (
            generators_kept(self._device),
            self._state.data.loader.position_kept(),
            self.user_state_kept(),
            self.models_kept(),
            self._hyperparameters_kept(),
        ):
            yield

    def can_undo_attributes(self) -> bool:
        """False if they hold arrays or tensors that are too large to copy."""
        return Undo(self._state.attributes.holders.to_undo()).is_whole

    @contextmanager
    def _hyperparameters_kept(self) -> Iterator[None]:
        optimizers = self._state.optimizers.by_name.values() if self._trains else ()
        groups = [(group, dict(group)) for optimizer in optimizers for group in optimizer.param_groups]
        tensors = TensorSnapshot(value for _, options in groups for value in options.values() if torch.is_tensor(value))
        try:
            yield
        finally:
            tensors.restore()
            for group, options in groups:
                group.clear()
                group.update(options)

    @contextmanager
    def models_kept(self) -> Iterator[None]:
        snapshot = _ModelSnapshot(self._state.weights.all_models, self._trains, self._copies_shards)
        try:
            yield
        finally:
            snapshot.restore()
        if names := snapshot.changed_for_good():
            self._state.deviations.add(
                "parameters",
                f"A forward pass outside training has changed {abridge(names, 4)}, and the model is too large for "
                "Samerun to keep a copy. Change parameters in after_step instead.",
            )

    @contextmanager
    def user_state_kept(self) -> Iterator[None]:
        """Whatever is logged or requested meanwhile is dropped too."""
        restore = self.snapshot_user_state()
        try:
            with self._state.current.discarding():
                yield
        finally:
            restore()

    def snapshot_user_state(self) -> Callable[[], None]:
        """Returns what puts back each `state_dict` of the user's, and all that the attributes of the objects hold."""
        attributes = Undo(self._state.attributes.holders.to_undo())
        restore_states = self._state.user_state.snapshot()

        def restore() -> None:
            attributes.restore()
            restore_states()

        return restore

    def snapshot_for_callbacks(self) -> Callable[[], None]:
        """Returns what puts back their states and the weights, however large, which `before_evaluation` may swap."""
        model = self._state.weights.trained
        weights = {p: local(p.detach()).to("cpu", copy=True) for p in model.parameters()}
        buffers = BufferSnapshot(Buffers(model, with_caches=True))
        restore_states = self._state.user_state.snapshot_callbacks()

        def restore() -> None:
            for parameter, value in weights.items():
                local(parameter.data).copy_(value)
            buffers.restore()
            restore_states()

        return restore


class _ModelSnapshot:
    """What a forward pass can write to in a model: its buffers, its extra state, and even its parameters."""

    def __init__(self, model: nn.Module, trains: bool, copies_shards: bool) -> None:
        """A launch that does not train has little to lose, and should take little more memory than its model."""
        modules = list(model.modules())
        self._buffers = BufferSnapshot(Buffers(model, with_caches=True))
        self._extra_state = {
            module: copy.deepcopy(module.get_extra_state())
            for module in modules
            if type(module).set_extra_state is not nn.Module.set_extra_state
        }
        self._names = {local(p) if copies_shards else p: name for name, p in model.named_parameters()}
        renormalised = (m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.max_norm)
        self._parameters = TensorSnapshot(self._names, renormalised, share=1 if trains else 1 / 8)
        self._watched = [p for p in self._parameters.left_out if p.is_floating_point() and p.element_size() > 1]
        self._norms = self._measure_watched()

    def restore(self) -> None:
        self._parameters.restore()
        self._buffers.restore()
        for module, state in self._extra_state.items():
            module.set_extra_state(state)

    def changed_for_good(self) -> list[str]:
        """The parameters that were too large to copy, and have changed."""
        norms = zip(self._watched, self._norms, self._measure_watched(), strict=True)
        changed = {parameter for parameter, before, now in norms if before != now}
        return [plain_name(name) for parameter, name in self._names.items() if parameter in changed]

    @torch.no_grad()
    def _measure_watched(self) -> list[float]:
        if not self._watched:
            return []
        return torch.stack([norm.float() for norm in foreach_norm(self._watched)]).nan_to_num().tolist()
