"""A resume or an evaluation notices other data, and the best score is one of the present data."""

import json
import os
import shutil
from contextlib import nullcontext

import pytest
import torch

from framework.errors import RunFailure
from samerun import Trainer, UsageError
from samerun.tasks.classification import ClassificationTrainer
from tests.support import files, toy
from tests.support.natural import Plain, train


def write_table(path, flipped=(), names=("cat", "dog")):
    pytest.importorskip("pyarrow")
    rows = (f"{n / 100 - 1},{names[(n > 100) ^ (n in flipped)]}\n" for n in range(200))
    path.write_text("x,y\n" + "".join(rows))
    os.utime(path, (0, 0))


def classifier(folder, root, name="train.csv", **changes):
    entry = {"name": "table", "inputs": ["x"], "targets": "y"}
    data = {"root": str(root), "train": entry | {"path": name}, "evaluate": {"val": entry | {"path": "val.csv"}}}
    model = {"name": "Linear", "in_features": 1, "out_features": 2}
    return train(folder, ClassificationTrainer, data=data, model=model, eval={"every": 2}, **changes)


@pytest.fixture
def tables(tmp_path):
    (root := tmp_path / "data").mkdir()
    write_table(root / "train.csv"), write_table(root / "val.csv")
    classifier(tmp_path / "run", root, pause_at=4)
    return root


def test_one_changed_label_stops_a_resume_and_names_the_file(tmp_path, tables):
    write_table(tables / "train.csv", flipped=[150])
    with pytest.raises(RunFailure, match=r"deviation \(data\).* train.csv changed"):
        classifier(tmp_path / "run", tables, optim={"lr": 0.5})
    classifier(tmp_path / "run", tables, accept_deviation=True, pause_at=6)
    classifier(tmp_path / "run", tables)
    assert files.deviations(tmp_path / "run") == [(4, "data")]


def test_a_moved_and_renamed_file_is_the_same_data(tmp_path, tables):
    shutil.copytree(tables, moved := tmp_path / "moved", copy_function=shutil.copy)
    (moved / "train.csv").rename(moved / "other.csv")
    classifier(tmp_path / "run", moved, "other.csv")
    log = files.log(tmp_path / "run")
    assert "Data check passed: the training set's files are as" in log and "starts again" not in log


def test_renamed_classes_are_refused(tmp_path, tables):
    for name in ("train.csv", "val.csv"):
        write_table(tables / name, names=("tabby", "dog"))
    evaluating = ClassificationTrainer(
        json.loads(json.dumps(files.load(tmp_path / "run")["config"])) | {"trainer_mode": "eval", "pause_at": None}
    )
    with pytest.raises(UsageError, match=r"trained on the classes cat, dog, and .* now has dog, tabby"):
        evaluating.load_ckpt(str(files.checkpoints(tmp_path / "run")[4]))


@pytest.mark.parametrize(("split", "is_shifted"), [("ac", True), ("ab", False), ("xyz", False)])
def test_a_split_that_lacks_a_class_folder_with_a_trainer_of_ones_own(tmp_path, split, is_shifted):
    image = pytest.importorskip("PIL.Image").new("L", (6, 1))
    for folder in (*(f"train/{name}" for name in "abc"), *(f"val/{name}" for name in split)):
        (tmp_path / folder).mkdir(parents=True)
        image.save(tmp_path / folder / "0.png")

    class Pictures(Plain):
        def build_train_data(self):
            return Trainer.build_train_data(self)

        def compute_loss(self, batch):
            return super().compute_loss(batch[0].flatten(1))

    entry = {"name": "image_folder", "size": [1, 6], "channels": 1}
    data = {"root": str(tmp_path), "train": entry | {"path": "train"}, "evaluate": {"val": entry | {"path": "val"}}}
    with pytest.raises(UsageError, match="different numbers to the class c") if is_shifted else nullcontext():
        train(tmp_path / "run", Pictures, data=data)
    assert bool(files.checkpoints(tmp_path / "run")) != is_shifted


def test_a_changed_validation_file_starts_the_search_again(tmp_path, tables):
    write_table(tables / "val.csv", flipped=range(200))
    classifier(tmp_path / "run", tables)
    later = {step: loss for step, loss in files.curve(tmp_path / "run", "val/loss").items() if step > 4}
    assert files.summary(tmp_path / "run")["best"]["iter"] == min(later, key=later.get)
    assert "starts again" in files.log(tmp_path / "run")


