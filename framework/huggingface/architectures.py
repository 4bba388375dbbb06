"""The config of a new model: an architecture's, with the entry's sizes and the tokenizer's ids."""

import inspect
import itertools
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from framework.errors import UsageError, suggest

_OF_ANY = ("attn_implementation", "experts_implementation", "num_labels")
_OF_ROTARY = ("rope_theta", "rope_scaling", "partial_rotary_factor")
_OF_SAVED_WEIGHTS = ("quantization_config", "dtype", "torch_dtype", "_name_or_path", "transformers_version")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def new_config(kind: Any, saved: Mapping[str, Any], sizes: Mapping[str, Any], tokenizer: Any) -> Any:
    """`kind` is the config's class. `saved` has the keys of a config.json, if the entry names one.

    The config is made anew from all keys, so that those which follow from others, like the size of a head, do.
    """
    saved = {key: value for key, value in saved.items() if key not in _OF_SAVED_WEIGHTS}
    try:
        base = kind.from_dict(_merged(saved, {}))
        keys = _merged(saved, _checked(base, saved, sizes, "model"))
        if tokenizer is not None:
            has_part = hasattr(getattr(base, "text_config", None), "to_dict")
            given = sizes.get("text_config", {}) if has_part else sizes
            of_text = _of_tokenizer(base.text_config if has_part else base, tokenizer, given)
            keys = _merged(keys, {"text_config": of_text} if has_part else of_text)
        return kind.from_dict(keys)
    except UsageError:
        raise
    except Exception as error:  # its checks raise a kind of their own
        reason = " ".join(str(error).split())
        raise UsageError(f"model: {kind.__name__} refuses these values. Correct them. {reason}") from None


def _merged(keys: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, because a config takes keys out of the dicts that it is given."""
    merged = {key: _merged(value, {}) if isinstance(value, Mapping) else value for key, value in keys.items()}
    for key, value in changes.items():
        if isinstance(value, Mapping):
            is_part = key.endswith("_config") and isinstance(merged.get(key), Mapping)
            value = _merged(merged[key] if is_part else {}, value)
        merged[key] = value
    return merged


def _checked(config: Any, saved: Mapping[str, Any], sizes: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The sizes under the config's own names. It would take any key, and a misspelt one would change nothing."""
    known, checked = _known_keys(config), {}
    for key, value in sizes.items():
        if key not in known and not _is_looked_for(config, key):
            raise UsageError(f"{where}.{key}: {type(config).__name__} has no such key. {suggest(key, sorted(known))}")
        if isinstance(value, Mapping) and hasattr(part := getattr(config, key, None), "to_dict"):
            value = _checked(part, saved.get(key) or {}, value, f"{where}.{key}")
        checked[config.attribute_map.get(key, key)] = value
    # A saved config lists the kind of each layer. With another depth, their pattern is cut short or goes on.
    depth = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    for key, value in saved.items() if isinstance(checked.get(depth), int) else ():
        if "layer" in key and isinstance(value, list) and len(value) == saved.get(depth):
            checked.setdefault(key, list(itertools.islice(itertools.cycle(value), checked[depth])))
    return checked


def _known_keys(config: Any) -> set[str]:
    arguments = inspect.signature(type(config).__init__).parameters.keys() - {"self", "args", "kwargs"}
    rotary = _OF_ROTARY if hasattr(config, "rope_parameters") else ()
    known = {*arguments, *vars(config), *config.attribute_map, *_OF_ANY, *rotary}
    return {key for key in known if not key.startswith("_")}


def _is_looked_for(config: Any, key: str) -> bool:
    """Some keys are optional and not declared, as `head_dim` is in Qwen2. Only the model's code tells."""
    name = type(config).__module__
    asks = re.compile(rf"""(attr\(\s*(self\.)?config,|kwargs\.(pop|get)\()\s*["']{re.escape(str(key))}["']""")
    with suppress(ImportError, OSError, TypeError):
        if asks.search(inspect.getsource(sys.modules[name])):
            return True
        modeling = inspect.getsource(import_module(name.replace(".configuration_", ".modeling_")))
        return any("kwargs" not in found.group() for found in asks.finditer(modeling))
    return False


def _of_tokenizer(config: Any, tokenizer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    ids = {key: getattr(tokenizer, key) for key in _TOKEN_IDS}
    if ids["bos_token_id"] is None:  # as in GPT-2: a text begins where another has ended
        ids["bos_token_id"] = ids["eos_token_id"]
    if getattr(config, "is_encoder_decoder", False):
        ids["decoder_start_token_id"] = next((id for id in ids.values() if id is not None), None)
    elif ids["pad_token_id"] in (ids["eos_token_id"], ids["bos_token_id"]):
        ids["pad_token_id"] = None  # the embedding of padding stays zero, and this token must be learnt
    size = max(tokenizer.get_vocab().values()) + 1
    if given.get("vocab_size", size) < size:
        raise UsageError(
            f"model.vocab_size is {given['vocab_size']}, and the tokenizer has {size} tokens. Leave it out."
        )
    keys = {key: value for key, value in (ids | {"vocab_size": size}).items() if key not in given}
    return {config.attribute_map.get(key, key): value for key, value in keys.items()}
