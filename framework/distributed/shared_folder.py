"""Checking that every rank sees the run's folder."""

import socket
import uuid
from pathlib import Path

from framework.distributed import failures
from framework.distributed.context import ProcessContext
from framework.errors import UsageError, abridge
from framework.run_folder.folder import RunFolder


def check_shared(folder: RunFolder, context: ProcessContext) -> None:
    """Rank 0 may come back on any host. One that cannot see the folder would then start afresh without a word."""
    if context.world_size == 1:
        return

    def leave_mark() -> Path:
        mark = folder.path / f".probe-{uuid.uuid4().hex}"
        mark.touch()
        return mark

    mark = folder.path / context.on_main(leave_mark).name
    answers = context.all_gather_object(
        (_appears(mark), f"rank {context.rank} on {socket.gethostname()}")
    )  # waits for every look
    if context.is_main:
        mark.unlink()
    if blind := [who for sees, who in answers if not sees]:
        raise UsageError(
            f"The run folder {folder.path} is not shared: {abridge(blind, 4)} cannot see what rank 0 writes there. "
            "Put it on a file system that every host mounts, with --out_dir."
        )


def _appears(file: Path) -> bool:
    """An NFS client remembers for a while that a name was missing. Listing the folders above makes it look again."""

    def found() -> bool:
        return file.exists() or bool(list(file.parents[1].glob("*")) and list(file.parent.glob(file.name)))

    failures.wait_until(found, 10)
    return found()
