"""Running a sharded model: its units are gathered for forward and backward, and freed after each.

FSDP gathers, prefetches and frees. Samerun decides when a unit's backward pass is over, and sums the gradients, because
FSDP's own way changes the order of additions, and needs every rank to have a gradient for the same parameters.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from framework import device as devices
from framework.checkpoint.mapped import return_freed_memory
from framework.config.settings import ShardSettings
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.nested import leaves
from framework.parallel.blocks import Blocks
from framework.parallel.collectives import gather_shards
from framework.parallel.fsdp.checks import WriteCheck, explained, refuse_gradients_on_shards, refusing_backward
from framework.parallel.fsdp.dtensor_fixes import act_like_whole_tensors
from framework.parallel.fsdp.lockstep import Lockstep, lockstep_of
from framework.parallel.fsdp.routine import REDUCE, Request, Routine
from framework.parallel.fsdp.units import Unit, find_units, shard, take_from_rank_zero
from framework.parallel.numerics import HALF_DTYPES
from framework.parallel.reducer import ComputeLoss, backward, with_inputs
from framework.shards import Sharding
from framework.torch_compat import fsdp_all_gather_input, fsdp_disown, fsdp_end_pass, map_nested_tensors

T = TypeVar("T")
# Takes sharded parameters, and this rank's whole gradient of each, or None. A collective.
Reduce = Callable[[Sequence[nn.Parameter], Sequence[torch.Tensor | None]], None]


class ShardedModel:
    """The run's models under FSDP, with the hooks that keep the ranks in step."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Blocks,
        sharding: Sharding,
        settings: ShardSettings,
        context: ProcessContext,
        timeout: float,
    ) -> None:
        """Shards the model in place, with rank 0's weights. A collective."""
        self._sharding, self._context = sharding, context
        self.units, replicated = find_units(model, blocks)
        self._root = self.units[-1].module
        most_parameters = max(len(unit.slots) for unit in self.units)
        self._lockstep = lockstep_of(context)
        self._first = self._lockstep.add_units([u.name for u in self.units], most_parameters, self._join, timeout)
        self._param_dtype = HALF_DTYPES.get(settings.param_dtype or "")
        self._writes = WriteCheck(model, sharding)
        self._is_in_call = self._is_in_backward = False
        self._hooks: list[torch.Tensor] | None = None  # during a training step's forward pass
        self._hooked: set[Unit] = set()
        self._recomputed: set[Unit] = set()
        self._inputs: list[Any] = []
        self._outside_call, self._depth = ExitStack(), 0
        self._wanting_gradients: list[torch.Tensor] = []  # among that call's inputs
        take_from_rank_zero(replicated, context)
        for number, unit in enumerate(self.units, self._first):
            self._shard(number, unit, settings)
            return_freed_memory()  # or the host would keep the memory of each unit that it has had whole
        self._gather_once()
        inside = {module for unit in self.units[:-1] for module in unit.module.modules() if module is not unit.module}
        for module in model.modules():
            if module not in inside and next(module.parameters(), None) is not None:
                module.register_forward_pre_hook(self._before_any_module, prepend=True, with_kwargs=True)
                module.register_forward_hook(self._after_any_module, always_call=True)
        for module in set(model.modules()) - inside - {unit.module for unit in self.units}:
            fsdp_disown(module)  # or `generate` would wait for ranks that have no batch
            if "generation_config" in vars(module) and hasattr(type(module), "generate"):
                vars(module)["generate"] = functools.partial(_generate_unsynced, module)
        act_like_whole_tensors(sharding.mesh, self._lockstep.whole)
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # our hooks do not mind that

    def _shard(self, number: int, unit: Unit, settings: ShardSettings) -> None:
        module, is_root = unit.module, unit.module is self._root
        if not is_root:  # these come to lie inside FSDP's own hooks
            module.register_forward_pre_hook(_eager(self._after_gather, unit), prepend=True, with_kwargs=True)
            module.register_forward_hook(_eager(self._before_free, unit))
        shard(unit, self._sharding, settings, self._context)
        if not is_root:
            module.register_forward_pre_hook(_eager(self._before_gather), prepend=True, with_kwargs=True)
        module.set_custom_all_gather(_AgreedAllGather(self._lockstep, number))
        module.set_requires_gradient_sync(False, recurse=False)
        module.set_reshard_after_backward(False, recurse=False)  # a gradient penalty has a backward pass within forward

    def _gather_once(self) -> None:
        """FSDP makes a unit's stand-ins at its first gather, and would then refuse trainable weights of two dtypes."""
        trainable = [p.requires_grad_(False) for unit in self.units for p in unit.parameters if p.requires_grad]
        self.call(lambda: None)
        with self._calling():
            for unit in self.units:
                unit.module.unshard()
                unit.gathered = unit.in_place_now()
                unit.module.reshard()
                refuse_gradients_on_shards(unit)
                return_freed_memory()
        for parameter in trainable:
            parameter.requires_grad_(True)

    def __deepcopy__(self, memo: Any) -> NoReturn:
        """A copy of a module comes here by way of its hooks."""
        raise UsageError(
            "A sharded model cannot be copied. Make the copy in build_auxiliary_models, and renew it with "
            "load_state_dict(self.model.state_dict())."
        )

    # Calls that Samerun makes.

    def call(self, compute: Callable[[], T]) -> T:
        """With no backward pass to follow. The other ranks must make a call too, or `finish`."""
        with self._calling():
            return self._root(compute)  # type: ignore[no-any-return]

    def finish(self) -> None:
        self._lockstep.finish()

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """For the user's code, which may not be asking on every rank."""
        return self._lockstep.whole(tensor)

    def new_routine(self, is_allowed: bool) -> Routine:
        return Routine(range(self._first, self._first + len(self.units)) if is_allowed else range(0))

    def forward_and_backward(self, forward: ComputeLoss | None, reduce: Reduce, routine: Routine) -> None:
        """One micro-batch on each rank, or None on a rank that has none left. A collective."""
        self._reduce, self._on_this_stream = reduce, devices.way_back_to_stream(self._context.device)
        try:
            with self._calling(), self._lockstep.training(routine):
                if forward is not None:
                    loss = self._root(functools.partial(self._forward_with_hooks, forward))
                    self._is_in_backward = True
                    backward(loss)
                    self._writes.end_pass()
                self.finish()
                self._reduce_the_rest()
        finally:
            self._is_in_backward = False
            self._hooks, self._hooked, self._recomputed = None, set(), set()

    @contextmanager
    def _calling(self, is_expected: bool = True) -> Iterator[None]:
        was_expected = self._lockstep.is_expected  # this may be inside a call of another trainer's model
        self._is_in_call, self._lockstep.is_expected = True, is_expected or was_expected
        try:
            # On one thread, autograd runs its nodes in exactly the reverse of their order. Our hooks rely on that.
            with explained(), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self._is_in_call, self._lockstep.is_expected, self._inputs = False, was_expected, []
            fsdp_end_pass(self._root)
            for unit in self.units:
                unit.module.reshard()
                for parameter in unit.gathered:
                    parameter.grad = None

    # The backward pass.

    def _forward_with_hooks(self, forward: ComputeLoss) -> torch.Tensor:
        hooks = self._hooks = list[torch.Tensor]()
        self._writes.before(self.units[-1])
        loss = forward()
        self._writes.after(self.units[-1])
        self._hooks = None
        return with_inputs(loss, hooks) if loss.requires_grad else loss

    def _on_backward(self, action: Callable[[], None]) -> None:
        """Have the backward pass do this when it comes back to here. It adds to no gradient, and so changes no bit."""
        assert self._hooks is not None
        self._hooks.append(_BackwardHook.apply(torch.empty(0, device=self._context.device, requires_grad=True), action))  # type: ignore[no-untyped-call]

    def _before_gather(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        for unit in [unit for unit in self.units if unit in self._recomputed and any(_has_gradients(unit))]:
            self._recomputed.remove(unit)
            self._end_backward(unit)
        self._inputs.append((args, kwargs))
        self._lockstep.builds_graph = torch.is_grad_enabled() and not self._is_in_backward

    def _after_gather(self, unit: Unit, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Returns the inputs as they were. FSDP has put a node on them, which would regroup their gradients' sums."""
        inputs, self._lockstep.builds_graph = self._inputs.pop(), False
        if dtype := self._param_dtype:  # as FSDP does
            inputs = map_nested_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, inputs)
        if self._hooks is not None:
            self._writes.before(unit)
            flags = [parameter.requires_grad for parameter in unit.parameters]
            map_nested_tensors(lambda tensor: flags.append(tensor.requires_grad), inputs)
            if torch.is_grad_enabled() and any(flags):
                self._hooked.add(unit)
                self._on_backward(functools.partial(self._end_backward, unit))
        elif self._is_in_backward and unit not in self._hooked:  # the user's own, reentrant checkpointing
            self._recomputed.add(unit)
        return inputs

    def _before_free(self, unit: Unit, module: nn.Module, args: Any, output: Any) -> None:
        if self._hooks is not None:
            self._writes.after(unit)
            if torch.is_grad_enabled() and unit in self._hooked:
                self._on_backward(unit.module.unshard)

    def _end_backward(self, unit: Unit) -> None:
        unit.module.reshard()
        if any(parameter.requires_grad for parameter in unit.parameters):
            request = Request(self._first + self.units.index(unit), REDUCE, _has_gradients(unit))
            gradients = _take_gradients(unit, request.parameters)
            self._lockstep.reduce(request, functools.partial(self._reduce_wanted, gradients))

    def _reduce_the_rest(self) -> None:
        flags = iter(
            self._context.all_reduce_max(*(int(has) for unit in self.units for has in _has_gradients(unit)), 0)
        )
        for number, unit in enumerate(self.units, self._first):
            unit.module.reshard()
            self._join(Request(number, REDUCE, [bool(next(flags)) for _ in unit.parameters]))

    def _join(self, request: Request) -> None:
        unit = self.units[request.unit - self._first]
        if request.action == REDUCE:
            self._reduce_wanted(_take_gradients(unit, request.parameters), request)
        else:
            mine = fsdp_all_gather_input(unit.module)
            gather_shards(mine.new_empty(len(mine) * self._sharding.count), mine, self._sharding.group)

    def _reduce_wanted(self, gradients: dict[int, torch.Tensor | None], request: Request) -> None:
        parameters = self.units[request.unit - self._first].parameters
        if places := [place for place, is_wanted in enumerate(request.parameters) if is_wanted]:
            with self._on_this_stream():  # a sum that was put off may fall within a gather, which has its own
                self._reduce([parameters[place] for place in places], [gradients.pop(place, None) for place in places])

    # Calls that the user's code makes elsewhere, as in `after_evaluation`.

    def _before_any_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling() or (self._is_in_call and not self._depth):
            return
        self._depth += 1
        if self._depth == 1:
            inputs = leaves((args, kwargs)) if torch.is_grad_enabled() else ()
            self._wanting_gradients = [each for each in inputs if torch.is_tensor(each) and each.requires_grad]
            self._outside_call.enter_context(self._calling(is_expected=False))
            self._outside_call.enter_context(torch.no_grad())  # nothing would sum its gradients
            self._root.unshard()

    def _after_any_module(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling() or not self._depth:
            return None
        self._depth -= 1
        if self._depth:
            return None
        self._outside_call.close()
        inputs, self._wanting_gradients = self._wanting_gradients, []
        return refusing_backward(output, inputs) if inputs else None


def _generate_unsynced(model: Any, *args: Any, synced_gpus: Any = None, **kwargs: Any) -> Any:
    """transformers' way to keep the ranks in step needs each to make as many calls. The lockstep has no such need."""
    return type(model).generate(model, *args, **kwargs)


def _has_gradients(unit: Unit) -> list[bool]:
    return [parameter.grad is not None for parameter in unit.gathered]


def _take_gradients(unit: Unit, wanted: Sequence[bool]) -> dict[int, torch.Tensor | None]:
    taken = {place: unit.gathered[place].grad for place, is_wanted in enumerate(wanted) if is_wanted}
    for place in taken:
        unit.gathered[place].grad = None
    return taken


def _eager(hook: Callable[..., Any], *arguments: Any) -> Any:
    return torch.compiler.disable(lambda *others: hook(*arguments, *others))


class _BackwardHook(torch.autograd.Function):
    """A node with no gradient of its own, which calls a function when the backward pass reaches it."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, action: Callable[[], None]) -> torch.Tensor:
        ctx.action = action
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, None]:
        ctx.action()
        return None, None


class _AgreedAllGather:
    """What FSDP's `set_custom_all_gather` takes."""

    def __init__(self, lockstep: Lockstep, unit: int) -> None:
        self._lockstep, self._unit = lockstep, unit

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        self._lockstep.agree_to_gather(self._unit)
        gather_shards(output_tensor.view(torch.uint8), input_tensor.view(torch.uint8), group)
