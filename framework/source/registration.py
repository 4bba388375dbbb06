"""Where a name was registered, and so which of two registrations of one name counts."""

import logging
import math
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from framework.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Registration:
    target: Any
    file: str
    line: int
    module: str  # the one whose top level was running, also if that called a function which registers
    execution: CodeType  # that top level. A reload, or another cell of a notebook, has a new one.
    rank: tuple[float, bool]  # the lowest wins: a config, what it imports, the config that it extends, and so on

    @classmethod
    def of(cls, target: Any, caller: FrameType, config_depth: int | None) -> "Registration":
        """`config_depth` is that of the config which is being run, if one is."""
        top = caller
        while top.f_code.co_name != "<module>" and top.f_back is not None:
            top = top.f_back
        # A config is run without the import system, and so has no `__spec__`.
        rank = (math.inf, True) if config_depth is None else (config_depth, top.f_globals.get("__spec__") is not None)
        module = str(top.f_globals.get("__name__"))
        return cls(target, caller.f_code.co_filename, caller.f_lineno, module, top.f_code, rank)

    @property
    def is_by_config(self) -> bool:
        return math.isfinite(self.rank[0])

    @property
    def label(self) -> str:
        return str(getattr(self.target, "__qualname__", type(self.target).__qualname__))

    def takes_name_from(self, earlier: "Registration", name: str, decorator: str) -> bool:
        """Raises if nothing says which of the two is meant."""
        if self.rank != earlier.rank:
            return self.rank < earlier.rank
        if self.target is earlier.target or self._is_same_definition(earlier):
            return True
        if decorator == "register_task" and self.is_by_config and _is_subclass(self.target, earlier.target):
            return True  # a config changes a part of its task's trainer
        if self.module == earlier.module and self.execution is not earlier.execution:
            # A cell or a module was edited and run again. An error would leave no way on but a restart.
            logger.warning("The name %r now stands for %s, and no longer for %s.", name, self.label, earlier.label)
            return True
        raise UsageError(
            f"The name {name!r} is registered twice: for {earlier.label} in {earlier.file}, line {earlier.line}, and "
            f"for {self.label} in {self.file}, line {self.line}. Give one of them another name. If the second should "
            f"take the place of the first, write @{decorator}({name!r}, replace=True)."
        )

    def _is_same_definition(self, earlier: "Registration") -> bool:
        """As after a reload, in a function that is called again, or in a script that is also imported."""
        if self.label != earlier.label:
            return False
        if self.execution is earlier.execution:
            return (self.file, self.line) == (earlier.file, earlier.line)
        is_run_again = self.module == earlier.module or self.file == earlier.file
        # `samerun.launch` registers copies, whose own modules may be imported later.
        home = getattr(self.target, "__module__", None)
        return is_run_again or (home == self.module and home == getattr(earlier.target, "__module__", None))


def _is_subclass(one: Any, other: Any) -> bool:
    return isinstance(one, type) and isinstance(other, type) and issubclass(one, other)
