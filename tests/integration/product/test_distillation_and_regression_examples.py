"""The shipped examples of distillation and regression, on their real data."""

import numpy as np
import pytest

from tests.support import files
from tests.support.project import ROOT, sets

pytestmark = pytest.mark.slow


def last_of(project, config, folder, *flags):
    project.config = ROOT / "output" / config
    status, _, error = project.call(f"--out_dir={folder}", *flags)
    assert status == 0, error
    return files.summary(project.root / folder)["last"]


def test_the_linear_model_is_as_good_as_least_squares(project):
    tables = (ROOT / f"trainers/data/diabetes/{split}.csv" for split in ("train", "val"))
    train, val = (np.insert(np.loadtxt(table, delimiter=",", skiprows=1), 0, 1, axis=1) for table in tables)
    errors = val[:, :-1] @ np.linalg.lstsq(train[:, :-1], train[:, -1], rcond=None)[0] - val[:, -1]
    last = last_of(project, "regression/diabetes/linear/linear.py", "run")
    assert last["val/r2"] == pytest.approx(1 - np.mean(errors**2) / val[:, -1].var(), abs=0.01)


def test_a_student_of_few_digits_is_better_with_its_teacher(project):
    last_of(project, "classification/digits/cnn/cnn.py", "teacher")
    student = "distillation/digits/mlp/mlp.py"
    flags = ["--set=train.auxiliary_models.teacher.pretrained=teacher", *sets(train__iters=500)]
    taught = last_of(project, student, "taught", *flags)
    alone = last_of(project, student, "alone", *flags, "--set=distillation.hard_weight=1")
    assert taught["test/accuracy"] > alone["test/accuracy"] + 0.015
