"""A stream that was split over several processes, read by one that stands in for them all."""

import itertools
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from framework.data.loading import Batch
from framework.data.stream_adapters import adapted
from framework.data.training import Deviate
from framework.data.training_streams import IterableLoader
from framework.engine.run import Run
from framework.errors import UsageError


def read_stream_as_on(run: Run, processes: int) -> None:
    """A stream that cannot be split gives the same samples on any number of processes anyway."""
    dataset = run.trainer.train_data
    if processes == 1 or not isinstance(run.data.loader, IterableLoader):
        return
    if getattr(dataset, "splits_itself", False):
        raise UsageError(
            f"The training set splits itself, so one process cannot read what the run's {processes} did. Resume from "
            "before the step with --resume_from, --pause_at and another --out_dir, and log what you need to see."
        )
    if hasattr(adapted(dataset), "shard"):
        run.data.loader = _AllRanks(run, processes)


class _AllRanks(IterableLoader):
    def __init__(self, run: Run, processes: int) -> None:
        dataset, collate, plan = run.trainer.train_data, run.trainer.collate, run.plan.dealt_to(processes)
        super().__init__(dataset, run.settings, run.plan, run.context, collate)
        contexts = (replace(run.context, dp_rank=rank, dp_size=processes) for rank in range(processes))
        self._ranks = [IterableLoader(dataset, run.settings, plan, context, collate) for context in contexts]

    def steps(self, iterations: range, position: int) -> Generator[list[Batch], None, None]:
        with ExitStack() as stack:
            of_ranks = [stack.enter_context(closing(rank.steps(iterations, position))) for rank in self._ranks]
            for shares in zip(*of_ranks, strict=True):
                yield list(itertools.chain(*shares))

    def check_readable(self, deviate: Deviate) -> None:
        """The run itself has done that."""

    @contextmanager
    def position_kept(self) -> Iterator[None]:
        with ExitStack() as stack:
            for rank in self._ranks:
                stack.enter_context(rank.position_kept())
            yield

    def state_dict(self) -> dict[str, Any]:
        states = [rank.state_dict() for rank in self._ranks]
        return states[0] | {"readers": [state["readers"][0] for state in states]}

    def load_state_dict(self, state: Mapping[str, Any], deviate: Deviate, position: int) -> None:
        for rank in self._ranks:
            rank.load_state_dict(state, deviate, position)
