"""A save takes the same work however many came before it, and the mirror still holds what the folder does."""

import json
import os
import random
import sys
from collections import Counter

import pytest

from framework.checkpoint.store import CheckpointStore
from framework.distributed.context import ProcessContext
from framework.mirror import blocks
from framework.mirror.bucket import Bucket
from framework.mirror.manifest import read_latest
from framework.mirror.mirror import Mirror, MirrorTarget
from framework.mirror.uploading import Leader
from framework.run_folder.checkpoints import FILE_NAME, folder_name
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import append_row, extend_last_row
from framework.run_folder.retention import Saved
from tests.support.project import PATIENCE


class Launch:
    """Saves as the loop does, but makes the mirror's rounds itself, so that no thread decides what one holds."""

    def __init__(self, path, url, keep):
        self.folder, self.keep, self.backups, self.best, self.count = RunFolder(path), keep, [], [], 0
        path.mkdir(), self.folder.write_record({"id": "run"}), self.folder.summary.write_text("{}")
        self.store, self.mirror = CheckpointStore(self.folder), Mirror(MirrorTarget(url), self.folder)
        self.mirror.claim()
        self.mirror.release(PATIENCE)  # so that no renewal writes meanwhile
        hosts = ProcessContext(device=None)
        self.leader = Leader(self.mirror.bucket, self.folder, hosts, lambda: self.mirror.publisher(0, keep), None)

    def save(self, is_backup=False, is_best=False, is_again=False):
        self.count += not is_again
        self.name = name = folder_name(0, self.count, self.count)
        append_row(self.folder.metrics, {"iter": self.count, "padding": "x" * 100})
        self.store.receive(name, [FILE_NAME], lambda _, path: path.write_bytes(random.randbytes(64)))
        self.backups = [other for other in self.backups[-3:] if other != name] + [name] * is_backup
        self.best = [name] if is_best else self.best
        self.store.prune(self.keep, saved := Saved(name, self.best, self.backups))
        self.leader.note_saved(saved)

    def step(self):
        extend_last_row(self.folder.metrics, {"logged": random.randrange(10, 99)})
        append_row(self.folder.path / self.name / "journal.jsonl", {"loss": random.randrange(2)})

    def upload(self):
        """Returns the number of rounds."""
        rounds = 1
        while self.leader._round(is_last=False):
            rounds += 1
        return rounds


@pytest.fixture(autouse=True)
def _small_blocks_and_no_syncs(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK", 512), monkeypatch.setattr(os, "fsync", lambda _: None)
    random.seed(0)


def calls_in(action):
    """Of all functions, whether written in Python or built in. So it counts requests and reads of files too."""
    calls = Counter()
    sys.setprofile(lambda frame, event, _: calls.update([event]))
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls["call"] + calls["c_call"]


@pytest.mark.parametrize("has_backups", [False, True])
@pytest.mark.parametrize("has_mirror", [False, True])
def test_a_save_takes_no_more_calls_after_hundreds_than_after_a_few(tmp_path, url, has_mirror, has_backups):
    launch = Launch(tmp_path / "run", url, keep=None)

    def save(times, uploads=has_mirror):
        for number in range(times):
            launch.save(is_backup=has_backups and number % 4 == 0), launch.step()
            if uploads:
                launch.upload()

    save(16)
    early = calls_in(lambda: save(8))
    save(300, uploads=False), save(4)
    assert calls_in(lambda: save(8)) < 1.05 * early


def test_small_checkpoints_that_have_fallen_behind_catch_up_in_a_few_rounds(tmp_path, url):
    launch = Launch(tmp_path / "run", url, keep=None)
    for _ in range(100):
        launch.save()
    assert launch.upload() == 4 and len(read_latest(Bucket(url)).checkpoints) == 100


@pytest.mark.parametrize("keep", [None, 1, 3])
def test_after_any_saves_the_mirror_has_the_folders_files_and_nothing_else(tmp_path, url, keep):
    launch, bucket = Launch(tmp_path / "run", url, keep), Bucket(url)
    launch.save()
    for _ in range(40):
        for _ in range(random.randrange(4)):
            launch.step()
            kind = random.choice(["regular", "regular", "is_backup", "is_best", "is_again"])
            launch.save(**{} if kind == "regular" else {kind: True})
        launch.step(), launch.upload()
        manifest, attempt = read_latest(bucket), tmp_path / "mirror/attempts/1"
        mirrored = {name: blocks.read_file(bucket, manifest, name) for name in manifest.files}
        for name, stored in manifest.checkpoints.items():
            mirrored[f"{name}/{FILE_NAME}"] = (attempt / stored.folder / FILE_NAME).read_bytes()
        assert json.loads(mirrored.pop("run.json"))["id"] == "run"
        here = [path for path in launch.folder.path.rglob("*") if path.is_file() and path.name != "run.json"]
        assert mirrored == {str(path.relative_to(launch.folder.path)): path.read_bytes() for path in here}
        assert set(bucket.names_below("attempts/1")) == manifest.objects()
