"""A folder that `from_pretrained` opens, with the weights that the model has now."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.errors import UsageError, abridge, suggest
from framework.huggingface.adapters import dequantized, merged, with_all_that_trains
from framework.huggingface.comparing import differing_weights, example_outputs, output_error
from framework.huggingface.kinds import base_of, vocabulary_size
from framework.huggingface.loading import hub_options, keep_trainable_kernels, precision_options
from framework.huggingface.precision import to_float32
from framework.nested import plain_name

_OF_HEAD = ("id2label", "label2id", "problem_type", "pad_token_id")
_OF_ANOTHER_PRECISION = 0.25  # a tolerance: the rounding of a deep model in 8 or 16 bits adds up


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


def save_model(network: Any, folder: Path, merge: bool, entry: Any) -> None:
    """`entry` is the config's model. The folder is opened again, and refused if that gives another model."""
    if merge and base_of(network) is network:
        raise UsageError("--merge is for a model with an adapter, and this has none. Leave it out.")
    as_trained, is_coarse = example_outputs(network), _is_coarse(network)
    if merge:  # in a coarser type, the adapter's small changes would be rounded away
        network = dequantized(network) if getattr(base_of(network), "is_quantized", False) else network
        to_float32(network)
    expected = example_outputs(network) if merge and is_coarse else as_trained
    network = merged(network) if merge else network
    _switch_cache_on(network)
    fix = "Export its adapter without --merge, or use --format safetensors." if merge else "Use --format safetensors."
    options = {key: value for key, value in hub_options(entry).items() if key == "trust_remote_code"}
    try:
        network.save_pretrained(folder)
        opened = type(network).from_pretrained(folder, **precision_options({"dtype": network.dtype}), **options)
    except OSError:
        raise
    except Exception as error:  # a class of the user's may raise anything
        raise UsageError(
            f"transformers cannot save this model and open it again ({_first_line(error)}). {fix}"
        ) from None
    if others := differing_weights(network, opened, lambda key: False):
        raise UsageError(f"The exported folder would open with other weights for {abridge(others, 3)}. {fix}")
    _check_outputs(expected, opened, _tolerance(opened), "The exported folder", fix)
    if expected is not as_trained:
        _check_outputs(as_trained, opened, _OF_ANOTHER_PRECISION, "The exported folder", fix)


def save_adapter(network: Any, folder: Path, entry: Any, first_adapter: Path | None) -> None:
    """It is checked by opening it as its user will. The run may have changed the model beneath it."""
    import peft

    name, expected = network.active_peft_config.base_model_name_or_path, example_outputs(network)
    network = with_all_that_trains(network)
    base = base_of(network)
    # Only what its user must pass anyway. Any other change that the run made to the model's config is lost.
    options = {key: getattr(base.config, key) for key in _OF_HEAD if hasattr(base.config, key)}
    frozen = (p.dtype for p in base.parameters() if p.is_floating_point() and not p.requires_grad)
    options |= hub_options(entry) | precision_options({"dtype": next(frozen, torch.float32)})
    if getattr(base, "is_quantized", False):
        options["quantization_config"] = base.config.quantization_config
    converted = {"path_initial_model_for_weight_conversion": str(first_adapter)} if first_adapter else {}
    try:
        network.save_pretrained(folder, **converted)
        fresh = type(base).from_pretrained(name, ignore_mismatched_sizes=True, **options)
        if (size := vocabulary_size(base)) != vocabulary_size(fresh):  # as peft does for a larger tokenizer
            fresh.resize_token_embeddings(size)
        keep_trainable_kernels(fresh)
        opened = peft.PeftModel.from_pretrained(fresh, folder)
    except (OSError, ValueError, TypeError, RuntimeError, KeyError) as error:
        raise UsageError(
            f"The adapter does not open on {name!r}, the model beneath it ({_first_line(error)}). Use --merge."
        ) from None

    def is_ignored(key: str) -> bool:
        # peft keeps, unused, the first weights of each module that the adapter replaces.
        is_converted = bool(first_adapter) and (".lora_" in key or ".base_layer." in key)
        return ".original_module." in key or is_converted

    if others := differing_weights(network, opened, is_ignored):
        raise UsageError(
            f"The adapter alone would give another model, because these weights are not those of {name}: "
            f"{abridge(others, 3)}. Use --merge."
        )
    _check_outputs(expected, opened, _tolerance(opened), "The adapter alone", "Use --merge.")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _is_coarse(network: nn.Module) -> bool:
    return any(parameter.element_size() < 4 for parameter in network.parameters())


def _tolerance(opened: nn.Module) -> float:
    return 0.05 if _is_coarse(opened) else 1e-3


def _check_outputs(expected: list[torch.Tensor] | None, opened: Any, tolerance: float, what: str, fix: str) -> None:
    if expected and (error := output_error(expected, example_outputs(opened))) > tolerance:
        raise UsageError(f"{what} would give another model: its outputs differ from the run's by {error:.1%}. {fix}")


def _switch_cache_on(network: Any) -> None:
    """It was turned off for training."""
    for settings in (network.config, getattr(network, "generation_config", None)):
        if settings is not None and getattr(settings, "use_cache", None) is False:
            settings.use_cache = True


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


def auto_tokenizer_differs(given: Iterable[Any], folder: Path) -> bool:
    """For some architectures, such as Qwen2, AutoTokenizer puts that family's rules in place of the saved ones."""
    import transformers

    text = "It's 2048:\tcafe\u0301  au lait\n\n"
    for tokenizer in (item for item in given if type(item) is transformers.PreTrainedTokenizerFast):
        with suppress(OSError, ValueError):
            opened = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return bool(opened(text).input_ids != tokenizer(text).input_ids)
    return False
