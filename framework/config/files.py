"""A config file: what its path says, and loading it."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from framework.config.inheritance import extend
from framework.errors import UsageError, nearest
from framework.registry import running_config, task_to_trainer
from framework.source.snapshot import read_source, source_exists

MODULE_NAME = "samerun_config"


@dataclass(frozen=True)
class ConfigFile:
    """`<project>/output/<task>/<group>/<config>/<config>.py`, or `studies/<study>/best/best.py` in such a folder."""

    path: Path

    @classmethod
    def find(cls, given: str | Path) -> "ConfigFile":
        # Not resolve(): output/ is often a link to a scratch disk, and the project is where the link lies.
        path = Path(os.path.normpath(Path(given).expanduser().absolute()))
        if not path.is_file():
            beside = [str(file) for file in (path if path.is_dir() else path.parent).glob("*.py")]
            hint = f"Did you mean {match}?" if (match := nearest(path, beside)) else "Check --config_file."
            raise UsageError(f"There is no config file {given}. {hint}")
        if cls(path).home.parts[-4:-3] != ("output",) or path.name != f"{path.parent.name}.py":
            raise UsageError(
                f"{given} is not of the form output/<task>/<group>/<name>/<name>.py. The path names the task and "
                f"the run's folder, so move the file to output/<task>/<group>/{path.stem}/{path.stem}.py."
            )
        return cls(path)

    @property
    def home(self) -> Path:
        """The folder that names it."""
        of_a_study = self.path.parts[-8::4] == ("output", "studies") and self.path.name == "best.py"
        return self.path.parents[3 if of_a_study else 0]

    @property
    def project(self) -> Path:
        return self.home.parents[3]

    @property
    def names(self) -> dict[str, str]:
        return dict(zip(("task", "group", "config"), self.home.parts[-3:], strict=True))

    def load(self) -> Mapping[str, Any]:
        """Run the file and return its `trainer_configs`, on top of the config that it extends."""
        return _load(self.path, extended_by=())


def loaded_project() -> Path | None:
    """That of the config file which this process has loaded, if it has."""
    file = getattr(sys.modules.get(MODULE_NAME), "__file__", None)
    return ConfigFile(Path(file)).project if file else None


def _load(path: Path, extended_by: tuple[Path, ...]) -> Mapping[str, Any]:
    name = MODULE_NAME + "_base" * len(extended_by)
    module = sys.modules[name] = ModuleType(name)  # listed there, for pickle and dataclasses
    module.__file__ = str(path)
    tasks_before = dict(task_to_trainer)
    with running_config(depth=len(extended_by)):
        # Not through the import system, whose cache misses an edit made within the same second.
        exec(compile(read_source(path), path, "exec"), vars(module))
    if not hasattr(module, "trainer_configs"):
        found = nearest("trainer_configs", vars(module))
        hint = f"Rename {found!r} to that." if found else "Add: trainer_configs = {...}"
        raise UsageError(f"{path} defines no trainer_configs. {hint}")
    if not isinstance(module.trainer_configs, Mapping):
        raise UsageError(f"trainer_configs in {path} is a {type(module.trainer_configs).__name__}. Make it a dict.")
    configs = dict(module.trainer_configs)
    if "extends" not in configs:
        return configs
    base = Path(os.path.normpath(path.parent / Path(str(configs.pop("extends"))).expanduser()))
    if not source_exists(base):
        raise UsageError(
            f'{path} extends {base}, which is not a file. Give "extends" a path from this config\'s folder.'
        )
    if base in (path, *extended_by):
        raise UsageError(f'{path} extends {base}, which leads back to it. Take "extends" out of one of them.')
    own_tasks = dict(task_to_trainer.items() - tasks_before.items())
    extended = extend(_load(base, (*extended_by, path)), configs)
    task_to_trainer.update(own_tasks)  # the base ran later, but must not have the last word
    return extended
