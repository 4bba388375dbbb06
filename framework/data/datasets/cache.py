"""What datasets work out once from their files, and keep in the user's cache."""

import hashlib
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from framework.errors import UsageError


def cache_file(kind: str, identity: object) -> Path:
    """`identity` has all that the content follows from."""
    name = hashlib.sha256(ascii(identity).encode()).hexdigest()[:32]
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samerun", kind, name)


def write_to_cache(file: Path, content: Iterable[bytes]) -> None:
    """Other ranks may be at the same file."""
    draft = file.with_name(f".{uuid.uuid4().hex}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as stream:
            stream.writelines(content)
        draft.replace(file)
    except OSError as error:
        raise UsageError(
            f"Cannot write to the cache in {file.parent}: {error.strerror}. Point XDG_CACHE_HOME at a folder with room."
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()
