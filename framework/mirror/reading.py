"""Reading mirrors by their URL, also while a run writes. What is needed is copied to a folder, and read there."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from framework.errors import Unavailable, UsageError, abridge
from framework.mirror.blocks import download_file
from framework.mirror.bucket import Bucket, Unreachable
from framework.mirror.claim import is_held
from framework.mirror.manifest import MANIFESTS, Manifest, read_latest, version_in
from framework.run_folder.folder import RunFolder

# A mirror, and perhaps one of its attempts, and perhaps one checkpoint.
_URL = re.compile(r"(.*?)(?:/attempts/(\d+))?(?:/(epc\[[^/]*\])(?:/ckpt\.pth\.tar)?)?/*", re.DOTALL)
_TRIES = 5
RECORDS = ("run.json", "summary.json", "config_train.yaml", "metrics.jsonl")


def _parts(url: str) -> tuple[str, str | None, str | None]:
    match = _URL.fullmatch(url)
    assert match is not None
    return match[1], match[2], match[3]


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise Unavailable(f"{error} Check the URL, the credentials and the network.") from None


class MirroredRun:
    """A run in a mirror, for a reader that claims nothing."""

    def __init__(self, url: str) -> None:
        root, attempt, self.checkpoint = _parts(url)
        self._bucket, self._attempt = Bucket(root), int(attempt) if attempt else None
        self.url = self._bucket.url + (f"/attempts/{attempt}" if attempt else "")

    def is_alive(self) -> bool:
        with _explained():
            return self._attempt is None and is_held(self._bucket)

    def copy(
        self,
        folder: Path,
        files: Collection[str] = RECORDS,
        choose: Callable[[Manifest], Iterable[str]] = lambda manifest: (),
    ) -> Manifest:
        """`choose` names the checkpoints to copy too, once the files are there. A URL that names one needs none."""
        folder.mkdir(parents=True, exist_ok=True)
        with _explained():
            for _ in range(_TRIES):
                try:
                    return self._copy(folder, files, choose)
                except FileNotFoundError as error:  # its writer has moved on
                    lost = error
        raise UsageError(
            f"The mirror {self.url} lacks a part of its run ({lost}). Try again, or name another checkpoint."
        )

    def _copy(self, folder: Path, files: Collection[str], choose: Callable[[Manifest], Iterable[str]]) -> Manifest:
        if (manifest := read_latest(self._bucket, self._attempt)) is None:
            raise UsageError(f"{self.url} holds no mirror of a run. Give the URL that checkpoint.mirror has.")
        if self.checkpoint and self.checkpoint not in manifest.checkpoints:
            present = abridge(manifest.checkpoint_names, 12) or "none"
            raise UsageError(f"{self.url} has no checkpoint {self.checkpoint}. It has: {present}.")
        for name in manifest.files.keys() & set(files):
            download_file(self._bucket, manifest, name, folder)
        for name in [self.checkpoint] if self.checkpoint else choose(manifest):
            from framework.mirror.checkpoints import download_checkpoint  # late, because it imports torch

            download_checkpoint(self._bucket, manifest, name, RunFolder(folder))
        return manifest


def find_mirrors(url: str) -> list[MirroredRun]:
    """The one at this URL, or those below it."""
    if any(_parts(url)[1:]):
        return [MirroredRun(url)]
    with _explained():
        paths = (f"/{name}".rpartition(f"/{MANIFESTS}/") for name in Bucket(url).names_below())
        below = {path for path, found, name in paths if found and version_in(name)}
    by_number = sorted(below, key=lambda name: (name.rstrip("0123456789"), len(name), name))  # 2 before 10
    return [MirroredRun(url.rstrip("/") + path) for path in by_number]
