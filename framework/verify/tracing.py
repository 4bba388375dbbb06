"""The worker of a verification run: the user's trainer, writing down a digest of all that it sees and makes."""

import itertools
import json
import math
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from framework import device as devices
from framework.config.overrides import apply_overrides
from framework.config.plain import to_plain
from framework.config.validation import parse_settings
from framework.data.iterable import has_shards
from framework.data.loading import Batch
from framework.errors import UsageError
from framework.launch.request import LaunchRequest
from framework.launch.worker import run_worker
from framework.nested import GENERATORS, fingerprint, leaves
from framework.trainer import Trainer
from framework.verify.trace import Variation


def run_traced(orders: str) -> int:
    request, fields = json.loads(orders)
    variation = Variation(**fields)

    def adapt(trainer_class: type, configs: dict[str, Any]) -> tuple[type, dict[str, Any]]:
        if not issubclass(trainer_class, Trainer):
            raise UsageError(
                f"{trainer_class.__name__} has a loop of its own. Only a framework.Trainer can be verified."
            )
        traced = type(trainer_class.__name__, (Tracing, trainer_class), {"_variation": variation})
        return traced, apply_overrides(configs, _overrides(configs, variation))

    return run_worker(LaunchRequest(**request), adapt)


def _overrides(configs: Mapping[str, Any], variation: Variation) -> Iterator[str]:
    settings = parse_settings(configs)
    yield from (f"train.iters={variation.steps}", "checkpoint={'every': None, 'keep': 1}", "track=[]")
    yield "train.on_deviation='warn'"  # the comparison says more
    if devices.count() and not settings.train.deterministic:
        yield "train.deterministic=true"
    if settings.eval.enabled and configs.get("eval") is not True:
        yield from ("eval.every=2", "eval.patience=null")
    if variation.other_workers:
        yield f"data.num_workers={0 if settings.data.num_workers else 2}"
    if variation.bitwise_for:
        share = math.ceil(settings.train.batch_size.sizes[0] / variation.bitwise_for)
        size = settings.train.known_micro_batch_size or share
        yield from ("train.bitwise=true", f"train.micro_batch_size={size}")


class Tracing(Trainer):
    """Goes before the user's class, and passes every call on to it."""

    _variation: Variation

    def before_training(self) -> None:
        super().before_training()
        limit = 2 * self._run.settings.eval_batch_size
        self.eval_data = {split: _shorten(dataset, limit) for split, dataset in self.eval_data.items()}
        self._rows: list[tuple[int, str, int, str, Any]] = []
        if self.rank == 0 and self.num_iterations == 0:
            self._note_tensors("initial")
            generators = [
                name for name, value in _attributes(self.train_data, "dataset") if isinstance(value, GENERATORS)
            ]
            sharded = isinstance(self.train_data, IterableDataset) and has_shards(self.train_data)
            self._rows += [(0, "fact", 0, "generators", generators), (0, "fact", 0, "sharded", sharded)]

    def compute_loss(self, batch: Any) -> Any:
        micro = self._run.batch
        if micro is None or self._run.eval_dir is not None:
            return super().compute_loss(batch)
        self._note_samples(micro)
        loss = super().compute_loss(batch)
        terms = loss if isinstance(loss, Mapping) else {self.phase or "": loss}
        for name, term in terms.items():
            value = repr(to_plain(term))
            self._rows.append(
                (self.num_iterations + 1, "loss", micro.number, f"micro-batch {micro.number} {name}".strip(), value)
            )
        return loss

    def after_step(self) -> None:
        super().after_step()
        if self.rank == 0:
            self._note_tensors("tensor")
            self._note_attributes()
        self._flush()
        if self.num_iterations == self._variation.signal_after:
            signal.raise_signal(signal.SIGTERM)

    def after_evaluation(self, metrics: dict[str, float]) -> None:
        if self.rank == 0:
            self._rows += [(self.num_iterations, "metric", 0, name, repr(value)) for name, value in metrics.items()]
            self._flush()
        super().after_evaluation(metrics)

    def _note_samples(self, micro: Batch) -> None:
        feed, iteration = self._run.feed, self.num_iterations + 1
        start = self.num_samples + feed.layout_at(self.num_samples).micro_batches[micro.number].start
        indices, (samples, whole) = micro.indices, _digests(micro)
        for row, digest in enumerate(samples):
            place = f"position {start + row} of the stream" if indices is None else f"dataset index {indices[row]}"
            self._rows.append((iteration, "sample", start + row, place, digest))
        self._rows.append((iteration, "batch", micro.number, f"micro-batch {micro.number}", whole))

    def _note_tensors(self, kind: str) -> None:
        for order, (name, value) in enumerate(self.model.state_dict().items()):
            self._rows.append((self.num_iterations, kind, order, name, fingerprint(value)))

    def _note_attributes(self) -> None:
        owners = [("self", self), *((f"self.model.{name}".rstrip("."), m) for name, m in self.model.named_modules())]
        for prefix, owner in owners:
            for name, value in vars(owner).items():
                if name != "_rows" and isinstance(value, (int, float, list, torch.Tensor, np.ndarray, *GENERATORS)):
                    digest = fingerprint(list(_leaves(value)))
                    self._rows.append((self.num_iterations, "attribute", 0, f"{prefix}.{name}", digest))

    def _flush(self) -> None:
        with (Path(self.configs["out_dir"]) / f"trace-{self.rank}").open("a") as file:
            file.writelines(json.dumps(row) + "\n" for row in self._rows)
        self._rows = []


def _digests(micro: Batch) -> tuple[list[str], str]:
    """Of each sample, and of the whole. A batch has tensors with a row for each sample, or is a list of samples."""
    found = list(_leaves(micro.data))
    columns = [leaf for leaf in found if isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (micro.size,)]
    is_list = isinstance(micro.data, list) and len(micro.data) == micro.size and len(columns) < len(found)
    rows = [list(_leaves(micro.data[n])) if is_list else [column[n] for column in columns] for n in range(micro.size)]
    return [fingerprint(row) for row in rows], fingerprint(found)


def _leaves(value: Any) -> Iterator[Any]:
    """In the types that a fingerprint takes."""
    for leaf in leaves(value):
        yield leaf.hex() if isinstance(leaf, bytes) else leaf.tobytes().hex() if isinstance(leaf, np.ndarray) else leaf


def _attributes(owner: Any, path: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(owner, "__dict__", {}).items() if depth else ():
        yield f"{path}.{name}", value
        yield from _attributes(value, f"{path}.{name}", depth - 1)


def _shorten(dataset: Any, limit: int) -> Any:
    if isinstance(dataset, IterableDataset):
        return _Start(dataset, limit)
    return dataset if len(dataset) <= limit else Subset(dataset, range(limit))


class _Start(IterableDataset[Any]):
    def __init__(self, dataset: Any, limit: int) -> None:
        self._dataset, self._limit = dataset, limit

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._dataset, self._limit)
