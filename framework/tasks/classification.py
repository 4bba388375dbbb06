"""Classification, driven by the config alone."""

from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from framework.data.datasets.class_numbers import as_class_numbers, count_as_class_numbers
from framework.data.datasets.classes import has_inferred_classes, shared_classes, sorted_labels
from framework.data.datasets.elementwise import call_matched, differ_by_ones, is_elementwise, is_regression, shaped_like
from framework.device import HostCopy
from framework.errors import UsageError
from framework.metrics.losses import loss_as_metrics
from framework.tasks.mixing import ClassificationSettings, Mixed, check_batch_sizes, mix, partners
from framework.tasks.pairs import as_pair, check_tables, criterion_of, metrics_of, place_criterion, refuse_regression_on
from framework.tasks.predicting import class_predictions, files_of_batch, inputs_of
from framework.tasks.table_entries import check_same_order
from framework.trainer import Trainer

Metric = Callable[[torch.Tensor, torch.Tensor], Any]
_NO_SCORES = (nn.BCELoss, nn.HuberLoss, nn.L1Loss, nn.MSELoss, nn.PoissonNLLLoss, nn.SmoothL1Loss)


def accuracy(outputs: torch.Tensor, targets: torch.Tensor, k: int = 1) -> torch.Tensor:
    """Whether the true class is among the `k` highest scores. With one logit a sample, whether its sign is right."""
    if outputs.ndim == 1 or outputs.shape[1] == 1:
        return (outputs.flatten() > 0) == (targets.flatten() > 0.5)
    if not (isinstance(k, int) and 1 <= k <= outputs.shape[1]):
        raise UsageError(f"The k of an accuracy should be from 1 to the {outputs.shape[1]} classes, not {k!r}.")
    labels = targets.argmax(1) if targets.shape == outputs.shape else targets  # soft targets count by their largest
    return outputs.argmax(1) == labels if k == 1 else (outputs.topk(k, 1).indices == labels[:, None]).any(1)


