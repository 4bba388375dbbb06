"""A folder that `from_pretrained` opens, with the weights that the model has now."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.config.settings import changes_frozen_weights
from framework.errors import UsageError, abridge, suggest
from framework.huggingface.comparing import differing_weights, example_outputs, output_error
from framework.huggingface.kinds import base_of, text_config
from framework.huggingface.loading import hub_options, keep_trainable_kernels, precision_options
from framework.huggingface.precision import to_float32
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


def save_model(network: Any, folder: Path, merge: bool, entry: Any) -> None:
    """`entry` is the config's model. The folder is opened again, and refused if that gives another model."""
    if merge and base_of(network) is network:
        raise UsageError("--merge is for a model with an adapter, and this has none. Leave it out.")
    if merge:  # in a coarser type, the adapter's small changes would be rounded away
        network = _dequantized(network) if getattr(base_of(network), "is_quantized", False) else network
        to_float32(network)
    expected = example_outputs(network)
    network = _merged(network) if merge else network
    _switch_cache_on(network)
    network.save_pretrained(folder)
    fix = "Export its adapter without --merge, or use --format safetensors." if merge else "Use --format safetensors."
    options = hub_options(entry).keys() & {"trust_remote_code"}
    try:
        opened = type(network).from_pretrained(
            folder, **precision_options({"dtype": network.dtype}), **{key: entry[key] for key in options}
        )
    except Exception as error:  # a class of the user's may raise anything
        raise UsageError(f"The exported folder would not open ({_first_line(error)}). {fix}") from None
    if others := differing_weights(network, opened, lambda key: False):
        raise UsageError(f"The exported folder would open with other weights for {abridge(others, 3)}. {fix}")
    _check_outputs(expected, opened, "The exported folder", fix)


def save_adapter(network: Any, folder: Path, entry: Any, first_adapter: Path | None) -> None:
    """It is checked by opening it as its user will. The run may have changed the model beneath it."""
    import peft

    base, name = base_of(network), network.active_peft_config.base_model_name_or_path
    expected, own_keys = example_outputs(network), set(network.state_dict())
    _switch_cache_on(base)
    config = copy.deepcopy(base.config)
    options = hub_options(entry) | precision_options(entry)
    if "quantization_config" in options:  # in the config, it would say that the files are quantized already
        vars(config).pop("quantization_config", None)
    converted = {"path_initial_model_for_weight_conversion": str(first_adapter)} if first_adapter else {}
    try:
        network.save_pretrained(folder, **converted)
        fresh = type(base).from_pretrained(name, config=config, ignore_mismatched_sizes=True, **options)
        keep_trainable_kernels(fresh)
        opened = peft.PeftModel.from_pretrained(fresh, folder)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise UsageError(
            f"The adapter does not open on {name!r}, the model beneath it ({_first_line(error)}). Use --merge."
        ) from None

    def is_ignored(key: str) -> bool:
        # peft keeps, unused, the first weights of each module that the adapter replaces.
        is_converted = bool(first_adapter) and (".lora_" in key or ".base_layer." in key)
        return ".original_module." in key or is_converted or key not in own_keys

    if others := differing_weights(network, opened, is_ignored):
        raise UsageError(
            f"The adapter alone would give another model, because these weights are not those of {name}: "
            f"{abridge(others, 3)}. Use --merge."
        )
    _check_outputs(expected, opened, "The adapter alone", "Use --merge.")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _check_outputs(expected: list[torch.Tensor] | None, opened: Any, what: str, fix: str) -> None:
    is_coarse = any(parameter.element_size() < 4 for parameter in opened.parameters())
    if expected and (error := output_error(expected, example_outputs(opened))) > (0.05 if is_coarse else 1e-3):
        raise UsageError(f"{what} would give another model: its outputs differ from the run's by {error:.1%}. {fix}")


def _switch_cache_on(network: Any) -> None:
    """It was turned off for training."""
    for settings in (network.config, getattr(network, "generation_config", None)):
        if settings is not None and getattr(settings, "use_cache", None) is False:
            settings.use_cache = True


def _dequantized(network: Any) -> Any:
    """The same adapter, on ordinary layers that have the very values of the quantized ones."""
    import peft

    config = copy.deepcopy(network.active_peft_config)
    config.init_lora_weights = True
    adapter = {key: value for key, value in network.state_dict().items() if ".lora_" in key}
    try:
        network = peft.get_peft_model(network.unload().dequantize(), config)
    except NotImplementedError:
        raise UsageError("transformers cannot undo this kind of quantization. Leave out --merge.") from None
    network.load_state_dict(adapter, strict=False)
    return network


def _merged(network: Any) -> Any:
    """A layer that shares its weight gets a copy first, or its adapter would change the other layer too."""
    uses = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    for name, module in network.named_modules():
        if name.endswith(".base_layer") and uses[getattr(module, "weight", None)] > 1:
            module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    merged = network.merge_and_unload()
    head = getattr(merged.get_output_embeddings(), "weight", None)
    if head is not None and not torch.equal(head, merged.get_input_embeddings().weight):
        for config in (merged.config, text_config(merged)):
            config.tie_word_embeddings = False
    return merged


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
