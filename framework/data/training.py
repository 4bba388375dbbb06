"""The training data: this rank's micro-batches, step after step, from any position."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from torch.utils.data import IterableDataset

from framework.config.settings import Settings
from framework.data.batch_plan import BatchPlan
from framework.data.iterable import Cursor, IterableSource, Reader, has_shards, left_as_found
from framework.data.loading import Batch, BatchRequest, Collate, IndexedSource, Source, check_dataset, load
from framework.data.stream import EpochIndices, IndexStream, Indices
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.nested import copy_to_host
from framework.seeding import derive_key

_NAME = "The training set"
# The samples of a step that get a fingerprint. Workers read ahead of a save that nobody can foresee, so there every
# step has a few.
_FINGERPRINTS, _FINGERPRINTS_IN_CASE = 8, 2
Deviate = Callable[[str, str], None]  # takes a deviation's kind and message


def build_train_loader(
    dataset: Any,
    settings: Settings,
    plan: BatchPlan,
    context: ProcessContext,
    collate: Collate,
    epoch_indices: EpochIndices,
) -> "TrainLoader":
    if isinstance(dataset, IterableDataset):
        return IterableLoader(dataset, settings, plan, context, collate)
    return IndexedLoader(dataset, settings, plan, context, collate, epoch_indices)


def epoch_length(dataset: Any, seed: int, epoch_indices: EpochIndices) -> int | None:
    if isinstance(dataset, IterableDataset):
        return check_dataset(dataset, _NAME)
    return IndexStream(len(dataset), seed, epoch_indices).epoch_length


class TrainLoader:
    def __init__(
        self, dataset: Any, settings: Settings, plan: BatchPlan, context: ProcessContext, collate: Collate
    ) -> None:
        self.dataset, self._settings, self._collate = dataset, settings, collate
        self._plan, self._context = plan, context
        self.length = self.epoch_length = check_dataset(dataset, _NAME)
        self._key = derive_key(settings.seed, "sample")
        self._fingerprinted: int | None = None

    def fingerprint_step(self, iteration: int) -> None:
        """Have the first samples of this iteration, counted from 0, come with fingerprints."""
        self._fingerprinted = iteration

    def trial_batch(self, size: int) -> Batch:
        """The run's first samples, read without moving on."""
        return self._source().fetch(BatchRequest(0, 0, size, self._key, self.indices(0, size)))

    def steps(self, iterations: range, position: int) -> Generator[list[Batch], None, None]:
        """This rank's micro-batches for each iteration. The first step starts at `position`."""
        requests, workers = self._requests(iterations, position), self._settings.data.num_workers
        with closing(load(self._source(), requests, workers, self._context.on_accelerator)) as batches:
            for _, _, layout in self._plan.steps(iterations, position):
                yield [self._note(next(batches)) for _ in layout.shares[self._context.dp_rank]]

    def _requests(self, iterations: range, first_position: int) -> Iterator[BatchRequest]:
        for iteration, position, layout in self._plan.steps(iterations, first_position):
            for number in layout.shares[self._context.dp_rank]:
                offsets = layout.micro_batches[number]
                start, stop = position + offsets.start, position + offsets.stop
                key = derive_key(self._settings.seed, "collate", iteration, number)
                fingerprinted = self._fingerprints_for(iteration) if number == 0 else 0
                yield BatchRequest(number, start, stop, key, self.indices(start, stop), fingerprinted)

    def _fingerprints_for(self, iteration: int) -> int:
        if iteration == self._fingerprinted:
            return _FINGERPRINTS
        return _FINGERPRINTS_IN_CASE if self._settings.data.num_workers and self._settings.checkpoint.enabled else 0

    @contextmanager
    def position_kept(self) -> Iterator[None]:
        """The batches that are read in here count as not read."""
        yield

    def indices(self, start: int, stop: int) -> Indices | None:
        """The dataset indices at these positions, if the dataset has indices."""
        return None

    def check_readable(self) -> None:
        """Refuse now what would only show once training has begun."""

    def _source(self) -> Source:
        raise NotImplementedError

    def _note(self, batch: Batch) -> Batch:
        return batch

    def state_dict(self) -> dict[str, Any]:
        """A collective."""
        return {"length": self.length, "epoch_length": self.epoch_length}

    def load_state_dict(self, state: Mapping[str, Any], deviate: Deviate) -> None:
        for what, before, now in (
            (_NAME, state["length"], self.length),
            ("An epoch", state["epoch_length"], self.epoch_length),
        ):
            if before != now:
                change = (
                    f"{what} had {before} samples when the checkpoint was saved, and has {now} now, so from here on "
                    "the run would see other samples than it would have."
                )
                if not self._settings.data.allow_length_change:
                    raise UsageError(f"{change} Restore the data, or accept it: --set data.allow_length_change=true")
                deviate("data_length", change)
                return


