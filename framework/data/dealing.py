"""Choosing how a stream is dealt out to its readers, and finding out whether that gives each sample once."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from framework.data.fingerprints import Fingerprint, are_alike, fingerprint_sample
from framework.data.iterable import Dealt, IterableSource
from framework.data.loading import Batch, BatchRequest, load
from framework.data.stream_adapters import Adapted, adapted
from framework.data.stream_attributes import left_as_found
from framework.distributed.context import ProcessContext
from framework.nested import leaves

_PLENTY = 8  # files for each reader, from which on it matters little that some have one more
_PROBED = 32  # samples
_ROUNDING = 1e-5
Reading = list[Fingerprint]


def deal(dataset: Any, readers: int, in_step: bool | None = None) -> Dealt:
    """For training, `in_step` says whether all readers are asked for equally many samples."""
    if getattr(dataset, "splits_itself", False):
        return Dealt(dataset, "itself")
    if not isinstance(stream := adapted(dataset), Adapted):
        return Dealt(dataset, "shards" if hasattr(dataset, "shard") else "positions")
    if in_step is None:  # an evaluation, which waits for the last reader
        splits = stream.files >= readers
    else:
        splits = stream.files >= _PLENTY * readers or (in_step and stream.files > 0 and stream.files % readers == 0)
    return Dealt(stream, "shards" if splits and readers > 1 else "positions")


def why_samples_get_lost(dealt: Dealt, name: str, key: int, context: ProcessContext, workers: int) -> str | None:
    """Each reader reads the first samples twice, in the process that it will have. A collective."""
    if context.dp_size * max(workers, 1) == 1 or (dealt.way == "shards" and not isinstance(dealt.dataset, Adapted)):
        return None
    requests = [BatchRequest(worker, 0, _PROBED, key) for worker in range(max(workers, 1))]
    with closing(load(_Probe(dealt, name, key, len(requests)), requests, workers, pin_memory=False)) as batches:
        mine = [batch.data for batch in batches]
    probes = [probe for of_rank in context.all_gather_object(mine) for probe in of_rank]  # waits for every reader
    readings, floats = [first for first, _, _ in probes], probes[0][2]
    if dealt.way == "itself":
        if all(not one or one != other for place, one in enumerate(readings) for other in readings[:place]):
            return None
        return (
            f"{name} declares splits_itself, but two of its readers begin with the same samples. It must split by the "
            "rank, and with loader workers also by get_worker_info(). Or take the declaration out."
        )
    columns = range(max((len(sample) for reading in readings for sample in reading), default=0))
    steady = [column for column in columns if all(_agree(first, again, [column]) for first, again, _ in probes)]
    # Floats may get noise from a generator of the stream's own, if a label or a name shows that the order is the same.
    labels = [c for c in set(steady) - floats if len({repr(sample[c:][:1]) for sample in readings[0]}) > 1]
    unsteady = set(columns) - set(steady)
    if unsteady and not (labels and unsteady <= floats) and dealt.way == "positions":
        return (
            f"{name} gives other samples each time that it is read, so its readers cannot take turns without losing "
            "some. Draw its order from the global generator of Python, NumPy or torch, which Samerun seeds. If it "
            "gives each reader a part of its own, say so: dataset.splits_itself = True."
        )
    if not all(_agree(readings[0], other, steady) for other in readings):
        return (
            f"{name} begins with other samples in each process or loader worker, and Samerun would split it once more "
            "and lose some. Give it the same files and seed everywhere, and let it ignore the rank. Or, if it gives "
            "each reader a part of its own, say so: dataset.splits_itself = True."
        )
    return None


def _agree(one: Reading, other: Reading, columns: Sequence[int]) -> bool:
    return len(one) == len(other) and all(
        are_alike(mine[column:][:1], theirs[column:][:1], _ROUNDING, arrays_only=False)
        for mine, theirs in zip(one, other, strict=True)
        for column in columns
    )


def fingerprint_anywhere(sample: Any) -> Fingerprint:
    """A path counts by its last part, because each host may have the files in another place."""
    return fingerprint_sample([leaf.rpartition("/")[2] if isinstance(leaf, str) else leaf for leaf in leaves(sample)])


class _Probe:
    def __init__(self, dealt: Dealt, name: str, key: int, workers: int) -> None:
        self._dealt = dealt if dealt.way == "itself" else Dealt(dealt.dataset, "positions")
        self._name, self._key, self._workers = name, key, workers

    def fetch(self, request: BatchRequest) -> Batch:
        """Two readings, and which parts of a sample are floats."""
        floats: set[int] = set()
        return Batch(request.number, 0, (self._read(request, floats), self._read(request, floats), floats))

    def _read(self, request: BatchRequest, floats: set[int]) -> Reading:
        def collate(samples: list[Any]) -> Reading:
            kinds = (str(getattr(leaf, "dtype", type(leaf))) for leaf in leaves(samples[0]))
            floats.update(column for column, kind in enumerate(kinds) if "float" in kind)
            return list(map(fingerprint_anywhere, samples))

        shards = range(self._workers)
        source = IterableSource(
            self._dealt, self._name, collate, self._key, shards=shards, num_shards=len(shards), seeded_alike=True
        )
        with left_as_found(self._dealt.dataset):
            return source.fetch(request).data or []
