"""A run's small and growing files, stored in blocks, so that only what is new in a long log is sent again."""

import hashlib
import io
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from framework.config.overrides import show_override
from framework.errors import UsageError
from framework.mirror.bucket import Bucket
from framework.mirror.manifest import Manifest
from framework.run_folder.folder import RunFolder

_BLOCK = 2**20  # bytes


class BlockWriter:
    """Uploads those blocks of a run's files that the mirror does not have yet."""

    def __init__(self, bucket: Bucket, listed: Manifest) -> None:
        """`listed` has this launch's version, and what its attempt holds so far."""
        self._bucket, self._version = bucket, listed.version
        self._uses = Counter(block for blocks in listed.files.values() for block in set(blocks))  # by files
        self._stored = {block.rpartition("/")[2]: block for block in self._uses}  # by digest
        self._last_read: dict[str, tuple[os.stat_result, list[str]]] = {}

    def store_run(
        self, folder: RunFolder, summary: bytes, journals: Iterable[str], with_code: bool
    ) -> dict[str, list[str]]:
        """The blocks of each file. The record goes without its secrets, as a checkpoint does."""
        record = folder.read_record()
        record |= {"overrides": list(map(show_override, record["overrides"]))} if "overrides" in record else {}
        made = {folder.summary.name: summary, folder.record.name: json.dumps(record, indent=2).encode()}
        files = {name: list(self._store(io.BytesIO(content))) for name, content in made.items()}
        root, logs = folder.path, (folder.metrics.name, folder.train_log.name)
        code = [path for path in folder.code.rglob("*") if path.is_file()] if with_code else []
        small = (folder.train_config, folder.first_steps, *code)
        for name in (*logs, *(path.relative_to(root).as_posix() for path in small), *journals):
            with suppress(FileNotFoundError), (root / name).open("rb") as file:
                files[name] = self._store_log(name, file) if name in logs else list(self._store(file))
        return files

    def _store_log(self, name: str, file: BinaryIO) -> list[str]:
        """A log changes only at its end, where its last row may be rewritten. That lies in its last two blocks."""
        now = os.fstat(file.fileno())
        then, blocks = self._last_read.get(name, (now, []))
        settled = blocks[:-2] if os.path.samestat(now, then) and now.st_size >= then.st_size else []
        file.seek(len(settled) * _BLOCK)
        self._last_read[name] = now, [*settled, *self._store(file)]
        return self._last_read[name][1]

    def note_listed(self, before: Manifest, after: Manifest, changed: Collection[str]) -> set[str]:
        """A manifest has replaced another, and differs in these files. Returns the blocks that can now be deleted."""
        dropped = set[str]()
        for name in changed:
            old, new = set(before.files.get(name, ())), set(after.files.get(name, ()))
            self._uses.update(new - old)
            self._uses.subtract(old - new)
            dropped |= old - new
        unused = {block for block in dropped if not self._uses[block]}
        for block in unused:
            del self._uses[block]
            self._stored.pop(block.rpartition("/")[2], None)
        return unused

    def _store(self, file: BinaryIO) -> Iterator[str]:
        while data := file.read(_BLOCK):
            if (digest := _digest(data)) not in self._stored:
                self._bucket.write(
                    f"{self._version.folder}/{(block := f'{self._version.launch}/blocks/{digest}')}", data
                )
                self._stored[digest] = block
            yield self._stored[digest]
            if len(data) < _BLOCK:  # it may grow meanwhile, and blocks must begin where they did the last time
                return


def read_file(bucket: Bucket, manifest: Manifest, name: str) -> bytes:
    pieces = []
    for block in manifest.files[name]:
        pieces.append(bucket.read(f"{manifest.version.folder}/{block}"))
        if _digest(pieces[-1]) != block.rpartition("/")[2]:
            raise UsageError(
                f"{name} is damaged in the mirror {bucket.url}. Restore {manifest.version.folder}/{block} there, or "
                "start afresh with --trainer_mode train."
            )
    return b"".join(pieces)


def download_file(bucket: Bucket, manifest: Manifest, name: str, root: Path) -> None:
    content = read_file(bucket, manifest, name)
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_bytes(content)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
