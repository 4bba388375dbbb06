"""Names and values, within the limits of MLflow. One that it refuses would fail its whole request."""

import re
import zlib
from collections.abc import Collection, Mapping
from typing import Any

from framework.config.plain import LAUNCH_KEYS, flatten

_LONGEST_KEY = 240  # of 250, which leaves room for a prefix
_LONGEST_FILE_NAME = 150  # of 255 bytes, to which MLflow adds the step, the time and an id
_LONGEST_VALUE = 500  # the least that a server of MLflow 2 allows


def as_key(name: str) -> str:
    """For a metric, a param or a tag."""
    return _allowed(name, r"[^\w./ -]", _LONGEST_KEY)


def as_keys(names: Collection[str]) -> list[str]:
    """For the metrics of one step, which may have both ndcg@10 and ndcg_at_10."""
    keys = {name: as_key(name) for name in names}
    return [f"{key}-{_checksum(name)}" if key != name and key in keys else key for name, key in keys.items()]


def as_file_name(name: str) -> str:
    """For a picture or a table."""
    return _allowed(name, r"[^A-Za-z0-9_./ -]", _LONGEST_FILE_NAME)


def as_value(value: Any) -> str:
    text = value if isinstance(value, str) and value.isprintable() else repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 12]}... {_checksum(text)}"


def as_params(config: Mapping[str, Any]) -> dict[str, str]:
    """By the keys that --set takes. A list of entries, such as the stages, is taken apart too."""
    params = {}
    pending = flatten({key: value for key, value in config.items() if key not in LAUNCH_KEYS})
    while pending:
        key, value = pending.popitem()
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            pending |= flatten(dict(enumerate(value)), f"{key}.")
        else:
            params[as_key(key)] = as_value(value)
    return params


def _allowed(name: str, refused: str, longest: int) -> str:
    name = name.replace("@", "_at_")  # as MLflow's own metrics spell it
    parts = re.sub(refused, "_", name).split("/")
    allowed = "/".join("_" if part in ("", ".") or part.startswith("..") else part for part in parts)
    if allowed == name and len(name) <= longest:
        return name
    return f"{allowed[: longest - 9].rstrip('/')}-{_checksum(name)}"  # so that two names never become one


def _checksum(text: str) -> str:
    return f"{zlib.crc32(ascii(text).encode()):08x}"
