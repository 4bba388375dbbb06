"""The callbacks that a config can name."""

import copy
import shutil

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, update_bn

from samerun import Callback, UsageError
from tests.support import files, toy
from tests.support.callbacks import Annealed, asks
from tests.support.scenarios import move_between, stop_often
from tests.support.tracked import samerun

SWA = {"name": "swa", "start": 4, "every": 2, "batch_norm_steps": 2}
UNFREEZING = {"name": "gradual_unfreezing", "stages": [{"match": "body.1", "at": 3}, {"match": "body.0", "at": "2ep"}]}
ALL = {"train__callbacks": [SWA, UNFREEZING, "gradient_norms"], "ema": {}}
STORED = {
    "train__callbacks": [SWA, UNFREEZING, Annealed, asks("evaluation", 6)],
    "ema": {},
    "eval__every": 5,
    "checkpoint": {"every": 7, "keep": 1},
}


class Reference(toy.Toy):
    """Averages with torch's own tools."""

    def before_training(self):
        self.averaged, self.batches = AveragedModel(self.model), []

    def compute_loss(self, batch):
        self.batches.append(batch["x"])
        return super().compute_loss(batch)

    def after_step(self):
        super().after_step()
        if self.num_iterations in (4, 6, 8, 10, 12):
            self.averaged.update_parameters(self.model)


def test_swa_gives_what_torchs_own_tools_give(tmp_path, capsys):
    (reference := Reference(toy.config(tmp_path / "plain"))).train()
    update_bn(reference.batches[:2], reference.averaged.module.body)
    toy.train(tmp_path / "swa", train__callbacks=[SWA])
    files.assert_same_state(tmp_path / "swa", tmp_path / "plain")

    samerun(capsys, "export", tmp_path / "swa", "--checkpoint=last", "--output", tmp_path / "out")
    (exported,) = (torch.load(file) for file in (tmp_path / "out").glob("*.pt"))
    expected = reference.averaged.module.state_dict()
    torch.testing.assert_close(exported, expected | {"body.1.num_batches_tracked": torch.tensor(12)})
    reference.model.load_state_dict(exported)
    assert reference.evaluate()["val/loss"] == files.curve(tmp_path / "swa", "val/loss")[12]


def test_swa_cannot_measure_batch_norm_on_a_stream(tmp_path):
    with pytest.raises(UsageError, match="batch_norm_steps=0"):
        toy.train(tmp_path, train__callbacks=[SWA], data__train__name=toy.Stream)
    assert toy.train(tmp_path, train__callbacks=[SWA | {"batch_norm_steps": 0}], data__train__name=toy.Stream) == 0


@pytest.mark.parametrize("late", [{"start": "100ep"}, {"every": "5ep"}, {"start": 11, "every": 5}, {"every": [2, 13]}])
def test_swa_that_would_average_nothing_stops_at_the_start(tmp_path, late):
    with pytest.raises(UsageError, match="swa would average nothing: the run ends at iteration 12"):
        toy.train(tmp_path, train__callbacks=[SWA | late], train__on_deviation="stop")
    assert not files.checkpoints(tmp_path)


@pytest.mark.parametrize("last", [{"start": 12}, {"every": "4.8ep"}, {"start": 11, "every": 6}, {"every": [2, 12]}])
def test_swa_may_average_only_the_last_step(tmp_path, last):
    assert toy.train(tmp_path, train__callbacks=[SWA | last], train__on_deviation="stop") == 0
    assert "averaged nothing" not in files.log(tmp_path)


def test_swa_that_starts_too_late_in_a_run_that_may_deviate_says_so(tmp_path):
    toy.train(tmp_path, train__callbacks=[SWA | {"start": "100ep"}], train__on_deviation="warn")
    assert "swa has averaged nothing" in files.log(tmp_path)


