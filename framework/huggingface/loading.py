"""The model entry `huggingface`: pretrained, with or without LoRA, or new. And tokenizers."""

import copy
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.config.settings import changes_frozen_weights
from framework.errors import UsageError, import_extra, suggest
from framework.huggingface.architectures import new_config
from framework.huggingface.byte_tokenizer import BYTES, byte_tokenizer
from framework.huggingface.deferred import compute_deferred, deferred_draws, is_deferring
from framework.huggingface.deferred_files import deferred_in_transformers
from framework.huggingface.lora import new_layers, with_lora
from framework.huggingface.precision import autocast_experts

_OF_HUB = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
_OF_PRECISION = ("dtype", "torch_dtype", "quantization_config")


def load_model(model: str | None = None, auto_class: str | None = None, lora: Any = None, **options: Any) -> nn.Module:
    """By its name on the Hub, or from a folder. Without `auto_class`, it has the class that it was saved from.

    With `architecture` in place of `model`, it is new, and has random weights.
    """
    return _load(model, auto_class, lora, options, is_trained=True)


def load_frozen_model(
    model: str | None = None, auto_class: str | None = None, lora: Any = None, **options: Any
) -> nn.Module:
    """For an auxiliary model, whose weights may have any type, or be quantized."""
    return _load(model, auto_class, lora, options, is_trained=False)


def _load(
    model: str | None, auto_class: str | None, lora: Any, options: Mapping[str, Any], is_trained: bool
) -> nn.Module:
    has_lora, architecture = lora not in (None, False), options.get("architecture")
    if bool(model) == bool(architecture):
        raise UsageError(
            'A huggingface entry needs one of "model", for pretrained weights, and "architecture", for random ones. '
            f"This has {'both' if model else 'neither'}."
        )
    if not model and (has_lora or "quantization_config" in options):
        raise UsageError(
            f'{"lora" if has_lora else "quantization_config"} is for pretrained weights, and "architecture" gives '
            'random ones. Leave it out, or name a pretrained "model".'
        )
    if model:
        others = {key: value for key, value in options.items() if key not in ("architecture", "tokenizer")}
        network = _pretrained(model, auto_class, lora, others, is_trained)
    else:
        network = _new(str(architecture), auto_class, options, is_trained)
    autocast_experts(network)
    compute_deferred(network, with_parameters=not is_deferring())
    return network


def _new(architecture: str, auto_class: str | None, options: Mapping[str, Any], is_trained: bool) -> nn.Module:
    """Its weights are deferred even if they are needed at once, so that they are the same, sharded or not."""
    not_sizes = (*_OF_HUB, *_OF_PRECISION, "architecture", "tokenizer", "ignore_mismatched_sizes")
    sizes = {key: value for key, value in options.items() if key not in not_sizes}
    base, saved = _config_of_architecture(architecture, options), {}
    if not _is_model_type(architecture):
        saved, _ = type(base).get_config_dict(architecture, **hub_options(options))
    tokenizer = _named_tokenizer(options) if options.get("tokenizer") else None
    config = new_config(type(base), saved, sizes, tokenizer)
    config.name_or_path = base.name_or_path
    config.architectures = config.architectures or []  # an auto class that has a choice goes through them
    if not (is_trained or auto_class or base.architectures):  # a teacher's entry, as a language_model run had it
        auto_class = "AutoModelForCausalLM"
    kind = _class_named(auto_class or _saved_class(architecture, base), architecture)
    arguments = precision_options({} if is_trained else options)
    if hasattr(kind, "from_config") and "trust_remote_code" in options:
        arguments["trust_remote_code"] = options["trust_remote_code"]
    try:
        with deferred_draws():
            network = (getattr(kind, "from_config", None) or kind._from_config)(config, **arguments)
    except (ValueError, AssertionError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"model: {kind.__name__} cannot build this {config.model_type}. Correct its sizes or auto_class. {reason}"
        ) from None
    _switch_cache_off(network)
    return network  # type: ignore[no-any-return]


def _is_model_type(architecture: str) -> bool:
    return architecture in _transformers(architecture).CONFIG_MAPPING


def _config_of_architecture(architecture: str, options: Mapping[str, Any]) -> Any:
    """`architecture` is a model type like "llama", a name on the Hub, or a folder."""
    transformers = _transformers(architecture)
    if _is_model_type(architecture):
        return new_config(transformers.CONFIG_MAPPING[architecture], {}, {}, None)
    try:
        return _from_pretrained("AutoConfig", architecture, **hub_options(options))
    except UsageError as error:
        if "/" in architecture or Path(architecture).exists():
            raise
        raise UsageError(
            f"model.architecture: {architecture!r} is no model type of transformers, no folder, and no model that the "
            f"Hub gave. {suggest(architecture, transformers.CONFIG_MAPPING.keys())}"
        ) from error


def _switch_cache_off(network: Any) -> None:
    if hasattr(network.config, "use_cache"):
        network.config.use_cache = False


