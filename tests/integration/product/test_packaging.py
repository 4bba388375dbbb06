"""Samerun as a user installs it, away from this checkout."""

import shutil
import site
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support import files
from tests.support.project import ROOT

AWAY = {"PYTHONPATH": None}


@pytest.fixture
def source(tmp_path):
    """A copy, because building writes into the tree."""
    ignored = shutil.ignore_patterns(".*", "epc*", "attempts", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def install(project, requirement):
    """Into a new environment that borrows this one's dependencies, but not its editable Samerun."""
    home = project.root / "env"
    venv.create(home)
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip = [home / "bin/python", "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-I"]
    project.spawn([*pip, requirement], env=AWAY).ends_with(0)
    where = project.spawn([home / "bin/python", "-c", "import samerun.tasks; print(samerun)"], env=AWAY).ends_with(0)
    assert str(home) in where.out
    return home / "bin"


@pytest.mark.slow
def test_from_the_wheel_a_new_project_trains_at_once(project, source):
    project.spawn([sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir=dist", source]).ends_with(0)
    (wheel,) = project.root.glob("dist/*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"framework", "samerun"}
    programs = install(project, wheel)

    project.spawn([programs / "samerun", "new", "my lab"], env=AWAY).ends_with(0)
    project.config = project.root / "my lab/output/spirals/toy/mlp/mlp.py"
    project.run("--nproc", 2, before=[programs / "python", "my lab/tools/main.py"], env=AWAY)
    assert files.summary(project.config.parent)["last"]["val/accuracy"] > 0.9
    assert (project.root / "my lab/.gitignore").exists()
    assert "exists already" in project.spawn([programs / "samerun", "new", "my lab"], env=AWAY).ends_with(2).err


@pytest.mark.slow
def test_from_a_git_url_the_doctor_finds_all_well(project, source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "copy"]):
        subprocess.run(["git", *command], cwd=source, check=True)
    programs = install(project, f"git+{source.as_uri()}")
    report = project.spawn([programs / "samerun", "doctor"], env=AWAY).ends_with(0).out
    assert all(subject in report for subject in ("torch", "NCCL", "h5py", "works on two processes"))
    project.spawn([programs / "samerun", "new", "lab"], env=AWAY).ends_with(0)
    assert (project.root / "lab/trainers/spirals.py").exists()


@pytest.mark.slow
def test_the_doctor_reports_an_all_reduce_that_fails(project):
    job = project.spawn([sys.executable, "-m", "samerun", "doctor"], env={"GLOO_SOCKET_IFNAME": "no-such-link"})
    assert "FAILED" in job.ends_with(1).out
