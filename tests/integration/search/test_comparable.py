"""A search ranks only runs of one code and one config, and remembers its `--set` values safely."""

import json
import sqlite3
import stat
from contextlib import closing

import pytest

from tests.support import files
from tests.support.project import wait_for
from tests.support.searches import HELD, LOSS, Search

GRID = LOSS + "method: grid\nparameters:\n  optim.lr: {values: [0.01, 0.02, 0.03, 0.04]}\n"
POPULATION = LOSS + "population: 2\ninterval: 6\nparameters:\n  optim.lr: {values: [0.03]}\n"
SCALED = """
from lab.scale import SCALE
loss = Toy.compute_loss
Toy.compute_loss = lambda self, batch: loss(self, batch)["fit"] * SCALE
"""


def search(project, capsys, command):
    project.write_config(HELD + SCALED)
    project.write("lab/scale.py", "SCALE = 1\n")
    return Search(project, capsys, command).write(GRID if command == "study" else POPULATION)


@pytest.fixture
def study(project, capsys):
    return search(project, capsys, "study")


@pytest.fixture
def pbt(project, capsys):
    return search(project, capsys, "pbt")


def change_record(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def readable_files_with(text, folder):
    readable = [file for file in folder.rglob("*") if file.is_file() and file.stat().st_mode & stat.S_IROTH]
    return [file for file in readable if text.encode() in file.read_bytes()]


def test_a_study_remembers_its_overrides_and_refuses_other_ones(study):
    study.run("--count=1", "--set=train.iters=5")
    assert "As in an earlier command: --set train.iters=5" in study.run("--count=1")
    assert "train.iters: 5 -> 6" in study.run("--set=train.iters=6", status=2)
    script = study.run("--dry_run").splitlines()
    assert "--set train.iters=5" in script[-1] and all(line.startswith(("#", "samerun run")) for line in script)
    assert study.column("iter") == ["5", "5"] and "code" not in study.rows()[0]


@pytest.mark.slow
def test_a_study_stops_at_edited_code_until_that_is_accepted(study, project):
    study.run("--count=1")
    project.write("lab/scale.py", "SCALE = 20\n")
    for flags in ([], ["--dry_run"]):
        assert "trial-0 ran with other code (lab/scale.py)" in study.run(*flags, status=2)
    assert len(study.rows()) == 1
    assert "not all run the same code, because of changes to lab/scale.py." in study.run(
        "--count=1", "--accept_deviation"
    )
    study.run("--count=1")
    assert "changes to lab/scale.py, the config." in study.run("--set=model.width=4", "--accept_deviation")
    assert study.column("code") == ["1", "2", "2", "3"] and "same code" in study.run("--best")
    assert [trial["code"] for trial in json.loads((study.folder / "study.json").read_text())["trials"]] == list("1223")


def test_edits_that_change_no_trial_stop_nothing(study, project):
    project.write_config(HELD + SCALED + "trainer_configs['optim']['lr'] = 0.5\n")
    study.run("--count=1")
    project.write("lab/scale.py", "# A factor.\nSCALE = (1)\n")
    project.write_config(HELD + SCALED + "trainer_configs['optim']['lr'] = 0.01\n")
    assert "same code" not in study.run("--count=1", "--set=checkpoint.keep=1") and "code" not in study.rows()[0]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--snapshot"]])
def test_the_project_may_be_edited_while_a_study_runs(study, project, flags):
    hold = project.write("hold 1", "")
    job = study.start("--count=2", *flags)
    wait_for(study.held, "the first trial")
    (project.root / "lab/scale.py").unlink()
    project.config.write_text("half of an edit (")
    hold.unlink()
    assert "2 finished" in job.ends_with(0).out and "same code" not in job.out + job.err
    assert "these have changed since trial" in job.err
    assert (study.folder / "trial-1/code/1/lab/scale.py").read_text() == "SCALE = 1\n"
    assert [path.name for path in project.folder.glob(".snapshot*")] == [".snapshots"] * len(flags)


@pytest.mark.slow
def test_the_project_may_be_edited_while_a_population_runs(pbt, project):
    hold = project.write("hold 1", "")
    job = pbt.start("--workers=1")
    wait_for(pbt.held, "the first member")
    project.write("lab/scale.py", "SCALE = 20\n")
    hold.unlink()
    assert "other code" not in job.ends_with(0).err
    assert (pbt.folder / "member-1/code/1/lab/scale.py").read_text() == "SCALE = 1\n"


EDITS_A_LIBRARY = """
import sys
sys.path.insert(0, {folder!r})
import library
Held.on_first_step = Held.after_step
Held.after_step = lambda self: (pathlib.Path(library.__file__).write_text("SIZE = 20"), self.on_first_step())[1]
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["study", "pbt"])
def test_an_edit_outside_the_project_stops_a_running_search(project, capsys, tmp_path_factory, command):
    running, outside = search(project, capsys, command), tmp_path_factory.mktemp("outside")
    (outside / "library.py").write_text("SIZE = 1")
    project.write_config(HELD + EDITS_A_LIBRARY.format(folder=str(outside)))
    failure = running.run("--workers=1", status=1)
    assert "ran other code than" in failure and "external/library.py" in failure and "--accept_deviation" in failure
    if command == "study":
        assert len(running.rows()) == 2 and "trial-0 ran with other code" in running.run(status=2)


FAILS_IN_THE_SECOND_ROUND = """
def after_step(self):
    assert self.num_iterations < 8 or not pathlib.Path(__file__).with_name("broken").exists()
Held.after_step = after_step
"""


@pytest.mark.slow
def test_a_population_goes_on_with_edited_code_only_if_that_is_accepted(pbt, project):
    project.write_config(HELD + SCALED + FAILS_IN_THE_SECOND_ROUND)
    (broken := project.folder / "broken").touch()
    pbt.run(status=1)
    broken.unlink()
    project.write("lab/scale.py", "SCALE = 20\n")
    assert "ran with other code (lab/scale.py)" in pbt.run("-p", "1", status=2)
    assert "The winner is" in pbt.run("-p", "1", "--accept_deviation")


@pytest.mark.slow
@pytest.mark.parametrize(("command", "first", "later"), [("study", ["--count=1"], ["--count=1"]), ("pbt", [], ["-p1"])])
def test_a_secret_is_not_stored_for_others_and_is_asked_for_again(project, capsys, command, first, later):
    running = search(project, capsys, command)
    assert "hunter2" not in running.run(*first, "--set=api_key=hunter2")
    assert readable_files_with("hunter2", project.folder) == []
    assert "Give them again: --set api_key=..." in running.run(*later, status=2)
    running.run(*later, "--set=api_key=hunter2")


@pytest.fixture
def named_code(project):
    """An entry for a function whose module leaves a file when it is imported."""
    name = f"theirs_{project.root.name}"  # so that no other test has given it
    project.write(f"{name}.py", "open(__file__ + '.ran', 'w').close()\ndef make(): pass\n")
    yield f"{name}.make"
    assert not list(project.root.glob("*.ran"))


def test_a_study_from_elsewhere_runs_no_code_that_it_names(study, named_code):
    study.run("--count=1")
    change_record(study.folder / "study.json", overrides=[f"model={named_code!r}"])
    assert "'model' names code to run" in study.run(status=2)
    change_record(study.folder / "study.json", overrides=[])
    with closing(sqlite3.connect(study.folder / "study.db")) as database, database:
        values = json.dumps(f"model: {named_code}")
        database.execute("UPDATE trial_user_attributes SET value_json = ? WHERE key = 'values'", [values])
        database.execute("UPDATE trials SET state = 'RUNNING'")
    assert "'model' names code to run" in study.run("--set=model=Identity", status=2)


@pytest.mark.slow
def test_a_population_from_elsewhere_runs_no_code_that_it_names(pbt, project, named_code):
    pbt.run()
    record, replay = json.loads((file := pbt.folder / "population.json").read_text()), ["--replay", "1"]
    for change in ({"overrides": [f"model={named_code!r}"]}, {"fixed": record["fixed"] | {"model": named_code}}):
        file.write_text(json.dumps(record | change))
        for flags in (["-p", "1"], replay):
            assert "'model' names code to run" in pbt.run(*flags, status=2)
    file.write_text(json.dumps(record))
    [first, *_] = json.loads((pbt.folder / "best_schedule.json").read_text())["schedule"]
    change_record(pbt.folder / "best_schedule.json", schedule=[first | {"values": {"model": named_code}}])
    assert "'model' names code to run" in pbt.run(*replay, status=2)


def test_ones_own_study_remembers_an_override_that_names_code(study, project):
    project.write("lab/optimizers.py", "import torch\nclass Plain(torch.optim.SGD): pass\n")
    study.run("--count=1", "--set=optim={'name': 'lab.optimizers.Plain', 'lr': 1}")
    study.run("--count=1")
    assert files.load(study.folder / "trial-1")["config"]["optim"]["name"] == "lab.optimizers.Plain"


@pytest.mark.slow
def test_a_study_stops_at_changed_files_until_that_is_accepted(project, capsys):
    pytest.importorskip("pyarrow")
    rows = project.write("rows.csv", "x,y\n1,0\n2,1\n")
    table = {"name": "table", "path": str(rows), "inputs": ["x"], "targets": "y"}
    configs = {"model": {"name": "Linear", "in_features": 1, "out_features": 2}, "train": {"batch_size": 2, "iters": 1}}
    configs["data"] = {"train": table, "evaluate": {"val": table}}
    project.write_config(f"trainer_configs = {configs!r}", task="classification")
    study = Search(project, capsys, "study").write(GRID)
    study.run("--count=2")
    rows.write_text("x,y\n1,1\n2,0\n")
    assert "changed between trials 0 and 2" in study.run(status=1)
    assert "changed between trials 0 and 2" in study.run(status=2)
    study.run("--accept_deviation")
    assert study.column("state") == ["finished"] * 4
