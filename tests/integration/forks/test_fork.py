"""`samerun fork`."""

import shlex
import shutil
import signal

import pytest

from tests.support import files, staged, toy
from tests.support.project import TOY, sets, wait_for


def offered(output):
    """The words of the last command in it."""
    return shlex.split("samerun fork " + output.rpartition("samerun fork ")[2].splitlines()[0])[1:]


def pictures(run):
    return files.contents(run / "predictions")


def test_an_unchanged_fork_between_checkpoints_ends_as_its_parent_which_it_leaves_alone(lab):
    """With processes of its own, as a user has them."""
    lab.train("parent")
    parent, fork, before = lab.root / "parent", lab.root / "fork", files.contents(lab.root / "parent")
    lab.edit(lab.project.config, "toy.config(", "toy.config(optim__lr=0.5, ")
    status, out, err = lab.project.command("fork", "parent", "--at=7", "--out_dir=fork")
    assert status == 0 and "iterations 5 to 7 are as before the stop" in out + err
    files.assert_same_run(fork, parent)
    assert pictures(fork) == pictures(parent) and files.contents(parent) == before
    assert files.checkpoints(fork)[4].samefile(files.checkpoints(parent)[4])
    assert {path.name for path in fork.glob("[.a]*")} == {".lock"}
    assert "Finished at iteration 12" in lab.fork("parent", 7, "fork")


@pytest.mark.parametrize("at", [0, 4, 7])
def test_the_new_values_hold_from_the_iteration_on_and_no_earlier(lab, at):
    lab.train("parent", "--set=optim.weight_decay=0.2")
    if at:
        lab.train("by hand", "--set=optim.weight_decay=0.2", f"--pause_at={at}")
    lab.resume("by hand", *sets(optim__weight_decay=0.2, optim__lr=0.1))
    lab.fork("parent", at, "fork", "--set=optim.lr=0.1")
    files.assert_same_state(lab.root / "fork", lab.root / "by hand")
    assert lab.record("fork")["parent"]["iter"] == at and not (lab.root / "fork/attempts").exists()


@pytest.mark.slow
def test_it_follows_the_parents_changes_and_a_fork_of_it_outlasts_both(lab):
    lab.train_with_changes("parent")
    assert list(files.checkpoints(lab.root / "parent")) == [12]
    lab.edit("parts/scale.py", "2.25", "30.0")
    output = lab.fork("parent", 4, "early", "--pause_at=5")
    assert "After iteration 5, the parent changed its code" in output
    lab.fork("parent", 9, "child")
    files.assert_same_run(lab.root / "child", lab.root / "parent")
    (lab.root / "parent").rename(lab.root / "gone")
    lab.fork("child", 8, "grandchild")
    shutil.rmtree(lab.root / "child")
    assert "The bits are the same" in lab.samerun("reproduce", "grandchild", "--out_dir=again")
    files.assert_same_state(lab.root / "again", lab.root / "gone")


@pytest.mark.parametrize(("at", "flags"), [(5, []), (7, ["--set=checkpoint=false"])])
def test_steps_that_differ_from_the_parents_stop_it_before_its_own(lab, at, flags):
    lab.train("parent", *flags)
    output = lab.fork("parent", at, "fork", "--set=optim.lr=0.1", status=1, SHIFT=1.001)
    assert "The fork leaves" not in output and files.summary(lab.root / "fork")["iter"] <= at
    lab.samerun(*offered(output), SHIFT=1.001)
    assert files.summary(lab.root / "fork")["status"] == "finished"
    header, *rows = lab.samerun("runs", "fork").splitlines()
    assert "deviations" in header and rows


def test_on_other_hardware_rounding_passes_and_more_does_not(lab):
    lab.train("parent")
    lab.edit("parent/run.json", '"processor": "', '"processor": "another ')
    assert "up to rounding (processor: another" in lab.fork("parent", 3, "near", "--pause_at=3", SHIFT=1.0001)
    assert "at iteration 1, the loss" in lab.fork("parent", 3, "far", status=1, SHIFT=1.1)


