"""Studies and populations as format 1 stored them, with their databases as SQL. The fixtures are never rewritten."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support import files
from tests.support.project import TOY
from tests.support.searches import Search

FIXTURES = files.FIXTURES / "format_1"


def restored(project, capsys, command, name):
    search = Search(project, capsys, command).write((FIXTURES / name / "sweep.yaml").read_text())
    search.folder.mkdir(parents=True)
    shutil.copy(FIXTURES / name / f"{name}.json", search.folder)
    with closing(sqlite3.connect(search.folder / f"{name}.db")) as database:
        database.executescript((FIXTURES / name / f"{name}.sql").read_text())
    return search


def test_a_study_keeps_its_trials_and_goes_on(project, capsys):
    study = restored(project, capsys, "study", "study")
    assert "has changed" not in study.run()
    assert study.column("state") == ["finished"] * 3 and study.column("optim.lr") == ["0.01", "0.03", "0.05"]
    assert float(study.column("val/loss")[0]) == 1.054563992023468
    assert [path.name for path in study.folder.glob("trial-*")] == ["trial-2"]


def test_a_population_keeps_its_members_and_goes_on(project, capsys):
    population = restored(project, capsys, "pbt", "population")
    assert "The winner is" in population.run("-p", "1")
    turns = json.loads((population.folder / "history.json").read_text())["turns"]
    assert [turn["values"]["optim.lr"] for turn in turns[:2]] == [0.0566989013844, 0.0619689335211]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "name", "flags"), [("study", "study", []), ("pbt", "population", ["-p", "1"])])
def test_a_search_goes_on_although_its_release_masked_other_keys(project, capsys, command, name, flags):
    project.write_config(TOY + "trainer_configs['pool_token'] = 'cls'")
    search = restored(project, capsys, command, name)
    assert "config or" in search.run(*flags, status=2)
    record = json.loads((file := search.folder / f"{name}.json").read_text())
    file.write_text(json.dumps(record | {"params_hash": "d8876e6c1ebe"}))  # of this config, with pool_token masked
    search.run(*flags)
