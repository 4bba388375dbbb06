"""A stream that was split over several processes, read by one that stands in for them all."""

import itertools
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from framework.data.batch_plan import BatchPlan
from framework.data.loading import Batch
from framework.data.stream_adapters import adapted
from framework.data.training import Deviate
from framework.data.training_streams import IterableLoader
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.state.run_state import RunState
from framework.trainer import Trainer


def read_stream_as_on(trainer: Trainer, state: RunState, processes: int) -> None:
    """A stream that cannot be split gives the same samples on any number of processes anyway."""
    dataset = trainer.train_data
    if processes == 1 or not isinstance(state.data.loader, IterableLoader):
        return
    if getattr(dataset, "splits_itself", False):
        raise UsageError(
            f"The training set splits itself, so one process cannot read what the run's {processes} did. Resume from "
            "before the step with --resume_from, --pause_at and another --out_dir, and log what you need to see."
        )
    if hasattr(adapted(dataset), "shard"):
        state.data.loader = _AllRanks(trainer, state.plan, processes)


class _AllRanks(IterableLoader):
    """Has a loader for each of the run's ranks."""

    def __init__(self, trainer: Trainer, plan: BatchPlan, processes: int) -> None:
        dataset, settings, collate, device = trainer.train_data, trainer.settings, trainer.collate, trainer.device
        super().__init__(dataset, settings, plan, ProcessContext(device), collate)
        contexts = (ProcessContext(device, dp_rank=rank, dp_size=processes) for rank in range(processes))
        dealt = plan.dealt_to(processes)
        self._ranks = [IterableLoader(dataset, settings, dealt, context, collate) for context in contexts]

    def steps(self, iterations: range, position: int) -> Generator[list[Batch], None, None]:
        with ExitStack() as stack:
            of_ranks = [stack.enter_context(closing(rank.steps(iterations, position))) for rank in self._ranks]
            for shares in zip(*of_ranks, strict=True):
                yield list(itertools.chain(*shares))

    def check_readable(self) -> None:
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
