import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from framework import Trainer, UsageError
from tests.support import files, toy
from tests.support.project import TOY, sets

PREDICTING = TOY.replace("import Toy", "import Predicting as Toy")


def predict(project, *flags, status=0, env=None):
    ended, out, error = project.call("--trainer_mode=predict", *flags, fork_ranks=True, env=env)
    assert ended == status, error
    return out


def written(folder):
    found = files.contents(next(Path(folder).glob("predict/epc*")))
    return {name: content for name, content in found.items() if name.startswith("new")}


@pytest.mark.parametrize("dataset", ["Points", "Stream"])
def test_the_same_bytes_on_one_and_three_processes_and_after_a_kill(project, dataset):
    project.write_config(PREDICTING)
    assert project.call()[0] == 0
    new = sets(data__predict={"new": {"name": f"tests.support.toy.{dataset}", "size": 83}}, data__train__name="gone")
    predict(project, *new, "--out_dir=one")
    predict(project, *new, "--out_dir=three", "--nproc=3", "--set=data.num_workers=2")
    predict(project, *new, "--nproc=2", env={"KILL_AT": "5"}, status=137)
    assert not list(project.folder.glob("predict/*/new.jsonl"))
    with next(project.folder.glob("predict/*/new.jsonl.partial")).open("a") as torn:
        torn.write('{"index": 3')
    assert "Going on with new after 32 rows" in predict(project, *new, "--nproc=3", env={"KILL_AT": "3"})
    expected = written(project.folder)
    for other in ("one", "three"):
        (folder,) = (project.root / other).glob("predict/run-*/epc*")
        assert {name: content for name, content in files.contents(folder).items() if name.startswith("new")} == expected
    rows = [json.loads(line) for line in expected["new.jsonl"].splitlines()]
    assert [row["index"] for row in rows] == list(range(83)) == sorted(row["own"] for row in rows)
    assert len(expected) == 84 and np.load(folder / rows[82]["large"]).shape == (1200,)


def test_which_checkpoint(project):
    project.write_config(PREDICTING)
    assert project.call("--set=eval.mode=max")[0] == 0
    best = files.summary(project.folder)["best"]["iter"]
    assert f"iter[{best}]" in predict(project) and best < 12
    assert "iter[12]" in predict(project, "--checkpoint=last")
    for which in ("best", 8):
        assert project.call("--trainer_mode=eval", f"--checkpoint={which}")[0] == 0
    assert [row["iter"] for row in files.rows(project.folder, "eval.jsonl")] == [best, 8]
    assert "no checkpoint '5'" in project.call("--trainer_mode=predict", "--checkpoint=5")[2]
    project.write(f"{project.folder}/predict/mine.py", "")
    assert project.call()[0] == 0
    assert [path.name for path in project.folder.glob("predict/*")] == ["mine.py"]
    assert len(list(project.folder.glob("attempts/1/predict/epc*/val.jsonl"))) == 2


class Stops(toy.Toy):
    stop_at = None

    def predict_step(self, batch):
        if self.batch_indices[0] == self.stop_at:
            raise toy.Crash
        return {"x": batch["x"][:, 0]}


def counting(folder):
    data = {"predict": {"new": [{"x": torch.tensor([float(n)])} for n in range(10)]}}
    configs = {"model": {"name": "PReLU"}, "train": {"batch_size": 2, "iters": 1}, "trainer_mode": "predict"}
    return Counting(configs | {"data": data, "out_dir": folder})


class Counting(Trainer):
    stop_at = None
    predict_step = Stops.predict_step


def test_a_stored_prediction_goes_on(tmp_path, capsys):
    """Stopped after six rows. The fixture is never to be rewritten."""
    shutil.copytree(files.FIXTURES / "prediction_format_1", tmp_path, dirs_exist_ok=True)
    file = counting(tmp_path).write_predictions()["new"]
    assert "Going on with new after 6 rows" in capsys.readouterr().out
    assert files.rows(file.parent, file.name) == [{"index": n, "x": n} for n in range(10)]


