"""Searches on file systems that lack links, or whose flock holds within one node."""

import fcntl
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from framework.search.storage import folder
from framework.search.storage.claims import FileClaims
from tests.support.parts import need_programs
from tests.support.project import TOY, Project
from tests.support.searches import LOSS, Search


@pytest.fixture
def no_links(tmp_path):
    """A real file system with neither hard nor symbolic links, like many mounted buckets."""
    need_programs("mkfs.exfat", "mount.exfat-fuse", root=True)
    image, mount = tmp_path / "image", tmp_path / "mount"
    mount.mkdir(), image.touch(), os.truncate(image, 2**26)
    subprocess.run(["mkfs.exfat", image], check=True, stdout=subprocess.DEVNULL)
    if subprocess.run(["mount", "-t", "exfat-fuse", "-o", "loop", image, mount], check=False).returncode:
        pytest.skip("cannot mount an image through FUSE")
    try:
        (mount / "file").touch()
        with pytest.raises(OSError):
            (mount / "link").hardlink_to(mount / "file")
        yield mount
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)


@pytest.mark.slow
def test_a_study_and_a_population_run_without_links(no_links, capsys):
    with Project(no_links) as project:
        project.write_config(TOY)
        study = Search(project, capsys).write(LOSS + "experiments: [{seed: 1}, {seed: 2}]")
        study.run("--count=1"), study.run()
        assert study.column("state") == ["finished"] * 2

        pbt = Search(project, capsys, "pbt")
        pbt.write(LOSS + "population: 2\ninterval: 6\nparameters: {optim.lr: {min: 0.01, max: 0.1}}")
        assert pbt.start().ends_with(0).err.count("Cannot make the links") == 1
        assert (pbt.folder / "best_weights.pt").exists()


def test_without_hard_links_commands_that_start_together_agree_on_one_record(no_links, monkeypatch):
    def create(study, name):
        study._create({"id": name})
        return study.read()["id"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(create, [folder.StudyFolder(no_links / "together")] * 8, "abcdefgh"))) == 1

    killed = folder.StudyFolder(no_links / "killed")
    killed.path.mkdir(), (killed.path / ".creating").touch()
    monkeypatch.setattr(folder, "_CREATION", 0)
    assert create(killed, "next") == "next" and list(killed.path.iterdir()) == [killed.record]


# On another node of GPFS, flock is granted whatever this node holds.
ON_ANOTHER_NODE = """
import fcntl, pathlib
from framework.search.storage.claims import FileClaims
fcntl.flock = lambda *_: None
print([int(FileClaims(pathlib.Path("claims")).take(number)) for number in range(3)])
"""


def test_a_claim_holds_where_flock_does_not_reach(project):
    with ExitStack() as undo:
        ours = FileClaims(project.root / "claims")
        undo.callback(ours.close)
        assert ours.take(0) and ours.take(1) and not ours.is_free(0)
        ours.release(1)
        assert json.loads(project.spawn([sys.executable, "-c", ON_ANOTHER_NODE]).ends_with(0).out) == [0, 1, 1]
        with Path(project.root, "claims/trial-0").open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which is all that an earlier release looks at
