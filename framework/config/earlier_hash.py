"""`params_hash` as releases up to 0.2.0 computed it. Their studies and populations have stored nothing but the hash."""

import re
from collections.abc import Mapping
from typing import Any

from framework.config.identity import params_hash
from framework.config.plain import to_plain
from framework.config.secrets import MASK
from framework.config.settings import HashSettings
from framework.config.validation import parse_section

_SECRET = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secrets?|credentials?|authorization|(api|access|secret|private|wandb)_?keys?)$"
)
_OF_A_TOKENIZER = re.compile(r"(^|_)(pad|eos|bos|eot|unk|mask|cls|sep|start|end|stop|blank|image|special)_token$")
_ASSIGNMENT = re.compile(r"""\b(\w+)=(?='([^']*)'|"([^"]*)"|([^\s&,;)]+))""")


def earlier_params_hash(configs: Mapping[str, Any]) -> str:
    """Those releases masked other values, and left out `distributed.shard.param_dtype`."""
    plain = _masked(to_plain(configs))
    settings = parse_section(HashSettings, plain, "params_hash")
    ignore = [*settings.ignore, "distributed.shard.param_dtype"]
    return params_hash(plain | {"params_hash": {"include": settings.include, "ignore": ignore}})


def _masked(value: Any, key: str = "") -> Any:
    if value is not None and not isinstance(value, bool) and _was_secret(key, value):
        return MASK
    if isinstance(value, Mapping):
        return {name: _masked(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_masked(item) for item in value]
    if not isinstance(value, str):
        return value
    text = re.sub(r"(?<=://)([^/:@\s]*):(?!\d+/)\S+@", rf"\1:{MASK}@", value)
    text = re.sub(r"(?<=https://)[^/:@\s]+@", f"{MASK}@", text)
    for match in reversed(list(_ASSIGNMENT.finditer(text))):
        start, end = match.span(match.lastindex or 0)
        if text[start:end] not in ("None", "True", "False") and _was_secret(match[1], text[start:end]):
            text = text[:start] + MASK + text[end:]
    return text


def _was_secret(key: str, value: Any) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", key).lower()
    is_text = isinstance(value, str) and not re.fullmatch(r"<.*>|\[.*\]", value)
    is_token = re.search(r"(^|_)token$", words) and not _OF_A_TOKENIZER.search(words)
    return bool(_SECRET.search(words) or (is_text and is_token))
