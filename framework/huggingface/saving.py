"""A folder that `from_pretrained` opens, with the weights that the model has now."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.errors import UsageError, abridge, suggest
from framework.huggingface.loading import base_of
from framework.nested import plain_name


def find_network(model: nn.Module, path: str | None) -> Any:
    """The Hugging Face model that `model` is or holds. Without its `path`, no weight may lie outside it."""
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_inside = any(outer == "" or name.startswith(f"{outer}.") for outer in found)
        if hasattr(type(module), "save_pretrained") and not is_inside:
            found[name] = module
    found = {plain_name(name): module for name, module in found.items()}
    if not found:
        raise UsageError(f"The run's {type(model).__name__} holds no Hugging Face model. Use --format safetensors.")
    if path is not None and path not in found:
        raise UsageError(f"--module {path!r} is no Hugging Face model. {suggest(path, filter(None, found))}")
    network = found[path or next(iter(found))]
    inside = set(network.parameters())
    if path is None and (outside := [name for name, p in model.named_parameters() if p not in inside]):
        raise UsageError(
            f"The model has weights beside its Hugging Face model, which the folder could not hold: "
            f"{abridge(outside, 3)}. To leave them out, give --module {' or '.join(found)}. To keep all, use "
            "--format safetensors."
        )
    return network


def save_network(network: Any, folder: Path, merge: bool, of_hub: Mapping[str, Any]) -> bool:
    """Returns whether the folder has an adapter alone. `of_hub` says where the pretrained model's files are."""
    is_adapter = base_of(network) is not network
    if merge and not is_adapter:
        raise UsageError("--merge is for a model with an adapter, and this has none. Leave it out.")
    network = network.merge_and_unload() if merge else network
    for settings in (base_of(network).config, getattr(base_of(network), "generation_config", None)):
        if getattr(settings, "use_cache", None) is False:  # it was turned off for training
            settings.use_cache = True  # type: ignore[union-attr]
    network.save_pretrained(folder)
    if is_adapter and not merge:
        _check_adapter_is_enough(network, folder, of_hub)
    return is_adapter and not merge


def _check_adapter_is_enough(network: Any, folder: Path, of_hub: Mapping[str, Any]) -> None:
    """By opening it as its user will. The run may have changed the model beneath it, or started from another."""
    import peft

    base, name = base_of(network), network.active_peft_config.base_model_name_or_path
    try:
        fresh = type(base).from_pretrained(name, config=base.config, ignore_mismatched_sizes=True, **of_hub)
        opened = peft.PeftModel.from_pretrained(fresh, folder).state_dict()
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise UsageError(
            f"The adapter does not open on {name!r}, the model beneath it ({cause}). Use --merge."
        ) from None
    # peft keeps, unused, the first weights of each module that the adapter replaces.
    used = {key: value for key, value in network.state_dict().items() if ".original_module." not in key}
    if others := [key for key, value in used.items() if key not in opened or not _is_same(opened[key], value)]:
        raise UsageError(
            f"The adapter alone would give another model, because these weights are not those of {name}: "
            f"{abridge(others, 3)}. Use --merge."
        )


def _is_same(opened: torch.Tensor, own: torch.Tensor) -> bool:
    return torch.equal(opened.to(own.dtype), own.cpu())


def save_preprocessors(given: Iterable[Any], network: Any, folder: Path, of_hub: Mapping[str, Any]) -> bool:
    """Those `given`, or else the ones that came with the pretrained model. Returns whether there was any."""
    import transformers

    found = [item for item in given if hasattr(item, "save_pretrained")]
    if not found and (name := base_of(network).name_or_path):
        with suppress(OSError, ValueError, ImportError):
            is_of_text = base_of(network).main_input_name == "input_ids"
            kind = transformers.AutoTokenizer if is_of_text else transformers.AutoProcessor
            found = [kind.from_pretrained(name, **of_hub)]
    for item in found:
        item.save_pretrained(folder)
    return bool(found)
