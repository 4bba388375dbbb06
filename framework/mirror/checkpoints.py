"""Moving checkpoints to and from a mirror. They have checksums of their own, which whoever loads one checks."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from framework.atomic_files import replacing
from framework.checkpoint.reading import peek_at_checkpoint
from framework.checkpoint.store import CheckpointStore
from framework.distributed.context import ProcessContext
from framework.mirror.blocks import download_file
from framework.mirror.bucket import Bucket, Unreachable
from framework.mirror.manifest import Manifest, StoredCheckpoint, Version
from framework.run_folder.checkpoints import FILE_NAME, shard_files
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import JOURNAL

_TAIL = 2**16  # bytes. An archive ends with the checksums of its content.


def digest_of(file: BinaryIO) -> str:
    size = os.fstat(file.fileno()).st_size
    return hashlib.sha256(b"%d" % size + os.pread(file.fileno(), _TAIL, max(size - _TAIL, 0))).hexdigest()[:16]


def is_stored(folder: RunFolder, name: str, manifest: Manifest) -> bool:
    """Whether the folder's checkpoint of that name is the very one that the manifest lists."""
    with suppress(FileNotFoundError, KeyError), (folder.path / name / FILE_NAME).open("rb") as file:
        return digest_of(file) == manifest.checkpoints[name].digest
    return False


def size_here(folder: RunFolder, name: str) -> int:
    """The bytes that this host has of a checkpoint. One that has been pruned has none."""
    main = folder.path / name / FILE_NAME
    with suppress(FileNotFoundError):
        return sum(file.stat().st_size for file in (main, *shard_files(main)))
    return 0


def upload_checkpoints(
    bucket: Bucket, folder: RunFolder | None, names: Sequence[str], version: Version, hosts: ProcessContext
) -> dict[str, StoredCheckpoint]:
    """Those that the hosts have whole between them. A collective, in which one rank gives each folder."""
    with ExitStack() as stack:
        # All are opened at once, before any can be pruned.
        opened = {name: _open(folder, name, hosts.is_main, stack) if folder else ({}, {}) for name in names}
        described = hosts.on_main(lambda: {name: _describe(name, *opened[name], version) for name in names})
        by_host = hosts.all_gather_object({name: (list(files), shards) for name, (files, shards) in opened.items()})
        whole, failure = {}, None
        try:
            for name, stored in described.items():
                # Another host may have shards of that name from an earlier save.
                have = [of[name][0] if of[name][1] == by_host[0][name][1] else [] for of in by_host]
                sender = {file: host for host, files in reversed(list(enumerate(have))) for file in files}
                if stored is not None and sender.keys() >= set(stored.files):
                    for file in (file for file in stored.files if sender[file] == hosts.rank):
                        bucket.upload(opened[name][0][file], f"{version.folder}/{stored.folder}/{file}")
                    whole[name] = stored
        except Unreachable as error:
            failure = str(error)
    for first in filter(None, hosts.all_gather_object(failure)):  # waits for every host's upload
        raise Unreachable(first)
    return whole


def _open(folder: RunFolder, name: str, is_main: bool, stack: ExitStack) -> tuple[dict[str, BinaryIO], dict[str, str]]:
    """The files that are here, and the checksum of each shard file that the checkpoint has anywhere."""
    main, files = folder.path / name / FILE_NAME, dict[str, BinaryIO]()
    with suppress(FileNotFoundError):
        files[FILE_NAME] = stack.enter_context(main.open("rb"))
        record = peek_at_checkpoint(main).get("shards", {}) if shard_files(main) else {}
        shards = {f"{record['folder']}/{file}": checksum for file, checksum in record.get("files", {}).items()}
        for file in shards:
            with suppress(FileNotFoundError):
                files[file] = stack.enter_context((main.parent / file).open("rb"))
        if os.path.samestat(main.stat(), os.fstat(files[FILE_NAME].fileno())):  # not pruned or replaced meanwhile
            return {file: opened for file, opened in files.items() if is_main or file != FILE_NAME}, shards
    return {}, {}


def _describe(name: str, files: dict[str, BinaryIO], shards: dict[str, str], at: Version) -> StoredCheckpoint | None:
    if not files:
        return None
    digest = digest_of(files[FILE_NAME])
    return StoredCheckpoint(folder=f"{at.launch}/{name}.{digest[:8]}", files=[*shards, FILE_NAME], digest=digest)


def download_checkpoint(bucket: Bucket, manifest: Manifest, name: str, folder: RunFolder) -> None:
    """It appears whole or not at all. Raises FileNotFoundError if the mirror has lost a part of it."""
    stored, target = manifest.checkpoints[name], folder.path / name

    def download(file: str, path: Path) -> None:
        bucket.download(f"{manifest.version.folder}/{stored.folder}/{file}", path)

    if not (target / FILE_NAME).exists():
        CheckpointStore(folder).receive(name, stored.files, download)
    elif is_stored(folder, name, manifest):  # the other hosts had the other shards
        for file in (file for file in stored.files if not (target / file).exists()):
            with replacing(target / file, draft=target / ".downloading") as draft:  # so kills leave one at most
                download(file, draft)
                (target / file).parent.mkdir(exist_ok=True)
    if (journal := f"{name}/{JOURNAL}") in manifest.files and not (folder.path / journal).exists():
        download_file(bucket, manifest, journal, folder.path)
