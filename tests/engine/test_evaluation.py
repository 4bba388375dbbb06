import json
import math

import pytest
import torch
from torch import nn

from framework import UsageError
from framework.state.best_metric import infer_mode
from tests.support import files, toy
from tests.support.groups import in_group


class Counting(toy.Toy):
    def eval_step(self, batch):
        for index in batch["index"].tolist():
            (self.eval_dir / f"{index}-{self.rank}").touch(exist_ok=False)
        index = batch["index"]
        odd = index % 2 == 1
        return {"index": index, "odd": (index[odd].sum(), odd.sum()), "mean": index.double().mean(), "none": (0, 0)}


def evaluate(out_dir, dataset, batch_size, workers):
    changes = {"data__evaluate": {"val": {"name": dataset, "size": 361}}, "data__num_workers": workers}
    return Counting(toy.config(out_dir, eval__batch_size=batch_size, **changes)).evaluate()


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("processes", "dataset", "batch_size", "workers"),
    [
        (1, toy.Points, 32, 0),
        (2, toy.Points, 32, 2),
        (3, toy.Points, 32, 0),
        (3, toy.Points, 200, 1),  # the last rank gets none
        (3, toy.Stream, 32, 2),
        (3, toy.ShardedStream, 32, 2),
    ],
)
def test_361_samples_count_once_each(tmp_path, processes, dataset, batch_size, workers):
    for metrics in in_group(processes, evaluate, tmp_path, dataset, batch_size, workers):
        assert (metrics["val/index"], metrics["val/odd"]) == (180, 180)
        assert metrics["val/mean"] == pytest.approx(180)
        assert math.isnan(metrics["val/none"])
    written = [tuple(map(int, file.name.split("-"))) for file in tmp_path.glob("eval_predictions/*/val/*")]
    assert sorted(index for index, _ in written) == list(range(361))
    assert len({rank for _, rank in written}) == (2 if batch_size == 200 else processes)
    assert files.rows(tmp_path, "eval.jsonl")[0]["val/none"] is None


class Scripted(toy.Toy):
    """Its validation scores are given, and its test score is the iteration."""

    def eval_step(self, batch):
        scores = self.configs["scores"]
        return {"score": float(scores[self.num_iterations - 1]), "when": float(self.num_iterations)}


def scripted(scores, **changes):
    splits = {split: {"name": toy.Points, "size": 4} for split in ("val", "test")}
    evaluation = {"every": 1, "monitor": "val/score", "mode": "max"}
    return {"scores": scores, "train__iters": len(scores), "data__evaluate": splits, "eval": evaluation, **changes}


def test_the_best_point_has_every_split_and_outlives_pruning(tmp_path):
    toy.train(tmp_path, Scripted, **scripted([1, 5, "nan", 5, 2, 3], checkpoint={"every": 1, "keep": 2}))
    best = files.summary(tmp_path)["best"]
    assert (best["iter"], best["metrics"]["val/score"], best["metrics"]["test/when"]) == (2, 5, 2)
    assert list(files.checkpoints(tmp_path)) == [2, 5, 6]
    assert tmp_path / best["checkpoint"] == files.checkpoints(tmp_path)[2]


def test_a_new_best_is_saved_between_intervals(tmp_path):
    toy.train(tmp_path, Scripted, **scripted([3, 2, 4, 1, 1], checkpoint={"every": None}))
    assert list(files.checkpoints(tmp_path)) == [1, 3, 5]


@pytest.mark.parametrize("events", [{}, {4: "SIGTERM"}, {5: "SIGTERM"}])
def test_patience_ends_the_run_and_survives_a_stop(tmp_path, events):
    changes = scripted([1, 3, 2, 3, 2, 9, 9, 9], eval__patience=3)
    toy.train(tmp_path, Scripted, **changes, events=events)
    assert toy.resume(tmp_path, Scripted, **changes) == 0
    summary = files.summary(tmp_path)
    assert (summary["status"], summary["iter"], summary["best"]["iter"]) == ("finished", 5, 2)
    assert max(files.checkpoints(tmp_path)) == 5


def test_a_plateau_follows_the_monitored_metric_and_is_replayed(tmp_path):
    optim = {"name": "SGD", "lr": 1.0e-1, "scheduler": {"name": "ReduceLROnPlateau", "patience": 0, "factor": 0.5}}
    changes = scripted([1, 2, 2, 3, 1, 4], optim=optim)
    toy.train(tmp_path, Scripted, **changes, events={4: "SIGTERM"})
    toy.resume(tmp_path, Scripted, **changes, optim__lr=0.4)
    assert list(files.curve(tmp_path, "train/lr").values()) == [0.1, 0.1, 0.1, 0.05, 0.2, 0.1]


