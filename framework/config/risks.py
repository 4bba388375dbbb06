"""Whether a config value could run code, or send a run's files to another place. Nothing is imported to find out."""

import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from framework.config.plain import without_stage
from framework.source.imported import is_users

# These are matched against a dotted key without its list positions.
_LETS_A_LIBRARY_RUN_CODE = re.compile(
    r"(^|\.)(trust_remote_code|custom_generate|use_kernels|kernel_config|allow_all_kernels|allow_pickle|megatron_config"
    r"|_target_)(\.|$)|^model\.(config_file|MODEL[._]WEIGHTS)$|^train\.compile\.options\..*(cxx|compiler|path|dir)$"
)
_PLACE_FOR_OUTPUT = re.compile(
    r"^checkpoint\.mirror$|^track\.(.*[._])?(entity|url|uri|host|proxy|dir)$"
    r"|(^|[._])(out|output|log|logging|save|cache|offload)_?(dir|folder|path|file)$"
)
_TASK_FILES = re.compile(r"train\.callbacks\.(include_path=.+|tasks=.*\.ya?ml)", re.IGNORECASE | re.DOTALL)
_CHOOSES_MODEL_FILES = re.compile(r"(^|\.)(model|tokenizer|revision|code_revision|subfolder)$")
# A text under such a key is a file, a column or a part of the model, even if it looks like a module's member. That
# does not hold in a section whose keys are chosen freely, and whose values are entries.
_IS_NEVER_BUILT = re.compile(
    r"(^|[._])(path|file|dir|folder|root|split|column|match|freeze|module|monitor|take|into)s?$"
)
_HAS_ENTRIES_BY_NAME = re.compile(r"(^|\.)(evaluate|predict|metrics|datasets|auxiliary_models)\.[^.]*$")
_OF_TORCH = re.compile(r"torch\.((nn|optim|optim\.lr_scheduler)\.[A-Z]\w*|nn\.functional\.[a-z]\w*|b?float\d*)")
_KINDS_OF_PART = ("torch.nn.", "torch.optim.", "torch.utils.data.", "framework.callbacks.")


def risk_of(
    key: str, value: Any, project: Path, configs: Mapping[str, Any], beside: Iterable[tuple[str, Any]]
) -> str | None:
    """What harm it could do to set `key` to `value` in `configs`, in words. `beside` are all values that are set."""
    written, changed = _plain_leaves(configs.items()), _plain_leaves(beside)
    runs_remote_code = any(on and name.endswith("trust_remote_code") for name, on in (written | changed).items())
    for name, leaf in _plain_leaves([(key, value)]).items():
        if name in written and written[name] == leaf:
            continue
        if risk := _risk_of_leaf(re.sub(r"\.\d+(?=\.|$)", "", without_stage(name)), leaf, project):
            return f"{name!r} {risk}"
        if isinstance(leaf, str) and runs_remote_code and _CHOOSES_MODEL_FILES.search(name):
            return f"{name!r} chooses files whose code trust_remote_code would run"
    return None


def _plain_leaves(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """The texts, numbers and switches in these values, by their dotted keys."""
    leaves: dict[str, Any] = {}
    for key, value in pairs:
        if isinstance(value, Mapping | list | tuple | set):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            dot = "." if re.fullmatch(r"train\.stages\.\d+", str(key)) else "_"  # in a stage, a dot leads a level down
            leaves |= _plain_leaves((f"{key}.{str(step).replace('.', dot)}", item) for step, item in items)
        elif isinstance(value, str | bytes | int | float | None):
            leaves[str(key)] = value
    return leaves


def _risk_of_leaf(key: str, value: Any, project: Path) -> str | None:
    is_hub_kernel = "_implementation" in key and "/" in str(value)
    if (
        is_hub_kernel
        or (value and _LETS_A_LIBRARY_RUN_CODE.search(key))
        or (key.endswith("weights_only") and not value)
    ):
        return "lets a library run code from files"
    if not isinstance(value, str):
        return None
    if _TASK_FILES.fullmatch(f"{key}={value}"):
        return "chooses task files of lm_eval, which name code to run"
    if _PLACE_FOR_OUTPUT.search(key):
        return "says where files are written or sent"
    may_be_built = _HAS_ENTRIES_BY_NAME.search(key) or not _IS_NEVER_BUILT.search(key)
    if may_be_built and not _OF_TORCH.fullmatch(value) and _names_code(value.split("."), project):
        return "names code to run"
    return None


def _names_code(parts: Sequence[str], project: Path) -> bool:
    """Whether the registry, given this dotted path, would import a module or find something to call."""
    if len(parts) < 2 or not all(parts):
        return False
    if parts[0] in sys.modules:
        return _leads_to_code(sys.modules[parts[0]], parts[1:])
    spec = importlib.machinery.PathFinder.find_spec(parts[0], [str(project)])
    if spec is None or spec.origin is None:  # an installed module wins over a folder with no __init__.py
        spec = importlib.util.find_spec(parts[0]) or spec
    if spec is None:
        return False
    # Python's own package `test` does nothing on import, and "test.csv" or "test.clean" is a common value.
    is_inert = spec.origin is None or (parts[0] == "test" and not Path(spec.origin).is_relative_to(project))
    return _has_submodule(spec.submodule_search_locations, parts[1]) if is_inert else True


def _leads_to_code(found: Any, parts: Sequence[str]) -> bool:
    for part in parts:
        member = inspect.getattr_static(found, part, None)
        if member is None:
            is_plain_module = type(found) is ModuleType and "__getattr__" not in vars(found)  # others load lazily
            return not is_plain_module or _has_submodule(vars(found).get("__path__"), part)
        found = member
    return (callable(found) or hasattr(found, "__get__")) and not _is_users_part(found)


def _has_submodule(folders: Iterable[str] | None, name: str) -> bool:
    suffixes = ("", *importlib.machinery.all_suffixes())
    paths = (f"{folder}/{name}{suffix}" for folder in folders or () for suffix in suffixes)
    return any(map(os.path.exists, paths))  # unlike Path.exists, this accepts a text of any length


def _is_users_part(found: Any) -> bool:
    """A model, dataset, optimizer or callback that the user's code has defined is there to be chosen by a config."""
    is_part = isinstance(found, type) and any(base.__module__.startswith(_KINDS_OF_PART) for base in found.__mro__)
    return is_part and is_users(found)
