"""Whether the user's code still does what a run's record of it did."""

import ast
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.config.secrets import MASK, could_have_been, masked_source
from framework.source.imported import digests
from framework.source.late_imports import source_root
from framework.source.record import sources_in_use
from framework.source.snapshot import read_source

_CONFIG = "trainer_configs"


def edited_code(recorded: Mapping[str, str], read_copy: Callable[[str], bytes | None]) -> list[str]:
    """Of the files with these digests, those that differ in more than comments, layout and a config's plain values."""
    in_use, edited = sources_in_use(), []
    for name, digest in recorded.items():
        source = in_use.get(name) or _not_yet_imported(name)
        if source is None or digests({name: source})[name] == digest:
            continue
        copy = read_copy(name)
        if copy is None or not _does_the_same(copy, source):
            edited.append(name)
    return edited


def copies_differ(earlier: bytes, later: bytes) -> bool:
    """For two runs' copies of one file: whether they differ in more than comments, layout and a config's values."""
    return earlier != later and not _does_the_same(earlier, later)


def _not_yet_imported(name: str) -> bytes | None:
    """Such as one that the trainer imports by name. If it is gone, the file that imported it has changed too."""
    places = [source_root() / name]
    if name.startswith("external/"):
        places += [Path(entry).absolute() / name.removeprefix("external/") for entry in sys.path]
    for place in places:
        with suppress(OSError):
            return read_source(place)
    return None


def _does_the_same(copy: bytes, source: bytes) -> bool:
    try:
        # The copy was stored with its secrets masked, perhaps by a release that masked other values.
        then, now = (behaviour(masked_source(text.decode())) for text in (copy, source))
        return _is_same_code(then, now)
    except (SyntaxError, ValueError):
        return False


def _is_same_code(then: Any, now: Any) -> bool:
    """For two parts of syntax trees. A masked literal of the earlier one may have been anything."""
    if isinstance(then, ast.Constant) and then.value == MASK:
        return isinstance(now, ast.Constant | ast.JoinedStr)
    if type(then) is not type(now):
        return False
    if isinstance(then, ast.AST):
        return all(_is_same_code(part, getattr(now, name)) for name, part in ast.iter_fields(then))
    if isinstance(then, list):
        return len(then) == len(now) and all(map(_is_same_code, then, now))
    return could_have_been(then, now) if isinstance(then, str) and MASK in then else bool(then == now)


def behaviour(source: str) -> list[ast.stmt]:
    """A config's plain values are left out, because they are compared as keys, of which some decide nothing."""
    statements = []
    for statement in ast.parse(source.removeprefix("\ufeff")).body:
        value = _assigned_to_config(statement)
        if value is None or _keep_only_code(value):
            statements.append(statement)
    return statements


def _assigned_to_config(statement: ast.stmt) -> ast.expr | None:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return None
    target, *others = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    while isinstance(target, ast.Subscript):
        target = target.value
    return statement.value if not others and isinstance(target, ast.Name) and target.id == _CONFIG else None


def _keep_only_code(node: ast.expr) -> bool:
    """Take the literals out of a dict, at any depth. Returns whether anything is left of it."""
    if isinstance(node, ast.Dict):
        entries = [(key, value) for key, value in zip(node.keys, node.values, strict=True) if _keep_only_code(value)]
        node.keys, node.values = [key for key, _ in entries], [value for _, value in entries]
        return bool(entries)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "dict":
        node.keywords = [keyword for keyword in node.keywords if _keep_only_code(keyword.value)]
        return bool(node.args or node.keywords)
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return True
    return False
