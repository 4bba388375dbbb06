"""Keeping passwords and tokens out of what a run writes down."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
_SECRET = re.compile(
    r"(^|_)(pass(word|wd|phrase)|secrets?|credentials?|authorization|(api|access|secret|private|wandb)_?keys?)$"
)
_TOKEN = re.compile(r"(^|_)token$")
_SECRET_VARIABLE = re.compile(r"TOKEN$|KEY|PASS|SECRET|CREDENTIAL|WEBHOOK")
_OF_A_TOKENIZER = re.compile(r"(^|_)(pad|eos|bos|eot|unk|mask|cls|sep|start|end|stop|blank|image|special)_token$")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_PASSWORD_IN_URL = re.compile(r"(?<=://)([^/:@\s]*):(?!\d+/)\S+@")
_TOKEN_IN_URL = re.compile(r"(?<=https://)[^/:@\s]+@")
_ASSIGNMENT = re.compile(r"""\b(\w+)=(?='([^']*)'|"([^"]*)"|([^\s&,;)]+))""")
_LITERAL = r"""[bfru]{0,2}(?:"{3}(?s:.*?)"{3}|'{3}(?s:.*?)'{3}|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
# name = "...", name: str = "...", name="...", "name": "...", ["name"] = "...", and getenv("name", "...")
_LITERAL_FOR_NAME = re.compile(
    rf"""(?:\b(\w+)(?:["']\]?)?(?:\s*:[\w\[\] |]{{1,40}}(?==))?\s*[:=]\s*\(?\s*|"""
    rf"""\b(?:getenv|get|setdefault|putenv)\(\s*["'](\w+)["']\s*,\s*)(?=({_LITERAL}|\d+\b))"""
)
_LOGIN = re.compile(rf"(\blogin\(\s*(?:key\s*=\s*)?){_LITERAL}")
_KNOWN_TOKEN = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|wandb_v1_)(?=[\w-]*[A-Z\d])[\w-]{24,}|\bAKIA[A-Z\d]{16}\b"
)


def masked_source(source: str) -> str:
    """Python source, with a mask for each literal that is given a secret's name or has a well-known token's form."""
    pieces, done = [], 0
    for match in _LITERAL_FOR_NAME.finditer(source):
        text = match[3].lstrip("bfru").strip("\"'")
        is_text = not match[3].isdecimal() and not _SPECIAL_TOKEN.fullmatch(text)
        if match.start(3) >= done and text and _is_secret(match[1] or match[2], is_text):
            pieces += [source[done : match.start(3)], f'"{MASK}"']
            done = match.end(3)
    source = _LOGIN.sub(rf'\1"{MASK}"', _KNOWN_TOKEN.sub(MASK, "".join(pieces) + source[done:]))
    return re.sub(rf"{_LITERAL}|#.*", lambda match: _masked_literal(match[0]), source)


def _masked_literal(literal: str) -> str:
    """A URL or a connection string, in a literal or a comment."""
    inside = literal.rstrip("\"'")
    return _masked_text(inside) + literal[len(inside) :]


def masked(value: Any, key: str = "") -> Any:
    """Plain data, with a mask in the place of each value whose key looks like a secret's, also inside a text."""
    if value is None or isinstance(value, bool):
        return value
    if _is_secret(key, isinstance(value, str) and not _SPECIAL_TOKEN.fullmatch(value)):
        return MASK
    if isinstance(value, Mapping):
        return {name: masked(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item) for item in value]
    return _masked_text(value) if isinstance(value, str) and ("@" in value or "=" in value) else value


class SecretTexts:
    """Tells which texts of a running program to keep to itself. Their names say little, so the environment helps."""

    def __init__(self) -> None:
        variables = {name: text for name, text in os.environ.items() if len(text) >= 8 and text[0] != "/"}
        self._parts = [text for name, text in variables.items() if _SECRET_VARIABLE.search(name)]
        self._whole = {text for text in variables.values() if not text.isalpha()}  # a word could be anything

    def holds(self, text: str, name: str = "") -> bool:
        if len(text) < 8:  # such as a word under the name "token"
            return _is_secret(name, False)
        is_known = text in self._whole or any(part in text for part in self._parts) or _KNOWN_TOKEN.search(text)
        return bool(is_known) or masked(text, name) != text


def _masked_text(text: str) -> str:
    """A URL, a connection string or an object's repr."""
    text = _TOKEN_IN_URL.sub(f"{MASK}@", _PASSWORD_IN_URL.sub(rf"\1:{MASK}@", text))
    for match in reversed(list(_ASSIGNMENT.finditer(text))):
        start, end = match.span(match.lastindex or 0)
        value = text[start:end]
        if value not in ("None", "True", "False") and _is_secret(match[1], not _SPECIAL_TOKEN.fullmatch(value)):
            text = text[:start] + MASK + text[end:]
    return text


@functools.lru_cache(4096)
def _is_secret(key: str, is_text: bool) -> bool:
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", key).lower()
    return bool(_SECRET.search(words) or (is_text and _TOKEN.search(words) and not _OF_A_TOKENIZER.search(words)))