class FromFile(Plain):
    def build_train_data(self):
        shift = float((self.settings.out_dir.parent / "shift").read_text())
        return list(self.configs.get("noise", 1) * torch.randn(32, 6) + shift)


@pytest.mark.parametrize("when", ["made longer", "from the mirror", "with other keys"])
def test_other_datasets_are_known_by_their_samples(tmp_path, when):
    mirror = {"checkpoint": {"mirror": f"file://{tmp_path}/mirror"}} if when == "from the mirror" else {}
    (tmp_path / "shift").write_text("0")
    train(tmp_path / "run", FromFile, train={"iters": 4}, **mirror)
    (tmp_path / "shift").write_text("0.01")
    if mirror:
        shutil.rmtree(tmp_path / "run")
    others = {"optim": {"lr": 0.5}, "notes": "second try", "width": 3} if when == "with other keys" else {}
    with pytest.raises(RunFailure, match=r"deviation \(data\)"):
        train(tmp_path / "run", FromFile, **mirror, **others)


def test_a_key_that_the_dataset_is_built_from_may_change_it(tmp_path):
    (tmp_path / "shift").write_text("0")
    train(tmp_path / "run", FromFile, pause_at=4)
    train(tmp_path / "run", FromFile, noise=2)
    assert "has changed with noise" in files.log(tmp_path / "run") and files.deviations(tmp_path / "run") == []


class Scored(toy.Toy):
    def eval_step(self, batch):
        return {"loss": float(self.num_iterations)}


@pytest.mark.parametrize(
    ("change", "best"),
    [({"eval__max_batches": 1}, 9), ({"data__evaluate__val__noise": 0.2}, 9), ({"eval__batch_size": 5}, 3)],
)
def test_only_comparable_scores_compete(tmp_path, change, best):
    toy.train(tmp_path, Scored, pause_at=7, checkpoint__keep=1)
    toy.resume(tmp_path, Scored, checkpoint__keep=1, **change)
    assert files.summary(tmp_path)["best"]["iter"] == best and {3, best} <= files.checkpoints(tmp_path).keys()


def test_a_finished_run_is_scored_again_on_the_new_split(tmp_path):
    toy.train(tmp_path, Scored)
    toy.resume(tmp_path, Scored, eval__max_batches=1)
    assert files.summary(tmp_path)["best"]["iter"] == 12


@pytest.mark.parametrize(
    ("splits", "monitor"),
    [(["valid"], "valid/loss"), (["test", "dev"], "dev/loss"), (["held_out"], "held_out/loss"), (["test"], None)],
)
def test_the_split_that_picks_the_best(tmp_path, splits, monitor):
    train(tmp_path, Plain, data={"evaluate": {split: list(torch.ones(4, 6)) for split in splits}})
    summary = files.summary(tmp_path)
    assert summary["monitor"] == monitor and bool(summary["best"]) == bool(monitor)


def test_an_evaluation_names_the_files_that_were_edited(project):
    assert project.call("--set=train.iters=2")[0] == 0
    project.config.write_text(project.config.read_text() + "Toy.heat = 2\n")
    status, _, error = project.call("--trainer_mode=eval", "--checkpoint=last")
    assert status == 0 and "may change its scores: output/toy/group/run/run.py" in error
    assert files.rows(project.folder, "eval.jsonl")[0]["changed_code"] == ["output/toy/group/run/run.py"]


def test_an_edit_that_changes_a_checkpoints_score_stops_its_evaluation(project):
    assert project.call("--set=train.iters=2")[0] == 0
    edit = "whole = Toy.eval_step\nToy.eval_step = lambda self, batch: whole(self, batch | {'x': -9 * batch['x']})\n"
    project.config.write_text(project.config.read_text() + edit)
    status, _, error = project.call("--trainer_mode=eval", "--checkpoint=last", fork_ranks=True)
    assert status == 2 and "val/loss is" in error and "output/toy/group/run/run.py has changed" in error
    assert not (project.folder / "eval.jsonl").exists()
    assert project.call("--trainer_mode=eval", "--checkpoint=last", "--accept_deviation", fork_ranks=True)[0] == 0
    assert files.rows(project.folder, "eval.jsonl")[0]["val/loss"] != files.curve(project.folder, "val/loss")[2]
