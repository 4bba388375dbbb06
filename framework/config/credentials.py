"""Telling a credential from a setting, by its name and by its form. `secrets.py` masks what is found here.

A masked value does not count for `params_hash`, so a mistake in either direction does harm. Some names always mean a
secret. Others, such as `label_key` and `pool_token`, mean one only if the value looks like a credential.
"""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any

_SERVICES = (
    "openai|anthropic|claude|gemini|google|gcp|gcs|azure|aws|s3|r2|minio|cohere|mistral|groq|together|deepseek|"
    "openrouter|replicate|hf|huggingface|hugging_face|hub|wandb|comet|neptune|mlflow|clearml|kaggle|roboflow|ngc|"
    "github|git_hub|gh|gitlab|git|pypi|npm|slack|discord|telegram|twilio|sendgrid|stripe|pinecone|databricks|vault|"
    "open_ai|postgres|pg|mysql|redis|mongo|smtp|ssh|ftp|sftp|proxy"
)
# These are matched against the end of a name in snake case.
_PASSWORD = re.compile(
    rf"(password|passwd|pass_?phrase|passcode)s?$|(^|_)(pwd|pass)$(?<!_pass)|_pw$"
    rf"|(^|_)({_SERVICES}|db|database|sql|mail|email|user|admin|root|login|auth)_?(pass|pwd)$"
)
_SECRET = re.compile(
    r"(^|_)(secrets?|credentials?|creds|authorization|jwt|webhook(_url)?|access_?key_?id|shared_access_signature)$"
    r"|(client|api|app|jwt)secret$|^(set_)?cookies?$|(api|access|secret|private)_?keys?$"
    rf"|(^|_)({_SERVICES}|account|app|auth|license|licence|master|encryption|signing|subscription|consumer)_?(key|pat)$"
)
_TOKEN = re.compile(
    rf"^token$|(^|_)({_SERVICES}|access|auth|oauth|api|bearer|refresh|sas|session|security|secret|private|jwt|csrf)_?token$"
)
_AMBIGUOUS = re.compile(r"(^|_)(key|token|pass|pat|pw|auth|sig|signature|bearer|jwt|sas)s?$")
# A key that picks something out. Its value may well be a digest.
_KEY_OF_A_THING = re.compile(
    r"(^|_)(model|weights|checkpoint|data|dataset|split|cache|run|experiment|commit|object|blob|file|label|column|"
    r"feature|image|input|output|target|state|sort|group|partition)_keys?$"
)
_KEY_IN_A_BUCKET = re.compile(r"(^|_)(s3|gcs|r2|minio|azure|aws|gcp)_?key$")
_FILE_NAME = re.compile(r"[\w./=@+ -]+\.[a-z][a-z\d]{1,10}")
_PASS_OF_A_PROGRAM = re.compile(r"(^|_)(forward|backward|first|second|last|single|multi|low|high|band|one|two)_pass$")

_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_WORD = r"[A-Z]?[a-z]+([A-Z][a-z]+)*\d{0,4}"
_WORDS = re.compile(rf"{_WORD}([_./ -]({_WORD}|\d{{1,4}}))*")
_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)

_ISSUED_TOKEN = re.compile(
    r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|gsk_|r8_|xai-|xox[abprs]-|wandb_v1_|nvapi-|pypi-|AIza|ya29\.)"
    r"[\w-]{20,}"
)
# In each of these, the group "secret" is what to mask.
_FORMS = [
    re.compile(pattern)
    for pattern in (
        r"\b(?P<secret>A[KS]IA[A-Z\d]{16})\b",
        r"\b(?P<secret>eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
        r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----(?P<secret>.+?)-----END",
        r"\bBearer (?P<secret>(?![a-z]+\b)[\w.~+/=-]{6,})",
        r"(?i)\bauthorization['\"]?[:,] ?['\"]?(basic|token) (?P<secret>[\w.~+/=-]+)",
        r"(hooks\.slack\.com/(services|workflows)|discord(app)?\.com/api/webhooks)/(?P<secret>[\w/-]+)",
        r"api\.telegram\.org/bot(?P<secret>\d+:[\w-]+)",
        # A password may hold a slash. After digits, that is a port and a path, unless the URL is a database's.
        r"://[^/:@\s]*:(?!\d+[/?#\"',])(?P<secret>[^\s\"]+)@",
        r"\b(postgres|mysql|mariadb|mssql|oracle|mongodb|redis|amqp)[\w+]*://[^/:@\s]*:(?P<secret>[^\s\"'?]+)@",
        r"https://(?P<secret>[^/:@\s\"']+)@",
    )
]
# name=, "name": and --name, each before a value
_NAMED = re.compile(r"""(?<![\w-])(?:([\w-]+)=|["']([\w-]+)["']: ?(?=["'])|--([\w-]+) (?!-))""")
_VALUE = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s&,;)'"\\]+)""")
_SIGNED_URL = re.compile(r"[?&](sig|Signature|X-Amz-Signature|X-Goog-Signature)=")
# A URL that is signed anew has other dates too, and still names the same file.
_OF_A_SIGNATURE = re.compile(
    r"(?<=[?&])(sig|s[tev]|sk\w{1,3}|X-(Amz|Goog)-[\w-]+|Signature|Expires|Policy|Key-Pair-Id|GoogleAccessId)="
    r"""(?P<secret>[^\s&"'\\]+)"""
)