def test_each_stage_trains_from_its_point_on(tmp_path):
    states = []

    class Watching(Callback):
        def after_step(self, trainer):
            states.append(copy.deepcopy(trainer.model.state_dict()))

        before_training = after_step

    toy.train(tmp_path, train__callbacks=[UNFREEZING, Watching])
    first_change = {
        name: next(step for step, state in enumerate(states) if not state[name].equal(states[0][name]))
        for name in ("head.weight", "body.1.weight", "body.1.running_mean", "body.0.weight")
    }
    assert list(first_change.values()) == [1, 4, 4, 6]  # two epochs are five steps


def test_the_layers_norms_make_up_the_whole(tmp_path):
    toy.train(tmp_path, train__callbacks=["gradient_norms"], optim__clip_grad_norm=1e9)
    for row in files.rows(tmp_path)[:3]:
        norms = {name: value for name, value in row.items() if name.startswith("train/layer_grad_norm/")}
        assert {"body.0", "body.1", "head"} <= {name.rpartition("/")[2] for name in norms}
        assert sum(norm**2 for norm in norms.values()) ** 0.5 == pytest.approx(row["train/grad_norm"])


def test_norms_of_chosen_modules(tmp_path):
    toy.train(tmp_path, train__callbacks=[{"name": "gradient_norms", "modules": "body"}])
    assert [name for name in files.rows(tmp_path)[0] if "layer_grad_norm" in name] == ["train/layer_grad_norm/body"]


def test_a_time_limit_pauses_each_launch_and_changes_no_result(tmp_path):
    toy.train(tmp_path / "unbroken", train__iters=4)
    limited = {"train__callbacks": [{"name": "time_limit", "limit": "0.001s"}], "nap": 0.002, "train__iters": 4}
    assert toy.train(tmp_path / "limited", **limited) == 0
    assert files.summary(tmp_path / "limited")["status"] == "stopped"
    for _ in range(3):
        toy.resume(tmp_path / "limited", **limited)
    files.assert_same_state(tmp_path / "limited", tmp_path / "unbroken")
    assert files.summary(tmp_path / "limited")["best"] == files.summary(tmp_path / "unbroken")["best"]


def assert_same_averages(folder, reference):
    files.assert_same_run(folder, reference)
    files.assert_same_bits(*(files.load(each)["evaluation_weights"] for each in (folder, reference)))


def test_together_they_resume_exactly(tmp_path):
    stop_often(tmp_path, **ALL)
    assert_same_averages(tmp_path / "broken", tmp_path / "unbroken")


def test_together_they_give_the_same_bits_on_any_process_count(tmp_path):
    changes = ALL | {"train__bitwise": True, "train__micro_batch_size": 6}
    toy.train(tmp_path / "one", **changes)
    move_between([2, 3, 1, 2], tmp_path / "moved", **changes)
    assert_same_averages(tmp_path / "moved", tmp_path / "one")


def test_unfreezing_leaves_what_the_config_freezes(tmp_path):
    stages = {"train__callbacks": [{"name": "gradual_unfreezing", "stages": [{"match": "body", "at": 3}]}]}
    built = toy.Toy(toy.config()).model.state_dict()
    toy.train(tmp_path, optim__freeze="body.0", **stages)
    trained = files.load(tmp_path)["model"]
    assert [torch.equal(built[name], trained[name]) for name in ("body.0.weight", "body.1.weight")] == [True, False]
    with pytest.raises(UsageError, match=r"Take it out of optim\.freeze"):
        toy.train(tmp_path, optim__freeze="body", **stages)


def test_a_stored_run_with_callbacks_resumes(tmp_path):
    """Stopped after step 7, with a requested evaluation still to come. The fixture is never to be rewritten."""
    fixture = files.FIXTURES / "format_2_callbacks"
    shutil.copytree(fixture / "stopped", tmp_path, dirs_exist_ok=True)
    assert toy.resume(tmp_path, **STORED) == 0
    assert ("Resume check passed" in files.log(tmp_path), files.deviations(tmp_path)) == (True, [])
    for row, expected in zip(files.rows(tmp_path), files.rows(fixture, "unbroken.jsonl"), strict=True):
        assert row == pytest.approx(expected, rel=1e-3)
