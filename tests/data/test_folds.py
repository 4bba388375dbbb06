"""`train.folds` in one run."""

import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from framework import UsageError
from framework.tasks.classification import ClassificationTrainer
from tests.support import files, toy
from tests.support.groups import in_group

splitters = pytest.importorskip("sklearn.model_selection")

DRAW = random.Random(0)
PATIENTS = [f"p{DRAW.randrange(11)}" for _ in range(40)]
LABELS = [int(DRAW.random() < 0.35) for _ in range(40)]
INPUTS = torch.stack([torch.arange(40.0), torch.tensor(LABELS) - 0.5], dim=1)  # the first is the sample's index


def visits():
    dataset = TensorDataset(INPUTS, torch.tensor(LABELS))
    dataset.patient = PATIENTS
    return dataset


class Rows(torch.utils.data.Dataset):
    """As a user writes it, with nothing but its samples."""

    def __init__(self, order=range(40), noise=0.0):
        self.order, self.noise = list(order), noise

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        return INPUTS[self.order[index]] + self.noise * torch.rand(2), LABELS[self.order[index]]


def config(folder, data=visits, evaluate=None, **folds):
    return {
        "out_dir": str(folder / "run"),
        "model": {"name": "Linear", "in_features": 2, "out_features": 2},
        "data": {"train": data, "evaluate": evaluate},
        "train": {"batch_size": 8, "micro_batch_size": 4, "iters": 6, "log_every": 1, "folds": {"count": 3, **folds}},
        "checkpoint": {"every": 2},
    }


def indices_in(dataset):
    return [int(dataset[n][0][0]) for n in range(len(dataset))]


def cut(folder, seed=0, **options):
    trainer = ClassificationTrainer(config(folder, **options) | {"seed": seed})
    return indices_in(trainer.train_data), indices_in(trainer.eval_data["val"])


@pytest.mark.parametrize(
    ("options", "splitter"),
    [
        ({}, splitters.KFold(3, shuffle=True, random_state=0)),
        ({"stratify": "targets"}, splitters.StratifiedKFold(3, shuffle=True, random_state=0)),
        ({"groups": "patient"}, splitters.GroupKFold(3)),
        ({"groups": lambda dataset: np.array(PATIENTS), "stratify": "targets"}, splitters.StratifiedGroupKFold(3)),
    ],
    ids=["plain", "stratified", "groups", "both"],
)
def test_the_folds_are_those_of_scikit_learn_whatever_the_seed(tmp_path, options, splitter):
    groups = PATIENTS if "groups" in options else None
    for fold, (train, held_out) in enumerate(splitter.split(INPUTS, LABELS, groups)):
        assert cut(tmp_path, seed=fold, fold=fold, **options) == (train.tolist(), held_out.tolist())


def test_a_set_that_is_shuffled_as_it_is_built_has_the_same_folds_for_every_seed(tmp_path):
    def shuffled():
        return torch.utils.data.Subset(visits(), torch.randperm(40).tolist())

    train, held_out = cut(tmp_path, data=shuffled)
    assert cut(tmp_path, seed=5, data=shuffled, evaluate={"test": shuffled, "val": shuffled}) == (train, held_out)
    assert sorted(train + held_out) == list(range(40)) and train != sorted(train)


def table(folder, patients=PATIENTS, **entry):
    pytest.importorskip("pyarrow")
    rows = [
        f"{n},{x[1]:.1f},{p},{('no', 'yes')[y]}"
        for n, (x, p, y) in enumerate(zip(INPUTS, patients, LABELS, strict=True))
    ]
    (folder / "rows.csv").write_text("\n".join(["n,x,Patient,sick", *rows]))
    return {"name": "table", "path": str(folder / "rows.csv"), "inputs": ["n", "x"], "targets": "sick", **entry}


def hdf5(folder):
    with pytest.importorskip("h5py").File(folder / "rows.h5", "w") as file:
        file["inputs"], file["targets"], file["patient"] = INPUTS.numpy(), LABELS, np.array(PATIENTS, "S")
    return {"name": "hdf5", "path": str(folder / "rows.h5")}


