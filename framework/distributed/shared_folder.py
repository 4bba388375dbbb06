"""Which ranks see the run's folder, and passing files to those that do not."""

import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from framework.distributed import failures
from framework.distributed.context import ProcessContext
from framework.errors import UsageError, abridge
from framework.run_folder.folder import RunFolder

T = TypeVar("T")

NFS_LAG = 10.0  # seconds that a rank looks for a new file
_CHUNK = 2**25  # bytes


@dataclass(frozen=True)
class FolderOwners:
    """The ranks that write the run's folder: rank 0, and the first on each host that does not see rank 0's."""

    ranks: list[int]
    context: ProcessContext

    @property
    def has_this_rank(self) -> bool:
        return self.context.rank in self.ranks

    def on_each(self, action: Callable[[], T]) -> T | None:
        """Call it on each owner, and give rank 0's result. A collective."""
        result = action() if self.has_this_rank else None
        return self.context.all_gather_object(result)[0]  # waits for every owner

    def broadcast(self, root: Path, top: str) -> None:
        """Copy rank 0's `root / top` to the same place below the other owners' `root`. A collective."""
        if len(self.ranks) == 1:
            return
        found = (path for path in (root / top).rglob("*") if path.is_file())
        for name, size in self.context.on_main(
            lambda: [(path.relative_to(root), path.stat().st_size) for path in found]
        ):
            receives = self.has_this_rank and not self.context.is_main
            if receives:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(b"")
            for start in range(0, size, _CHUNK):
                chunk = self.context.on_main(_reader(root / name, start))
                if receives:
                    with (root / name).open("ab") as file:
                        file.write(chunk)
        self.context.barrier()  # waits until every owner has written


def _reader(path: Path, start: int) -> Callable[[], bytes]:
    def read() -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(_CHUNK)

    return read


def find_folder_owners(folder: RunFolder, context: ProcessContext, may_be_several: bool = False) -> FolderOwners:
    """Rank 0 may come back on any host. One that sees neither the folder nor a mirror would then start afresh."""
    if context.world_size == 1:
        return FolderOwners([0], context)
    probe = folder.path / context.on_main(lambda: _create_probe_file(folder).name)
    answers = context.all_gather_object((_appears(probe), socket.gethostname()))  # waits for every look
    if context.is_main:
        probe.unlink()
    blind = {rank: host for rank, (sees, host) in enumerate(answers) if not sees}
    if blind and not may_be_several:
        who = abridge((f"rank {rank} on {host}" for rank, host in blind.items()), 4)
        raise UsageError(
            f"The run folder {folder.path} is not shared: {who} cannot see what rank 0 writes there. Put it on a file "
            "system that every host mounts, with --out_dir, or give the run a checkpoint.mirror."
        )
    return FolderOwners([0, *_first_of_each_folder(folder, context, context.rank in blind)] if blind else [0], context)


def _first_of_each_folder(folder: RunFolder, context: ProcessContext, takes_part: bool) -> list[int]:
    mine = _create_probe_file(folder) if takes_part else None
    names = context.all_gather_object(mine and mine.name)  # waits for every probe
    seen = {path.name for path in folder.path.iterdir()} if takes_part else set()
    firsts = context.all_gather_object(next((rank for rank, name in enumerate(names) if name in seen), 0))
    if mine is not None:
        mine.unlink()
    return sorted(set(firsts) - {0})


def _create_probe_file(folder: RunFolder) -> Path:
    folder.path.mkdir(parents=True, exist_ok=True)
    (probe := folder.path / f".probe-{uuid.uuid4().hex}").touch()
    return probe


def _appears(file: Path) -> bool:
    """An NFS client remembers for a while that a name was missing. Listing the folders above makes it look again."""

    def found() -> bool:
        return file.exists() or bool(list(file.parents[1].glob("*")) and list(file.parent.glob(file.name)))

    failures.wait_until(found, NFS_LAG)
    return found()
