"""Keeping passwords and tokens out of what a run writes down.

`credentials.py` knows a secret by its name or its form. Once a value is known to be one, from the config or from the
environment, it is also masked wherever else it appears.
"""

import fnmatch
import functools
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from framework.config.assigned_secrets import with_assigned_secrets_masked
from framework.config.credentials import is_secret, looks_random, secret_spans

MASK = "***"
_SHORTEST_IN_OUTPUT = 6  # a shorter value would match ordinary words and numbers
_SECRET_VARIABLE = re.compile(r"TOKEN$|KEY|PASS|SECRET|CREDENTIAL|WEBHOOK")
_LITERAL = r"""[bfru]{0,2}(?:"{3}(?s:.*?)"{3}|'{3}(?s:.*?)'{3}|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
# name = "...", name: str = "...", name="...", "name": "...", ["name"] = "...", and getenv("name", "...")
_LITERAL_FOR_NAME = re.compile(
    rf"""(?:\b(\w+(?:-\w+){{0,4}})(?:["']\]?)?(?:\s*:[\w\[\] |]{{1,40}}(?==))?\s*[:=]\s*\(?\s*|"""
    rf"""\b(?:getenv|get|setdefault|putenv)\(\s*["'](\w+)["']\s*,\s*)(?=({_LITERAL}|\d+\b))"""
)
# login("..."), login(key="..."), auth=(user, "...") and HTTPBasicAuth(user, "...")
_LOGIN = re.compile(
    rf"""(\blogin\(\s*(?:key\s*=\s*)?|(?:(?:auth|AUTH)["']?\s*[:=]\s*[(\[]|Auth\()\s*(?:{_LITERAL}|\w+)\s*,\s*){_LITERAL}"""
)

_of_configs: set[str] = set()


def note_secrets(config: Mapping[str, Any]) -> None:
    """From now on, this process masks the config's secrets wherever their values appear."""
    _of_configs.update(_secrets_in(config))


def masked(value: Any, key: str = "") -> Any:
    """Plain data, with a mask in the place of each secret, also inside a text. `key` is the name of the whole."""
    return _masked(value, key, _known(unmistakable=True))


def masked_output(text: str) -> str:
    """A line of a log. No setting is read back from it, so even a password that is an ordinary word is masked."""
    return _masked_text(text, _known(unmistakable=False))


def without_known_secrets(text: str) -> str:
    """For what the user's code prints: only the values that are known to be secrets are masked."""
    known = _known(unmistakable=False)
    return known.sub(MASK, text) if known else text


def masked_source(source: str) -> str:
    """Python source, with a mask for each secret in its literals and comments."""
    return _masked_source(source, _known(unmistakable=True))


@functools.lru_cache(1024)  # a script that trains many times records the same files each time
def _masked_source(source: str, known: re.Pattern[str] | None) -> str:
    source = with_assigned_secrets_masked(source, MASK)
    pieces, done = [], 0
    for match in _LITERAL_FOR_NAME.finditer(source):
        value = int(match[3][:20]) if match[3].isdecimal() else match[3].lstrip("bfru").strip("\"'")
        if match.start(3) >= done and is_secret(match[1] or match[2], value):
            mark = "'" if match[3].endswith("'") else '"'  # the other kind may be that of a literal around it
            pieces += [source[done : match.start(3)], f"{mark}{MASK}{mark}"]
            done = match.end(3)

    def masked_literal(match: re.Match[str]) -> str:
        inside = match[0].rstrip("\"'")
        return _masked_text(inside, known) + match[0][len(inside) :]

    source = _LOGIN.sub(rf'\1"{MASK}"', "".join(pieces) + source[done:])
    return re.sub(rf"{_LITERAL}|#.*", masked_literal, source)


def could_have_been(masked_text: str, text: str) -> bool:
    """Whether masking some parts of `text` gives `masked_text`."""
    return fnmatch.fnmatchcase(text, "*".join(map(glob.escape, masked_text.split(MASK))))


class SecretTexts:
    """Tells which texts of a running program to keep to itself. Their names say little, so the environment helps."""

    def __init__(self) -> None:
        variables = {name: text for name, text in os.environ.items() if len(text) >= 8 and text[0] != "/"}
        self._parts = [text for name, text in variables.items() if _SECRET_VARIABLE.search(name)]
        self._whole = {text for text in variables.values() if not text.isalpha()}  # a word could be anything
        self._known = _known(unmistakable=True)

    def holds(self, text: str, name: str = "") -> bool:
        if len(text) < 8:  # such as a word under the name "token"
            return name != "token" and is_secret(name, text)
        is_known = text in self._whole or any(part in text for part in self._parts)
        return is_known or _masked(text, name, self._known) != text


def _masked(value: Any, key: str, known: re.Pattern[str] | None) -> Any:
    if is_secret(key, value):
        return MASK
    if isinstance(value, Mapping):
        return {old: _masked(item, name, known) for old, (name, item) in zip(value, _named_items(value), strict=True)}
    if isinstance(value, list | tuple):
        return [_masked(item, name, known) for name, item in _named_items(value)]
    return _masked_text(value, known) if isinstance(value, str) else value


def _named_items(container: Any) -> Iterator[tuple[str, Any]]:
    """Each item, with the name that says what it is."""
    if isinstance(container, Mapping):
        # fsspec calls the two halves of an access key "key" and "secret".
        for name, item in container.items():
            yield "access_key" if name == "key" and isinstance(container.get("secret"), str) else str(name), item
    else:
        for before, item in zip(["", *container], container, strict=False):
            yield before if isinstance(before, str) and before.startswith("--") else "", item


def _masked_text(text: str, known: re.Pattern[str] | None) -> str:
    spans = [*secret_spans(text), *(match.span() for match in (known.finditer(text) if known else ()))]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _secrets_in(value: Any, key: str = "", is_in_secret: bool = False) -> Iterator[str]:
    """A dict of credentials also holds names, such as a bucket's, which must stay readable elsewhere."""
    if isinstance(value, Mapping | list | tuple):
        is_whole = is_secret(key, value)
        for name, item in _named_items(value):
            is_password = is_whole and isinstance(value, list | tuple) and item is value[-1]
            yield from _secrets_in(item, "password" if is_password else name, is_in_secret or is_whole)
    elif type(value) is int and is_secret(key, value):
        yield from _secrets_in(str(value), key)
    elif isinstance(value, str):
        parts = [value[start:end] for start, end in secret_spans(value) if not _is_date_of_url(value, start)]
        is_whole = is_secret(key, value) or (is_in_secret and looks_random(value))
        if is_whole and not os.path.exists(value):  # noqa: PTH110  # a key file's path is no secret, and may be long
            parts.append(value)
        yield from (part for part in parts if len(part) >= _SHORTEST_IN_OUTPUT and MASK not in part)


def _is_date_of_url(text: str, start: int) -> bool:
    """The dates and options of a signed URL are masked in it, and may be anything elsewhere."""
    name = re.search(r"[?&]([\w-]+)=$", text[max(start - 40, 0) : start])
    return bool(name and not re.search(r"sig|token|key|secret|pass|pwd|credential", name[1], re.IGNORECASE))


def _known(unmistakable: bool) -> re.Pattern[str] | None:
    """A pattern for the secrets of the environment and of the configs so far. None if there are none."""
    return _pattern_for(tuple(os.environ.items()), frozenset(_of_configs), unmistakable)


@functools.lru_cache(8)
def _pattern_for(
    environment: Iterable[tuple[str, str]], of_configs: frozenset[str], unmistakable: bool
) -> re.Pattern[str] | None:
    values = {*_secrets_in(dict(environment)), *of_configs}
    if unmistakable:  # a password like "postgres" may be the value of a real setting too
        values = {
            text for text in values if len(text) >= 16 or (len(text) >= 8 and not (text.isalpha() or text.isdecimal()))
        }
    # A secret is escaped when it is put into a URL or shown by repr.
    forms = {
        form
        for text in values
        for form in (
            text,
            quote(text, safe="", errors="ignore"),
            quote_plus(text, errors="ignore"),
            unquote(text),
            repr(text)[1:-1],
        )
    }
    patterns = [
        re.escape(form) if len(form) >= 12 else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        for form in sorted(forms, key=len, reverse=True)
        if len(form) >= _SHORTEST_IN_OUTPUT
    ]
    return re.compile("|".join(patterns)) if patterns else None
