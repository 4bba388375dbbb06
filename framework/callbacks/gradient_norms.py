"""`gradient_norms`: the norm of each layer's gradient, in the log."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from framework.callbacks.callback import Callback
from framework.errors import UsageError, suggest
from framework.nested import plain_name
from framework.parallel.gradient_norm import gradient_norm
from framework.trainer_protocol import TrainerProtocol


class GradientNorms(Callback):
    """For each module with parameters of its own, or for those that the patterns match, with all that is in them."""

    _draws_random_numbers = _state_follows_batches = False

    def __init__(self, modules: str | Sequence[str] = ()) -> None:
        self._patterns = [modules] if isinstance(modules, str) else list(modules)

    def before_training(self, trainer: TrainerProtocol) -> None:
        modules = {plain_name(path) or "model": module for path, module in trainer.model.named_modules()}
        for pattern in self._patterns:
            if not any(fnmatchcase(name, str(pattern)) for name in modules):
                raise UsageError(f"gradient_norms.modules: no module matches {pattern!r}. {suggest(pattern, modules)}")
        self._layers = {
            name: list(module.parameters(recurse=bool(self._patterns)))
            for name, module in modules.items()
            if not self._patterns or any(fnmatchcase(name, str(pattern)) for pattern in self._patterns)
        }

    def before_update(self, trainer: TrainerProtocol) -> None:
        for name, parameters in self._layers.items():
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            if gradients:
                norm = gradient_norm(gradients, trainer.device, exact=trainer.settings.train.bitwise)
                trainer.log(f"layer_grad_norm/{name}", norm)
