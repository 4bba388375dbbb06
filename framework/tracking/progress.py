"""Speed and time left: a bar on a terminal, and periodic lines everywhere else."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

from framework.logs.handlers import FILE_ONLY

logger = logging.getLogger(__name__)

tqdm.monitor_interval = 0  # no thread of its own, which loader workers would be forked under


def format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


class ProgressDisplay:
    def __init__(self, iteration: int, total: int, samples: int, visible: bool) -> None:
        self._total, self._first = total, iteration
        self._started = self._window_start = time.perf_counter()
        self._window_iteration, self._window_samples = iteration, samples
        self._bar = tqdm(
            total=total,
            initial=iteration,
            file=sys.stdout,
            disable=not (visible and sys.stdout.isatty()),
            bar_format="{percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt}{postfix}, {remaining} left",
            dynamic_ncols=True,
            leave=False,
        )

    def step(self, iteration: int, samples: int, loss: float | None) -> None:
        if not self._bar.disable:
            speed = f"{_rate(self._timings(iteration, samples))} samples/s"
            self._bar.set_postfix_str(speed if loss is None else f"loss {loss:.4g}, {speed}", refresh=False)
            self._bar.update()

    @property
    def window(self) -> float:
        """The seconds of training since the last line."""
        return time.perf_counter() - self._window_start

    def line(
        self,
        iteration: int,
        samples: int,
        values: Mapping[str, float],
        waited: float,
        memory: float,
        of_tokens: Mapping[str, float],
    ) -> dict[str, float]:
        """Log a line, and return the timings since the one before."""
        timings, now = self._timings(iteration, samples), time.perf_counter()
        timings |= {"time/data_wait": min(waited / self.window, 1), "time/peak_memory": memory, **of_tokens}
        speed = f"{of_tokens['time/tokens_per_second']:,.0f} tokens/s" if of_tokens else f"{_rate(timings)} samples/s"
        speed += f"  MFU {of_tokens['time/mfu']:.1%}" if "time/mfu" in of_tokens else ""
        left = (now - self._started) / (iteration - self._first) * (self._total - iteration)
        logger.info(
            "iter %d/%d  %s  %s  data wait %.0f%%  %.1f GiB  %s left",
            iteration,
            self._total,
            format_metrics({name.removeprefix("train/"): value for name, value in values.items()}),
            speed,
            100 * timings["time/data_wait"],
            memory,
            tqdm.format_interval(left),
            extra=None if self._bar.disable else FILE_ONLY,
        )
        self._window_start, self._window_iteration, self._window_samples = now, iteration, samples
        return timings

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent in here doesn't count against the speed of training."""
        start = time.perf_counter()
        yield
        self._window_start += time.perf_counter() - start

    def close(self) -> None:
        self._bar.close()

    def _timings(self, iteration: int, samples: int) -> dict[str, float]:
        seconds = self.window
        return {
            "time/step": seconds / (iteration - self._window_iteration),
            "time/samples_per_second": (samples - self._window_samples) / seconds,
        }


def _rate(timings: Mapping[str, float]) -> str:
    rate = timings["time/samples_per_second"]
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
