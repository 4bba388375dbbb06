"""A run with stages is one run, however it is stopped."""

import json
import shutil

import pytest
import torch

from tests.support import files, staged, toy
from tests.support.project import sets
from tests.support.staged import ENDS, STAGES

CONFIG = """
from framework import register_task
from tests.support import staged, toy

register_task("toy")(toy.Toy)
trainer_configs = staged.config(ema={})
"""
BITWISE = {"train__bitwise": True, "train__micro_batch_size": 8, "ema": {}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert staged.train(folder, ema={}) == 0
    return folder


def without_pauses(folder):
    return [row for row in files.rows(folder) if not row.get("paused")]


@pytest.mark.oldest
def test_one_folder_and_one_curve(unbroken):
    summary, log = files.summary(unbroken), files.log(unbroken)
    assert list(files.curve(unbroken, "train/loss")) == list(range(1, 15))
    assert [end["iter"] for end in summary["stages"]] == ENDS
    assert {*ENDS} <= files.checkpoints(unbroken).keys() & files.curve(unbroken, "val/loss").keys()
    assert (summary["status"], summary["stage"], summary["total_iters"], summary["deviations"]) == (
        "finished",
        2,
        14,
        [],
    )
    assert "iter 1/14" in log and log.count("Finished") == 1 and "Resum" not in log
    assert "Stage 2 begins after iteration 10." in log and "optim.name: 'AdamW' -> 'SGD'" in log
    assert len(json.loads((unbroken / "run.json").read_text())["launches"]) == 1
    assert "stages:" in (unbroken / "config_train.yaml").read_text()


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("event", ["SIGTERM", "crash"])
@pytest.mark.parametrize("at", [3, 4, 5, "eval 5", 6, 9, 10, 11])
def test_a_stop_before_at_or_after_a_change(tmp_path, unbroken, event, at):
    assert staged.train(tmp_path, ema={}, events={at: event}) != 0
    assert staged.resume(tmp_path, ema={}) == 0
    files.assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("at", [4, 5, 6, 11])
def test_the_same_command_goes_on_after_a_kill(project, unbroken, at):
    project.write_config(CONFIG)
    assert project.call(*sets(events={at: "SIGKILL"}))[0] != 0
    status, _, err = project.call()
    assert status == 0, err
    files.assert_same_run(project.folder, unbroken)
    assert at == 4 or "Resume check passed" in files.log(project.folder)


def test_a_pause_at_the_end_of_a_stage_begins_no_other(tmp_path, unbroken):
    staged.train(tmp_path, ema={}, pause_at=5)
    summary = files.summary(tmp_path)
    assert (summary["status"], summary["iter"], summary["total_iters"]) == ("stopped", 5, 14)
    staged.resume(tmp_path, ema={})
    files.assert_same_run(tmp_path, unbroken)


def test_a_requested_stop_in_the_last_step_of_a_stage_is_kept(tmp_path):
    class Stopping(toy.Toy):
        def after_step(self):
            if self.num_iterations == 5:
                self.request_stop()

    staged.train(tmp_path, trainer=Stopping)
    assert (files.summary(tmp_path)["status"], files.summary(tmp_path)["iter"]) == ("stopped", 5)


def test_a_finished_run_is_given_one_more_stage_at_a_time(tmp_path, unbroken):
    toy.train(tmp_path, ema={}, train__iters=5, optim__freeze="body")
    staged.resume(tmp_path, STAGES[:2], ema={})
    assert files.summary(tmp_path)["status"] == "finished"
    staged.resume(tmp_path, ema={})
    files.assert_same_run(tmp_path, unbroken)


def test_a_stage_is_added_from_the_command_line(project, unbroken):
    project.write_config(CONFIG.replace("config(", "config(stages=staged.STAGES[:2], "))
    assert project.call()[0] == 0
    last = {"iters": 4, "optim": {"name": "SGD", "lr": 0.05, "momentum": 0.9}}
    data = {"name": "tests.support.toy.Points", "size": 60}
    added = sets(train__stages__2=last, train__stages__2__data__train=data)
    status, _, err = project.call("--trainer_mode", "train_resume", *added)
    assert status == 0, err
    files.assert_same_run(project.folder, unbroken)


@pytest.mark.parametrize("stages", [[{"iters": 5}, {"iters": 7}], [{"iters": 1}, {"iters": 10}, {"iters": 1}]])
@pytest.mark.parametrize("data", [toy.Points, toy.Stream, toy.StatefulStream])
@pytest.mark.slow
def test_stages_that_change_nothing_are_the_run_without_them(tmp_path, stages, data):
    same = {"optim__scheduler": None, "optim__warmup": 0, "data__train__name": data, "ema": {}}
    toy.train(tmp_path / "plain", **same)
    staged.train(tmp_path / "staged", stages, **same)
    files.assert_same_state(tmp_path / "staged", tmp_path / "plain")


@pytest.mark.oldest
def test_the_first_stage_is_the_run_of_its_length(tmp_path, unbroken):
    toy.train(tmp_path, ema={}, train__iters=5, optim__freeze="body")
    assert files.rows(tmp_path) == [row for row in files.rows(unbroken) if row["iter"] <= 5]


def test_with_saving_turned_off_only_the_changes_are_saved(tmp_path, unbroken):
    staged.train(tmp_path, ema={}, checkpoint=False)
    assert list(files.checkpoints(tmp_path)) == ENDS[:2]
    assert files.rows(tmp_path) == files.rows(unbroken)


def test_keep_spares_the_ends_of_stages(tmp_path):
    staged.train(tmp_path, checkpoint={"every": 1, "keep": 1}, eval={"enabled": False})
    assert list(files.checkpoints(tmp_path)) == ENDS


def test_frozen_weights_that_a_stage_has_trained_are_saved(tmp_path):
    stages = [{"iters": 3}, {"iters": 4, "optim": {"freeze": ["body", "never"]}}]
    staged.train(tmp_path / "whole", stages)
    staged.train(tmp_path / "small", stages, checkpoint__save_frozen=False, pause_at=6)
    staged.resume(tmp_path / "small", stages, checkpoint__save_frozen=False)
    small, whole = files.load(tmp_path / "small")["model"], files.load(tmp_path / "whole")["model"]
    assert whole.keys() - small.keys() == {"never.weight", "never.bias"}
    files.assert_same_bits(small, {name: whole[name] for name in small})


@pytest.mark.parametrize("shard", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_bits_stay_on_any_number_of_processes(tmp_path, shard):
    staged.train(tmp_path / "one", **BITWISE)
    for ranks, pause_at in ((2, 3), (3, 7), (2, 10), (3, None)):
        staged.resume_on(ranks, tmp_path / "moved", distributed__shard=shard, pause_at=pause_at, **BITWISE)
    files.assert_same_state(tmp_path / "moved", tmp_path / "one")
    assert without_pauses(tmp_path / "moved") == files.rows(tmp_path / "one")
    assert files.deviations(tmp_path / "moved") == []


def test_a_checkpoint_is_evaluated_and_replayed_with_its_own_stage(project, unbroken):
    stages = "[{'iters': 4}, {'iters': 4, 'data': {'evaluate': {'val': {'size': 30}}}, 'train': {'batch_size': 10}}]"
    project.write_config(CONFIG.replace("config(", f"config(stages={stages}, "))
    assert project.call()[0] == 0
    assert project.call("--trainer_mode", "eval", "--eval_path", project.folder)[0] == 0
    scores = {row["iter"]: row["val/loss"] for row in files.rows(project.folder, "eval.jsonl")}
    assert {4, 8} <= scores.keys() and scores.items() <= files.curve(project.folder, "val/loss").items()
    for iteration in (4, 5, 7):
        status, out, err = project.command("replay", project.folder, "--iter", iteration, "--set", "eval.monitor=None")
        assert status == 0 and "to the last bit" in out, out + err


def test_check_reads_the_datasets_of_every_stage_once(project):
    stages = "[{'iters': 4}, {'iters': 1}, {'iters': 4, 'data': {'train': {'size': 9, 'poison': 3}}}]"
    project.write_config(CONFIG.replace("config(", f"config(stages={stages}, "))
    status, out, _ = project.command("check", "--config_file", project.config, "--workers=0")
    assert status == 1 and out.splitlines()[2:] == [
        "train of stage 2: Sample 3 has a value that is not finite.",
        "train of stage 2: read 9 samples, of which 1 have a fault.",
    ]


def test_an_export_builds_the_model_of_the_checkpoints_stage(project):
    stages = "[{'iters': 2}, {'iters': 2, 'optim': {'freeze': 'never'}}]"
    project.write_config(CONFIG.replace("config(", f"config(stages={stages}, checkpoint__save_frozen=False, "))
    assert project.call()[0] == 0
    status, _, err = project.command("export", project.folder, "--output", "exported", "--checkpoint", "last")
    assert status == 0, err
    weights = torch.load(project.root / "exported/model.pt")
    assert weights.keys() - files.load(project.folder)["model"].keys() == {"never.weight", "never.bias"}


def test_a_mirror_brings_a_run_back_in_a_later_stage(project, unbroken, tmp_path_factory):
    project.write_config(CONFIG)
    mirror = sets(checkpoint__mirror=f"file://{tmp_path_factory.mktemp('mirror')}")
    assert project.call("--out_dir", "first", "--pause_at", 7, *mirror)[0] == 0
    shutil.rmtree(project.root / "first")
    status, _, err = project.call("--out_dir", "second", *mirror)
    assert status == 0 and "Resuming" in files.log(project.root / "second"), err
    files.assert_same_state(project.root / "second", unbroken)