def label_accuracy(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For several labels a sample: the share of logits with the right sign."""
    return (outputs > 0) == (targets > 0.5)


class ClassificationTrainer(Trainer):
    """A batch is `(inputs, targets)`. Reads "criterion", "metrics" and "classification", beside the common keys."""

    transient: Collection[str] = ("metrics", "_found_ignored")  # every evaluation resets the metrics

    def __init__(self, configs: Mapping[str, Any]) -> None:
        self.__mixing = ClassificationSettings.of(configs)  # a name that no subclass has
        super().__init__(configs)
        check_tables(self, has_own_loss=type(self).compute_loss is not ClassificationTrainer.compute_loss)
        if self.__mixing.mixes and self.settings.trains:
            check_batch_sizes(self.settings.train)
        self.criterion = self.build_criterion()
        place_criterion(self, self.criterion)
        self._accuracy = label_accuracy if isinstance(self.criterion, nn.BCEWithLogitsLoss) else accuracy
        self._ignored, self._found_ignored = self._ignored_target(), deque[HostCopy]()
        self.metrics = self.build_metrics()
        self._sorted_labels: list[Any] = []
        if self.settings.trainer_mode != "predict":  # which reads no target
            datasets = {"the training set": self._data_that_numbers_classes(), **self.eval_data}
            self._sorted_labels = next(filter(None, map(sorted_labels, datasets.values())), [])
            if self._sorted_labels and type(self).compute_loss is ClassificationTrainer.compute_loss:
                # Before the classes are compared: splits of a regression seldom have the same values.
                self._check_not_regressing_on_labels(is_regression(self.criterion))
            shared_classes(datasets)

    def _data_that_numbers_classes(self) -> Any:
        """An evaluation does without the training set, unless only that can tell the numbers of text labels."""
        if "train_data" in vars(self) or not any(map(has_inferred_classes, self.eval_data.values())):
            return vars(self).get("train_data")
        try:
            return self.train_data
        except UsageError as error:
            raise UsageError(
                'Text labels must be numbered as in training. Give each evaluated dataset the "classes" of the '
                f"training set in sorted order, or restore that set: {error}"
            ) from None

    def build_predict_data(self) -> Mapping[str, Any]:
        check_same_order(self.settings.data.train, self.settings.data.predicted_splits, "data.predict")
        return super().build_predict_data()

    def build_criterion(self) -> Callable[..., torch.Tensor]:
        return criterion_of(self.configs.get("criterion", "CrossEntropyLoss"))

    def build_metrics(self) -> dict[str, Metric]:
        """Functions of the outputs and the targets, or torchmetrics objects, by the names to report them under."""
        specs = self.configs.get("metrics", ["accuracy"])
        return metrics_of(specs, {"accuracy": self._accuracy}, '{"top5": {"name": "accuracy", "k": 5}}')

    def build_evaluators(self, split: str) -> dict[str, Any]:
        return {name: metric for name, metric in self.metrics.items() if hasattr(metric, "compute")}

    def compute_loss(self, batch: Any) -> torch.Tensor:
        if self.__mixing.mixes and self.split is None and (mixed := mix(*as_pair(batch), self.__mixing)):
            return self.__loss_of_mixed(mixed, batch[1])
        outputs, targets = self._predict(batch)
        self.log("accuracy", self._measure(self._accuracy, outputs.detach(), targets))
        return self.extend_loss(self._loss(outputs, targets), batch[0], outputs, targets)  # type: ignore[no-any-return]

    def extend_loss(self, loss: torch.Tensor, inputs: Any, outputs: torch.Tensor, targets: torch.Tensor) -> Any:
        """Return the batch's loss or its terms, given the criterion's. `inputs` are as the model got them, after mixup.

        Override this to add a term without a second forward pass. Evaluations call it too.
        """
        return loss

    def __loss_of_mixed(self, mixed: Mixed, targets: torch.Tensor) -> torch.Tensor:
        """A loss for each of the two targets suits any criterion. For a cross entropy it equals that of soft targets.

        The partners' targets are the same ones in another order, so `loss_count` holds for both.
        """

        def blend(own: Any, other: Any) -> Any:
            return own * mixed.share + other * (1 - mixed.share)

        outputs, targets = self._predict((mixed.inputs, targets))
        both = targets, partners(targets)
        own, other = (self._measure(self._accuracy, outputs.detach(), each) for each in both)
        self.log("accuracy", (blend(own[0], other[0]), own[1]) if isinstance(own, tuple) else blend(own, other))
        if is_regression(self.criterion):  # with two L1 losses, the larger share would win outright
            loss = self._loss(outputs, blend(*both))
        else:
            loss = blend(*(self._loss(outputs, each) for each in both))
        return self.extend_loss(loss, mixed.inputs, outputs, targets)  # type: ignore[no-any-return]

    def loss_count(self, batch: Any) -> torch.Tensor | None:
        """With class weights or ignored targets, torch's mean is not over samples."""
        criterion, targets = self.criterion, batch[1]
        if not isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss):
            return None
        if criterion.weight is None and self._ignored is None:
            return None  # which saves each step a collective
        if (targets := count_as_class_numbers(targets, criterion)).is_floating_point():
            return None
        counted = targets != criterion.ignore_index
        return (counted if criterion.weight is None else criterion.weight[targets * counted] * counted).sum()

    def eval_step(self, batch: Any) -> dict[str, Any]:
        outputs, targets = self._predict(batch)
        terms = self.extend_loss(self._loss(outputs, targets), batch[0], outputs, targets)
        loss = loss_as_metrics(terms, self.loss_count(batch), self.device)
        if self.evaluators:
            were_made_floats = isinstance(self.criterion, nn.BCEWithLogitsLoss) or is_elementwise(self.criterion)
            labels = batch[1].view_as(targets) if were_made_floats else targets
            labels = labels.view_as(outputs) if differ_by_ones(labels, outputs) else labels
            predictions, labels = self._for_evaluators(outputs.float(), labels)
            for evaluator in self.evaluators.values() if len(labels) else ():  # all of a batch may be ignored
                evaluator.update(predictions, labels)
        if is_elementwise(self.criterion) and not isinstance(self.criterion, nn.BCEWithLogitsLoss):
            targets = targets.view_as(batch[1])  # a function is written for the shape that the dataset gives
        averaged = {name: metric for name, metric in self.metrics.items() if name not in self.evaluators}
        return loss | {
            name: self._measure(partial(call_matched, metric), outputs, targets) for name, metric in averaged.items()
        }

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """With a criterion that says nothing of probabilities, as in a regression, the model's outputs."""
        outputs, classes = self.model(inputs_of(batch)).float(), self.trained_classes()
        if isinstance(self.criterion, nn.BCEWithLogitsLoss) and outputs.numel() == len(outputs):
            values = class_predictions(torch.stack([-outputs.flatten(), outputs.flatten()], 1).sigmoid(), classes)
        elif isinstance(self.criterion, nn.BCEWithLogitsLoss) and outputs.ndim == 2:
            values = class_predictions(outputs.sigmoid(), classes, multi_label=True)
        elif outputs.ndim == 2 and outputs.shape[1] > 1 and not isinstance(self.criterion, _NO_SCORES):
            values = class_predictions(outputs.softmax(1), classes)
        else:
            values = {"output": outputs}
        return files_of_batch(self) | values

    def _ignored_target(self) -> int | None:
        """The criterion's `ignore_index`, if the user chose one. torch's default of -100 counts only when spelt out."""
        spec, index = self.configs.get("criterion"), getattr(self.criterion, "ignore_index", None)
        return index if index != -100 or (isinstance(spec, Mapping) and "ignore_index" in spec) else None

    def _predict(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = as_pair(batch)
        outputs = self.model(inputs)
        if len(self._sorted_labels) > 2:  # whatever the criterion, one output cannot tell so many classes apart
            self._check_not_regressing_on_labels(outputs.numel() == targets.numel())
        if isinstance(self.criterion, nn.BCEWithLogitsLoss):
            targets = targets.float().view_as(outputs) if targets.numel() == outputs.numel() else targets
        if is_elementwise(self.criterion):
            return outputs, shaped_like(targets if targets.is_floating_point() else targets.float(), outputs)
        targets = as_class_numbers(targets, outputs, self.criterion)
        self._check_none_ignored(targets)
        return outputs, targets

    def _loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return call_matched(self.criterion, outputs, targets)  # type: ignore[no-any-return]

    def _check_not_regressing_on_labels(self, regresses: bool) -> None:
        if regresses:
            refuse_regression_on(self._sorted_labels, '"CrossEntropyLoss"')

    def _check_none_ignored(self, targets: torch.Tensor) -> None:
        """torch ignores -100 by default. Counting those in every run would cost each step a collective."""
        if self._ignored is not None or not isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss):
            return
        found: Any = (targets == -100).any()
        if self.model.training and not targets.is_cpu:  # read a few batches later, so that no step waits for the GPU
            self._found_ignored.append(HostCopy(found[None]))
            found = self._found_ignored[0].has_arrived() and self._found_ignored.popleft().read()[0]
        if found:
            raise UsageError(
                "Some targets are -100, which the criterion ignores, so the loss and the metrics must be averaged "
                'over the others. Say so in its entry: {"name": "CrossEntropyLoss", "ignore_index": -100}.'
            )

    def _for_evaluators(self, outputs: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Probabilities. Given logits, torchmetrics guesses which it has got, batch by batch."""
        if isinstance(self.criterion, nn.BCEWithLogitsLoss):
            outputs = outputs.sigmoid()
        elif isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss):
            outputs = outputs.softmax(1)
        if self._ignored is None:
            return outputs, targets
        return outputs.movedim(1, -1)[targets != self._ignored], targets[targets != self._ignored]

    def _measure(self, metric: Metric, outputs: torch.Tensor, targets: torch.Tensor) -> Any:
        """Targets that the criterion ignores count for no metric either."""
        values = metric(outputs, targets)
        if self._ignored is None or getattr(values, "shape", None) != targets.shape:
            return values
        counted = targets != self._ignored
        return (values * counted).sum(), counted.sum()