def test_a_config_that_now_has_other_values_is_found_with_no_logged_step(lab):
    """By its steps, even in a launch that has left no record of its config."""
    lab.edit(
        lab.project.config,
        "toy.config(train__log_every=2",
        "toy.config(train__log_every=50, model__dropout=float(os.environ['P'])",
    )
    lab.train("parent", P=0.1)
    assert "model.dropout is 0.5, and was 0.1" in lab.fork("parent", 6, "fork", status=2, P=0.5)
    (lab.root / "parent/config_train.yaml").unlink()
    assert "at iteration 6, train/grad_norm is" in lab.fork("parent", 6, "other", status=1, P=0.5)


def test_the_same_command_goes_on_after_each_kill_even_without_the_parent(lab):
    lab.train("parent")
    lab.fork("parent", 7, "unbroken", "--set=optim.lr=0.1")
    command = ("parent", 7, "fork", "--set=optim.lr=0.1")
    lab.fork(*command, status=1, KILL_AT=5)
    shutil.rmtree(lab.root / "parent")
    refusal = lab.resume("fork", status=2)
    stopped = lab.samerun(*offered(refusal), status=143, TERM_AT=6)
    assert offered(stopped) == offered(refusal)
    lab.fork(*command, status=1, KILL_AT=8)
    assert "another run" in lab.fork("parent", 7, "fork", "--set=optim.lr=0.2", status=2)
    shutil.copytree(lab.root / "fork", lab.root / "resumed")
    lab.resume("resumed")  # its checkpoint was saved before the fork's own values
    lab.fork(*command, status=1, KILL_AT=10)
    lab.fork(*command)
    for name in ("fork", "resumed"):
        files.assert_same_run(lab.root / name, lab.root / "unbroken")
        assert not (lab.root / name / ".retrace").exists()


def test_what_cannot_work_is_refused_and_changes_nothing(lab):
    lab.train("parent", "--pause_at=9")
    shutil.copytree(lab.root / "parent", lab.root / "other")
    lab.project.write("file", "")
    before = files.contents(lab.root)
    for arguments, cause in (
        (("parent", 10, "fork"), "from 0 to 9"),
        (("parent", -1, "fork"), "from 0 to 9"),
        (("parent", 4, "./parent/"), "itself"),
        (("parent", 4, "other"), "holds another run"),
        (("parent", 4, "file"), "is a file"),
        (("data", 4, "fork"), "no run.json"),
        (("s3://bucket/run", 4, "fork"), "--resume_from"),
        (("parent", 4, "fork", "--set=seed=1"), "--at 0"),
        (("parent", 4, "fork", "--set=out_dir=x"), "--out_dir"),
        (("parent", 4, "fork", "--nproc=0"), "--nproc"),
    ):
        assert cause in lab.fork(*arguments, status=2)
    assert files.contents(lab.root) == before and not (lab.root / "fork").exists()

    assert "train.itres" in lab.fork("parent", 6, "fork", "--set=train.itres=20", status=2)
    assert not (lab.root / "fork/metrics.jsonl").exists()
    notes = lab.project.write("fork/notes.txt", "mine")
    lab.fork("parent", 6, "fork", "--set=train.iters=7")
    assert files.summary(lab.root / "fork")["iter"] == 7 and notes.read_text() == "mine"


def test_at_the_start_the_seed_may_change_and_at_the_end_the_length(lab):
    lab.train("parent")
    lab.train("seeded", "--set=seed=1")
    lab.fork("parent", 0, "first", "--set=seed=1")
    files.assert_same_run(lab.root / "first", lab.root / "seeded")
    assert "The run has finished" in lab.fork("parent", 12, "last", "--set=optim.lr=0.1", status=2)
    lab.fork("parent", 12, "last", "--set=train.iters=14")
    lab.resume("parent", "--set=train.iters=14")
    files.assert_same_run(lab.root / "last", lab.root / "parent")


@pytest.mark.slow
def test_a_sharded_parent_is_forked_on_another_number_of_processes(lab):
    values = sets(distributed__shard=True, train__bitwise=True, train__micro_batch_size=6)
    lab.train("parent", "--nproc=2", *values)
    lab.fork("parent", 6, "fork", "--nproc=3")
    files.assert_same_run(lab.root / "fork", lab.root / "parent")
    assert [launch["processes"] for launch in lab.record("fork")["launches"]] == [2, 2, 3]
    shards = list((files.checkpoints(lab.root / "fork")[4].parent / "shards").iterdir())
    assert len(shards) == 3 and all(file.stat().st_nlink == 2 for file in shards)


