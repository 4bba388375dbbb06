"""What kind of thing a value is, as far as state goes."""

import argparse
import datetime
import decimal
import enum
import fractions
import functools
import io
import random
import re
from collections import deque
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from framework.nested import GENERATORS
from framework.source.imported import is_users
from framework.state.objects.tables import is_table_class


class Kind(enum.Enum):
    """How the walk treats an object."""

    VALUE = enum.auto()  # it cannot change: a number, a text, a class
    ARRAY = enum.auto()  # a tensor, a NumPy array or a pandas table
    GENERATOR = enum.auto()
    CONTAINER = enum.auto()
    FUNCTION = enum.auto()  # which may hold more in its closure, its arguments or its `self`
    OBJECT = enum.auto()  # its attributes are all that it is: the user's own, a module, a dataset or a transform
    STATEFUL = enum.auto()  # it has a `state_dict`
    FOREIGN = enum.auto()  # a library's. Only its public attributes are looked at, and it cannot be built again.
    TOOL = enum.auto()  # a file, a lock, a logger, a timer or the like, which each launch has for itself


PLAIN = (type(None), bool, int, float, str)
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_VALUES = (
    *(*PLAIN, complex, bytes, range, slice, type, enum.Enum, PurePath, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.Size, fractions.Fraction, decimal.Decimal, datetime.date, datetime.timedelta),
)
_FUNCTIONS = (FunctionType, MethodType, BuiltinFunctionType, functools.partial)
# Packages whose objects are plain enough to be taken apart and put together again.
_TRANSPARENT = ("torchvision", "albumentations", "kornia", "monai", "timm", "audiomentations", "sklearn")
_TRANSPARENT_CLASSES = (nn.Module, SimpleNamespace, argparse.Namespace, torch.distributions.Distribution)
_TOOL_PACKAGES = {
    *("logging", "loguru", "structlog", "tqdm", "rich", "alive_progress", "progressbar", "matplotlib", "plotly"),
    *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "tensorboard", "tensorboardX", "visdom", "optuna"),
    *("_thread", "threading", "multiprocessing", "concurrent", "asyncio", "queue", "subprocess", "filelock", "weakref"),
    *("socket", "ssl", "http", "requests", "httpx", "botocore", "fsspec", "redis", "sqlite3", "sqlalchemy", "psutil"),
    *("tempfile", "csv", "_csv", "mmap", "zipfile", "tarfile", "shelve", "h5py", "lmdb", "contextlib", "re"),
    *("cProfile", "_lsprof", "functools", "cachetools", "diskcache", "tokenizers", "pytest", "_pytest"),
    "bitsandbytes",  # its layers keep their quantized weights once more, in an object for the kernel
}
_WITH_BOTH = ("framework.trainer", "framework.callbacks.callback")  # whose state_dict adds to their attributes
_TIMER = re.compile(r"(Timer|Stopwatch|StopWatch|Profiler|ProgressBar)$")
_TOOL_OF_LIBRARY = re.compile(
    r"(Writer|Logger|Cache|Lock|Handle|DataLoader|Tokenizer(Base)?|Event|Stream|Group|Mesh|OptimizedModule)$"
    r"|^(profile|autocast|ReferenceType)$"
)


def kind_of(value: Any) -> Kind:
    kind = kind_of_class(type(value))  # type: ignore[arg-type]
    return Kind.TOOL if kind is Kind.GENERATOR and _is_global(value) else kind


@functools.lru_cache(maxsize=4096)
def kind_of_class(kind: Any) -> Kind:
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    if issubclass(kind, _VALUES):
        return Kind.VALUE
    if issubclass(kind, torch.Tensor | np.ndarray) or is_table_class(kind):
        return Kind.ARRAY
    if issubclass(kind, GENERATORS):
        return Kind.TOOL if issubclass(kind, random.SystemRandom) else Kind.GENERATOR
    if issubclass(kind, _FUNCTIONS):
        return Kind.FUNCTION
    if any(base.__module__ in _WITH_BOTH for base in kind.__mro__):
        return Kind.OBJECT
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not issubclass(kind, nn.Module):
        return Kind.OBJECT if hasattr(kind, "__iter__") and issubclass(kind, Dataset) else Kind.STATEFUL  # a stream's
    if issubclass(kind, CONTAINERS):
        return Kind.CONTAINER
    if issubclass(kind, Dataset):
        return Kind.OBJECT
    if _is_tool(kind, packages):
        return Kind.TOOL
    is_transparent = issubclass(kind, _TRANSPARENT_CLASSES) or packages & {*_TRANSPARENT}
    return Kind.OBJECT if is_transparent or is_users(kind) or kind.__module__.startswith("framework.") else Kind.FOREIGN


def _is_tool(kind: type, packages: set[str]) -> bool:
    if issubclass(kind, io.IOBase | ModuleType) or _TIMER.search(kind.__name__):
        return True
    if issubclass(kind, nn.Module):
        return kind.__name__ == "OptimizedModule"
    if kind.__module__.startswith("framework."):
        return not kind.__module__.startswith(("framework.data.datasets", "framework.callbacks"))
    of_libraries = (base.__name__ for base in kind.__mro__ if not is_users(base))
    return bool(packages & _TOOL_PACKAGES) or any(map(_TOOL_OF_LIBRARY.search, of_libraries))


def _is_global(generator: Any) -> bool:
    """As after `from random import random`. Those are seeded anyway."""
    of_python, of_numpy = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
    return generator is of_python or generator is of_numpy or generator is torch.default_generator
