"""Whether a higher or a lower value of a metric is better."""

import re
from collections.abc import Sequence

from framework.report.runs import Run

# Whole names only. A word within one proves nothing, as "accuracy_gap" and "loss_scale" show.
_LOWER = re.compile(r"loss|error|err|r?mse|mae|mape|nll|perplexity|ppl|wer|cer|fid|bpc")
_HIGHER = re.compile(
    r"(balanced_|top_?\d+_)?acc(uracy)?|top_?\d+|((macro|micro)_)?(precision|recall|f1)|auc|auroc|m?ap|m?iou|dice|"
    r"bleu|psnr|ssim|mrr|ndcg|r2|reward"
)


def is_higher_better(metric: str, runs: Sequence[Run]) -> bool | None:
    """As the runs rank by it on any split, or else as its name leaves no doubt. None if neither says."""
    kind = metric.partition("/")[2] or metric
    goals = {goal for run in runs for goal in (run.goal, run.own_goal) if goal}
    said = {goal.maximize for goal in goals if goal.metric == metric}
    said = said or {goal.maximize for goal in goals if goal.metric.partition("/")[2] == kind}
    if said:
        return said.pop() if len(said) == 1 else None
    if _LOWER.fullmatch(kind.lower()):
        return False
    return True if _HIGHER.fullmatch(kind.lower()) else None
