"""Regression, driven by the config alone."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from framework.data.datasets.class_numbers import kind_of
from framework.data.datasets.classes import class_names, sorted_labels
from framework.data.datasets.elementwise import call_matched, differ_by_ones, is_elementwise
from framework.errors import UsageError, abridge
from framework.metrics.losses import loss_as_metrics
from framework.tasks.argument_order import predictions_first
from framework.tasks.pairs import as_pair, check_tables, criterion_of, metrics_of, place_criterion, refuse_regression_on
from framework.tasks.predicting import files_of_batch, inputs_of
from framework.tasks.regression_metrics import METRICS, MomentMetric, WholeSplit, as_evaluator
from framework.tasks.table_entries import check_same_order
from framework.trainer import Trainer

_OVER_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)


class RegressionTrainer(Trainer):
    """A batch is `(inputs, targets)`. Reads "criterion" and "metrics", beside the common keys."""

    transient: Collection[str] = ("metrics",)  # every evaluation resets them

    def __init__(self, configs: Mapping[str, Any]) -> None:
        super().__init__(configs)
        check_tables(self, has_own_loss=type(self).compute_loss is not RegressionTrainer.compute_loss)
        self._check_targets_are_quantities(self.eval_data)
        self.criterion = self.build_criterion()
        if kind_of(self.criterion) in _OVER_CLASSES:
            raise UsageError(
                'The criterion is a loss over classes. Use one like "MSELoss", or move the config to '
                "output/classification/."
            )
        place_criterion(self, self.criterion)
        self.metrics = {name: as_evaluator(metric) for name, metric in self.build_metrics().items()}

    def build_eval_data(self) -> Mapping[str, Any]:
        splits = super().build_eval_data()
        self._check_targets_are_quantities(splits)  # now, or splits with text targets would be told to list "classes"
        return splits

    def build_predict_data(self) -> Mapping[str, Any]:
        check_same_order(self.settings.data.train, self.settings.data.predicted_splits, "data.predict")
        return super().build_predict_data()

    def build_criterion(self) -> Callable[..., Tensor]:
        return criterion_of(self.configs.get("criterion", "MSELoss"))

    def build_metrics(self) -> dict[str, Any]:
        """Functions of a whole split's predictions and targets, or torchmetrics objects, by name."""
        specs = self.configs.get("metrics", ["mse", "rmse", "mae", "r2"])
        return metrics_of(specs, METRICS, '{"r2": {"name": "r2", "multioutput": "raw_values"}}')

    def build_evaluators(self, split: str) -> dict[str, Any]:
        return self.metrics

    def predictions_from(self, outputs: Tensor) -> Tensor:
        """The values that the model's outputs stand for, which the metrics and `predict` get. They are like targets."""
        kind, options = kind_of(self.criterion), getattr(self.criterion, "keywords", None) or {}
        if kind in (nn.PoissonNLLLoss, functional.poisson_nll_loss):
            return outputs.exp() if getattr(self.criterion, "log_input", options.get("log_input", True)) else outputs
        if kind in (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits):
            return outputs.sigmoid()
        return outputs

    def compute_loss(self, batch: Any) -> Tensor:
        inputs, targets = as_pair(batch, "regression")
        return self._loss(self._outputs(inputs), targets)

    def eval_step(self, batch: Any) -> dict[str, Any]:
        inputs, targets = as_pair(batch, "regression")
        outputs = self._outputs(inputs)
        has_own_loss = type(self).compute_loss is not RegressionTrainer.compute_loss
        self._check_none_missing(targets, has_own_loss)
        count = self.loss_count(batch)
        loss = self.compute_loss(batch) if has_own_loss else self._loss(outputs, targets)
        if self.evaluators:
            predictions = _without_lone_axes(self.predictions_from(outputs))
            targets = _matched(targets, predictions, "the metrics compare", _FOR_METRICS)
            for evaluator in self.evaluators.values():
                place = [self.sample_numbers()[0]] if isinstance(evaluator, WholeSplit) else []
                predictions_first(evaluator.update)(predictions.double(), targets.double(), *place)
        return loss_as_metrics(loss, count, self.device)

    def predict_step(self, batch: Any) -> dict[str, Any]:
        predictions = self.predictions_from(self._outputs(inputs_of(batch)))
        return files_of_batch(self) | {"prediction": _without_lone_axes(predictions)}

    def _outputs(self, inputs: Any) -> Any:
        try:
            outputs = self.model(inputs)
        except RuntimeError as error:
            if getattr(inputs, "ndim", None) == 1 and "mat1 and mat2" in str(error):
                raise UsageError(
                    "Each input is a lone number, and the model takes a vector. In a table, make a list of the "
                    'column, like "inputs": ["area"]. Elsewhere, give the inputs the shape (N, 1).'
                ) from error
            raise
        if not isinstance(outputs, Tensor):  # which a criterion of the user's own may take
            return outputs
        outputs = outputs.float() if outputs.element_size() < 4 else outputs
        return outputs if outputs.ndim else outputs[None]  # a model that squeezes, and a batch of one

    def _loss(self, outputs: Any, targets: Any) -> Tensor:
        criterion = predictions_first(self.criterion)
        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
            return criterion(outputs, targets)  # type: ignore[no-any-return]
        if is_elementwise(self.criterion):
            targets = _matched(targets, outputs, "the loss compares")
        return call_matched(criterion, outputs, targets.to(outputs.dtype))  # type: ignore[no-any-return]

    def _check_none_missing(self, targets: Any, has_own_loss: bool) -> None:
        """A loss and metrics of the user's own may leave such targets out."""
        is_built_in = [isinstance(evaluator, MomentMetric) for evaluator in self.evaluators.values()]
        counts_all = any(is_built_in) or (is_elementwise(self.criterion) and not has_own_loss)
        if counts_all and isinstance(targets, Tensor) and not targets.isfinite().all():
            raise UsageError(
                f"A target of the split {self.split!r} is NaN or infinite, and so would its scores be. Take such "
                'samples out, or give a "criterion" and "metrics" of your own that leave them out.'
            )

    def _check_targets_are_quantities(self, splits: Mapping[str, Any]) -> None:
        if self.settings.trainer_mode == "predict":  # which reads no target
            return
        for dataset in (vars(self).get("train_data"), *splits.values()):
            refuse_regression_on(sorted_labels(dataset), "the task classification")
            classes = class_names(dataset) or []
            if not any(isinstance(name, str) for name in classes) and classes != list(range(len(classes))):
                raise UsageError(
                    f'A dataset has the "classes" {abridge(map(str, classes), 4)}, so a regression would learn each '
                    'target\'s place in that list, and not its value. Take "classes" out.'
                )


_FOR_METRICS = ' If the outputs stand for something else, override predictions_from, or set "metrics" to [].'


def _without_lone_axes(values: Tensor) -> Tensor:
    """One value a sample has the shape (N,)."""
    if not isinstance(values, Tensor):
        raise UsageError(
            f"The model gives a {type(values).__name__}. Override predictions_from to make a tensor of it."
        )
    return values.flatten() if values.numel() == len(values) else values


def _matched(targets: Tensor, outputs: Tensor, who_compares: str, more: str = "") -> Tensor:
    """torch would broadcast (N,) against (N, 1) to (N, N)."""
    if targets.shape != outputs.shape and not differ_by_ones(targets, outputs):
        raise UsageError(
            f"The model's outputs have shape {tuple(outputs.shape)} and the targets {tuple(targets.shape)}, but "
            f"{who_compares} them value by value. Give the model one output for each value of a target.{more}"
        )
    return targets.reshape(outputs.shape)
