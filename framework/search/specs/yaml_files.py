"""Reading the YAML of a study file, and naming the cause when that fails."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from framework.errors import UsageError, nearest
from framework.search.specs.yaml_values import ValueLoader

_LARGEST_FILE = 2**20  # bytes
_MOST_VALUES = 100_000  # once its aliases are written out
_NO_BREAK_SPACE = "\u00a0"
_RETYPE_SPACES = "Text that is copied from a web page often has no-break spaces. Replace them with ordinary ones."


class _Loader(ValueLoader):
    """Also refuses what is valid YAML but likely a slip, such as a no-break space."""

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.style is None and _NO_BREAK_SPACE in (node.value[:1], node.value[-1:]):
            raise UsageError(f"line {node.start_mark.line + 1} has a no-break space. {_RETYPE_SPACES}")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise UsageError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}. Keep one of them.")
            seen.add(str(key.value))
        return node


def read_yaml(path: Path) -> dict[Any, Any]:
    """Its errors are worded to follow the file's name."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise UsageError("it is larger than 1 MiB, the limit. Give long lists of numbers as min and max.")
        content = yaml.load(data, _Loader)
        _check_values(content)
    except OSError as error:
        match = nearest(path, map(str, path.parent.glob("*.y*ml")))
        raise UsageError(f"{error.strerror}. {f'Did you mean {match}?' if match else 'Check --study_file.'}") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"at byte {error.position} it is not text ({error.reason}). Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else "it"
        raise UsageError(f"{line} is not YAML: {error.problem}. {_fix_for(error)}") from None
    except RecursionError:
        raise UsageError("it is nested too deeply, or holds itself. Write its values out.") from None
    except ValueError as error:
        raise UsageError(f"a value cannot be read: {error}. Put it in quotes if it is text.") from None
    if not isinstance(content, dict):
        raise UsageError("it has no keys. Start it with lines like 'metric:' and 'parameters:'.")
    return content


def _fix_for(error: yaml.MarkedYAMLError) -> str:
    text = (error.problem_mark and error.problem_mark.buffer) or ""
    if r"'\t'" in str(error.problem):
        return "Indent with spaces."
    if "```" in text:
        return "Take out the lines with ```, which mark code in a chat or a README."
    return _RETYPE_SPACES if _NO_BREAK_SPACE in text else "Check its indentation, colons and quotes."


def _check_values(content: Any) -> None:
    for count, value in enumerate(islice(_values(content), _MOST_VALUES + 1)):
        if count == _MOST_VALUES:
            raise UsageError(f"it stands for more than {_MOST_VALUES:,} values, the limit. Give ranges instead.")
        if isinstance(value, bytes | set | tuple) or (isinstance(value, float) and not math.isfinite(value)):
            raise UsageError(f"{value!r:.40} cannot be a config's value. Use finite numbers, text, lists and dicts.")


def _values(node: Any) -> Iterator[Any]:
    yield node
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _values(item)
