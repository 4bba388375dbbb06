"""The functions and classes that a notebook has defined, which are in no file."""

import inspect
import sys
from contextlib import suppress
from types import FunctionType


def notebook_sources() -> dict[str, bytes]:
    """Each under `notebook/<its name>.py`. Python keeps no text of a class, so its methods stand for it."""
    main = sys.modules.get("__main__")
    if main is None or hasattr(main, "__file__"):
        return {}
    sources = {}
    for name, value in list(vars(main).items()):
        if not issubclass(type(value), type | FunctionType) or value.__module__ != "__main__" or value.__name__ != name:
            continue
        if isinstance(value, type):
            methods = [text for member in vars(value).values() if (text := _text_of(member))]
            bases = ", ".join(base.__name__ for base in value.__bases__)
            text = "\n".join([f"class {name}({bases}):", *methods]) if methods else ""
        else:
            text = _text_of(value)
        if text:
            sources[f"notebook/{name}.py"] = text.encode()
    return sources


def _text_of(member: object) -> str:
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, FunctionType | staticmethod | classmethod):
        with suppress(OSError, TypeError):  # a plain interpreter keeps no text at all
            return inspect.getsource(member)  # type: ignore[arg-type]
    return ""
