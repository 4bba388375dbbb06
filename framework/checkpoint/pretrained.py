"""Starting from other weights. Unlike a resume, this takes nothing else from the file."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from framework.checkpoint.foreign_objects import placeholders_in, read_with_placeholders
from framework.checkpoint.frozen import recover_frozen
from framework.checkpoint.mapped import loading_into
from framework.checkpoint.names import named_like, with_plain_names
from framework.checkpoint.reading import describe_mismatch, read_file
from framework.checkpoint.structure import reshape_buffers
from framework.config.settings import PretrainedSettings
from framework.errors import UsageError, abridge, suggest
from framework.huggingface.deferred import has_deferred, memory_of_weight
from framework.huggingface.deferred_files import is_safetensors, read_safetensors
from framework.nested import plain_name
from framework.run_folder.checkpoints import find_checkpoints
from framework.torch_compat import unwrapped


def load_pretrained(model: nn.Module, settings: PretrainedSettings) -> str:
    """Returns an account of what was loaded, and what was not."""
    path = find_checkpoints(settings.path, "pretrained.path")[-1]
    modules = {plain_name(name): module for name, module in unwrapped(model).named_modules()}
    if plain_name(settings.into) not in modules:
        raise UsageError(f"pretrained.into: the model has no {settings.into!r}. {suggest(settings.into, modules)}")
    target, prefix = modules[plain_name(settings.into)], f"{plain_name(settings.take)}." if settings.take else ""
    weights, ours = _read_weights(path, settings.key, has_deferred(target))
    weights, left_out = named_like(weights, with_plain_names(target.state_dict())), ours.get("frozen", {})
    if not any(key.startswith(prefix) for key in (*weights, *left_out)):
        there = abridge(dict.fromkeys(key.partition(".")[0] for key in weights), 8)
        raise UsageError(
            f"pretrained.take: {path} has no weights under {settings.take!r}. Its names start with: {there}. "
            'Choose one of those, or leave "take" out to use them all.'
        )
    weights = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    changed = [key.removeprefix(prefix) for key in ours.get("changed_buffers", ()) if key.startswith(prefix)]
    reshape_buffers(target, weights, changed)
    expected, left_out = with_plain_names(target.state_dict()), with_plain_names(left_out)
    frozen = {key.removeprefix(prefix): digest for key, digest in left_out.items() if key.startswith(prefix)}
    weights |= recover_frozen(target, frozen, path)  # with "strict" off too: they would silently stay random
    fitting = {key: value for key, value in weights.items() if key in expected and _same_shape(value, expected[key])}
    # safetensors stores tied weights once, and loading one of them loads the others.
    loaded = {memory_of_weight(expected[key]) for key in fitting if isinstance(expected[key], torch.Tensor)}
    needed = {
        k: v for k, v in expected.items() if k in weights or not (torch.is_tensor(v) and memory_of_weight(v) in loaded)
    }
    # Nor are counters missed, such as BatchNorm's num_batches_tracked, which older files lack.
    counters = {plain_name(name) for name, buffer in target.named_buffers() if buffer.ndim == 0} - weights.keys()
    needed = {key: value for key, value in needed.items() if key not in counters}
    mismatch = describe_mismatch(needed, weights, limit=8 if settings.strict else 200)
    if not fitting or (mismatch and settings.strict):
        fix = 'To load what fits, set "strict": False.' if fitting else 'To line the names up, set "take" or "into".'
        raise UsageError(f"The weights in {path} do not fit the model: {describe_mismatch(needed, weights, 8)}. {fix}")
    with loading_into(target, named_like(fitting, target.state_dict())) as safe:
        target.load_state_dict(safe, strict=False)
    return f"Starting from {len(fitting)} tensors of {path}." + (f" Not loaded: {mismatch}." if mismatch else "")


def _same_shape(first: Any, second: Any) -> bool:
    return getattr(first, "shape", None) == getattr(second, "shape", None)


def _read_weights(path: Path, key: str | None, is_deferred: bool) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """The state dict, and the whole checkpoint if it is one of ours."""
    if is_safetensors(path):
        return read_safetensors(path, is_deferred), {}
    content = _read_any_file(path)
    parts = (
        [name for name, part in content.items() if isinstance(part, Mapping)] if isinstance(content, Mapping) else []
    )
    if key is not None and key not in parts:
        raise UsageError(f"pretrained.key: {path} has no {key!r}. {suggest(key, parts)}")
    ours = content if "model" in parts and "format" in content else {}
    if key := key or next((name for name in ("model", "state_dict") if name in parts), None):
        content = content[key]
    if not isinstance(content, Mapping) or not any(map(torch.is_tensor, content.values())):
        raise UsageError(f"{path} holds no state dict. If it lies under a key, name that in pretrained.key: {parts}.")
    if missing := next(placeholders_in(content), None):
        raise UsageError(
            f"The state dict in {path} holds a {missing}, and unpickling that could run code. If you trust the file, "
            "load it yourself and save its state dict again with only tensors, numbers, strings, lists and dicts."
        )
    return content, ours


def _read_any_file(path: Path) -> Any:
    """Other trainers store Python objects beside the weights. Those are not needed, so they are not built."""
    try:
        return read_file(path, with_optimizer=False)
    except UsageError as refusal:
        if isinstance(refusal.__context__, pickle.UnpicklingError):
            with suppress(Exception):  # rubbish can make an unpickler raise anything, and the refusal then stands
                if isinstance(content := read_with_placeholders(path), dict):
                    return content
        raise
