"""The best evaluation so far, and patience."""

import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from framework.checkpoint.store import Checkpoint
from framework.config.settings import EvalSettings
from framework.errors import UsageError, suggest

logger = logging.getLogger(__name__)

DEFAULT_MONITOR = "val/loss"
_FOR_VALIDATION = ("val", "valid", "validation", "dev", "development")
_LOWER = {"loss", "error", "err", "mse", "rmse", "mae", "mape", "nll", "perplexity", "ppl", "wer", "cer", "fid", "bpc"}
_HIGHER = {
    *("accuracy", "acc", "top", "precision", "recall", "f", "auc", "auroc", "ap", "map", "iou", "miou", "dice"),
    *("bleu", "rouge", "psnr", "ssim", "mrr", "ndcg"),
}
# How the name of a metric begins, without its underscores. These count only if none of its words does.
_LOWER_STARTS = r"divergence|(root)?me(an|dian)(squared?|absolute)\w*error"
_HIGHER_STARTS = "r2(?![0-9])|rsquared|pearson|spearman|kendall|explainedvariance|reward($|/)|margin$"
_D2_SCORES = "d2_(absolute_error|log_loss|pinball|tweedie|brier)_score"  # of scikit-learn, which are like R2


def infer_mode(metric: str) -> str:
    name = metric.partition("/")[2].lower() or metric.lower()
    words = set(re.findall("[a-z]+", name))
    lower, higher = words & _LOWER, words & _HIGHER
    negated = words & {"neg", "negative", "minus", "inverse"}
    if not negated and re.search(_D2_SCORES, name):
        return "max"
    is_unclear = negated or ("error" in words and name.endswith("_score"))  # such a score may go either way
    if not is_unclear and (words & {"loss", "error"} or bool(lower) != bool(higher)):  # "dice_loss" is a loss
        return "min" if lower else "max"
    for mode, starts in (("min", _LOWER_STARTS), ("max", _HIGHER_STARTS)):
        if not (negated or lower) and re.match(starts, name.replace("_", "")):
            return mode
    raise UsageError(f'Is a higher or a lower {metric} better? Its name does not say. Set eval.mode to "max" or "min".')


def default_monitor(produced: Collection[str]) -> str | None:
    """A test set picks no checkpoint unasked, and nor does a look at the training set."""
    splits = {name.partition("/")[0] for name in produced}
    candidates = [split for name in _FOR_VALIDATION for split in sorted(splits) if split.lower() == name]
    if len(splits) == 1:
        candidates += [split for split in splits if not re.search("test|train", split, re.IGNORECASE)]
    return next((f"{split}/loss" for split in candidates if f"{split}/loss" in produced), None)


class BestMetric:
    """Follows the monitored metric, to pick the best checkpoint and to end a run that has stopped improving."""

    def __init__(self, settings: EvalSettings) -> None:
        self._settings = settings
        self.monitor = settings.monitor
        self.evaluation: dict[str, Any] | None = None
        self.may_have_new_meaning = False  # after an edit of the code or the config, since the checkpoint
        self._former: list[str] = []  # checkpoints that were best by a metric that is monitored no more
        self.since = 0  # the iteration at which the search last began
        # Patience follows the scheduled evaluations alone, so that a run that is made longer goes on as if it had been.
        self._to_beat: float | None = None
        self._without_gain = 0  # evaluations in a row
        self._criterion: list[str] | None = None  # the monitor and mode that it was chosen by

    @property
    def mode(self) -> str:
        return self._settings.mode or infer_mode(self.monitor or DEFAULT_MONITOR)

    @property
    def out_of_patience(self) -> bool:
        return self._settings.patience is not None and self._without_gain >= self._settings.patience

    def follow_nothing(self) -> None:
        """For a launch that leaves out the run's evaluations."""
        self._settings, self.monitor = EvalSettings(), None

    def settle(self, produced: Collection[str], plateau: bool, changed_splits: Collection[str], iteration: int) -> bool:
        """Choose or check the monitored metric, given the names that an evaluation produces.

        Returns whether the search for the best starts again, because earlier scores cannot be compared with later ones.
        """
        self.monitor = self.monitor or default_monitor(produced)
        if self.monitor is not None and self.monitor not in produced:
            hint = suggest(self.monitor, produced) if produced else "No split is evaluated: see data.evaluate."
            raise UsageError(f"eval.monitor is {self.monitor!r}, which nothing produces. {hint}")
        if follower := "eval.patience" if self._settings.patience else "ReduceLROnPlateau" if plateau else None:
            if self.monitor is None:
                raise UsageError(f"{follower} needs a metric to follow. Set eval.monitor, and data.evaluate for it.")
            if self._settings.every is None or self._settings.every.timed:
                raise UsageError(
                    f"With {follower}, the result depends on when the run evaluates, so eval.every cannot be a time "
                    "or None. Give it in iterations, epochs or samples."
                )
        if self.monitor is None:
            return False
        criterion, split = [self.monitor, self.mode], self.monitor.partition("/")[0]
        if self._criterion == criterion and split not in changed_splits:
            return False
        if had_best := self.evaluation is not None:
            what = f"What is evaluated of {split!r}" if self._criterion == criterion else "The monitored metric"
            logger.info("%s has changed, so the search for the best evaluation starts again.", what)
            self._former, self.since = self.protected, iteration
        self.evaluation, self._to_beat, self._without_gain, self._criterion = None, None, 0, criterion
        return had_best

    @property
    def protected(self) -> list[str]:
        """The names of the checkpoints that pruning must spare."""
        return self._former + ([self.evaluation["checkpoint"]] if self.evaluation else [])

    def score(self, metrics: Mapping[str, float]) -> float:
        return metrics.get(self.monitor or "", math.nan)

    def update(self, metrics: Mapping[str, float], point: Mapping[str, Any], counts_for_patience: bool) -> bool:
        """Returns whether this is a new best. A tie is not, and neither is a score that is not finite."""
        score = self.score(metrics)
        if counts_for_patience:
            gains = self._beats(score, self._to_beat)
            self._to_beat, self._without_gain = (score, 0) if gains else (self._to_beat, self._without_gain + 1)
        if improved := self._beats(score, self.score(self.evaluation["metrics"]) if self.evaluation else None):
            self.evaluation = {**point, "metrics": dict(metrics)}
        return improved

    def _beats(self, score: float, other: float | None) -> bool:
        return math.isfinite(score) and (other is None or (score > other if self.mode == "max" else score < other))

    def choose_again(self, evaluations: Iterable[tuple[Mapping[str, float], Mapping[str, Any]]]) -> None:
        """Among these metrics and their points alone. Patience still follows the score that it has."""
        self.evaluation = None
        for metrics, point in evaluations:
            self.update(metrics, point, counts_for_patience=False)

    def state_dict(self) -> dict[str, Any]:
        saved = {
            "best": self.evaluation,
            "to_beat": self._to_beat,
            "without_gain": self._without_gain,
            "criterion": self._criterion,
            "former": self._former,
            "since": self.since,
        }
        return {"selection": saved}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint["selection"]
        self.evaluation, self._criterion, self._to_beat = saved["best"], saved["criterion"], saved["to_beat"]
        self._without_gain, self._former, self.since = saved["without_gain"], saved["former"], saved["since"]
