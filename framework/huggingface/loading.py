"""The model entry `huggingface`, with or without LoRA, and tokenizers."""

import copy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.errors import UsageError, import_extra, suggest
from framework.huggingface.lora import new_layers, with_lora
from framework.huggingface.precision import autocast_experts

_OF_HUB = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
_OF_PRECISION = ("dtype", "torch_dtype", "quantization_config")


def load_model(model: str, auto_class: str | None = None, lora: Any = None, **options: Any) -> nn.Module:
    """By its name on the Hub, or from a folder. Without `auto_class`, it has the class that it was saved from."""
    return _load(model, auto_class, lora, options, is_trained=True)


def load_frozen_model(model: str, auto_class: str | None = None, lora: Any = None, **options: Any) -> nn.Module:
    """For an auxiliary model, whose weights may have any type, or be quantized."""
    return _load(model, auto_class, lora, options, is_trained=False)


def _load(model: str, auto_class: str | None, lora: Any, options: Mapping[str, Any], is_trained: bool) -> nn.Module:
    auto_class = auto_class or _saved_class(model, options)
    has_lora = lora not in (None, False)
    trains_weights = is_trained and not has_lora
    precision = precision_options({} if trains_weights else options)
    others = {key: value for key, value in options.items() if key not in _OF_PRECISION}
    network, report = _from_pretrained(auto_class, model, **others | precision | {"output_loading_info": True})
    _refuse_adapter(str(model), options, is_adapter=getattr(network, "_hf_peft_config_loaded", False))
    if has_lora and (sparing := _sparing_new_layers(network, report)):
        del network
        precision["quantization_config"] = sparing
        network, report = _from_pretrained(auto_class, model, **others | precision | {"output_loading_info": True})
    if hasattr(network.config, "use_cache"):
        network.config.use_cache = False
    if trains_weights and ("quantization_config" in options or getattr(network, "is_quantized", False)):
        raise UsageError('Quantized weights cannot be trained. Add "lora": True to the model, or do not quantize it.')
    keep_trainable_kernels(network)
    if has_lora:
        network = with_lora(network, lora, report, options.get("revision"))
    autocast_experts(network)
    return network  # type: ignore[no-any-return]


def _sparing_new_layers(network: Any, report: Mapping[str, Any]) -> Any:
    """A quantization config that leaves the new layers as they are, if this model's has not. They must train."""
    settings, new = getattr(network.config, "quantization_config", None), new_layers(network, report)
    layers = {name: module for name, module in network.named_modules() if isinstance(module, nn.Linear)}
    plain = [name for name, layer in layers.items() if type(layer) is nn.Linear]
    quantized = [name for name in new if name in layers and name not in plain]
    if not (quantized and hasattr(settings, "llm_int8_skip_modules")):
        return None
    sparing = copy.deepcopy(settings)
    sparing.llm_int8_skip_modules = plain + quantized  # type: ignore[union-attr]
    return sparing


def keep_trainable_kernels(network: nn.Module) -> None:
    """On some CPUs, an evaluation would make bitsandbytes repack its weights for a kernel with no backward pass."""
    for module in network.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def precision_options(entry: Any) -> dict[str, Any]:
    """The arguments of `from_pretrained` for the type and the quantization of the weights that a model entry asks for.

    The default is float32: a model may be stored in half precision, which is too coarse to train in.
    """
    transformers = import_extra("transformers", "transformers", "A Hugging Face model")
    given = {key: entry[key] for key in _OF_PRECISION if key in entry} if isinstance(entry, Mapping) else {}
    dtype = given.pop("dtype", given.pop("torch_dtype", torch.float32))
    is_old = int(transformers.__version__.partition(".")[0]) < 5
    return given | {"torch_dtype" if is_old else "dtype": getattr(torch, str(dtype), dtype)}


def load_tokenizer(name: str, **options: Any) -> Any:
    return _from_pretrained("AutoTokenizer", name, **options)


def tokenizer_of_model(entry: Any, **options: Any) -> Any:
    """That of a `huggingface` entry, from the same revision. None for another entry."""
    return (name := model_name(entry)) and load_tokenizer(name, **hub_options(entry), **options)


def hub_options(entry: Any) -> dict[str, Any]:
    """Those of its keys that say where its files are."""
    return {key: entry[key] for key in _OF_HUB if key in entry} if isinstance(entry, Mapping) else {}


def saved_config(entry: Mapping[str, Any]) -> Any:
    """That of the pretrained model, without what the entry changes."""
    return _saved_config(str(entry["model"]), entry)


def _saved_config(name: str, options: Mapping[str, Any]) -> Any:
    _refuse_adapter(name, options)
    return _from_pretrained("AutoConfig", name, **hub_options(options))


def _refuse_adapter(name: str, options: Mapping[str, Any], is_adapter: bool = False) -> None:
    """transformers would open it frozen on the model beneath it, and a new adapter would take its place."""
    folder = Path(name, options.get("subfolder", ""))
    if is_adapter or ((folder / "adapter_config.json").exists() and not (folder / "config.json").exists()):
        raise UsageError(
            f"model.model: {name} is an adapter, and not a whole model. To train on from it, name a model into which "
            "it is merged, as `samerun export --merge` writes one."
        )


def model_name(entry: Any) -> str | None:
    """That of a `huggingface` entry."""
    is_ours = isinstance(entry, Mapping) and entry.get("name") == "huggingface" and entry.get("model")
    return str(entry["model"]) if is_ours else None


def _saved_class(name: str, options: Mapping[str, Any]) -> str:
    saved = _saved_config(name, options)
    if not (saved.architectures and hasattr(sys.modules["transformers"], saved.architectures[0])):
        raise UsageError(f'{name} does not say what it is for. Give model.auto_class, like "AutoModelForCausalLM".')
    return str(saved.architectures[0])


def _from_pretrained(kind: str, name: str, **options: Any) -> Any:
    transformers = import_extra("transformers", "transformers", f"The Hugging Face model {name}")
    transformers.logging.disable_progress_bar()  # every rank would draw one
    if not hasattr(transformers, str(kind)):
        known = (name for name in dir(transformers) if name.startswith("AutoModel"))
        raise UsageError(f"model.auto_class: transformers has no {kind!r}. {suggest(kind, known)}")
    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"The model {name!r} cannot be loaded. Check its name and the connection. {reason}") from None