@pytest.mark.parametrize("change", ["weights", "data", "rows on disk"])
def test_rows_of_other_weights_or_data_are_not_gone_on_with(tmp_path, capsys, change):
    trainer = Stops(toy.config(tmp_path))
    trainer.stop_at = 16
    with pytest.raises(toy.Crash):
        trainer.write_predictions()
    (partial,) = tmp_path.glob("predict/*/val.jsonl.partial")
    if change == "rows on disk":
        partial.write_bytes(bytes(partial.stat().st_size))
    (trainer.model.head.bias.data if change == "weights" else trainer.eval_data["val"].x[15:]).add_(
        change != "rows on disk"
    )
    trainer.stop_at = None
    file = trainer.write_predictions()["val"]
    assert f"because its {change} changed" in capsys.readouterr().out
    assert len(files.rows(file.parent, file.name)) == 25 and list(tmp_path.glob("predict/earlier/*/1/*.partial"))


def test_batches_by_a_budget_or_by_groups_keep_the_order(tmp_path):
    class Sized(Stops):
        def build_predict_data(self):
            points = toy.Points(30)
            points.lengths, points.batch_groups = np.arange(30) % 7 + 1, np.arange(30) // 11
            return {"new": points}

        def predict_step(self, batch):
            assert len({n // 11 for n in self.batch_indices}) == 1
            assert max(n % 7 + 1 for n in self.batch_indices) * len(batch["x"]) <= 12
            return {"own": batch["index"]}

    file = Sized(toy.config(tmp_path, train={"batch_tokens": 12, "iters": 1}, eval={})).write_predictions()["new"]
    assert files.rows(file.parent, file.name) == [{"index": n, "own": n} for n in range(30)]


def rows_for(tmp_path, values):
    class Gives(toy.Toy):
        def predict_step(self, batch):
            return values

    file = Gives(toy.config(tmp_path, data__evaluate__val__size=1)).write_predictions()["val"]
    return file.parent, files.rows(file.parent, file.name)


def test_each_kind_of_value(tmp_path):
    values = {"p": torch.tensor([0.1]), "half": torch.ones(1, 2).bfloat16(), "nan": np.array([np.nan]), "text": ["é\n"]}
    folder, (row,) = rows_for(tmp_path, values | {"../a": [{"b": [Image.new("L", (2, 2)), b"raw"]}]})
    picture, raw = row.pop("../a")["b"]
    assert row == {"index": 0, "p": 0.1, "half": [1, 1], "nan": None, "text": "é\n"}
    assert Image.open(folder / picture).size == (2, 2) and (folder / raw).read_bytes() == b"raw"
    assert (folder / raw).parent == folder / "val"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (torch.ones(1), "gave a Tensor. Return a dict"),
        ({"mean": torch.tensor(1.0)}, "one ndarray as 'mean', for a batch of 1"),
        ({"index": [3]}, "another name"),
        ({"odd": [object()]}, "a object as 'odd'"),
    ],
)
def test_mistakes(tmp_path, values, message):
    with pytest.raises(UsageError, match=message):
        rows_for(tmp_path, values)


def test_classes_are_named_as_in_training_with_neither_set_there(project):
    for number in range(8):
        (folder := project.root / "data" / ("dark", "light")[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), 255 * (number % 2)).save(folder / f"{number}.png")
    entry = {"name": "image_folder", "path": "data", "channels": 1}
    configs = {"data": {"train": entry, "evaluate": {"val": entry}}, "optim": {"lr": 0.5}}
    configs["train"] = {"batch_size": 4, "iters": 9}
    model = "{'model': nn.Sequential(nn.Flatten(), nn.Linear(4, 2))}"
    project.write_config(f"from torch import nn\ntrainer_configs = {configs!r} | {model}", task="classification")
    assert project.call()[0] == 0
    (project.root / "data").rename(project.root / "new")
    predict(project, *sets(data__predict={"name": "images", "path": "new", "channels": 1}))
    rows = files.rows(next(project.folder.glob("predict/*")), "predict.jsonl")
    assert [row["class"] for row in rows] == [row["file"].partition("/")[0] for row in rows] and len(rows) == 8
    assert all(row["probabilities"][row["class"]] > 0.5 for row in rows)
