"""`log_text`, from every place and in every form."""

import numpy as np
import pytest
import torch

from samerun import UsageError
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.texts import Talking, texts

BITWISE = {"train__bitwise": True, "train__micro_batch_size": 6, "train__log_every": 2}


class Writer(toy.Toy):
    def before_training(self):
        if self.num_iterations == 0:
            self.log_text("start", "Here we go")

    def take_step(self, step):
        def look(batch):
            self.log_text("mapped", [{"index": index} for index in self.batch_indices])
            return self.batch_indices

        first, *later = step.gather(step.map(look))
        self.log_text("gathered", [{"index": index} for index in first])
        self.log_text("second", [{"index": index} for index in later[0]])
        self.first = first
        step.update()

    def compute_loss(self, batch):
        loss = super().compute_loss(batch)
        if self.split is None and self.batch_indices != self.first:
            self.log_text("not the first", [{"index": index} for index in self.batch_indices])
        return loss

    def eval_step(self, batch):
        if numbers := [number for number in self.sample_numbers() if number >= 4]:
            self.log_text("../samples", [{"number": numbers[0]}])
        return super().eval_step(batch)

    def after_step(self):
        if self.is_due(5):
            self.log_text("due", "five more")

    def after_evaluation(self, metrics):
        self.log_text("after", [{"loss": metrics["val/loss"]}])

    def after_training(self):
        self.log_text("end", "Done")


class Weighing(toy.Toy):
    def after_step(self):
        self.log_text("weights", [{"sum": self.model.head.weight.sum()}])


def test_texts_of_logged_steps_are_kept_and_are_the_same_on_any_process_count(tmp_path):
    changes = BITWISE | {"train__iters": 6, "eval__batch_size": 4}
    toy.train(tmp_path / "one", Writer, **changes)
    found = texts(tmp_path / "one")
    assert {name: [iteration for iteration, _ in lines] for name, lines in found.items()} == {
        "epc[1]_iter[3]_sap[72]/val/_samples": [3],
        "epc[2]_iter[6]_sap[144]/val/_samples": [6],
        "train/start": [0],
        **{f"train/{name}": [2, 4, 5, 6] for name in ("mapped", "gathered", "second")},
        "train/not the first": [2, 4, 6],
        "train/due": [5],
        "train/after": [3, 6],
        "train/end": [6],
    }
    assert found["train/mapped"] == found["train/gathered"]
    assert found["train/not the first"] == [line for line in found["train/second"] if line[0] != 5]
    assert found["epc[1]_iter[3]_sap[72]/val/_samples"] == [(3, [{"number": 4}])]
    in_group(3, toy.train, tmp_path / "three", Writer, **changes)
    assert texts(tmp_path / "three") == found


def test_after_stops_and_another_process_count_they_are_those_of_an_unbroken_run(tmp_path):
    unbroken, broken, changes = tmp_path / "unbroken", tmp_path / "broken", BITWISE | {"checkpoint__every": 4}
    toy.train(unbroken, Talking, **changes)
    assert toy.train(broken, Talking, events={5: "SIGTERM"}, **changes) == 143
    assert toy.resume(broken, Talking, events={11: "crash"}, **changes) == 1
    assert texts(broken)["train/answers"][-1][0] == 10 > max(files.checkpoints(broken))
    with (broken / "predictions/train/answers.text.jsonl").open("a") as torn:
        torn.write('{"format": 1, "iter": 1')
    in_group(2, toy.resume, broken, Talking, **changes)
    assert texts(broken) == texts(unbroken)


@pytest.mark.parametrize("out_dir", ["parent", "fork"])
def test_a_run_that_goes_back_has_the_texts_up_to_there_and_loses_none(tmp_path, out_dir):
    parent = tmp_path / "parent"
    toy.train(parent, Talking)
    before = texts(parent)
    trainer = toy.Toy(toy.config(tmp_path / out_dir))
    trainer.load_ckpt(str(files.checkpoints(parent)[8]))
    trainer.train()
    up_to_there = {name: [line for line in lines if line[0] <= 8] for name, lines in before.items()}
    assert texts(tmp_path / out_dir) == {name: lines for name, lines in up_to_there.items() if lines}
    assert texts(parent) | texts(parent / "attempts/1") == before


def test_a_prediction_and_an_evaluation_outside_training_keep_the_first_batchs(tmp_path):
    class Predicting(Talking):
        def predict_step(self, batch):
            self.log_text("first", [{"number": self.sample_numbers()[0]}])
            return {"x": batch["x"][:, 0]}

    trainer = Predicting(toy.config(tmp_path, eval__batch_size=4))
    trainer.write_predictions()
    trainer.evaluate()
    found = {file.parts[-4]: files.rows(file.parent, file.name) for file in tmp_path.rglob("*.text.jsonl")}
    assert {kind: [line["rows"] for line in lines] for kind, lines in found.items()} == {
        "predict": [[{"number": 0}]],
        "eval_predictions": [[{"text": "at 0"}]],
    }


def logged(folder, rows, name="it"):
    trainer = type("Logging", (toy.Toy,), {"after_step": lambda self: self.log_text(name, rows)})
    toy.train(folder, trainer, train__iters=1, eval=False)
    return texts(folder)["train/it"][0][1]


def test_any_text_and_any_number_is_stored_whole_as_strict_json(tmp_path):
    text = "</script>\x00\r\n\ud800 \\ud800 \u2028 答" + "long " * 100_000
    numbers = [torch.tensor(0.5, requires_grad=True), np.int64(3), torch.tensor(np.nan), -np.inf, None, True]
    rows = logged(tmp_path, [{"text": text, "reward": number} for number in numbers])
    assert rows == [{"text": text, "reward": number} for number in (0.5, 3, "nan", "-inf", None, True)]


def test_a_name_that_a_tracker_could_not_take_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Give it a name of 1 to 64 bytes"):
        logged(tmp_path, "a", name="n" * 65)


@pytest.mark.slow
def test_a_number_from_a_sharded_weight_is_that_of_the_whole(tmp_path):
    toy.train(tmp_path / "one", Weighing, **BITWISE, train__iters=2)
    in_group(2, toy.train, tmp_path / "two", Weighing, **BITWISE, train__iters=2, distributed__shard=True)
    [(_, [one])], [(_, [two])] = (texts(tmp_path / name)["train/weights"] for name in ("one", "two"))
    assert two == pytest.approx(one)


@pytest.mark.parametrize(
    "rows", [{"a": "b"}, ["a"], b"a", [{"a": 1}, {"b": 1}], [{"a": torch.ones(2)}], [{"a": ["b"]}]], ids=repr
)
def test_what_is_no_table_is_refused(tmp_path, rows):
    with pytest.raises(UsageError, match="log_text cannot take"):
        logged(tmp_path, rows)
