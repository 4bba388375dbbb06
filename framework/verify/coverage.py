"""Whether the readers of a stream give each sample once between them, as a single reader does."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from torch.utils.data import IterableDataset

from framework.data.dealing import fingerprint_anywhere
from framework.data.evaluation import EvaluationPass
from framework.trainer import Trainer
from framework.verify.trace import MOST_COVERED


def streams_of(trainer: Trainer) -> dict[str, Any]:
    named = {"The training set": trainer.train_data} | {f"The split {k}": v for k, v in trainer.eval_data.items()}
    return {name: dataset for name, dataset in named.items() if isinstance(dataset, IterableDataset)}


def cover(trainer: Trainer) -> Iterator[tuple[str, list[Any]]]:
    """For each stream, what a pass gives under each of two seeds. A collective."""
    for name, dataset in streams_of(trainer).items():
        yield name, [_sums(trainer, dataset, seed) for seed in (0, 1)]


def _sums(trainer: Trainer, dataset: Any, seed: int) -> Mapping[str, int]:
    """The count of its samples, and a checksum of each of their parts that does not depend on their order."""
    run, sums = trainer._run, Counter[str]()
    one_pass = EvaluationPass("coverage", dataset, run.context, seed, run.settings.data.num_workers)
    with closing(one_pass.batches(lambda samples: fingerprint_anywhere(samples[0]), 1, run.settings.train)) as batches:
        for batch in islice(batches, MOST_COVERED + 1):
            sums.update({"count": 1} | {str(n): zlib.crc32(repr(leaf).encode()) for n, leaf in enumerate(batch.data)})
    return sum(run.context.all_gather_object(sums), Counter())  # waits for every rank's pass
