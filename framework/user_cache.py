"""The user's cache, which keeps what outlasts a run, such as what datasets work out once from their files."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from framework.atomic_files import replacing
from framework.errors import UsageError


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samerun", kind)


def cache_file(kind: str, identity: object) -> Path:
    """`identity` has all that the content follows from."""
    name = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
    return cache_folder(kind) / name


def write_to_cache(file: Path, content: Iterable[bytes]) -> None:
    """Other ranks may be at the same file."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as draft, draft.open("wb") as stream:
            stream.writelines(content)
    except OSError as error:
        raise UsageError(
            f"Cannot write to the cache in {file.parent}: {error.strerror}. Point XDG_CACHE_HOME at a folder with room."
        ) from None
