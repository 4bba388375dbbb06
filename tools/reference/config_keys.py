"""The config's keys, from the source of the classes that check them. Some of those need a library to be imported."""

import ast
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from framework.config import settings

_TASKS = {
    "classification": "ClassificationSettings",
    "segmentation": "SegmentationSettings",
    "language_model": "LanguageModelSettings",
    "dpo": "DPOSettings",
    "grpo": "GRPOSettings",
    "distillation": "DistillationSettings",
    "contrastive": "ContrastiveSettings",
    "huggingface": "HuggingFaceSettings",
    "gan": "GANSettings",
    "graph": "GraphSettings",
}
_INTRODUCTION = (
    "Only a batch size and a length are required. docs/reference/configs.md explains entries, intervals, schedules and "
    "the key `extends`. A dash means that the key is not set by default."
)


def blocks(root: Path) -> Iterator[str | list[list[str]]]:
    files = [root / "framework/config/settings.py", *sorted(root.glob("framework/tasks/*.py"))]
    trees = [ast.parse(file.read_text(encoding="utf-8")) for file in files]
    classes = {node.name: node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)}
    yield from ("# Config keys", _INTRODUCTION)
    yield from _section("", "Settings", classes)
    yield (
        "The sections that follow belong to the built-in tasks. The tasks docs/reference/tasks.md#classification and "
        "docs/reference/tasks.md#regression also read the keys `criterion` and `metrics`."
    )
    for key, name in _TASKS.items():
        yield from _section(key, name, classes)


def _section(path: str, name: str, classes: dict[str, ast.ClassDef]) -> Iterator[str | list[list[str]]]:
    rows, inner = [["Key", "Default", "Meaning"]], {}
    for field, text in _fields(classes[name], classes):
        key = f"{path}.{ast.unparse(field.target)}".lstrip(".")
        kinds = [node.id for node in ast.walk(field.annotation) if isinstance(node, ast.Name) and node.id in classes]
        rows.append([f"`{key}`", _default(field.value), text])
        if kinds:
            inner[key] = kinds[0]
    yield from (f"## {path or 'The top level'}", rows)
    for key, kind in inner.items():
        yield from _section(key, kind, classes)


def _fields(node: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> Iterator[tuple[ast.AnnAssign, str]]:
    for base in filter(classes.__contains__, map(ast.unparse, node.bases)):
        yield from _fields(classes[base], classes)
    for field, following in itertools.pairwise([*node.body, None]):
        if isinstance(field, ast.AnnAssign):
            if not isinstance(following, ast.Expr):
                raise ValueError(f"{node.name}.{ast.unparse(field.target)} needs a docstring.")
            yield field, " ".join(ast.literal_eval(following.value).split())


def _default(node: ast.expr | None) -> str:
    if node is None:
        return "required"
    if isinstance(node, ast.Call):  # a Field, an interval, or a section with its own defaults
        given = [*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "default")]
        return _default(given[0]) if given else "see below"
    value = getattr(settings, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
    return "-" if value in (None, "", [], {}) else f"`{value if isinstance(value, bool) else json.dumps(value)}`"