class IndexedLoader(TrainLoader):
    """Its only cursor is the run's count of samples."""

    def __init__(
        self,
        dataset: Any,
        settings: Settings,
        plan: BatchPlan,
        context: ProcessContext,
        collate: Collate,
        epoch_indices: EpochIndices,
    ) -> None:
        super().__init__(dataset, settings, plan, context, collate)
        self._stream = IndexStream(len(dataset), settings.seed, epoch_indices)
        self.epoch_length = self._stream.epoch_length

    def indices(self, start: int, stop: int) -> Indices:
        return self._stream.indices(start, stop)

    def _source(self) -> Source:
        return IndexedSource(self.dataset, self._collate, self._key)


class IterableLoader(TrainLoader):
    """Keeps each reader's cursor as of its last batch that was trained on, however far it has read ahead."""

    def __init__(
        self, dataset: Any, settings: Settings, plan: BatchPlan, context: ProcessContext, collate: Collate
    ) -> None:
        super().__init__(dataset, settings, plan, context, collate)
        if self.length is None:
            settings.check_without_epochs()
        if settings.train.bitwise:
            raise UsageError(
                "train.bitwise needs a dataset with random access: an IterableDataset is dealt out by the number of "
                "processes. Give the dataset __getitem__ and __len__ instead, or turn train.bitwise off."
            )
        self._workers = max(settings.data.num_workers, 1)
        self._cursors = [Cursor()] * self._workers
        self._turn = 0  # the reader that makes the next batch

    @property
    def _num_shards(self) -> int:
        return self._workers * sum(1 for share in self._plan.largest_layout.shares if share)

    def trial_batch(self, size: int) -> Batch:
        source = IterableSource(
            self.dataset, _NAME, self._collate, self._key, shards=[0], num_shards=1, cursors=[Cursor()]
        )
        with left_as_found(self.dataset):
            return source.fetch(BatchRequest(0, 0, size, self._key))

    def check_readable(self) -> None:
        if hasattr(self.dataset, "state_dict"):
            copy_to_host(self.dataset.state_dict(), "The training set's state_dict()")
        if self._cursors[0] == Cursor():  # only reading tells whether a stream is empty
            with left_as_found(self.dataset):
                Reader(self.dataset, _NAME, self._key, Cursor(), endless=True).take(1)

    def _source(self) -> Source:
        # A new loader asks its worker 0 first, so that one takes over from the reader whose turn it is.
        readers = [(self._turn + worker) % self._workers for worker in range(self._workers)]
        shards = [self._context.dp_rank * self._workers + reader for reader in readers]
        cursors = [self._cursors[reader] for reader in readers]
        return IterableSource(
            self.dataset, _NAME, self._collate, self._key, shards=shards, num_shards=self._num_shards, cursors=cursors
        )

    def _note(self, batch: Batch) -> Batch:
        self._cursors[self._turn] = batch.cursor
        self._turn = (self._turn + 1) % self._workers
        return batch

    def state_dict(self) -> dict[str, Any]:
        cursors = [copy_to_host(vars(cursor), "The training set's cursor") for cursor in self._cursors]
        readers = self._context.all_gather_object(
            {"turn": self._turn, "cursors": cursors}
        )  # waits for every rank's cursors
        return super().state_dict() | {"readers": readers, "num_shards": self._num_shards}

    @contextmanager
    def position_kept(self) -> Iterator[None]:
        cursors, turn = list(self._cursors), self._turn
        try:
            with left_as_found(self.dataset):
                yield
        finally:
            self._cursors, self._turn = cursors, turn

    def load_state_dict(self, state: Mapping[str, Any], deviate: Deviate) -> None:
        super().load_state_dict(state, deviate)
        if "readers" not in state:
            raise UsageError("The training set has become an IterableDataset since the checkpoint. Start a new run.")
        by_rank = [[Cursor(**cursor) for cursor in rank["cursors"]] for rank in state["readers"]]
        furthest = max((cursor for cursors in by_rank for cursor in cursors), key=lambda c: (c.epoch, c.position))
        if not has_shards(self.dataset):  # all readers walk the same path, so any can go on from any other
            self._cursors = [furthest] * self._workers
        elif (len(by_rank), len(by_rank[0]), state["num_shards"]) == (
            self._context.dp_size,
            self._workers,
            self._num_shards,
        ):
            self._cursors, self._turn = by_rank[self._context.dp_rank], state["readers"][self._context.dp_rank]["turn"]
        else:
            self._cursors = [Cursor(epoch=furthest.epoch + 1)] * self._workers
            deviate(
                "stream",
                f"The training set was sharded for {len(by_rank)} process(es) with {len(by_rank[0])} reader(s) each. "
                "With other numbers it cannot go on where it was, so it starts a new pass, and this is no longer "
                "exactly the same run.",
            )
