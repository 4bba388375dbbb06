"""What a launch with no --trainer_mode does with the run that its folder or its mirror holds."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from framework.errors import UsageError
from framework.source import edits
from framework.source.imported import digests
from tests.support import files, toy
from tests.support.project import TOY

PLAIN = """
import importlib
from framework import register_task
from tests.support import toy


@register_task("toy")
class Scaled(toy.Toy):
    def build_model(self):
        return toy.Net(importlib.import_module("sizes").WIDTH)

    def after_step(self):
        if self.num_iterations == 4:
            from late import cooling

    def compute_loss(self, batch):
        return {name: 1.0 * term for name, term in super().compute_loss(batch).items()}


trainer_configs = {
    "data": {"train": {"name": toy.Points, "size": 60}, "num_workers": 1},
    "optim": {"name": "SGD", "lr": 0.02},
    "train": {"batch_size": 24, "iters": 4},
}
"""

# Each failure of training shows the command that the session offers.
OFFERING = """
import os
from framework.session.folder import FolderSession


@register_task("toy")
class Offering(Toy):
    def fail_at(self, moment):
        if os.environ.get("FAIL_AT") == moment:
            print("offer:", FolderSession._current.command_to_go_on("--accept_deviation"), flush=True)
            raise RuntimeError(moment)

    def before_training(self):
        print("accepts:", self.configs.get("accept_deviation", False), flush=True)
        self.fail_at("start")

    def after_step(self):
        super().after_step()
        self.fail_at(str(self.num_iterations))
