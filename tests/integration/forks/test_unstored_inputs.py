"""What a stored run has read, and has not stored as code at its start: weights, variables and later modules."""

import shutil

import pytest

from tests.integration.forks.test_fork import offered
from tests.support import files, toy
from tests.support.project import sets

BY_NAME = """shift = float(os.environ.get("SHIFT", 1))
        if self.num_iterations >= 6:
            shift *= __import__("importlib").import_module("late." + self.configs["kind"]).FACTOR"""


@pytest.mark.parametrize(("at", "has_first_steps"), [(0, True), (3, True), (3, False)])
def test_other_pretrained_weights_are_found_before_any_logged_step(lab, at, has_first_steps):
    toy.train(lab.root / "pre", pause_at=2, eval=False)
    lab.train("parent", *sets(pretrained="pre", train__log_every=5, train__iters=6, checkpoint=False, eval=False))
    if not has_first_steps:  # as from an earlier release
        (lab.root / "parent/first_steps.jsonl").unlink()
    lab.fork("parent", at, "same")
    assert files.curve(lab.root / "same", "train/loss") == files.curve(lab.root / "parent", "train/loss")
    toy.resume(lab.root / "pre", eval=False)
    for _ in range(2):
        output = lab.fork("parent", at, "fork", status=1)
        assert f"not the steps of parent: at iteration {1 if has_first_steps else 5}" in output
    if at == 0:
        lab.fork("parent", 0, "asked", "--set=pretrained=pre")
        lab.samerun(*offered(output))
        assert "deviation" in lab.record("fork")["parent"]


def test_with_no_step_on_record_it_does_not_begin(lab):
    lab.train("parent", *sets(train__iters=3, checkpoint=False))
    for name in ("first_steps.jsonl", "metrics.jsonl"):
        (lab.root / "parent" / name).unlink()
    assert "no record of any step" in lab.fork("parent", 2, "fork", status=2)


def test_a_config_that_reads_a_variable_must_give_the_recorded_values(lab):
    values = "optim__lr=float(os.environ.get('LR', 0.02)), notes=str(Path(__file__).parent), limit=float('inf'), "
    lab.edit(lab.project.config, "toy.config(", f"toy.config({values}")
    lab.train("parent", "--pause_at=9", LR=0.05)
    lab.resume("parent", "--set=train.iters=10", LR=0.05)
    for at in (0, 4, 5, 10):
        assert "optim.lr is 0.02, and was 0.05" in lab.fork("parent", at, f"at {at}", status=2)
    lab.fork("parent", 5, "at 5", "--set=optim.lr=0.05", "--pause_at=9")
    assert files.curve(lab.root / "at 5", "train/loss")[8] == files.curve(lab.root / "parent", "train/loss")[8]
    lab.fork("parent", 4, "set", "--set=optim.lr=0.3", "--set=train.epochs=2")
    lab.fork("parent", 4, "at 4", "--accept_deviation")
    assert [found["kind"] for found in files.summary(lab.root / "at 4")["deviations"]] == ["config"]
    assert "optim.lr is 0.02, and was 0.05" in lab.samerun("reproduce", "parent", "--out_dir=again", status=1)

    shutil.copytree(lab.root / "data", lab.root / "moved/data")
    lab.fork("parent", 2, "elsewhere", "--project=moved", "--pause_at=3", LR=0.05)


@pytest.fixture
def late(lab):
    lab.edit(lab.project.config, 'shift = float(os.environ.get("SHIFT", 1))', BY_NAME)
    lab.edit(lab.project.config, "toy.config(", "toy.config(kind='double', ")
    lab.project.write("late/double.py", "FACTOR = 2.0\n")
    return lab


def test_a_module_that_is_imported_by_name_during_training_is_stored(late):
    late.train("parent", "--pause_at=2")
    late.resume("parent", status=-9, KILL_AT=9)
    late.resume("parent")
    assert {launch["code"] for launch in late.record("parent")["launches"]} == {"1"}
    late.edit("late/double.py", "2.0", "30.0")
    late.fork("parent", 1, "fork", "--pause_at=3")
    late.fork("parent", 1, "fork")
    files.assert_same_state(late.root / "fork", late.root / "parent")
    late.resume("parent", "--set=train.iters=13", "--accept_deviation")
    assert (late.root / "parent/code/2/late/double.py").read_text() == "FACTOR = 30.0\n"


def test_a_file_that_the_copy_lacks_runs_only_if_it_is_asked_for(late):
    late.train("parent", "--pause_at=4")
    output = late.fork("parent", 4, "fork", status=2)
    assert "imports late/double.py, of which the run has no copy" in output
    late.samerun(*offered(output))
    late.project.write("late/triple.py", "from late.three import FACTOR\n")
    late.project.write("late/three.py", "FACTOR = 3.0\n")
    late.fork("parent", 4, "named", "--set=kind=triple")
    late.resume("parent", "--set=kind=triple")
    files.assert_same_state(late.root / "named", late.root / "parent")
