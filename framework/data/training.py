"""The training data: this rank's micro-batches, step after step, from any position."""

import copy
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from framework.config.settings import Settings, TrainSettings
from framework.data.batch_plan import BatchPlan
from framework.data.grouping import Bins, GroupedSteps, per_sample
from framework.data.loading import Batch, BatchRequest, Collate, IndexedSource, Source, check_dataset, load
from framework.data.orders import OWN_ORDER
from framework.data.stream import EpochIndices, IndexStream, Indices
from framework.data.unreadable import Unreadable
from framework.distributed.context import ProcessContext
from framework.errors import UsageError
from framework.seeding import derive_key, position_keys

NAME = "The training set"
# The samples of a step that get a fingerprint. Workers read ahead of a save that nobody can foresee, so there every
# step has a few.
_FINGERPRINTS, _FINGERPRINTS_IN_CASE = 8, 2
_STAND_INS = 64  # that are tried for one unreadable sample
Deviate = Callable[[str, str], None]  # takes a deviation's kind and message


class TrainLoader:
    """`steps` and `sample_alone` take positions in the run, and the other methods positions in the training set.

    The two differ once a stage has changed the set.
    """

    grouped: GroupedSteps | None = None

    def __init__(
        self, dataset: Any, settings: Settings, plan: BatchPlan, context: ProcessContext, collate: Collate
    ) -> None:
        self.dataset, self._settings, self._collate = dataset, settings, collate
        self._plan, self._context = plan, context
        self.length = self.epoch_length = check_dataset(dataset, NAME)
        self._key = derive_key(settings.seed, "sample")
        self._fingerprinted: int | None = None

    def fingerprint_step(self, iteration: int) -> None:
        """Have the first samples of this iteration, counted from 0, come with fingerprints."""
        self._fingerprinted = iteration

    def forget_orders(self, position: int) -> None:
        """Of the epochs from there on, because the dataset has changed."""

    def trial_batch(self, size: int) -> Batch:
        """The run's first samples, read without moving on."""
        return self._source().fetch(BatchRequest(0, 0, size, self._key, self.indices(0, size)))

    def steps(self, iterations: range, position: int) -> Generator[list[Batch], None, None]:
        """This rank's micro-batches for each iteration. The first step starts at `position`."""
        if self._settings.train.overfit_batch:  # which never moves on in the data
            self._fingerprinted = None
            with self.position_kept():
                first = list(map(self._source().fetch, self._requests(range(1), 0)))
            yield from (copy.deepcopy(first) for _ in iterations)
            return
        requests, workers = self._requests(iterations, position), self._settings.data.num_workers
        with closing(load(self._source(), requests, workers, self._context.on_accelerator)) as batches:
            for _, _, layout in self._plan.steps(iterations, position):
                yield [self._note(next(batches)) for _ in layout.shares[self._context.dp_rank]]

    def _requests(self, iterations: range, first_position: int) -> Iterator[BatchRequest]:
        for iteration, position, layout in self._plan.steps(iterations, first_position):
            for number in layout.shares[self._context.dp_rank]:
                offsets = layout.micro_batches[number]
                start = position + self._plan.shift + offsets.start
                stop = start + len(offsets)
                key = derive_key(self._settings.seed, "collate", iteration, number)
                fingerprinted = self._fingerprints_for(iteration) if number == 0 else 0
                yield BatchRequest(
                    number, start, stop, key, self.indices_in_step(iteration + 1, start, stop), fingerprinted
                )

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

    def indices_in_step(self, iteration: int, start: int, stop: int) -> Indices | None:
        """Those that the step really takes. `iteration` counts from 1."""
        return self.indices(start, stop)

    def sample_alone(self, batch: Batch, position: int, place: int) -> Batch | None:
        """One of a micro-batch that starts at `position`, augmented as it was there. None without random access."""
        if batch.indices is None:
            return None
        start = position + self._plan.shift + place
        request = BatchRequest(batch.number, start, start + 1, self._key)
        return self._source().fetch(request._replace(indices=batch.indices[place : place + 1]))

    def check_readable(self) -> None:
        """Refuse now what would only show once training has begun. A collective."""

    def _source(self) -> Source:
        raise NotImplementedError

    def _note(self, batch: Batch) -> Batch:
        return batch

    def state_dict(self) -> dict[str, Any]:
        """A collective."""
        return {"length": self.length, "epoch_length": self.epoch_length}

    def load_state_dict(self, state: Mapping[str, Any], deviate: Deviate, position: int) -> None:
        for what, before, now in (
            (NAME, state["length"], self.length),
            ("An epoch", state["epoch_length"], self.epoch_length),
        ):
            if before != now:
                change = (
                    f"{what} had {before} samples when the checkpoint was saved, and has {now} now, so from here on "
                    "the run would see other samples than it would have."
                )
                if not (self._settings.data.allow_length_change or self._settings.accept_deviation):
                    raise UsageError(f"{change} Restore the data, or accept it with --accept_deviation.")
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
        self.stream = IndexStream(len(dataset), settings.seed, epoch_indices)
        self.epoch_length = self.stream.epoch_length
        self._unreadable = Unreadable(settings.train.max_unreadable, context)
        self.grouped = _grouped_steps(dataset, settings.train, self.stream)
        self._skipped = np.array(sorted(settings.train.skip_samples), np.int64)
        if len(self._skipped) and self._skipped[-1] >= len(dataset):
            raise UsageError(
                f"train.skip_samples has {self._skipped[-1]}, and the training set's indices end at {len(dataset) - 1}."
                " Give dataset indices, as `samerun replay` lists them."
            )

    def forget_orders(self, position: int) -> None:
        self.stream.forget_from(position)
        if self.grouped is not None:
            self.grouped.forget()

    def indices(self, start: int, stop: int) -> Indices:
        return (self.grouped or self.stream).indices(start, stop)

    def indices_in_step(self, iteration: int, start: int, stop: int) -> Indices:
        """A sample of `train.skip_samples` has a stand-in, so that no other sample moves."""
        indices, first_without = self.indices(start, stop), self._settings.train.skip_samples
        for place in np.flatnonzero(np.isin(indices, self._skipped)).tolist() if first_without else ():
            key = int(position_keys(self._key, start + place, start + place + 1)[0])
            candidates = itertools.chain([int(indices[place])], self._stand_ins(start + place, key))
            if (kept := next((n for n in candidates if iteration < first_without.get(n, math.inf)), None)) is None:
                raise UsageError(
                    f"No sample can take the place of {indices[place]}: train.skip_samples has too many, or all that "
                    "fit into its step. Take them out of the dataset, or use train.skip_steps."
                )
            indices[place] = kept
        return indices

    def _source(self) -> Source:
        stand_ins = self._stand_ins if self._settings.train.max_unreadable else None
        return IndexedSource(self.dataset, self._collate, self._key, stand_ins)

    def _stand_ins(self, position: int, key: int) -> Iterator[int]:
        """From the same epoch, so none that the trainer holds out. One for a grouped step must fit into it."""
        epoch, length, draws = (
            position // self.stream.epoch_length,
            self.stream.epoch_length,
            position_keys(key, 0, _STAND_INS).tolist(),
        )
        if self.grouped is None:
            places = (epoch * length + draw % length for draw in draws)
            return (int(self.indices(place, place + 1)[0]) for place in places)
        order, unreadable = self.stream.whole_epoch(epoch), self.indices(position, position + 1)[0]
        fitting = self.grouped.bins.alike(unreadable, order)
        return (int(fitting[draw % len(fitting)]) for draw in draws)

    def _note(self, batch: Batch) -> Batch:
        if batch.unreadable:
            self._unreadable.note(batch.unreadable)
        return batch

    def _cutting(self) -> dict[str, int] | None:
        return {"budget": self.grouped.budget, "bins": self.grouped.bins.digest()} if self.grouped else None

    def state_dict(self) -> dict[str, Any]:
        own: dict[str, Any] = {"computes_orders": not self.stream.holds_orders, "grouped": self._cutting()}
        own |= {} if self.stream.order == OWN_ORDER else {"order": self.stream.order}
        return super().state_dict() | own | {"unreadable": self._unreadable.of_all_ranks()}

    def load_state_dict(self, state: Mapping[str, Any], deviate: Deviate, position: int) -> None:
        super().load_state_dict(state, deviate, position)
        is_resized = (state["length"], state["epoch_length"]) != (self.length, self.epoch_length)
        self.stream.holds_orders = self.stream.holds_orders if is_resized else not state.get("computes_orders")
        if self._settings.train.max_unreadable:
            self._unreadable.add(state.get("unreadable", ()))
        if state.get("grouped") != self._cutting() and position % self.stream.epoch_length and not is_resized:
            raise UsageError(
                "The budget of a step, or the training set's lengths or batch_groups, have changed in the middle of an "
                "epoch, so the rest of it would repeat some samples and miss others. Change it back, and finish the "
                f"epoch first with --pause_at {position // self.stream.epoch_length + 1}ep."
            )


def _grouped_steps(dataset: Any, train: TrainSettings, stream: IndexStream) -> GroupedSteps | None:
    if train.batch_tokens:
        key = "train.micro_batch_tokens" if train.micro_batch_tokens else "train.batch_tokens"
        return GroupedSteps(stream, Bins(dataset, NAME, train.tokens_in_one_pass, key), train.batch_tokens)
    if per_sample(dataset, "batch_groups") is None:
        return None
    if len(train.batch_sizes) > 1:
        raise UsageError(f"{NAME} has batch_groups, which need one train.batch_size for the whole run. Give a number.")
    return GroupedSteps(stream, Bins(dataset, NAME, None), train.batch_sizes[0])