def joined(folder):
    parts = [{"name": "subset", "dataset": visits, **edge} for edge in ({"stop": 15}, {"start": 15})]
    return {"name": "concat", "datasets": parts, "weights": [3, 1]}


@pytest.mark.parametrize(
    "source",
    [table, hdf5, joined, lambda folder: {"name": "weighted", "dataset": table(folder), "weights": "balanced"}],
)
def test_every_kind_of_dataset_is_cut_alike_and_trains_on_no_held_out_sample(tmp_path, source):
    options, seen = {"groups": "patient", "stratify": "targets", "fold": 1}, set()

    class Watched(ClassificationTrainer):
        def compute_loss(self, batch):
            seen.update(batch[0][:, 0].int().tolist() if self.split is None else ())
            return super().compute_loss(batch)

    train, held_out = cut(tmp_path, **options)
    assert cut(tmp_path, data=source(tmp_path), **options) == (train, held_out)
    Watched(config(tmp_path, source(tmp_path), **options)).train()
    assert len(seen) > 12 and seen <= set(train)
    assert [files.summary(tmp_path / "run")[key] for key in ("fold", "folds")] == [1, 3]


def test_balanced_weights_are_those_of_the_training_part(tmp_path):
    data = {"name": "weighted", "dataset": table(tmp_path), "weights": "balanced", "epoch_length": 40_000}
    part = ClassificationTrainer(config(tmp_path, data, groups="patient")).train_data
    labels = torch.stack([part[n][1] for n in range(len(part))])
    assert labels[part.epoch_indices(0, 1)].float().mean().item() == pytest.approx(0.5, abs=0.01)


def test_rows_that_are_dicts_and_hugging_faces_columns(tmp_path):
    rows = [{"n": n, "patient": patient} for n, patient in enumerate(PATIENTS)]
    _, expected = cut(tmp_path, groups="patient")
    for data in (rows, pytest.importorskip("datasets").Dataset.from_list(rows)):
        trainer = ClassificationTrainer(config(tmp_path, data, groups="patient"))
        assert [trainer.eval_data["val"][n]["n"] for n in range(len(expected))] == expected


