"""Opening a checkpoint, ours or a hand-written launcher's, without running any code from it."""

import copy
import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from framework.checkpoint.frozen import quantization_state
from framework.checkpoint.mapped import loading_into, note_mapped
from framework.checkpoint.names import named_like
from framework.checkpoint.seal import check_seal
from framework.checkpoint.structure import reshape_buffers
from framework.checkpoint.wide_models import load_state_dict
from framework.errors import DamagedCheckpoint, UsageError, abridge
from framework.run_folder.checkpoints import iteration_in_name
from framework.shards import Sharding, is_sharded, laid_out_like
from framework.torch_compat import CAN_ALLOW_NUMPY, CAN_SHARD, TORCH_FOR_SHARDING, unwrapped

FORMAT = 4
_MAY_BE_SHARDED = (3, 4)


def read_file(path: Path, sharding: Sharding | None = None, with_optimizer: bool = True) -> Any:
    """Whatever `torch.save` wrote, on the CPU, and the shards that belong to it.

    With `sharding`, those are read as this rank's rows. Then, and without the optimizer, the other tensors stay in the
    file until they are used.
    """
    content = _unpickle(path, is_mapped=sharding is not None or not with_optimizer)
    if not isinstance(content, dict) or content.get("format") not in _MAY_BE_SHARDED or "shards" not in content:
        return content
    if not CAN_SHARD:
        raise UsageError(f"{path} is sharded, and opening it needs torch {TORCH_FOR_SHARDING} or newer. Upgrade torch.")
    from framework.checkpoint.shard_files import read_shards

    if not with_optimizer:
        del content["optimizer"]
    return read_shards(content, path.resolve(), sharding)


def _unpickle(path: Path, is_mapped: bool) -> Any:
    try:
        check_seal(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    if _is_torchscript(path):  # torch 2.3 would run it in spite of weights_only
        raise UsageError(
            f"{path} is a TorchScript program, and opening it could run code. If you trust the file, load it yourself "
            "and save its state dict."
        )
    try:
        is_mapped = is_mapped and _can_be_mapped(path)
        with _numpy_allowed():
            content = torch.load(str(path), map_location="cpu", weights_only=True, mmap=is_mapped)
        if is_mapped:
            note_mapped(content)
        return content
    except MemoryError:
        raise
    except Exception as error:  # rubbish can make an unpickler raise anything
        refused = re.search(r"Unsupported (?:global: GLOBAL|class) (\S+)", str(error))
        if not (refused and isinstance(error, pickle.UnpicklingError)):
            raise DamagedCheckpoint(f"{path} is damaged, or not a file from torch.save") from error
        upgrade = "" if CAN_ALLOW_NUMPY else " NumPy arrays in a checkpoint need torch 2.6 or newer."
        raise UsageError(
            f"{path} holds a {refused[1]}, and unpickling that could run code, so it stays closed.{upgrade} If you "
            "trust the file, load it yourself and save it again with only tensors, numbers, strings, lists and dicts."
        ) from None


def _is_torchscript(path: Path) -> bool:
    with suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        return any(name.lower().endswith("/constants.pkl") for name in archive.namelist())
    return False


def _can_be_mapped(path: Path) -> bool:
    """Not torch's older format, nor an archive that was packed again with compression, which would read as rubbish."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())


def read_checkpoint(path: Path, sharding: Sharding | None = None, with_optimizer: bool = True) -> dict[str, Any]:
    content = read_file(path, sharding, with_optimizer)
    if not isinstance(content, dict) or not isinstance(content.get("model"), Mapping):
        raise UsageError(f'{path} is not a checkpoint: it should be a dict with the weights under "model".')
    if content.get("format", 0) not in range(FORMAT + 1):
        raise UsageError(f"{path} has format {content['format']!r}, and this Samerun reads up to {FORMAT}. Upgrade it.")
    if not with_optimizer and sharding is None:  # the user's code keeps these for longer than the file may last
        content |= {key: copy.deepcopy(content[key]) for key in ("extra", "callbacks") if key in content}
    return content


def peek_at_checkpoint(path: Path) -> dict[str, Any]:
    """The content without reading its tensors, and so without checking them. Empty if the rest is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))  # checks its CRC
        if _is_torchscript(path):
            return {}
        return dict(torch.load(str(path), map_location="cpu", weights_only=True, mmap=True))
    except Exception:  # whoever loads it in full says what is wrong
        return {}


def iteration_of(checkpoint: Path) -> int:
    named = iteration_in_name(checkpoint.parent)
    return int(peek_at_checkpoint(checkpoint).get("num_iterations", 0)) if named is None else named


def _numpy_allowed() -> AbstractContextManager[Any]:
    """Hand-written launchers stored NumPy's generator state, and metrics as its scalars. Both are inert data."""
    if not CAN_ALLOW_NUMPY:
        return nullcontext()
    makers = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float64().__reduce__()[0]}
    allowed: list[Any] = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"}]
    # NumPy 2 renamed the module, and either may have written the file.
    allowed += [
        (maker, f"numpy.{core}.multiarray.{name}") for name, maker in makers.items() for core in ("core", "_core")
    ]
    already = torch.serialization.get_safe_globals()  # leaving the context removes what it was given
    return torch.serialization.safe_globals([entry for entry in allowed if entry not in already])


def load_weights(model: nn.Module, weights: Mapping[str, Any], path: Path, changed_buffers: Iterable[str] = ()) -> None:
    model = unwrapped(model)
    reshape_buffers(model, weights, changed_buffers)
    expected = model.state_dict()
    weights = named_like(weights, expected)
    if quantization := quantization_state(model, expected):
        weights = _without_quantization(weights, quantization, path)
        expected = {key: value for key, value in expected.items() if key not in quantization}
    if any(map(is_sharded, expected.values())):
        weights = copy.copy(weights)
        weights.update({key: laid_out_like(expected.get(key), value) for key, value in weights.items()})  # type: ignore[attr-defined]
    try:
        with loading_into(model, weights) as safe:
            load_state_dict(model, safe)
    except RuntimeError as error:
        raise UsageError(
            f"{path} is a checkpoint of another model: {describe_mismatch(expected, weights) or error}. "
            "Use the config and the --set values that it was trained with, or another checkpoint."
        ) from None


def _without_quantization(weights: Mapping[str, Any], own: Mapping[str, Any], path: Path) -> Mapping[str, Any]:
    """The model keeps its own, so the checkpoint's quantized weights mean the same only if that is the same."""
    if others := [key for key in own if key not in weights or not torch.equal(weights[key].cpu(), own[key].cpu())]:
        raise UsageError(
            f"{path} has weights that were quantized otherwise than this model's: {abridge(others, 3)}. Use the "
            "pretrained model and the quantization_config that it was trained with."
        )
    kept = copy.copy(weights)  # with its modules' versions
    for key in own:
        del kept[key]  # type: ignore[attr-defined]
    return kept


def describe_mismatch(expected: Mapping[str, Any], weights: Mapping[str, Any], limit: int = 4) -> str:
    def shape(value: Any) -> tuple[int, ...]:
        return tuple(getattr(value, "shape", ()))

    problems = {
        "it lacks": [key for key in expected if key not in weights],
        "the model has no": [key for key in weights if key not in expected],
        "shapes differ for": [
            f"{key} ({shape(weights[key])} there, {shape(value)} here)"
            for key, value in expected.items()
            if key in weights and shape(weights[key]) != shape(value)
        ],
    }
    return "; ".join(f"{problem} {abridge(keys, limit)}" for problem, keys in problems.items() if keys)
