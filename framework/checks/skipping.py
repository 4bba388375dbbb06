"""`train.skip_samples` and `train.skip_steps` on a resume. They may change for the steps to come, and no others."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from framework.config.settings import TrainSettings
from framework.data.training import TrainLoader
from framework.errors import UsageError
from framework.state.progress import Progress

_MOST_SEARCHED, _BLOCK = 10**8, 2**20  # positions


def check_past_is_unchanged(
    now: TrainSettings, saved_config: Mapping[str, Any], progress: Progress, loader: TrainLoader
) -> None:
    """Or the run that goes on would not be the one that its config gives from the start."""
    done = progress.iteration
    saved = {key: value for key, value in (saved_config.get("train") or {}).items() if key.startswith("skip_")}
    then = TrainSettings.model_validate({"batch_size": 1, "iters": 1, **saved})
    edges = sorted(edge for steps in (*now.skip_steps, *then.skip_steps) for edge in (steps.start, steps.stop))
    for step in (edge for edge in edges if edge <= done and now.skips_step(edge) != then.skips_step(edge)):
        raise UsageError(
            f"train.skip_steps has changed for iteration {step}, and this checkpoint is at {done}. Go back to one "
            "before that with --resume_from, or change it back."
        )
    changed = {index for index, first in now.skip_samples.items() ^ then.skip_samples.items() if first <= done}
    if (index := _first_drawn(changed, loader, progress.in_data)) is not None:
        kept = {n: first for n, first in now.skip_samples.items() if n not in changed}
        fit = kept | {
            n: then.skip_samples[n] if then.skip_samples.get(n, math.inf) <= done else done + 1 for n in changed
        }
        raise UsageError(
            f"train.skip_samples has changed for sample {index}, which the {done} steps so far may have drawn. Give "
            f"each sample the first iteration that goes without it: --set 'train.skip_samples={fit}'. Or start afresh."
        )


def _first_drawn(indices: Collection[int], loader: TrainLoader, position: int) -> int | None:
    if not indices or position > _MOST_SEARCHED:
        return min(indices, default=None)
    for start in range(0, position, _BLOCK):
        drawn = loader.indices(start, min(start + _BLOCK, position))
        if found := set(indices).intersection([] if drawn is None else drawn.tolist()):
            return min(found)
    return None