"""


def call(project, *flags, status=0, env=None):
    actual, out, err = project.call(*flags, env=env)
    assert actual == status, out + err
    return out + err


def paste(project, output, after):
    """Runs the command that follows these words."""
    program, *words = shlex.split(output.partition(after)[2].splitlines()[0])
    status, out, err = project.command(*words)
    assert (program, status) == ("samerun", 0), out + err
    return out + err


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    toy.train(folder := tmp_path_factory.mktemp("unbroken"))
    return folder


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/mirror"


@pytest.mark.oldest
@pytest.mark.parametrize("ending", [{"events": {5: "SIGTERM"}}, {"events": {5: "crash"}}, {"pause_at": 5}])
def test_a_script_goes_on_with_its_unfinished_run(tmp_path, unbroken, ending):
    toy.train(tmp_path, **ending)
    toy.train(tmp_path, data__num_workers=1)
    assert "which has the same config, seed and code" in files.log(tmp_path) and not (tmp_path / "attempts").exists()
    files.assert_same_state(tmp_path, unbroken)


def test_a_killed_command_goes_on_even_if_its_summary_is_torn(project, unbroken):
    call(project, "--set=events={7: 'vanish'}", "--set=checkpoint.every=1", status=7)
    (project.folder / "summary.json").write_text("")
    assert "Resuming from" in call(project)
    files.assert_same_run(project.folder, unbroken)


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({}, {}, "a run that has finished"),
        ({"pause_at": 5}, {"seed": 4}, "another config or seed (seed: 3 -> 4)"),
        ({"pause_at": 5}, {"optim__lr": 0.5}, "another config or seed (optim.lr: 0.02 -> 0.5)"),
        ({"events": {1: "crash"}}, {}, "a run with no checkpoint"),
        ({"pause_at": 5}, {"trainer_mode": "train"}, "Moved earlier files"),
    ],
)
def test_any_other_launch_starts_afresh_and_says_why(tmp_path, first, second, reason):
    toy.train(tmp_path, **first)
    before = files.checkpoints(tmp_path).keys()
    toy.train(tmp_path, **second)
    assert reason in files.log(tmp_path) and "Resuming" not in files.log(tmp_path)
    assert files.checkpoints(tmp_path / "attempts/1").keys() == before


def test_a_script_goes_back_to_an_attempt_as_the_log_says(tmp_path, unbroken):
    toy.train(tmp_path, pause_at=6)
    toy.train(tmp_path, seed=4, pause_at=1)
    trainer = toy.Toy(toy.config(tmp_path))
    exec(files.log(tmp_path).partition("attempt, call ")[2].partition(" before train()")[0])
    trainer.train()
    files.assert_same_run(tmp_path, unbroken)


def test_a_set_value_that_is_left_out_is_another_config_and_the_logs_command_goes_back(project, tmp_path):
    call(project, "--set=optim.lr=0.05", "--pause_at=6")
    output = call(project, "--set=model.width=8", "--pause_at=1")
    assert "optim.lr: 0.05 -> 0.02" in output and "Remembered" not in output
    assert "at iteration 6." in paste(project, output, "To go on with that attempt, run: ")
    toy.train(tmp_path / "expected", optim__lr=0.05)
    files.assert_same_run(project.folder, tmp_path / "expected")


def test_only_what_keeps_checkpoints_safe_is_remembered(project, tmp_path, url):
    call(project, f"--set=checkpoint.mirror={url}", "--set=checkpoint.keep=9", "--set=data.root=/a", "--pause_at=6")
    call(project)
    config = yaml.safe_load((project.folder / "config_train.yaml").read_text())
    assert config["checkpoint"] == {"every": 4, "keep": 9, "mirror": url} and "root" not in config["data"]
    assert list(tmp_path.glob("mirror/attempts/1/*/*iter[[]12]*"))


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("output/toy/group/run/run.py", '"num_workers": 1', '"num_workers": 0,  # for now\n', None),
        ("output/toy/group/run/run.py", '"lr": 0.02', '"lr": 0.03', "(optim.lr: 0.02 -> 0.03)"),
        ("output/toy/group/run/run.py", "1.0 * term", "2.0 * term", "other code (output/toy/group/run/run.py)"),
        ("sizes.py", "16", "128", "other code (sizes.py)"),
        ("late/rates.py", "0.9", "0.75", "other code (late/rates.py)"),
        ("unused.py", "1", "22", None),
    ],
)
def test_edits_of_the_config_file_and_of_a_module_that_is_imported_late(project, name, old, new, reason):
    project.write_config(PLAIN)
    project.write("sizes.py", "WIDTH = 16"), project.write("unused.py", "X = 1")
    project.write("late/cooling.py", "from .rates import RATE"), project.write("late/rates.py", "RATE = 0.9")
    call(project, "--pause_at=2")
    edit(project.root / name, old, new)
    output = call(project)
    assert (reason or "Going on with the run") in output
    assert ("at iteration 2." in output) == (reason is None) != (project.folder / "attempts").exists()


@pytest.mark.parametrize(
    ("before", "after", "is_edit"),
    [
        ("x = f('a', 1)", 'x = f(\n    "a", 1,  # why\n)', False),
        ("api_key = '***'", "api_key = 'new'", False),
        ("trainer_configs = dict(a=f, b=dict(c=1))", "trainer_configs = dict(a=f)", False),
        ("trainer_configs = g()", "trainer_configs = g()\ntrainer_configs['data']['num_workers'] = 2", False),
        ("trainer_configs = {'t': Crop('left')}", "trainer_configs = {'t': Crop('right')}", True),
        ("weights = {'cat': 1}", "weights = {'cat': 2}", True),
        ("x = 1", "x = (", True),
    ],
)
def test_what_counts_as_an_edit(monkeypatch, before, after, is_edit):
    monkeypatch.setattr(edits, "sources_in_use", lambda: {"a.py": after.encode()})
    assert edits.edited_code(digests({"a.py": before.encode()}), lambda _: before.encode()) == ["a.py"] * is_edit


def test_a_constructor_may_change_its_config(project):
    project.write_config(
        TOY
        + """
@register_task("toy")
class Filling(Toy):
    def __init__(self, configs):
        super().__init__(configs | {"classes": 3})
