"""Making a model with a LoRA adapter fit to be exported, merged or as an adapter alone."""

import copy
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.config.settings import changes_frozen_weights
from framework.errors import UsageError
from framework.huggingface.kinds import base_of, text_config

_WRAPPER = re.compile(r"\.modules_to_save\.default|\.base_layer")


def keep_first_adapter(network: Any, folder: Path) -> Path | None:
    """Call this before the trained weights are loaded. It saves the adapter if that was cut out of the frozen weights.

    The difference between the trained adapter and this one is an ordinary adapter for the pretrained model.
    """
    if base_of(network) is network:
        return None
    config = network.active_peft_config
    if not changes_frozen_weights(method := getattr(config, "init_lora_weights", None)):
        return None
    config.init_lora_weights = True  # or loading it would cut the frozen weights once more
    network.save_pretrained(folder)
    config.init_lora_weights = method
    return folder


def with_all_that_trains(network: Any) -> Any:
    """The same model, with each layer that trains in full listed once in `modules_to_save`.

    peft saves no other layer, and fails on one that is listed within another.
    """
    config = copy.deepcopy(network.active_peft_config)
    listed, base = list(config.modules_to_save or ()), base_of(network)
    unsaved = {
        name.rpartition(".")[0].removesuffix(".base_layer")
        for name, parameter in base.named_parameters()
        if parameter.requires_grad
        and not is_saved_by_peft(name)
        and not (config.bias != "none" and name.endswith(".bias"))
    }
    unsaved.discard("")
    outermost = [name for name in listed if not any(name.startswith(f"{other}.") for other in listed)]
    if not unsaved and outermost == listed:
        return network
    for name in filter(lambda name: _has_lora(base, name), unsaved):
        base.get_submodule(name).merge()
    config.modules_to_save = [*outermost, *sorted(unsaved)]
    return _wrapped_again(network, config, lambda unwrapped: unwrapped)


def _has_lora(base: nn.Module, name: str) -> bool:
    return hasattr(base.get_submodule(name), "lora_A")


def dequantized(network: Any) -> Any:
    """The same adapter, on ordinary layers that have the very values of the quantized ones."""
    try:
        return _wrapped_again(network, copy.deepcopy(network.active_peft_config), lambda base: base.dequantize())
    except NotImplementedError:
        raise UsageError("transformers cannot undo this kind of quantization. Leave out --merge.") from None


def _wrapped_again(network: Any, config: Any, change: Callable[[Any], Any]) -> Any:
    """With another config, around what `change` makes of the bare model, and with the values of all that trains."""
    import peft

    config.init_lora_weights = True
    trained = {name: parameter.detach().clone() for name, parameter in _trained(network).items()}
    network = peft.get_peft_model(change(network.unload()), config)
    for name, parameter in _trained(network).items():
        if name in trained:
            parameter.data = trained[name]
    return network


def _trained(network: nn.Module) -> dict[str, nn.Parameter]:
    """By names without the wrappers that peft puts around a layer."""
    named = network.named_parameters(remove_duplicate=False)
    return {
        _WRAPPER.sub("", name): parameter
        for name, parameter in named
        if ".original_module." not in name and (parameter.requires_grad or is_saved_by_peft(name))
    }


def is_saved_by_peft(name: str) -> bool:
    return any(part in f".{name}" for part in (".lora_", ".modules_to_save.", ".trainable_tokens_"))


def merged(network: Any) -> Any:
    """A layer that shares its weight gets a copy first, or its adapter would change the other layer too."""
    uses = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    for name, module in network.named_modules():
        if name.endswith(".base_layer") and uses[getattr(module, "weight", None)] > 1:
            module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    whole = network.merge_and_unload()
    head = getattr(whole.get_output_embeddings(), "weight", None)
    if head is not None and not torch.equal(head, whole.get_input_embeddings().weight):
        for config in (whole.config, text_config(whole)):
            config.tie_word_embeddings = False
    return whole
