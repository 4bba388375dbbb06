"""`skip_spikes`: no update from a step whose loss or gradient is far above those before it."""

import math
import statistics
from typing import Annotated, Any

from pydantic import Field

from framework.callbacks.callback import Callback, UpdateJudge
from framework.config.settings import Count, Positive, Section
from framework.config.validation import validate
from framework.data.datasets.sampling import Mixture

_LEAST_SPREAD = 0.01  # of the median, or a loss that hardly moves would make a spike of any ripple
_MAD_TO_SIGMA = 1.4826  # for a normal distribution


class _Options(Section):
    """The arguments of `skip_spikes`, checked."""

    window: Annotated[Count, Field(ge=8, le=10_000)]
    sigmas: Positive


class SkipSpikes(Callback, UpdateJudge):
    """The range is a median and the spread around it, which one spike does not widen for the next.

    Skipped steps count for it too. So after a lasting rise, training goes on within half a window.
    A rare source of a mixture stands out until it has been learnt. So of its steps, no two in a row are skipped.
    """

    _draws_random_numbers = _state_follows_batches = False
    state_key = "skip_spikes"

    def __init__(self, window: int = 128, sigmas: float = 10.0) -> None:
        self._options = validate(_Options, {"window": window, "sigmas": sigmas}, ("skip_spikes",))
        self._recent: dict[str, list[float]] = {}
        self._spiking: list[str] = []  # the rare sources whose latest step stood out
        self._stage = 0

    def before_training(self, trainer: Any) -> None:
        if self._stage != (number := trainer._run.state.stage.number):  # whose data may have another loss
            self._recent, self._stage = {}, number

    def why_to_skip(self, trainer: Any, phase: str, loss: float, grad_norm: float) -> str | None:
        reasons = [
            f"its {name} of {value:.4g} is far above the recent {median:.4g}"
            for name, value in (("loss", loss), ("gradient's norm", grad_norm))
            if math.isfinite(value) and (median := self._exceeded_median(f"{phase}/{name}", value)) is not None
        ]
        rare, before = {f"{phase}/{name}" for name in _rare_sources_in_step(trainer)}, set(self._spiking)
        self._spiking = sorted(before | rare if reasons else before - rare)
        return " and ".join(reasons) if reasons and before.isdisjoint(rare) else None

    def _exceeded_median(self, key: str, value: float) -> float | None:
        """Notes the value too."""
        window, recent = self._options.window, self._recent.get(key, [])
        self._recent[key] = [*recent, value][-window:]
        if len(recent) < window // 2:
            return None
        median = statistics.median(recent)
        spread = _MAD_TO_SIGMA * statistics.median(abs(other - median) for other in recent)
        return median if value > median + self._options.sigmas * max(spread, _LEAST_SPREAD * abs(median)) else None

    def state_dict(self) -> dict[str, Any]:
        return {"recent": dict(self._recent), "spiking": list(self._spiking), "stage": self._stage}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent, self._spiking, self._stage = dict(state["recent"]), list(state["spiking"]), state["stage"]


def _rare_sources_in_step(trainer: Any) -> list[str]:
    """Those that not every step has, on any rank."""
    if not isinstance(mixture := trainer.train_data, Mixture):
        return []
    state = trainer._run.state
    start = state.progress.samples
    size, counts = state.plan.batch_size_at(start), mixture.counts
    total = sum(counts)
    rare = {source for source, count in enumerate(counts) if count * size < total}
    if not rare:  # which spares looking the step's indices up
        return []
    sources = mixture.sources_at(state.data.loader.indices(start, start + size)).tolist()
    return [mixture.names[source] for source in rare.intersection(sources)]
