"""A run's small and growing files, stored in blocks, so that only what is new in a long log is sent again."""

import hashlib
import io
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from framework.config.overrides import show_override
from framework.errors import UsageError
from framework.mirror.bucket import Bucket
from framework.mirror.manifest import Manifest
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import JOURNAL

_BLOCK = 2**20  # bytes


class BlockWriter:
    def __init__(self, bucket: Bucket, first: Manifest) -> None:
        """`first` has this launch's version, and what its attempt holds so far."""
        self._bucket, self._version = bucket, first.version
        self._unchanged: dict[str, tuple[tuple[int, ...], list[str]]] = {}
        self.forget_all_but(first)

    def forget_all_but(self, manifest: Manifest) -> None:
        """The others are about to be deleted."""
        self._stored = {block.rpartition("/")[2]: block for blocks in manifest.files.values() for block in blocks}
        self._unchanged = {name: was for name, was in self._unchanged.items() if manifest.files.get(name) == was[1]}

    def store_run(self, folder: RunFolder, summary: bytes, checkpoints: Collection[str]) -> dict[str, list[str]]:
        """The blocks of each file. The record goes without its secrets, as a checkpoint does."""
        record = folder.read_record()
        record |= {"overrides": list(map(show_override, record["overrides"]))} if "overrides" in record else {}
        made = {folder.summary.name: summary, folder.record.name: json.dumps(record, indent=2).encode()}
        files = {name: list(self._store(io.BytesIO(content))) for name, content in made.items()}
        root, code = folder.path, [path for path in folder.code.rglob("*") if path.is_file()]
        journals = [root / name / JOURNAL for name in checkpoints]
        for path in (folder.metrics, folder.train_config, folder.train_log, *code, *journals):
            with suppress(FileNotFoundError), path.open("rb") as file:
                name, stat = path.relative_to(root).as_posix(), path.stat()
                state = stat.st_ino, stat.st_size, stat.st_mtime_ns
                if name not in self._unchanged or self._unchanged[name][0] != state:
                    self._unchanged[name] = state, list(self._store(file))
                files[name] = self._unchanged[name][1]
        return files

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
