"""What kind of Hugging Face model a module is."""

from contextlib import suppress
from typing import Any

from torch import nn

from framework.torch_compat import unwrapped

CLASSIFIERS = tuple(f"{unit}Classification" for unit in ("Sequence", "Token", "Image", "Audio"))


def base_of(model: nn.Module) -> Any:
    """The Hugging Face model within peft's wrapper."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]


def text_config(model: nn.Module) -> Any:
    """The config of a Hugging Face model, or of its language model if it has several parts. None for another model."""
    network = base_of(unwrapped(model))
    config = getattr(network, "config", None) if hasattr(network, "save_pretrained") else None
    return getattr(config, "text_config", None) or config


def has_flash_attention(model: nn.Module) -> bool:
    return "flash" in str(getattr(text_config(model), "_attn_implementation", ""))


def vocabulary_size(model: nn.Module) -> int | None:
    """The number of tokens that a Hugging Face model has embeddings for, if it is a model of text alone."""
    network = base_of(unwrapped(model))
    if text_config(model) is None or text_config(model) is not network.config:
        return None
    with suppress(NotImplementedError, AttributeError):
        return len(network.get_input_embeddings().weight)
    return None


def is_for(model: nn.Module, *kinds: str) -> bool:
    """Whether it is what an auto class gives, such as that for "CausalLM". Older models' names do not tell."""
    import transformers

    network = base_of(model)
    names, config = [kind.__name__ for kind in type(network).__mro__], type(getattr(network, "config", None))
    for kind in kinds:
        classes = getattr(getattr(transformers, f"AutoModelFor{kind}", None), "_model_mapping", {})
        if any(name.endswith(f"For{kind}") for name in names) or (
            config in classes and getattr(classes[config], "__name__", None) in names
        ):
            return True
    return False