@pytest.mark.parametrize(
    ("metric", "mode"),
    [
        ("val/accuracy", "max"),
        ("val/dice_loss", "min"),
        ("val/top1_error", "min"),
        ("val/AP50", "max"),
        ("val/F1", "max"),
    ],
)
def test_the_mode_is_inferred_from_the_name(metric, mode):
    assert infer_mode(metric) == mode


@pytest.mark.parametrize("metric", ["val/score", "loss_set/wobble", "val/neg_loss"])
def test_a_name_that_does_not_tell_is_asked_about(metric):
    with pytest.raises(UsageError, match=r"Set eval\.mode"):
        infer_mode(metric)


def test_evaluating_leaves_modes_and_buffers_as_they_were(tmp_path):
    class Restless(toy.Net):
        def forward(self, x, index):
            self.body[1].num_batches_tracked += 1
            return super().forward(x, index)

    trainer = toy.Toy(toy.config(tmp_path, model=Restless))
    trainer.model.body[1].eval()
    trainer.train()
    assert [trainer.model.training, trainer.model.body[1].training, trainer.model.body[3].training] == [
        True,
        False,
        True,
    ]
    assert trainer.model.body[1].num_batches_tracked == 12


def test_eval_mode_takes_a_file_a_folder_or_a_run(project):
    assert project.call("--set=model.width=8", "--set=eval.every=4", "--set=train.batch_size=120")[0] == 0
    saved = files.checkpoints(project.folder)  # their sap are 480, 960 and 1440, which sort otherwise as text
    for path in (project.folder, saved[8].parent, saved[4]):
        assert project.call("--trainer-mode", "eval", "--eval-path", path)[0] == 0
    rows, trained = files.rows(project.folder, "eval.jsonl"), files.curve(project.folder, "val/loss")
    assert [row["iter"] for row in rows] == [4, 8, 12, 8, 4]
    for row in rows:
        expected = (str(saved[row["iter"]]), 120 * row["iter"], trained[row["iter"]])
        assert (row["checkpoint"], row["samples"], row["val/loss"]) == expected
    assert (project.folder / "eval.txt").read_text().count("Config:") == 3
    assert json.loads((project.folder / "summary.json").read_text())["status"] == "finished"


def test_evaluating_needs_no_training_data(tmp_path):
    toy.train(tmp_path)
    trainer = toy.Toy(toy.config(tmp_path, trainer_mode="eval", data__train={"name": "hdf5", "path": "gone.h5"}))
    trainer.load_ckpt(str(files.checkpoints(tmp_path)[12]), True, True, False, False)
    assert trainer.evaluate()["val/loss"] == files.curve(tmp_path, "val/loss")[12]


def test_callbacks_come_in_order(tmp_path):
    calls = []

    class Noting(toy.Toy):
        def before_training(self):
            calls.append("start")

        def before_update(self):
            calls.append(("update", self.num_iterations, self.model.head.weight.grad is not None))

        def after_step(self):
            calls.append(("step", self.num_iterations))
            self.log("norm", self.model.head.weight.norm())

        def after_evaluation(self, metrics):
            calls.append(sorted(metrics))

        def after_training(self):
            calls.append(list(files.checkpoints(tmp_path)))

    toy.train(tmp_path, Noting, train__iters=1)
    assert calls == ["start", ("update", 0, True), ("step", 1), ["val/accuracy", "val/loss"], [1]]
    weight = files.load(tmp_path)["model"]["head.weight"]
    assert files.curve(tmp_path, "train/norm") == {1: pytest.approx(torch.linalg.norm(weight).item())}


def test_a_model_that_arrives_in_eval_mode_is_trained_in_train_mode(tmp_path):
    trainer = toy.Toy(toy.config(tmp_path, model=lambda: toy.Net().eval()))
    trainer.train()
    assert isinstance(norm := trainer.model.body[1], nn.BatchNorm1d)
    assert norm.num_batches_tracked == 12


@pytest.mark.parametrize("change", [{"eval": False}, {"eval__monitor": "test/when"}])
def test_the_best_outlives_a_resume_that_monitors_something_else(tmp_path, change):
    changes = scripted([1, 5, 2, 3, 4, 1], checkpoint={"every": 1, "keep": 1})
    toy.train(tmp_path, Scripted, **changes, events={4: "SIGTERM"})
    toy.resume(tmp_path, Scripted, **changes | change)
    assert list(files.checkpoints(tmp_path)) == [2, 6]


def test_predictions_for_two_runs_checkpoints_do_not_mix(tmp_path):
    for seed in (1, 2):
        toy.train(tmp_path / str(seed), seed=seed)
        trainer = Counting(toy.config(tmp_path))
        trainer.load_ckpt(str(files.checkpoints(tmp_path / str(seed))[12]), True, True, False, False)
        trainer.evaluate()
    assert len(list(tmp_path.glob("eval_predictions/*/*/val"))) == 2
