"""The texts that Python source assigns to a secret's name, where they do not stand right behind that name."""

import ast
import warnings
from collections.abc import Iterator
from itertools import accumulate

from framework.config.credentials import is_secret


def with_assigned_secrets_masked(source: str, mask: str) -> str:
    """As in `USER, PASSWORD = "me", "..."`, `TOKEN = getenv("X") or "..."`, and `pwd = "..." if live else "..."`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as of an invalid escape, which importing it has shown already
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return source
    data = source.encode()  # the tree counts its columns in bytes
    line_starts = [0, *accumulate(map(len, data.splitlines(keepends=True)))]
    spans = {
        (line_starts[text.lineno - 1] + text.col_offset, line_starts[text.end_lineno - 1] + text.end_col_offset)
        for node in ast.walk(tree)
        for name, value in _assignments(node)
        for text in _possible_texts(value)
        if value is not text or isinstance(getattr(node, "value", None), ast.Tuple)
        if text.end_lineno and text.end_col_offset and is_secret(name, text.value)
    }
    for start, end in sorted(spans, reverse=True):
        data = data[:start] + f'"{mask}"'.encode() + data[end:]
    return data.decode()


def _assignments(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield from _unpacked(target, node.value)
    elif isinstance(node, ast.keyword) and node.arg:
        yield node.arg, node.value
    elif isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield key.value, value


def _unpacked(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=False):
            yield from _unpacked(*pair)
    elif isinstance(target, ast.Name | ast.Attribute):
        yield target.id if isinstance(target, ast.Name) else target.attr, value


def _possible_texts(value: ast.expr) -> Iterator[ast.Constant]:
    """The literals that the expression may come to."""
    if isinstance(value, ast.Constant) and isinstance(value.value, str):
        yield value
    elif isinstance(value, ast.BoolOp | ast.IfExp):
        for choice in value.values if isinstance(value, ast.BoolOp) else (value.body, value.orelse):
            yield from _possible_texts(choice)