def _pretrained(
    model: str, auto_class: str | None, lora: Any, options: Mapping[str, Any], is_trained: bool
) -> nn.Module:
    auto_class = auto_class or _saved_class(model, _saved_config(model, options))
    has_lora = lora not in (None, False)
    trains_weights = is_trained and not has_lora
    precision = precision_options({} if trains_weights else options)
    others = {key: value for key, value in options.items() if key not in _OF_PRECISION}
    with deferred_in_transformers() if is_deferring() and _can_defer(model, lora, options) else nullcontext():
        network, report = _from_pretrained(auto_class, model, **others | precision | {"output_loading_info": True})
    _refuse_adapter(str(model), options, is_adapter=getattr(network, "_hf_peft_config_loaded", False))
    if has_lora and (sparing := _sparing_new_layers(network, report)):
        del network
        precision["quantization_config"] = sparing
        network, report = _from_pretrained(auto_class, model, **others | precision | {"output_loading_info": True})
    _switch_cache_off(network)
    if trains_weights and ("quantization_config" in options or getattr(network, "is_quantized", False)):
        raise UsageError('Quantized weights cannot be trained. Add "lora": True to the model, or do not quantize it.')
    keep_trainable_kernels(network)
    if has_lora:
        network = with_lora(network, lora, report, options.get("revision"))
    return network  # type: ignore[no-any-return]


def _can_defer(model: str, lora: Any, options: Mapping[str, Any]) -> bool:
    """Not if the weights are rewritten as they load, or pass through code that may reach for their memory."""
    if _is_before_5() or any(map(options.get, ("quantization_config", "device_map", "gguf_file", "trust_remote_code"))):
        return False
    if isinstance(lora, Mapping) and changes_frozen_weights(lora.get("init_lora_weights")):
        return False
    saved = _saved_config(model, options)
    return not any(
        getattr(config, "quantization_config", None) for config in (saved, saved.get_text_config(decoder=True))
    )


def _is_before_5() -> bool:
    transformers = import_extra("transformers", "transformers", "A Hugging Face model")
    return int(transformers.__version__.partition(".")[0]) < 5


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
    given = {key: entry[key] for key in _OF_PRECISION if key in entry} if isinstance(entry, Mapping) else {}
    dtype = given.pop("dtype", given.pop("torch_dtype", torch.float32))
    return given | {"torch_dtype" if _is_before_5() else "dtype": getattr(torch, str(dtype), dtype)}


def load_tokenizer(name: str, **options: Any) -> Any:
    """By its name on the Hub, or from a folder. "bytes" has a token for each byte, and needs no download."""
    if name == BYTES:
        return byte_tokenizer(**{key: value for key, value in options.items() if key not in _OF_HUB})
    return _from_pretrained("AutoTokenizer", name, **options)


def tokenizer_of_model(entry: Any, **options: Any) -> Any:
    """The one that a `huggingface` entry names, or else its model's, from the same revision. None if there is none."""
    if (name := model_name(entry)) is None:
        return None
    if entry.get("tokenizer"):
        return _named_tokenizer(entry, **options)
    if not entry.get("model") and _is_model_type(name):
        return None
    return load_tokenizer(name, **hub_options(entry), **options)


def _named_tokenizer(entry: Mapping[str, Any], **options: Any) -> Any:
    if not isinstance(name := entry["tokenizer"], str | Path):
        raise UsageError(f'model.tokenizer should be a name on the Hub, a folder or "{BYTES}", not {name!r}.')
    is_the_models = name in (entry.get("model"), entry.get("architecture"))
    of_hub = {k: v for k, v in hub_options(entry).items() if is_the_models or k not in ("revision", "subfolder")}
    return load_tokenizer(str(name), **of_hub, **options)


def hub_options(entry: Any) -> dict[str, Any]:
    """Those of its keys that say where its files are."""
    return {key: entry[key] for key in _OF_HUB if key in entry} if isinstance(entry, Mapping) else {}


def saved_config(entry: Mapping[str, Any]) -> Any:
    """That of the pretrained model or of the architecture, without what the entry changes."""
    if not entry.get("model"):
        return _config_of_architecture(str(entry["architecture"]), entry)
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
    """The model or the architecture of a `huggingface` entry."""
    is_ours = isinstance(entry, Mapping) and entry.get("name") == "huggingface"
    return str(name) if is_ours and (name := entry.get("model") or entry.get("architecture")) else None


def _saved_class(name: str, saved: Any) -> str:
    if not (saved.architectures and hasattr(sys.modules["transformers"], saved.architectures[0])):
        raise UsageError(f'{name} does not say what it is for. Give model.auto_class, like "AutoModelForCausalLM".')
    return str(saved.architectures[0])


def _transformers(name: str) -> Any:
    return import_extra("transformers", "transformers", f"The Hugging Face model {name}")


def _class_named(kind: str, name: str) -> Any:
    transformers = _transformers(name)
    if not hasattr(transformers, str(kind)):
        known = (name for name in dir(transformers) if name.startswith("AutoModel"))
        raise UsageError(f"model.auto_class: transformers has no {kind!r}. {suggest(kind, known)}")
    return getattr(transformers, kind)


def _from_pretrained(kind: str, name: str, **options: Any) -> Any:
    _transformers(name).logging.disable_progress_bar()  # every rank would draw one
    opener = _class_named(kind, name)
    try:
        return opener.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"The model {name!r} cannot be loaded. Check its name and the connection. {reason}") from None
