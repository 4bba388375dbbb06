"""Strict JSON on disk, in a form that can be read at any moment and survives a kill."""

import json
import math
import mmap
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from framework.atomic_files import replacing
from framework.config.overrides import show_override
from framework.errors import UsageError

Row = dict[str, Any]


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def replace_text(path: Path, text: str, durable: bool = True, private: bool = False) -> None:
    """A `private` file is readable by its owner alone."""
    with replacing(path, durable=durable) as draft:
        if private:
            draft.unlink(missing_ok=True)  # one that was left behind would keep its permissions
            draft.touch(mode=0o600)
        draft.write_bytes(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Mapping[str, Any], durable: bool = True) -> None:
    """A record whose "overrides", its `--set` values, hold a secret is readable by its owner alone."""
    private = any(show_override(text) != text for text in content.get("overrides") or ())
    replace_text(path, json.dumps(strict(content), indent=2, allow_nan=False) + "\n", durable, private)


def overwrite_json(path: Path, content: Mapping[str, Any]) -> None:
    """For a disk with no room for a new file: in one write over the old text, and as short as JSON can be."""
    with path.open("r+b", buffering=0) as file:
        old, new = file.read(), json.dumps(strict(content), separators=(",", ":")).encode()
        if len(new) > len(old):  # white space first, so that the old text stays valid if the file cannot grow
            file.write(b" " * (len(new) - len(old)))
        if file.tell() >= len(new):
            os.pwrite(file.fileno(), new.ljust(len(old)), 0)


def read_json(path: Path) -> Row:
    """The file's object, or an empty one if there is no file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not a JSON object ({error}). Repair it, or move it away.") from None


def extend_last_row(path: Path, values: Mapping[str, Any]) -> None:
    """In one write over the old row, so that a kill leaves either."""
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start = data.rfind(b"\n", 0, len(data) - 1) + 1
            old = data[start:-1]
        file.seek(start)
        file.write(json.dumps(strict(json.loads(old) | dict(values))).encode().ljust(len(old)) + b"\n")


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(strict(row), allow_nan=False) + "\n")


def drop_last_rows(path: Path, is_stale: Callable[[Row], bool]) -> None:
    """Cut stale and torn rows off the end. The rows before them are not read, so a long run costs no more."""
    if not path.exists() or path.stat().st_size == 0:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            end = data.rfind(b"\n") + 1
            while end:
                start = data.rfind(b"\n", 0, end - 1) + 1
                try:
                    if not is_stale(json.loads(data[start:end])):
                        break
                except ValueError:
                    pass  # a power cut can leave rubbish at the end
                end = start
        file.truncate(end)
