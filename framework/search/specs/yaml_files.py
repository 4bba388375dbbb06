"""YAML as people write it for a sweep: `1e-4` is a number, a date is text, and a repeated key is a mistake."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from framework.errors import UsageError, nearest

_LARGEST_FILE = 2**20  # bytes
_MOST_VALUES = 100_000  # once its aliases are written out


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise UsageError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}. Keep one of them.")
            seen.add(str(key.value))
        return node


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)$"), None)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"None$"), ["N"])
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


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
        fix = "Indent with spaces." if r"'\t'" in str(error.problem) else "Check its indentation, colons and quotes."
        raise UsageError(f"{line} is not YAML: {error.problem}. {fix}") from None
    except RecursionError:
        raise UsageError("it is nested too deeply, or holds itself. Write its values out.") from None
    except ValueError as error:
        raise UsageError(f"a value cannot be read: {error}. Put it in quotes if it is text.") from None
    if not isinstance(content, dict):
        raise UsageError("it has no keys. Start it with lines like 'metric:' and 'parameters:'.")
    return content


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
