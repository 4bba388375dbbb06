"""Commands that race on one study, and die in the middle of it, on SQLite and on PostgreSQL."""

import shutil
import signal

import pytest

from tests.support import files, toy
from tests.support.project import have_ended, wait_for
from tests.support.searches import HELD, LOSS, Search
from tests.support.servers import postgresql, storage  # noqa: F401

RATES = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.07]


@pytest.fixture
def study(project, capsys):
    project.write_config(HELD)
    return Search(project, capsys).write(f"{LOSS}method: grid\nparameters:\n  optim.lr: {{values: {RATES}}}\n")


@pytest.mark.slow
def test_two_commands_race_on_a_grid_and_one_is_killed(study, project, storage):  # noqa: F811
    hold = project.write("hold 7", "")
    doomed, survivor = (study.start("--workers=2", *storage) for _ in range(2))
    wait_for(lambda: len(study.held()) == 4, "four trials to be under way")
    orphans = doomed.descendants()
    doomed.process.kill()
    wait_for(lambda: have_ended(orphans), "its trials to follow it")
    hold.unlink()
    assert survivor.ends_with(0).out.count(" resumes: ") == 2

    assert study.column("optim.lr") == list(map(str, RATES)) and set(study.column("state")) == {"finished"}
    resumed = [number for number in range(len(RATES)) if "Resuming from" in files.log(study.folder / f"trial-{number}")]
    assert len(resumed) == 2 and (study.folder / "study.db").exists() != bool(storage)
    for number in resumed:
        toy.train(project.root / "unbroken", optim__lr=RATES[number])
        files.assert_same_run(study.folder / f"trial-{number}", project.root / "unbroken")


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_the_same_command_goes_on_after_a_blow(study, project, blow):
    study.run("--count=1")
    first, hold = files.contents(study.folder / "trial-0"), project.write("hold 7", "")
    job = study.start("--set=nap=0.02")
    wait_for(study.held, "a trial to be under way")
    family = job.descendants()
    job.process.send_signal(blow)
    if blow == signal.SIGINT:
        wait_for(lambda: "Stopping" in job.read()[0], "it to notice")
        hold.unlink()
    job.ends_with(130 if blow == signal.SIGINT else -9)
    wait_for(lambda: have_ended(family), "its processes to end")
    hold.unlink(missing_ok=True)

    study.run("--count=2")
    assert study.column("state") == ["finished"] * 3 and files.contents(study.folder / "trial-0") == first
    assert "Resuming from" in files.log(study.folder / "trial-1")
    toy.train(project.root / "unbroken", optim__lr=RATES[1])
    files.assert_same_run(study.folder / "trial-1", project.root / "unbroken")


def test_postgresql_is_remembered_without_its_password_and_belongs_to_one_folder(study):
    with postgresql() as url:
        assert "hunter2" not in study.run("--storage", url.replace("lab@", "lab:hunter2@"), "--count=1")
        study.run("--count=1")
        assert len(study.rows()) == 2 and not any(b"hunter2" in data for data in files.contents(study.folder).values())
        shutil.move(study.folder, study.folder.with_name("moved"))
        assert "from another folder" in study.run("--storage", url, status=2)
    shutil.rmtree(study.folder)
    assert "Cannot open the database" in study.run("--storage", url, status=2) and not study.folder.exists()
