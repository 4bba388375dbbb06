"""What a value without quotes means in a study file: what its writer sees, where YAML 1.1 would read something else."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import yaml

from framework.errors import UsageError

_TAG = "tag:yaml.org,2002:"
# Without octal numbers, which make 8 of 010, without base 60, which makes 63 of 1:3, and without dates.
_TYPES = {
    "int": r"[-+]?(\d[\d_]*|0x[\da-fA-F]+|0o[0-7]+|0b[01]+)",
    "float": r"[-+]?((\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF|nan|NaN|NAN))",
    "bool": r"true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "null": r"~|null|Null|NULL|None|",
    "merge": r"<<",
}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([, '\u00a0\u202f]\d{3})+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_ZEROS_AFTER_COMMA = re.compile(r"[-+]?(0|[1-9]\d*)(,\d+)*,0\d.*")


class ValueLoader(yaml.SafeLoader):
    """A YAML loader that reads a value without quotes as its writer means it."""

    yaml_implicit_resolvers: dict[Any, Any] = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(f"({pattern})$", re.ASCII)) for kind, pattern in _TYPES.items()]
    }

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if _is_plain(node) and _may_be_one_number(node.value):
            raise _unclear_number(node, node.value, "If it is text, put it in quotes.")
        return node

    def compose_sequence_node(self, anchor: Any) -> yaml.SequenceNode:
        node = super().compose_sequence_node(anchor)
        if node.flow_style:
            _check_commas(node)
            _check_round_brackets(node)
        if any(item.tag == _TAG + "str" for item in node.value):
            for item in node.value:  # in [no, fp16] or [on, off, auto], these are words like the others
                if item.tag == _TAG + "bool" and item.value.lower() not in ("true", "false"):
                    item.tag = _TAG + "str"
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        for (_, before), (key, value) in pairwise(node.value):
            if _share_a_comma(before, key) and value.value == "":  # {min: 0,001} has the keys min and 001
                raise _unclear_number(key, f"{before.value},{key.value}")
        return node


def _integer(loader: ValueLoader, node: yaml.ScalarNode) -> int:
    text = node.value.replace("_", "")
    return int(text, 10 if text.lstrip("+-").isdecimal() else 0)


ValueLoader.add_constructor(_TAG + "int", _integer)
ValueLoader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)


def _check_commas(node: yaml.SequenceNode) -> None:
    """[64,128,256] has three numbers. But in [1,000] and in [1,500, 2,500], a comma may stand inside a number."""
    has_spaced_commas = any(
        first.end_mark.line == second.start_mark.line and second.start_mark.index > first.end_mark.index + 1
        for first, second in pairwise(node.value)
    )
    for text in _joined_by_commas(node.value):
        if _ZEROS_AFTER_COMMA.fullmatch(text) or (has_spaced_commas and _may_be_one_number(text)):
            raise _unclear_number(node, text, "If it is several, put a space after each comma.")


def _check_round_brackets(node: yaml.SequenceNode) -> None:
    """YAML has no tuples, so it would read [(1, 2)] as the texts "(1" and "2)"."""
    texts = [item.value for item in node.value if isinstance(item, yaml.ScalarNode) and _is_plain(item)]
    if any(text.count("(") != text.count(")") for text in texts):
        raise UsageError(
            f"line {node.start_mark.line + 1} has a comma between round brackets, at which YAML cuts the value in "
            "two. Write a tuple with square brackets, like [[64, 64], [128, 128]], and put a text in quotes."
        )


def _joined_by_commas(items: list[yaml.Node]) -> Iterator[str]:
    """Each run of numbers that have nothing but a comma between them, as it is written."""
    run: list[str] = []
    for first, second in pairwise(items):
        if _share_a_comma(first, second):
            run = [*(run or [first.value]), second.value]
        elif run:
            yield ",".join(run)
            run = []
    if run:
        yield ",".join(run)


def _share_a_comma(first: yaml.Node, second: yaml.Node) -> bool:
    are_numbers = first.tag == _TAG + "int" and second.tag in (_TAG + "int", _TAG + "float")
    return are_numbers and second.start_mark.index == first.end_mark.index + 1


def _is_plain(node: yaml.ScalarNode) -> bool:
    return node.style is None


def _may_be_one_number(text: str) -> bool:
    return bool(_THOUSANDS.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text))


def _unclear_number(node: yaml.Node, text: str, otherwise: str = "") -> UsageError:
    return UsageError(
        f"line {node.start_mark.line + 1} has {text}, which YAML does not read as one number. Write numbers with no "
        f"thousands separator, and decimals with a point, like 2500 or 0.5. {otherwise}".strip()
    )
