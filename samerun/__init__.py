"""Samerun: one config is one run, however often it stops and on however many GPUs.

This package holds the public names. The code is in `framework`, and each name here is the same object as there.
"""

from typing import TYPE_CHECKING, Any

import framework

if TYPE_CHECKING:
    from framework import *  # noqa: F403

__version__ = framework.__version__
__all__ = framework.__all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(framework, name)


def __dir__() -> list[str]:
    return list(__all__)
