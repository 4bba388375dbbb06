"""The public names, from their signatures and docstrings."""

import inspect
from collections.abc import Iterator
from typing import Any

import samerun

_OF_VALUES = {"task_to_trainer": "The dict from a task's name to its trainer class. `register_task` adds to it."}


def blocks() -> Iterator[str]:
    yield "# Python API"
    yield "Import all of these from `samerun`. For an introduction, read docs/guides/trainer.md."
    for name in ["Trainer", *(name for name in samerun.__all__ if name != "Trainer")]:
        value = getattr(samerun, name)
        yield f"## {name}"
        if name in _OF_VALUES:
            yield _OF_VALUES[name]
            continue
        if inspect.isfunction(value) or "__init__" in vars(value):
            yield _signature(name, value)
        yield _description(name, value)
        for member, definition in vars(value).items() if inspect.isclass(value) else ():
            if not member.startswith("_") and hasattr(definition, "__get__"):
                yield f"### {name}.{member}"
                if inspect.isfunction(definition):
                    yield _signature(member, definition)
                yield _description(f"{name}.{member}", definition)


def _signature(name: str, value: Any) -> str:
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"```python\n{name}{inspect.Signature(bare)}\n```"


def _description(name: str, value: Any) -> str:
    if not value.__doc__:
        raise ValueError(f"{name} is public, and needs a docstring.")
    return inspect.cleandoc(value.__doc__)
