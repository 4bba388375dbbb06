"""Keeping passwords and tokens out of what a run writes down."""

import functools
import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
_SECRET = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secrets?|credentials?|authorization|(api|access|secret|private|wandb)_?key)$"
)
_TOKEN = re.compile(r"(^|_)token$")
_OF_A_TOKENIZER = re.compile(r"(^|_)(pad|eos|bos|eot|unk|mask|cls|sep|start|end|stop|blank|image|special)_token$")
_PASSWORD_IN_URL = re.compile(r"(?<=://)([^/:@\s]*):[^/@\s]+@")


def masked(value: Any, key: str = "") -> Any:
    """Plain data, with a mask in the place of each value whose key looks like a secret's, and of a URL's password."""
    if value is None or isinstance(value, bool):
        return value
    if _is_secret(key, isinstance(value, str)):
        return MASK
    if isinstance(value, Mapping):
        return {name: masked(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item) for item in value]
    return _PASSWORD_IN_URL.sub(rf"\1:{MASK}@", value) if isinstance(value, str) and "@" in value else value


@functools.cache
def _is_secret(key: str, is_text: bool) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", key).lower()
    return bool(_SECRET.search(words) or (is_text and _TOKEN.search(words) and not _OF_A_TOKENIZER.search(words)))