"""
    )
    call(project, "--pause_at=3")
    assert "at iteration 3." in call(project, "--pause_at=4")


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_an_earlier_release_goes_on(tmp_path, version):
    shutil.copytree(files.FIXTURES / f"format_{version}/stopped", tmp_path, dirs_exist_ok=True)
    if version == 2:  # the toy has been edited since. The packages stay those of that time.
        index = json.loads((file := tmp_path / "code/samerun-code.json").read_text())
        index["versions"][0]["files"] |= digests({"external/tests/support/toy.py": Path(toy.__file__).read_bytes()})
        file.write_text(json.dumps(index))
    toy.train(tmp_path, checkpoint={"every": None, "keep": 1})
    assert "at iteration 6." in files.log(tmp_path) and not (tmp_path / "attempts").exists()
    assert ("no record of its code" in files.log(tmp_path)) == (version == 1)


def test_a_run_whose_checkpoints_are_all_damaged_stops_and_keeps_them(tmp_path):
    toy.train(tmp_path, pause_at=5)
    for file in tmp_path.glob("epc*/ckpt.pth.tar"):
        file.write_bytes(b"")
    with pytest.raises(UsageError, match=r'None of the run.s checkpoints loads.*"trainer_mode": "train"'):
        toy.train(tmp_path)
    assert not (tmp_path / "attempts").exists()


def test_a_run_that_diverged_does_so_again_without_losing_its_checkpoints(project):
    project.write_config(
        TOY
        + """
@register_task("toy")
class Diverging(Toy):
    def compute_loss(self, batch):
        return sum(super().compute_loss(batch).values()) * (float("nan") if self.num_iterations > 6 else 1)
"""
    )
    call(project, status=1)
    before = files.checkpoints(project.folder).keys()
    assert "Going on with the run" in call(project, status=1)
    assert files.summary(project.folder)["diverged"] and files.checkpoints(project.folder).keys() == before


NOTEBOOK = """
import linecache, sys

def run_cell(name, text):
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    exec(compile(text, name, "exec"), globals())

from tests.support import toy
CELL = "class Mine(toy.Toy):\\n    def after_step(self):\\n        self.heat *= {}\\n"
for number, (factor, pause) in enumerate([(0.5, 2), (0.5, 3), (0.7, 1)]):
    run_cell(f"<cell {number}>", CELL.format(factor))
    toy.train("run", Mine, pause_at=pause)