def test_the_fold_is_cut_from_the_set_without_augmentation(tmp_path):
    augmented = table(tmp_path, transform=lambda x: x + 0.5)
    with pytest.raises(UsageError, match=r"Give data\.evaluate\.val the same samples"):
        cut(tmp_path, data=augmented)
    with pytest.raises(UsageError, match='Name it "val"'):
        cut(tmp_path, data=augmented, evaluate={"dev": table(tmp_path), "val": table(tmp_path)})
    splits = {"test": Rows(range(39, -1, -1)), "val": table(tmp_path)}
    trainer = ClassificationTrainer(config(tmp_path, augmented, splits))
    assert trainer.train_data[0][0][0] % 1 == 0.5 and trainer.eval_data["val"][0][0][0] % 1 == 0
    assert indices_in(trainer.eval_data["val"]) == cut(tmp_path)[1] and len(trainer.eval_data["test"]) == 40


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fold": 3}, "from 0 to 2"),
        ({"count": 1}, "train.folds.count"),
        ({"count": 12, "groups": "patient"}, "11 groups for 12 folds"),
        ({"groups": "patients"}, "no column, attribute or key 'patients'"),
        ({"groups": 3}, "should be the name"),
        ({"groups": lambda dataset: PATIENTS[1:]}, "39 values for the 40"),
        ({"groups": lambda dataset: [float("nan"), *range(39)]}, "no value for sample 0"),
        ({"groups": lambda dataset: ["p1 ", *PATIENTS[1:]]}, "both 'p1 ' and 'p1'"),
        ({"groups": lambda dataset: ["P1", *PATIENTS[1:]]}, "both 'P1' and 'p1'"),
        ({"groups": lambda dataset: ["1", *range(39)]}, "both '1' and 1"),
        ({"stratify": lambda dataset: torch.arange(40) / 7}, "into a few bins"),
        ({"data": toy.Stream(40)}, "is a stream"),
        ({"evaluate": {"val": {"name": "subset", "dataset": visits, "stop": 9}}}, "val has 9"),
        ({"evaluate": {"val": TensorDataset(INPUTS.flip(0), torch.tensor(LABELS).flip(0))}}, "another order"),
        ({"data": Rows(), "evaluate": {"val": Rows(sorted(range(40), key=lambda n: (n % 2, n)))}}, "another order"),
        ({"data": Rows(noise=0.1), "evaluate": {"val": Rows(range(39, -1, -1))}}, "another order"),
        ({"data": Rows(noise=0.1)}, "random augmentation"),
        ({"evaluate": {"valid": visits}}, 'Name it "val"'),
    ],
)
def test_mistakes(tmp_path, options, cause):
    with pytest.raises(UsageError, match=cause):
        cut(tmp_path, **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_augmented_set_and_other_data_of_the_same_size_are_no_mistake(tmp_path, workers):
    other = TensorDataset(-INPUTS, torch.tensor(LABELS))
    configs = config(tmp_path, Rows(noise=0.1), {"val": Rows(), "test": other, "train_eval": Rows()})
    configs["data"]["num_workers"] = workers
    assert indices_in(ClassificationTrainer(configs).eval_data["val"]) == cut(tmp_path)[1]


def test_a_later_stage_may_not_put_the_samples_in_another_order(tmp_path):
    configs = config(tmp_path, Rows())
    del configs["train"]["iters"]
    configs["train"]["stages"] = [{"iters": 2}, {"iters": 2, "data": {"train": Rows(range(39, -1, -1))}}]
    with pytest.raises(UsageError, match="Other samples are now in fold 0"):
        ClassificationTrainer(configs).train()


def test_a_fold_may_start_only_from_the_run_of_the_same_fold(tmp_path):
    ClassificationTrainer(config(tmp_path / "first", fold=1)).train()
    assert "Fold 1, at its last evaluation:  val/" in files.log(tmp_path / "first/run")
    ClassificationTrainer(config(tmp_path / "same", fold=1) | {"pretrained": str(tmp_path / "first/run")}).train()
    with pytest.raises(UsageError, match="has trained on the samples that fold 2 holds out"):
        ClassificationTrainer(config(tmp_path / "other", fold=2) | {"pretrained": str(tmp_path / "first/run")}).train()


def test_a_row_with_no_group_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"rows\.csv.* no value in 'Patient'|no value for sample 4"):
        cut(tmp_path, data=table(tmp_path, [*PATIENTS[:4], "", *PATIENTS[5:]]), groups="patient")


def train(folder, **changes):
    configs = config(folder, groups="patient", fold=2) | {"trainer_mode": "train_resume"} | changes
    configs["train"]["bitwise"] = True
    ClassificationTrainer(configs).train()


def test_a_fold_keeps_its_bits_across_a_stop_and_predicts_by_the_index_in_the_whole_set(tmp_path):
    train(tmp_path / "unbroken")
    train(tmp_path / "broken", pause_at=3)
    in_group(2, train, tmp_path / "broken")
    files.assert_same_state(tmp_path / "broken/run", tmp_path / "unbroken/run")
    trainer = ClassificationTrainer(config(tmp_path, groups="patient", fold=2))
    rows = map(json.loads, trainer.write_predictions()["val"].read_text().splitlines())
    assert [row["index"] for row in rows] == indices_in(trainer.eval_data["val"])


@pytest.mark.parametrize("mode", ["train_resume", "eval"])
@pytest.mark.parametrize(
    ("folds", "cause"),
    [
        ({"count": 3, "groups": "patient"}, "fold 2 of 3, and this launch would hold out fold 0 of 3"),
        ({"count": 3, "fold": 2}, "Other samples are now in fold 2 of 3"),
        (None, "would hold out no fold"),
    ],
)
def test_a_checkpoint_is_refused_with_another_cut(tmp_path, mode, folds, cause):
    train(tmp_path, pause_at=2)
    configs = config(tmp_path, evaluate={"val": visits}) | {"trainer_mode": mode}
    configs["train"] |= {"folds": folds, "bitwise": True}
    with pytest.raises(UsageError, match=cause):
        ClassificationTrainer(configs).load_ckpt(str(files.checkpoints(tmp_path / "run")[2]))
