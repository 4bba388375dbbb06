"""The model entry `huggingface`, with or without LoRA, and tokenizers."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from framework.errors import UsageError, import_extra, suggest

# peft's name for the kind of model, by the end of its auto class's name. It tells peft which heads to train.
_PEFT_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
}
_OF_HUB = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
CLASSIFIERS = tuple(f"{unit}Classification" for unit in ("Sequence", "Token", "Image", "Audio"))


def load_model(model: str, auto_class: str | None = None, lora: Any = None, **options: Any) -> nn.Module:
    """By its name on the Hub, or from a folder. Without `auto_class`, it has the class that it was saved from."""
    auto_class = auto_class or _saved_class(model, options)
    network, report = _from_pretrained(auto_class, model, **options | {"output_loading_info": True})
    if hasattr(network.config, "use_cache"):
        network.config.use_cache = False
    has_lora = lora not in (None, False)
    if not (has_lora and options.keys() & {"dtype", "torch_dtype", "quantization_config"}):
        network = network.float()  # it may be stored in half precision, too coarse to train in
    return _with_lora(network, lora, report, options.get("revision")) if has_lora else network  # type: ignore[no-any-return]


def load_tokenizer(name: str, **options: Any) -> Any:
    return _from_pretrained("AutoTokenizer", name, **options)


def tokenizer_of_model(entry: Any) -> Any:
    """That of a `huggingface` entry, from the same revision. None for another entry."""
    return (name := model_name(entry)) and load_tokenizer(name, **hub_options(entry))


def hub_options(entry: Any) -> dict[str, Any]:
    """Those of its keys that say where its files are."""
    return {key: entry[key] for key in _OF_HUB if key in entry} if isinstance(entry, Mapping) else {}


def classifier_class(entry: Mapping[str, Any]) -> str:
    """The kind of classifier that the model is already, or else the first that it can be."""
    saved = _from_pretrained("AutoConfig", str(entry["model"]), **hub_options(entry))
    own = [kind for kind in CLASSIFIERS if "".join(saved.architectures or ()).endswith(f"For{kind}")]
    for name in (f"AutoModelFor{kind}" for kind in own or CLASSIFIERS):
        if type(saved) in getattr(sys.modules["transformers"], name)._model_mapping:
            return name
    raise UsageError(f"transformers has no classifier for {entry['model']}. Give model.auto_class, or another model.")


def model_name(entry: Any) -> str | None:
    """That of a `huggingface` entry."""
    is_ours = isinstance(entry, Mapping) and entry.get("name") == "huggingface" and entry.get("model")
    return str(entry["model"]) if is_ours else None


def base_of(model: nn.Module) -> Any:
    """The Hugging Face model within peft's wrapper."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]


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


def _saved_class(name: str, options: Mapping[str, Any]) -> str:
    saved = _from_pretrained("AutoConfig", name, **hub_options(options))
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


def _with_lora(network: nn.Module, lora: Any, report: Mapping[str, Any], revision: str | None) -> Any:
    peft = import_extra("peft", "peft", "model.lora")
    if not (lora is True or isinstance(lora, Mapping)):
        raise UsageError(f'model.lora should be True, or the arguments of LoraConfig like {{"r": 16}}, not {lora!r}.')
    options, known = {} if lora is True else dict(lora), inspect.signature(peft.LoraConfig).parameters
    for name in options.keys() - known:
        raise UsageError(f"model.lora.{name}: LoraConfig takes no such argument. {suggest(name, known)}")
    options.setdefault("task_type", next((task for kind, task in _PEFT_TASKS.items() if is_for(network, kind)), None))
    # What the pretrained files lack is random, so it must train, and be a part of the adapter.
    lacking = {*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}
    new = sorted({name.rpartition(".")[0] for name, _ in network.named_parameters() if name in lacking})
    options.setdefault("modules_to_save", new or None)
    if type(network).__module__.endswith("modeling_gpt2"):  # peft would find that out, with a warning
        options.setdefault("fan_in_fan_out", True)
    try:
        return peft.get_peft_model(network, peft.LoraConfig(**{"revision": revision} | options))
    except (ValueError, TypeError) as error:
        fix = 'Correct it. "target_modules": "all-linear" fits most models.'
        raise UsageError(f"model.lora: peft refuses this: {str(error).splitlines()[0].rstrip('.')}. {fix}") from None