"""


@pytest.mark.slow
def test_a_class_in_a_notebook_is_code_too(project):
    project.spawn([sys.executable, "-c", NOTEBOOK]).ends_with(0)
    assert "other code (notebook/Mine.py)" in files.log(project.root / "run")
    assert "at iteration 2." in files.log(project.root / "run/attempts/1")


@pytest.mark.slow
def test_a_launched_function_goes_on_on_another_count_until_its_script_is_edited(project):
    script = project.write(
        "script.py",
        """
        import sys, samerun
        from tests.support import toy

        def train(pause):
            toy.train("run", pause_at=pause + 0)

        samerun.launch(train, (int(sys.argv[1]),), nproc=int(sys.argv[2]))
        """,
    )
    project.spawn([sys.executable, script, 2, 2]).ends_with(0)
    assert "at iteration 2." in project.spawn([sys.executable, script, 3, 1]).ends_with(0).out
    edit(script, "+ 0", "+ 1")
    assert "other code (script.py)" in project.spawn([sys.executable, script, 1, 1]).ends_with(0).out


# With a mirror.


def test_a_kept_disk_goes_on_from_whichever_is_further(tmp_path, url, unbroken):
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=3)
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=6)
    toy.train(tmp_path / "b", checkpoint__mirror=url, pause_at=9)
    toy.train(tmp_path / "a", checkpoint__mirror=url)
    assert [f"tar, at iteration {step}." in files.log(tmp_path / "a") for step in (3, 6, 9)] == [True] * 3
    files.assert_same_run(tmp_path / "a", unbroken)
    assert [path.name for path in tmp_path.glob("mirror/attempts/*")] == ["1"]


def test_a_disk_with_an_old_run_goes_on_with_the_mirrors_and_a_stale_one_is_refused(tmp_path, url):
    toy.train(tmp_path / "old", seed=4)
    toy.train(tmp_path / "a", checkpoint__mirror=url, pause_at=3)
    toy.train(tmp_path / "old", checkpoint__mirror=url, pause_at=6)
    assert "tar, at iteration 3." in files.log(tmp_path / "old")
    toy.resume(tmp_path / "old", checkpoint__mirror=url, pause_at=9, optim__lr=0.5)
    with pytest.raises(UsageError, match=r"another config or seed \(optim.lr: 0.5 -> 0.02\)"):
        toy.train(tmp_path / "a", checkpoint__mirror=url)


def test_other_code_on_an_empty_disk_is_refused_unless_the_mirror_has_no_checkpoint(project, url):
    project.write_config(TOY + "BUG = 1")
    mirror = f"--set=checkpoint.mirror={url}"
    call(project, "--out_dir=a", mirror, "--set=events={1: 'crash'}", status=1)
    edit(project.config, "BUG = 1", "BUG = 2")
    call(project, "--out_dir=b", mirror, "--pause_at=3")
    edit(project.config, "BUG = 2", "BUG = 3")
    assert "holds a run with other code (output/toy" in call(project, "--out_dir=c", mirror, status=2)


@pytest.mark.parametrize(("fresh_start_has_mirror", "place"), [(True, "a"), (False, "a"), (True, "{url}")])
def test_going_back_to_an_attempt_keeps_the_mirror(project, url, unbroken, fresh_start_has_mirror, place):
    mirror = f"--set=checkpoint.mirror={url}"
    call(project, "--out_dir=a", mirror, "--pause_at=6")
    call(project, "--out_dir=a", *[mirror] * fresh_start_has_mirror, "--trainer_mode=train", "--pause_at=1")
    call(project, "--out_dir=a", f"--resume_from={place.format(url=url)}/attempts/1")
    assert "tar, at iteration 12." in call(project, "--out_dir=b", mirror, "--trainer_mode=train_resume")
    files.assert_same_run(project.root / "b", unbroken)


def test_going_back_to_a_checkpoint_from_before_the_mirror_keeps_it(project, url):
    call(project, "--pause_at=3")
    call(project, f"--set=checkpoint.mirror={url}", "--pause_at=6")
    [first] = project.folder.glob("*iter[[]3]*")
    assert f"Mirroring to {url}" in call(project, "--resume_from", first, "--pause_at=4")


# --accept_deviation, and the command that offers it.


def test_a_deviation_is_accepted_for_one_launch_and_not_for_a_requeued_job(project):
    project.write_config(TOY + OFFERING)
    job = {"SLURM_JOB_ID": "7"}
    assert "accepts: True" in call(project, "--accept_deviation", "--pause_at=1", env=job)
    assert "accepts: False" in call(
        project, "--accept_deviation", "--pause_at=2", env=job | {"SLURM_RESTART_COUNT": "1"}
    )
    assert "accepts: True" in call(project, "--accept_deviation", "--pause_at=3", "--trainer_mode=train_resume")
    assert "accepts: False" in call(project, "--pause_at=4", "--trainer_mode=train_resume")
    edit(project.config, "config()", "config(accept_deviation=True)")
    assert "accept_deviation is for one launch" in call(project, status=2)


@pytest.mark.parametrize(("moment", "resumes_at"), [("start", 3), ("8", 6)])
def test_the_offered_command_works_when_pasted(project, tmp_path, moment, resumes_at):
    project.write_config(TOY + OFFERING)
    secret = "--set=api_key=hunter2"
    call(project, "--out_dir=my run", secret, "--pause_at=3")
    flags = ["--out_dir=my branch", "--resume_from=my run", secret, "--set=note=it's [1]", "--pause_at=9"]
    output = call(project, *flags, "--set=checkpoint.every=3", status=1, env={"FAIL_AT": moment})
    assert "hunter2" not in output
    output = paste(project, output, "offer: ")
    assert f"tar, at iteration {resumes_at}." in output and "accepts: True" in output
    record = json.loads((tmp_path / "my branch/run.json").read_text())
    assert {"api_key=hunter2", "note=it's [1]"} <= set(record["overrides"])
    assert files.summary(tmp_path / "my branch")["iter"] == 9 and not list(tmp_path.glob("my branch/attempts/*/epc*"))
