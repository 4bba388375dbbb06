"""The task regression, against scikit-learn's metrics and a plain loop."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from framework import UsageError
from framework.state.best_metric import infer_mode
from samerun.tasks.classification import ClassificationTrainer
from samerun.tasks.regression import RegressionTrainer
from tests.support import files
from tests.support.groups import in_group

sklearn_metrics = pytest.importorskip("sklearn.metrics")
pytestmark = pytest.mark.slow

INPUTS = torch.randn(23, 3, generator=torch.Generator().manual_seed(0))
NOISE = torch.randn(23, 3, generator=torch.Generator().manual_seed(1))
USUAL = ["mse", "rmse", "mae", "r2", "pearson"]


class Given(nn.Module):
    """Its inputs are its predictions, so that no batch size rounds them otherwise."""

    def __init__(self):
        super().__init__()
        self.zero = nn.Parameter(torch.zeros(()))

    def forward(self, values):
        return values + self.zero


def config(folder, data, **changes):
    return {
        "out_dir": folder,
        "model": {"name": "Linear", "in_features": 3, "out_features": 1},
        "data": {"train": data, "evaluate": {"val": data}},
        "optim": {"name": "SGD", "lr": 0.2, "weight_decay": 0.0},
        "train": {"batch_size": 23, "micro_batch_size": 5, "iters": 4, "log_every": 1},
        "eval": {"every": None},
    } | changes


def scores(folder, predictions, targets, batch_size=5, trainer=RegressionTrainer, **changes):
    changes = {"model": {"name": Given}, "metrics": USUAL, "eval": {"batch_size": batch_size}} | changes
    found = trainer(config(folder, TensorDataset(predictions, targets), **changes)).evaluate()
    return {name.removeprefix("val/"): value for name, value in found.items()}


def of_scikit_learn(predictions, targets):
    predictions, targets = (values.double().numpy().reshape(len(values), -1) for values in (predictions, targets))
    return {
        "mse": sklearn_metrics.mean_squared_error(targets, predictions),
        "rmse": sklearn_metrics.root_mean_squared_error(targets, predictions),
        "mae": sklearn_metrics.mean_absolute_error(targets, predictions),
        "r2": sklearn_metrics.r2_score(targets, predictions),
        "pearson": np.mean([np.corrcoef(*columns)[0, 1] for columns in zip(predictions.T, targets.T, strict=True)]),
    }


SCALES = torch.tensor([1.0, 10.0, 0.1])
CASES = {
    "one output": (INPUTS[:, :1], INPUTS[:, 0] + NOISE[:, 0]),
    "a column of targets": (INPUTS[:, 0], INPUTS[:, :1] + NOISE[:, :1]),
    "three outputs": (INPUTS * SCALES, (INPUTS + NOISE) * SCALES),
    "a large mean": (INPUTS.double() + 1e9, (INPUTS + NOISE).double() + 1e9),
    "integers beyond float32": (INPUTS[:, :1] * 8 + 2**25, (INPUTS + NOISE)[:, 0].mul(8).long() + 2**25),
}


@pytest.mark.parametrize("batch_size", [1, 5, 23])
@pytest.mark.parametrize("case", CASES)
def test_the_metrics_are_scikit_learns(tmp_path, case, batch_size):
    found = scores(tmp_path, *CASES[case], batch_size)
    del found["loss"]
    assert found == pytest.approx(of_scikit_learn(*CASES[case]), rel=1e-7 if "large" in case else 1e-9)


def test_each_output_by_itself_and_constant_targets(tmp_path):
    predictions, targets = INPUTS.clone(), INPUTS + NOISE
    targets[:, 1:], predictions[:, 2] = 0.3, 0.3
    found = scores(tmp_path, predictions, targets, metrics={"r2": {"name": "r2", "multioutput": "raw_values"}})
    expected = sklearn_metrics.r2_score(targets.double(), predictions.double(), multioutput="raw_values")
    assert [found[f"r2/{number}"] for number in range(3)] == pytest.approx(expected)
    assert list(expected[1:]) == [0, 1]


def test_the_values_of_a_picture_count_as_one_output(tmp_path):
    predictions, targets = (values[:, None, :, None] * SCALES for values in (INPUTS, INPUTS + NOISE))
    expected = of_scikit_learn(predictions.flatten(), targets.flatten())
    assert scores(tmp_path, predictions, targets) == pytest.approx(expected | {"loss": expected["mse"]})


def within_one(predictions, targets):
    return (predictions - targets).abs() < 1


def relative_error(predictions, targets):
    return (predictions - targets).abs().sum(), targets.abs().sum()


def steps_agree(predictions, targets):
    """It depends on the order of the samples."""
    return (predictions.diff().sign() == targets.diff().sign()).double().mean()


OF_EVERY_KIND = {
    **{name: name for name in USUAL},
    "class": "torchmetrics.R2Score",
    "spearman": "torchmetrics.SpearmanCorrCoef",
    "function": "torchmetrics.functional.r2_score",
    "theirs": "sklearn.metrics.r2_score",
    "median": "sklearn.metrics.median_absolute_error",
    **{function.__name__: function for function in (within_one, relative_error, steps_agree)},
}


def test_classes_and_functions_are_of_the_whole_split(tmp_path):
    pytest.importorskip("torchmetrics")
    from scipy.stats import spearmanr

    found = scores(tmp_path, INPUTS[:, :1] + 1e4, (INPUTS + NOISE)[:, 0] + 1e4, metrics=OF_EVERY_KIND)
    predictions, targets = (INPUTS[:, 0] + 1e4).double(), ((INPUTS + NOISE)[:, 0] + 1e4).double()
    expected = dict.fromkeys(("class", "function", "theirs"), sklearn_metrics.r2_score(targets, predictions)) | {
        "spearman": spearmanr(predictions, targets)[0],
        "median": np.median((predictions - targets).abs()),
        "within_one": within_one(predictions, targets).double().mean().item(),
        "relative_error": ((predictions - targets).abs().sum() / targets.sum()).item(),
        "steps_agree": steps_agree(predictions, targets).item(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def scores_of_a_rank(folder, batch_size):
    metrics = {name: name for name in USUAL} | {"within_one": within_one, "steps_agree": steps_agree}
    return scores(folder, INPUTS[:, :1] + 1e4, (INPUTS + NOISE)[:, 0] + 1e4, batch_size, metrics=metrics)


@pytest.mark.parametrize("batch_size", [4, 12], ids=["several batches each", "a rank has none"])
def test_the_same_bits_on_three_processes(tmp_path, batch_size):
    alone = scores_of_a_rank(tmp_path / "one", batch_size)
    assert in_group(3, scores_of_a_rank, tmp_path / "three", batch_size) == [alone] * 3


def pinball(outputs, targets):
    return torch.maximum(0.9 * (targets - outputs), -0.1 * (targets - outputs)).mean()


@pytest.mark.parametrize(
    ("changes", "loss_of"),
    [({}, functional.mse_loss), ({"criterion": "L1Loss"}, functional.l1_loss), ({"criterion": pinball}, pinball)],
)
def test_training_is_a_plain_loop(tmp_path, changes, loss_of):
    targets = (INPUTS.sum(1) * 3).long()
    trainer = RegressionTrainer(config(tmp_path, TensorDataset(INPUTS, targets), **changes))
    model, losses = copy.deepcopy(trainer.model), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := loss_of(model(INPUTS)[:, 0], targets.float())).backward()
        optimizer.step()
        losses.append(loss.item())
    trainer.train()
    assert list(files.curve(tmp_path, "train/loss").values()) == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    assert {"val/mse", "val/rmse", "val/mae", "val/r2"} < files.summary(tmp_path)["last"].keys()


def stored(folder, kind, targets):
    if kind == "npy":
        np.save(folder / "x.npy", INPUTS.numpy())
        np.save(folder / "y.npy", np.array(targets))
        return {"name": "npy", "inputs": folder / "x.npy", "targets": folder / "y.npy"}
    if kind == "hdf5":
        with pytest.importorskip("h5py").File(folder / "data.h5", "w") as file:
            file["x"], file["y"] = INPUTS.numpy(), np.array(targets)[:, None]
        return {"name": "hdf5", "path": folder / "data.h5", "inputs": "x", "targets": "y"}
    pytest.importorskip("pyarrow")
    rows = [dict(zip("abcy", (*x, y), strict=True)) for x, y in zip(INPUTS.tolist(), targets, strict=True)]
    lines = map(json.dumps, rows) if kind == "jsonl" else ["a,b,c,y", *(",".join(map(str, r.values())) for r in rows)]
    (folder / f"data.{kind}").write_text("\n".join(lines))
    return {"name": "table", "path": folder / f"data.{kind}", "inputs": ["a", "b", "c"], "targets": "y"}


@pytest.mark.parametrize("kind", ["csv", "jsonl", "npy", "hdf5"])
@pytest.mark.parametrize("targets", [[10, -20, 500] * 7 + [10, 10], [7] * 20 + [2.5] * 3], ids=["whole", "mostly"])
def test_stored_numbers_are_fitted_and_predicted_as_they_are(tmp_path, kind, targets):
    train = {"batch_size": 23, "iters": 80}
    trainer = RegressionTrainer(config(tmp_path / "run", stored(tmp_path, kind, targets), train=train))
    trainer.train()
    design = np.c_[INPUTS, np.ones(23)]
    rows = [json.loads(line) for line in trainer.write_predictions()["val"].read_text().splitlines()]
    fitted = design @ np.linalg.lstsq(design, targets, rcond=None)[0]
    assert [row["prediction"] for row in rows] == pytest.approx(fitted, abs=0.01)


def test_text_and_listed_numbers_are_no_targets(tmp_path):
    (tmp_path / "val").mkdir()
    data = {
        "train": stored(tmp_path, "csv", [f"{number}%" for number in range(23)]),
        "evaluate": {"val": stored(tmp_path / "val", "csv", [f"{number}%" for number in range(5, 28)])},
    }
    with pytest.raises(UsageError, match="Store plain numbers"):
        RegressionTrainer(config(tmp_path / "run", None) | {"data": data})
    listed = stored(tmp_path, "npy", [10] * 20 + [50] * 3) | {"classes": [10, 50]}
    with pytest.raises(UsageError, match='Take "classes" out'):
        RegressionTrainer(config(tmp_path / "run", listed))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, r"shape \(\d+, 3\) and the targets \(\d+,\), but the loss"),
        ({"criterion": lambda outputs, targets: outputs.mean()}, "override predictions_from"),
        ({"criterion": "CrossEntropyLoss"}, "output/classification/"),
        ({"metrics": ["rsme"]}, "rmse"),
        ({"metrics": {"r2": {"name": "r2", "multioutput": "raw"}}}, "raw_values"),
    ],
)
def test_mistakes(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        scores(tmp_path, INPUTS, NOISE[:, 0], **changes)


class Excess(nn.Module):
    def forward(self, target, output):
        return (output - target).mean()


@pytest.mark.parametrize(
    "excess",
    [
        lambda p, t: (p - t).mean(),
        lambda predicted_labels, true_output: (predicted_labels - true_output).mean(),
        lambda y_true, y_pred: y_pred.sub(y_true).mean(),
        lambda actual, predicted: (predicted - actual).mean(),
        lambda y, y_hat: (y_hat - y).mean(),
        Excess(),
    ],
)
def test_the_criterion_and_the_metrics_get_their_arguments_as_named(tmp_path, excess):
    metrics = {"same": excess, "numpy": lambda targets, preds: np.mean(preds - targets)}
    found = scores(tmp_path, INPUTS[:, :1] + 2, INPUTS[:, 0], criterion=excess, metrics=metrics)
    assert found == pytest.approx({"loss": 2, "same": 2, "numpy": 2})


def test_a_missing_target_is_refused_unless_all_is_the_users_own(tmp_path):
    targets = INPUTS[:, 0].index_fill(0, torch.tensor(7), torch.nan)
    with pytest.raises(UsageError, match="'val' is NaN"):
        scores(tmp_path, INPUTS[:, 0], targets)
    own = scores(tmp_path, INPUTS[:, 0] + 2, targets, criterion=lambda p, t: (p - t).nanmean(), metrics=[])
    assert own == pytest.approx({"loss": 2})


@pytest.mark.parametrize("kind", [RegressionTrainer, ClassificationTrainer])
def test_the_columns_of_tables_keep_their_places(tmp_path, kind):
    table = stored(tmp_path, "csv", [0.5] * 23)
    turned, both = table | {"inputs": ["b", "a", "c"]}, table | {"targets": ["a", "y"], "inputs": ["b", "c"]}

    def trainer(train, **data):
        return kind(config(tmp_path / "run", None, criterion="MSELoss") | {"data": {"train": train, **data}})

    with pytest.raises(UsageError, match=r'data.evaluate has the "inputs" b, a, c'):
        trainer(table, evaluate={"val": turned})
    with pytest.raises(UsageError, match=r'data.evaluate has the "targets" y, a'):
        trainer(both, evaluate={"val": both | {"targets": ["y", "a"]}})
    with pytest.raises(UsageError, match=r'data.predict has the "inputs" b, a, c'):
        trainer({"name": "concat", "datasets": [table]}, predict=turned).write_predictions()
    with pytest.raises(UsageError, match="shown the answer"):
        trainer(table | {"inputs": ["a", "b", "y"]})
    trainer(table | {"targets": ["a", "b", "c"]})  # an autoencoder
    trainer({"name": "concat", "datasets": [table, turned]}, evaluate={"val": turned})


def test_a_table_that_gives_no_vectors_is_told_how(tmp_path):
    table = stored(tmp_path, "csv", [0.5] * 23)
    for entry in (table | {"inputs": "a"}, table | {"inputs": None, "targets": None}):
        with pytest.raises(UsageError, match=r'like "inputs": \['):
            RegressionTrainer(config(tmp_path / "run", entry)).evaluate()


def test_the_metrics_of_a_poisson_regression_get_rates_and_not_their_logarithms(tmp_path):
    counts = INPUTS.exp().round().long()
    found = scores(tmp_path, INPUTS, counts, criterion="PoissonNLLLoss")
    assert found["mae"] == pytest.approx(sklearn_metrics.mean_absolute_error(counts, INPUTS.exp()))


def test_a_subclass_with_a_loss_and_predictions_of_its_own(tmp_path):
    class Gaussian(RegressionTrainer):
        def compute_loss(self, batch):
            outputs = self.model(batch[0])
            return functional.gaussian_nll_loss(outputs[:, 0], batch[1], outputs[:, 1].exp())

        def predictions_from(self, outputs):
            return outputs[:, 0]

    found = scores(tmp_path, INPUTS, NOISE[:, 0], trainer=Gaussian)
    loss = functional.gaussian_nll_loss(INPUTS[:, 0], NOISE[:, 0], INPUTS[:, 1].exp()).item()
    assert found == pytest.approx(of_scikit_learn(INPUTS[:, 0], NOISE[:, 0]) | {"loss": loss}, rel=1e-5)


def test_each_metric_says_which_way_is_better():
    for name in ("mse", "rmse", "mae", "rmse/1", "MeanSquaredError", "median_absolute_error", "r2_loss", "divergence"):
        assert infer_mode(f"val/{name}") == "min"
    for name in (
        "r2",
        "r2/0",
        "R2Score",
        "r2_score",
        "pearson",
        "PearsonCorrCoef",
        "spearman",
        "d2_absolute_error_score",
    ):
        assert infer_mode(f"val/{name}") == "max"
    for name in ("r20", "neg_r2", "layer2", "relative_error_score"):
        with pytest.raises(UsageError):
            infer_mode(f"val/{name}")


OWN_TASK = """
    import torch, samerun
    from samerun.tasks.classification import ClassificationTrainer

    @samerun.register_task({task!r})
    class Own(ClassificationTrainer):
        def compute_loss(self, batch):
            self.log("own", self.configs["distillation"]["alpha"] + self.configs["regression"])
            return super().compute_loss(batch)

    data = torch.utils.data.TensorDataset(torch.ones(4, 1), torch.ones(4))
    trainer_configs = {{
        "model": {{"name": "Linear", "in_features": 1, "out_features": 1}},
        "criterion": "MSELoss",
        "metrics": [],
        "distillation": {{"alpha": 1, "task": "mine"}},
        "regression": 10,
        "data": {{"train": data}},
        "train": {{"batch_size": 4, "iters": 1}},
    }}
"""


@pytest.mark.parametrize("task", ["regression", "distillation"])
def test_a_users_own_task_and_keys_of_these_names_stay_the_users(project, task):
    project.write_config(OWN_TASK.format(task=task), task=task)
    status, _, error = project.call("--set=distillation.alpha=2", "--set=regression=20")
    assert status == 0, error
    assert files.curve(project.folder, "train/own") == {1: 22}
