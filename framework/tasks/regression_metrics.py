"""The metrics of a regression, as evaluators over a whole split. They compute in float64, and follow scikit-learn."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, distributed

from framework.errors import UsageError, suggest
from framework.tasks.argument_order import predictions_first

Values = npt.NDArray[np.float64]
_MULTIOUTPUT = ("uniform_average", "raw_values")


class Moments(NamedTuple):
    """Of some samples, with a value for each output. The last three are sums around the means: sums around zero would
    cancel if the mean is large."""

    samples: Any
    absolute_error: Any
    squared_error: Any
    prediction_mean: Any
    target_mean: Any
    prediction_squares: Any
    target_squares: Any
    products: Any

    @classmethod
    def of_batch(cls, predictions: Tensor, targets: Tensor) -> "Moments":
        errors, prediction_mean, target_mean = predictions - targets, _mean(predictions), _mean(targets)
        predictions, targets = predictions - prediction_mean, targets - target_mean
        return cls(
            torch.full_like(target_mean, len(targets)),
            errors.abs().sum(0),
            errors.square().sum(0),
            prediction_mean,
            target_mean,
            predictions.square().sum(0),
            targets.square().sum(0),
            (predictions * targets).sum(0),
        )

    def joined(self) -> "Moments":
        """From arrays with a row for each batch, by the formulas of Chan, Golub and LeVeque."""
        samples = _total(self.samples)

        def mean_of(means: Values) -> Any:
            least = means.min(0)  # so that a constant has no spread at all
            return least + _total(self.samples * (means - least)) / samples

        prediction_mean, target_mean = mean_of(self.prediction_mean), mean_of(self.target_mean)
        prediction_shift, target_shift = self.prediction_mean - prediction_mean, self.target_mean - target_mean
        return Moments(
            samples,
            _total(self.absolute_error),
            _total(self.squared_error),
            prediction_mean,
            target_mean,
            _total(self.prediction_squares + self.samples * prediction_shift**2),
            _total(self.target_squares + self.samples * target_shift**2),
            _total(self.products + self.samples * prediction_shift * target_shift),
        )


def _mean(values: Tensor) -> Tensor:
    return values[0] + (values - values[0]).mean(0)


def _total(rows: Values) -> Any:
    """Sorted first, so that no bit depends on which rank had which batch."""
    return np.sort(rows, axis=0).sum(0)


def _of_all_ranks(own: list[Any]) -> list[Any]:
    if not (distributed.is_available() and distributed.is_initialized()):
        return own
    by_rank: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(by_rank, own)  # waits for every rank's last batch
    return [item for items in by_rank for item in items]


class MomentMetric:
    """Each column of the targets is an output. If a target has several axes, all its values count as one output."""

    def __init__(self, multioutput: str = "uniform_average") -> None:
        if multioutput not in _MULTIOUTPUT:
            raise UsageError(f"multioutput cannot be {multioutput!r}. {suggest(multioutput, _MULTIOUTPUT)}")
        self._multioutput, self._batches = multioutput, list[Tensor]()

    def formula(self, moments: Moments) -> Any:
        raise NotImplementedError

    def reset(self) -> None:
        self._batches = []

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        sides = [side for side in targets.shape[1:] if side != 1]
        shape = (-1, sides[0] if len(sides) == 1 else 1)
        self._batches.append(torch.stack(Moments.of_batch(predictions.reshape(shape), targets.reshape(shape))))

    def compute(self) -> Any:
        batches = _of_all_ranks([batch.cpu().numpy() for batch in self._batches])
        self.reset()
        if len({batch.shape for batch in batches}) > 1:
            raise UsageError("The targets of a split differ in their number of outputs. Use metrics of your own.")
        with np.errstate(all="ignore"):  # what is not defined is NaN
            values = self.formula(Moments(*np.stack(batches, axis=1)).joined())
            return values if self._multioutput == "raw_values" else values.mean()


class MeanSquaredError(MomentMetric):
    def formula(self, moments: Moments) -> Any:
        return moments.squared_error / moments.samples


class RootMeanSquaredError(MomentMetric):
    def formula(self, moments: Moments) -> Any:
        return np.sqrt(moments.squared_error / moments.samples)


class MeanAbsoluteError(MomentMetric):
    def formula(self, moments: Moments) -> Any:
        return moments.absolute_error / moments.samples


class R2(MomentMetric):
    def formula(self, moments: Moments) -> Any:
        """For a constant target it is 1 if that is met, and otherwise 0."""
        error, spread = moments.squared_error, moments.target_squares
        scores = np.where(spread == 0, error == 0, 1 - error / spread)
        return np.where((moments.samples > 1) & np.isfinite(error), scores, np.nan)


class Pearson(MomentMetric):
    def formula(self, moments: Moments) -> Any:
        return (moments.products / np.sqrt(moments.prediction_squares * moments.target_squares)).clip(-1, 1)


METRICS: dict[str, Any] = {
    "mse": MeanSquaredError,
    "rmse": RootMeanSquaredError,
    "mae": MeanAbsoluteError,
    "r2": R2,
    "pearson": Pearson,
}


class WholeSplit:
    """Calls a function once, with all predictions and targets. Over batches, a median or a ratio would not add up."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._batches = predictions_first(function), list[tuple[int, Tensor, Tensor]]()

    def reset(self) -> None:
        self._batches = []

    def update(self, predictions: Tensor, targets: Tensor, first_sample: int) -> None:
        self._batches.append((first_sample, predictions.cpu(), targets.cpu()))

    def compute(self) -> Any:
        batches = sorted(_of_all_ranks(self._batches), key=lambda batch: batch[0])
        self.reset()
        predictions, targets = torch.cat([batch[1] for batch in batches]), torch.cat([batch[2] for batch in batches])
        try:
            result = self._function(predictions, targets)
        except (TypeError, AttributeError):  # it is written for NumPy, whose `mean` takes no tensor
            result = self._function(predictions.numpy(), targets.numpy())
        if type(result) is tuple and len(result) == 2:
            total, count = (torch.as_tensor(side, dtype=torch.float64).sum() for side in result)
            return total / count
        if getattr(result, "ndim", 0) and len(result) == len(targets):
            return torch.as_tensor(result).double().mean()
        return result


def as_evaluator(metric: Any) -> Any:
    if not hasattr(metric, "compute"):
        return WholeSplit(metric)
    if hasattr(metric, "set_dtype"):  # torchmetrics sums squares in float32, which a large mean drowns
        metric.set_dtype(torch.float64)
    return metric
