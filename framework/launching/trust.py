"""Which stored values and config files may be used: a run or a checkpoint may have come from somebody else.

Nothing inside a run can prove whose it is. So each launch leaves a note, in the user's cache, of the config file and
the `--set` values that it was given. What is stored and could do harm is used only if there is such a note of it.
"""

import hashlib
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.config.overrides import parse_override, show_override
from framework.config.risks import risk_of
from framework.errors import UsageError
from framework.user_cache import cache_folder


def note_given_overrides(overrides: Iterable[str]) -> None:
    """Note that the user has given these values, so that their runs may remember them."""
    for key, value in map(parse_override, overrides):
        if type(value) is not float:  # a search draws thousands of these, and they can do no harm
            _write_note(key, value)


def note_given_config(file: Path) -> None:
    """Note that the user has had this config file run."""
    _write_note(os.path.realpath(file))


def check_stored_overrides(
    stored: Iterable[str], given: Sequence[str], source: object, project: Path, configs: Mapping[str, Any] | None = None
) -> None:
    """Raise a `UsageError` if a value that was read from `source` could do harm, and the user has never given it.

    `given` are this command's own values, which replace stored ones. `configs` is the config as the user wrote it, if
    that is at hand. Neither torch nor anything that a value names is imported.
    """
    replaced = tuple(f"{parse_override(text)[0]}." for text in given)
    values = {text: parse_override(text) for text in stored}
    risks = {}
    for text, (key, value) in values.items():
        if f"{key}.".startswith(replaced) or _has_note(key, value):
            continue
        if risk := risk_of(key, value, project, configs or {}, [*values.values(), *map(parse_override, given)]):
            risks[text] = risk
    if risks:
        flags = shlex.join(word for text in risks for word in ("--set", show_override(text)))
        raise UsageError(
            f"{source} remembers --set values that you have not given on this machine: {'; '.join(risks.values())}. "
            f"If you trust them, add them to the command once, or else give other values for these keys: {flags}"
        )


def check_stored_config(file: Path, run: Path) -> None:
    """Raise a `UsageError` unless the user has already run the config file that `run` names."""
    if not _has_note(os.path.realpath(file)):
        flag = shlex.join(["--config_file", os.path.normpath(file)])
        raise UsageError(
            f"This needs the config file of {run}, which is Python code that you have not run on this machine. Name "
            f"a config of your own or, if you trust that file and the project around it, add {flag}"
        )


def note_given_storage(url: str) -> None:
    """Note that the user has named this database for a study."""
    _write_note("--storage", url)


def check_stored_storage(url: str, study: Path) -> None:
    """PGPASSWORD goes to whichever server asks for it, so it must not go to one that only a study's folder names."""
    if url.startswith("postgresql") and os.environ.get("PGPASSWORD") and not _has_note("--storage", url):
        raise UsageError(
            f"The study {study} names a database that you have not used on this machine, and PGPASSWORD would be sent "
            f"to it. If you trust it, give it once: {shlex.join(['--storage', url])}"
        )


def _write_note(*what: object) -> None:
    with suppress(OSError, RuntimeError):  # with a read-only home, or none, the user is asked to give it again
        note = _note(*what)
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.touch(mode=0o600)


def _has_note(*what: object) -> bool:
    with suppress(OSError, RuntimeError):
        return _note(*what).exists()
    return False


def _note(*what: object) -> Path:
    """An empty file, whose name is a digest because a value may hold a secret."""
    return cache_folder("given") / hashlib.sha256(ascii(what).encode()).hexdigest()
