"""Which parameters train and which modules are in train mode, at the start of a run and after a resume."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from framework.checkpoint.store import Checkpoint
from framework.nested import plain_name
from framework.optim.groups import freeze, frozen_by
from framework.source.usage import Usage
from framework.state.weights import Weights

Flags = dict[str, bool]  # a parameter's requires_grad and a module's training, by their paths
# Code that has none of these names has no teacher, and has put nothing into eval mode on purpose.
_SETS_PARTS_APART = ("eval", "no_grad", "inference_mode", "set_grad_enabled", "detach")


class TrainFlags:
    """A checkpoint holds only the flags that have changed, so that a resume may build the model with others."""

    def __init__(self, weights: Weights, freeze_patterns: Sequence[str], own_code: Callable[[], Usage]) -> None:
        self._model, self._auxiliary = weights.model, weights.auxiliary
        self._patterns, self._own_code = freeze_patterns, own_code
        self._built: Flags = {}
        self._by_steps: set[str] = set()  # flags that changed during the steps of earlier launches
        self._loaded: dict[str, Any] | None = None

    def _begin(self) -> None:
        """Puts the model into train mode. Only when training begins, because a constructor may still change flags."""
        if self._built:
            return
        if not self._model.training:  # as pretrained models arrive. Parts that the user set apart stay as they are.
            self._to_train_mode(self._model)
        for module in self._model.modules():
            if _is_peft_wrapper(module) and module.training and not module.get_base_model().training:  # type: ignore[operator]
                self._to_train_mode(module)
        if self._own_code().global_names.isdisjoint(_SETS_PARTS_APART):
            for _, part in list(arrived_in_eval_mode(self._model)):
                self._to_train_mode(part)
        self._built = self._at_launch = self._read()
        frozen = frozen_by(self._model, self._patterns)
        self._frozen = {name for name, owner in self._owners() if owner in frozen}

    def state_dict(self) -> dict[str, Any]:
        self._begin()
        now = self._read()
        by_steps = self._by_steps | {name for name, _ in now.items() - self._at_launch.items()}
        changed = {name: flag for name, flag in now.items() if flag != self._built.get(name) or name in by_steps}
        saved = {
            "changed": changed,
            "by_steps": sorted(by_steps & changed.keys()),
            "frozen_by_config": sorted(self._frozen & changed.keys()),
        }
        return {"flags": saved}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self._loaded = checkpoint["flags"]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Around `before_training`, which sees the saved flags, and cannot undo what the run's steps had changed."""
        self._begin()
        saved, self._loaded = self._loaded or self.state_dict()["flags"], None
        # Where the resume has changed optim.freeze, the config wins.
        overruled = self._frozen.symmetric_difference(saved["frozen_by_config"])
        changed = {name: flag for name, flag in saved["changed"].items() if name not in overruled}
        self._write(self._built | changed)
        yield
        self._by_steps = changed.keys() & saved["by_steps"]
        self._write(self._read() | {name: changed[name] for name in self._by_steps})
        self._at_launch = self._read()

    def _to_train_mode(self, module: nn.Module) -> None:
        module.train()
        freeze(self._model, self._patterns)

    def _owners(self) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
        for prefix, model in {"": self._model, **self._auxiliary}.items():
            for name, owner in (*model.named_modules(prefix=prefix), *model.named_parameters(prefix)):
                yield plain_name(name), owner

    def _read(self) -> Flags:
        return {
            n: owner.training if isinstance(owner, nn.Module) else owner.requires_grad for n, owner in self._owners()
        }

    def _write(self, flags: Flags) -> None:
        owners = [(owner, flags[name]) for name, owner in self._owners() if name in flags]
        _set_modes([(owner, flag) for owner, flag in owners if isinstance(owner, nn.Module)])
        for owner, flag in owners:
            if not isinstance(owner, nn.Module):
                owner.requires_grad_(flag)


def arrived_in_eval_mode(model: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost parts with parameters that train, which are still in eval mode as `from_pretrained` leaves them."""
    for name, part in model.named_children():
        if not hasattr(type(part), "from_pretrained") or isinstance(part, nn.Embedding | nn.EmbeddingBag):
            yield from arrived_in_eval_mode(part, f"{path}{name}.")
        elif not any(layer.training for layer in part.modules()) and any(p.requires_grad for p in part.parameters()):
            yield plain_name(path + name), part


def _is_peft_wrapper(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") and hasattr(kind, "get_base_model") for kind in type(module).__mro__)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Each module gets its own mode back, so a BatchNorm that the user froze stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        _set_modes(modes)


def _set_modes(modes: Sequence[tuple[nn.Module, bool]]) -> None:
    for module, training in modes:  # parents come first, and through train(), which some layers override
        if module.training != training:
            module.train(training)
