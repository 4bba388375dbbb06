"""The model that a policy started as. With a new LoRA adapter, that is the policy itself with the adapter off."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from framework.errors import UsageError, abridge
from framework.huggingface.adapters import is_saved_by_peft
from framework.huggingface.loading import model_name
from framework.torch_compat import unwrapped

_STARTS_AT_ZERO = (True, "gaussian", "orthogonal")  # values of init_lora_weights with which the adapter adds nothing


def has_lora(model: nn.Module) -> bool:
    return hasattr(type(unwrapped(model)), "disable_adapter")


def why_adapter_off_differs(model: Any, entry: Any, has_pretrained: bool) -> str | None:
    """From the starting model. `entry` is the config's `model`, or None if the user's code has built it.

    The weights are not looked at, because under sharding only rank 0 has them yet.
    """
    if not (isinstance(entry, Mapping) and model_name(entry)):
        return "your own code has made the adapter, which may be a trained one"
    if has_pretrained:
        return "`pretrained` changes the model beneath the adapter, or gives it a trained one"
    if (method := model.active_peft_config.init_lora_weights) not in _STARTS_AT_ZERO:
        return f"init_lora_weights is {method!r}"
    if names := _trained_beneath(model):
        return f"weights beneath the adapter train too: {abridge(names, 2)}"
    return None


def _trained_beneath(model: nn.Module) -> list[str]:
    return [name for name, weight in model.named_parameters() if weight.requires_grad and not is_saved_by_peft(name)]


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """For calls without gradients."""
    if names := _trained_beneath(model):
        raise UsageError(
            f"Weights beneath the LoRA adapter have been unfrozen ({abridge(names, 2)}), so the model with its adapter "
            'off is no longer the one that the run started as. Add "auxiliary_models": {"reference": {}} to train.'
        )
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]

    def restore_flags() -> None:
        """peft freezes the adapter, which FSDP would remember, and then thaws all of it, whatever optim.freeze says."""
        for weight, requires_grad in flags:
            weight.requires_grad = requires_grad

    try:
        with model.disable_adapter():
            restore_flags()
            yield
    finally:
        restore_flags()
