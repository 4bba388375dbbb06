"""Forks of what earlier releases have stored, and of what somebody else has."""

import json
import shutil

import pytest
import torch

from tests.support import files
from tests.support.project import TOY


def assert_ends_as_unbroken(run):
    """Not bit for bit, which is promised on one kind of hardware only. Any other sample or mask would be far off."""
    for row, expected in zip(files.rows(run), files.rows(files.FIXTURES / "format_1", "unbroken.jsonl"), strict=True):
        assert row == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_is_forked_between_its_checkpoints(lab, version):
    shutil.copytree(files.FIXTURES / f"format_{version}/stopped", lab.root / "parent")
    lab.project.write_config(TOY.replace("= config()", '= config(checkpoint={"every": None, "keep": 1})'))
    assert "Training iterations 4 to 5 again" in lab.fork("parent", 5, "fork", "--config_file", lab.project.config)
    assert_ends_as_unbroken(lab.root / "fork")


def test_a_stored_fork_that_was_on_its_way_goes_on(lab):
    """Killed at iteration 4, on its way from 3 to 5. The fixture is never to be rewritten."""
    shutil.copytree(files.FIXTURES / "retrace_format_1", lab.root / "fork")
    parent = json.loads((lab.root / "fork/.retrace/plan.json").read_text())["relatives"]["parent"]["path"]
    lab.fork(parent, 5, "fork")
    assert_ends_as_unbroken(lab.root / "fork")


def test_a_record_of_the_first_release_has_its_earlier_values_in_a_checkpoint(lab):
    lab.train("run", "--pause_at=4", "--set=optim.weight_decay=0.3")
    lab.resume("run", "--set=optim.lr=0.1")
    record = lab.record("run")
    record["launches"] = [{"iter": launch["iter"], "processes": 1} for launch in record["launches"]]
    del record["project"]
    (lab.root / "run/run.json").write_text(json.dumps(record))
    shutil.rmtree(lab.root / "run/code")
    saved = files.load(lab.root / "run", 4)
    del saved["overrides"]
    torch.save(saved, files.checkpoints(lab.root / "run")[4])
    output = lab.samerun("reproduce", "run", "--out_dir=again")
    assert "runs as it is today" in output and "The bits are the same" in output


def test_running_stored_code_makes_nothing_of_it_trusted_for_other_commands(lab):
    lab.train("theirs", "--set=notes.log_dir=elsewhere", XDG_CACHE_HOME=lab.root / "their cache")
    mine = {"XDG_CACHE_HOME": lab.root / "my cache"}
    lab.fork("theirs", 5, "fork", "--pause_at=6", **mine)
    assert "you have not run on this machine" in lab.samerun("replay", "fork", "--iter=6", status=2, **mine)
    assert "you have not given on this machine" in lab.resume("fork", status=2, **mine)


def test_a_branch_from_a_mirror_does_not_take_its_own_code_for_the_parents(lab):
    lab.train("parent", f"--set=checkpoint.mirror=file://{lab.root}/mirror", "--pause_at=4")
    lab.train("branch", f"--resume_from=file://{lab.root}/mirror")
    assert [launch["code"] for launch in lab.record("branch")["launches"]] == [None, "1"]
    assert lab.record("branch")["parent"]["path"] == f"file://{lab.root}/mirror"


def test_an_attempt_that_becomes_the_run_again_keeps_its_code(lab):
    lab.train("run", "--pause_at=8")
    lab.edit("parts/scale.py", "1.0", "2.25")
    lab.train("run", "--resume_from", files.checkpoints(lab.root / "run")[4], "--accept_deviation")
    lab.train("run", "--resume_from=run/attempts/1", "--accept_deviation")
    assert "parent" not in lab.record("run")
    lab.samerun("reproduce", "run", "--out_dir=again")
