"""`--eval_path` and `--resume_from` with the URL of a mirror."""

import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from framework.errors import UsageError
from framework.launching.request import LaunchRequest
from framework.mirror.manifest import Manifest
from framework.mirror.reading import MirroredRun
from framework.run_folder.checkpoints import FILE_NAME
from framework.session.folder import FolderSession

_FETCHED = ".fetched"


@contextmanager
def with_local_paths(request: LaunchRequest, session: FolderSession) -> Iterator[LaunchRequest]:
    """The request with a copy in the place of its URL. The copy lies in the run's folder, for this launch alone."""
    if (url := request.url_to_read) is None:
        yield request
        return
    if session.restarted and request.resume_from and session.checkpoints():  # it has gone past that
        yield replace(request, resume_from=None, trainer_mode="train_resume")
        return
    source, evaluates = MirroredRun(url), not request.trains
    top = f"{_FETCHED}/{zlib.crc32(source.url.encode()):08x}/{source.url.rpartition('/')[2]}"

    def choose(manifest: Manifest) -> list[str]:
        if not manifest.checkpoints:
            raise UsageError(f"The mirror {source.url} holds no checkpoint yet. Wait for one, or give another URL.")
        if not evaluates:
            return manifest.needed_to_resume
        files = [root / top / name / FILE_NAME for name in manifest.checkpoint_names]
        return [file.parent.name for file in request.chosen_among(root / top, files, source.url)]

    def clear() -> None:
        if session.owners.has_this_rank:
            shutil.rmtree(root / _FETCHED, ignore_errors=True)

    root = session.folder.path
    clear()  # what a killed launch has left
    try:
        session.context.on_main_patiently(lambda: source.copy(root / top, choose=choose))
        session.owners.broadcast(root, top)
        session.fetched = root / top, source.url
        path = str(root / top / (source.checkpoint or ""))
        yield replace(request, eval_path=path) if evaluates else replace(request, resume_from=path)
        session.context.barrier()  # waits until no rank reads the copy
    finally:
        clear()