def is_secret(name: str, value: Any) -> bool:
    """Whether this value of plain data is a secret as a whole."""
    words = _snake_case(name)
    if value is None or isinstance(value, bool | float) or not _may_name_a_secret(words):
        return False
    is_certain = bool(_PASSWORD.search(words) or _SECRET.search(words))
    if isinstance(value, int):
        return is_certain and value >= 1000  # a PIN, and not a count or a size
    if not isinstance(value, str):
        is_login = words.endswith("auth") and isinstance(value, list | tuple) and len(value) == 2
        return is_certain or is_login
    if not value or (words in ("pwd", "oldpwd") and value.startswith(("/", "~", "."))):  # the working directory
        return False
    if _KEY_OF_A_THING.search(words) or _is_path_under_key(words, value, is_certain):
        return False
    if is_certain or _SPECIAL_TOKEN.fullmatch(value):
        return is_certain
    if _TOKEN.search(words) or looks_random(value):
        return True
    if words.endswith("_pass"):
        return not (_PASS_OF_A_PROGRAM.search(words) or re.fullmatch(r"[a-z_]+|.{0,5}", value))
    return len(value) >= 8 and not _WORDS.fullmatch(value) and value[0] != "/" and value in os.environ.values()


def _is_path_under_key(words: str, value: str, is_certain: bool) -> bool:
    """Object storage calls the path of a file its key. A secret key may have slashes too, but no suffix."""
    if not (_KEY_IN_A_BUCKET.search(words) if is_certain else words.endswith("key")):
        return False
    return bool(_FILE_NAME.fullmatch(value)) or ("/" in value and not looks_random(value))


def looks_random(text: str) -> bool:
    """A generated key switches between digits, capitals and small letters much more often than a name does."""
    if len(text) < 16 or not re.fullmatch(r"[\w.~+/=:%-]+", text):
        return False
    for piece in re.findall(r"[A-Za-z\d]{12,}", text):
        runs = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", piece)
        has_numbers = sum(map(str.isdecimal, runs)) >= 2
        is_long = len(piece) >= 28
        if len(piece) / len(runs) < (3.6 if has_numbers or is_long else 2.6) or (has_numbers and is_long):
            return True
    return bool(_UUID.search(text))


def secret_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where a text, such as a URL, a connection string or an object's repr, has secrets. The spans may overlap."""
    for form in [*_FORMS, _OF_A_SIGNATURE] if _SIGNED_URL.search(text) else _FORMS:
        yield from (match.span("secret") for match in form.finditer(text))
    for token in _ISSUED_TOKEN.finditer(text):  # a folder's name may begin with hf_ too
        if looks_random(token[0]) or re.search(r"[A-Za-z\d]{24}", token[0]):
            yield token.span()
    for named in _NAMED.finditer(text):
        name = named[named.lastindex or 0]
        if _may_name_a_secret(_snake_case(name)) and (match := _VALUE.match(text, named.end())):
            value = match[match.lastindex or 0]
            is_placeholder = value in ("None", "True", "False") or not re.search(r"\w", value)
            is_word_of_a_text = name == "token" and len(value) < 8 and not text.endswith(("?", "&"), 0, named.start())
            if not (is_placeholder or is_word_of_a_text) and is_secret(name, value):
                yield match.span(match.lastindex or 0)


@functools.lru_cache(4096)
def _snake_case(name: str) -> str:
    """The last step of a dotted key, without a number at its end."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name.rpartition(".")[2]).lower()
    return words.strip("_").rstrip("0123456789").rstrip("_")


@functools.lru_cache(4096)
def _may_name_a_secret(words: str) -> bool:
    return any(pattern.search(words) for pattern in (_PASSWORD, _SECRET, _TOKEN, _AMBIGUOUS))