def test_it_writes_neither_to_the_parents_mirror_nor_to_its_trackers_run(lab):
    url = f"file://{lab.root}/mirror"
    tracker = """
from framework import Tracker


class Noting(Tracker):
    def start(self, run):
        self.file = Path("tracked", run.id)

    def log(self, iteration, values, images):
        with self.file.open("a") as file:
            print(iteration, file=file)


"""
    lab.edit(
        lab.project.config,
        "trainer_configs = toy.config(",
        f"{tracker}trainer_configs = toy.config(checkpoint__mirror={url!r}, track=[Noting], ",
    )
    (tracked := lab.root / "tracked").mkdir()
    lab.train("parent")
    before, sent = files.contents(lab.root / "mirror"), files.contents(tracked)
    assert "is the mirror of parent" in lab.fork("parent", 7, "fork", f"--set=checkpoint.mirror={url}/", status=2)
    lab.fork("parent", 7, "fork", "--pause_at=8")
    lab.resume("fork")
    lab.fork("parent", 0, "mirrored", f"--set=checkpoint.mirror={url}-2")
    lab.samerun("reproduce", "parent", "--out_dir=again")
    assert files.contents(lab.root / "mirror") == before and "finished" in lab.samerun("runs", f"{url}-2")
    [rows] = sent.values()
    assert files.contents(tracked) == {lab.record(run)["id"]: rows for run in ("parent", "fork", "mirrored")}


@pytest.mark.slow
def test_a_parent_that_is_still_training_and_pruning(lab):
    values = sets(train__iters=100_000, checkpoint__keep=1, checkpoint__every=20, eval=False, nap=0.002)
    job = lab.project.fork("run", "--config_file", lab.project.config, *values)
    wait_for(lambda: files.summary(lab.project.folder).get("iter", 0) > 50, "some steps")
    at = files.summary(lab.project.folder)["iter"] - 1
    lab.fork(lab.project.folder, at, "fork", f"--pause_at={at + 4}")
    lab.project.wait_for_iteration(job, at + 6)
    job.process.send_signal(signal.SIGTERM)
    job.ends_with(143)
    ours, theirs = (files.curve(run, "train/loss") for run in (lab.root / "fork", lab.project.folder))
    assert [ours[step] for step in range(2, at + 5, 2)] == [theirs[step] for step in range(2, at + 5, 2)]


def test_a_parent_that_a_script_made_needs_a_config_file(lab):
    toy.train(lab.root / "parent")
    assert "made by a script" in lab.fork("parent", 7, "fork", status=2)
    lab.project.write_config(TOY)
    lab.fork("parent", 7, "fork", "--config_file", lab.project.config)
    files.assert_same_run(lab.root / "fork", lab.root / "parent")
    lab.samerun("reproduce", "parent", "--out_dir=again", "--config_file", lab.project.config)


def test_with_a_config_file_todays_code_begins_at_the_fork(lab):
    lab.train("parent")
    lab.train("by hand", "--pause_at=7")
    lab.edit(lab.project.config, "toy.config(", "toy.config(optim__lr=0.1, ")
    lab.resume("by hand")
    lab.fork("parent", 7, "fork", "--config_file", lab.project.config)
    files.assert_same_state(lab.root / "fork", lab.root / "by hand")


@pytest.mark.parametrize("at", [3, 5, 7])
def test_before_at_and_after_a_change_of_stage(lab, at):
    lab.project.write_config(
        TOY.replace("= config()", "= staged.config()").replace(
            "from tests", "from tests.support import staged\nfrom tests"
        )
    )
    lab.train("parent", "--set=checkpoint.keep=1")
    if at >= 5:
        refusal = lab.fork("parent", at, "fork", "--set=optim.lr=0.5", status=2)
        assert "in train.stages.1 or later. Or fork at an earlier" in refusal and not (lab.root / "fork").exists()
    lab.fork("parent", at, "fork")
    files.assert_same_run(lab.root / "fork", lab.root / "parent")
    assert [end["iter"] for end in files.summary(lab.root / "fork")["stages"]] == staged.ENDS
