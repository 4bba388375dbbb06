"""The worker of a verification run: the user's trainer, and a callback that writes down a digest of its work."""

import itertools
import json
import math
import signal
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset

from framework import device as devices
from framework.callbacks.callback import Callback, MicroBatchObserver
from framework.config.overrides import with_values
from framework.config.plain import to_plain
from framework.config.settings import Settings
from framework.config.stages import has_stages, stage_configs
from framework.config.validation import parse_settings
from framework.data.dealing import deal
from framework.data.loading import Batch
from framework.errors import UsageError
from framework.launching.request import LaunchRequest
from framework.launching.worker import run_worker
from framework.nested import GENERATORS, fingerprint, leaves
from framework.shards import whole
from framework.trainer import Trainer
from framework.verify.coverage import cover, streams_of
from framework.verify.trace import Variation

_MOST_MICRO_BATCHES = 10**6
_SAVES = {"enabled": True, "every": None, "keep": 1}


def run_traced(orders: str) -> int:
    request, fields = json.loads(orders)
    variation = Variation(**fields)

    def adapt(trainer_class: type, configs: dict[str, Any]) -> dict[str, Any]:
        if not issubclass(trainer_class, Trainer):
            raise UsageError(f"{trainer_class.__name__} has a loop of its own. Only a samerun.Trainer can be verified.")
        tracing, stages = Tracing(variation, Path(configs["out_dir"])), stage_configs(configs)
        shortened = with_values(configs, _of_whole_run(parse_settings(configs), variation))
        for number, stage in enumerate(stages):
            values = [
                *_of_stage(stage, variation),
                ("train.callbacks", [*parse_settings(stage).train.callbacks, tracing]),
            ]
            prefix = f"train.stages.{number}." if has_stages(configs) else ""
            length = (f"{prefix or 'train.'}iters", _length(variation, len(stages)))
            shortened = with_values(shortened, [length, *((prefix + key, value) for key, value in values)])
        return shortened

    return run_worker(LaunchRequest(**request), adapt)


def _length(variation: Variation, stages: int) -> int:
    """Of each stage. It ends where the run evaluates anyway."""
    if variation.covers_with is not None:
        return 1
    return variation.steps if stages == 1 else 2 * math.ceil(variation.steps / stages / 2)


def _of_whole_run(settings: Settings, variation: Variation) -> Iterator[tuple[str, Any]]:
    yield from (("checkpoint", _SAVES), ("track", []))
    if devices.count() and not settings.train.deterministic:
        yield "train.deterministic", True
    if variation.bitwise_for:
        yield "train.bitwise", True


def _of_stage(configs: Mapping[str, Any], variation: Variation) -> Iterator[tuple[str, Any]]:
    settings = parse_settings(configs)
    yield "checkpoint", _SAVES
    yield "train.on_deviation", "warn"  # the comparison says more
    if variation.covers_with is not None:
        yield from (("data.num_workers", variation.covers_with), ("eval", False))
    elif settings.eval.enabled and configs.get("eval") is not True:
        yield from (("eval.every", 2), ("eval.patience", None))
    if variation.other_workers:
        yield "data.num_workers", 0 if settings.data.num_workers else 2
    if variation.bitwise_for and settings.train.batch_tokens:  # a smaller budget might not hold the longest sample
        yield "train.micro_batch_tokens", settings.train.tokens_in_one_pass
    elif variation.bitwise_for:
        share = math.ceil(settings.train.batch_sizes[0] / variation.bitwise_for)
        yield "train.micro_batch_size", settings.train.known_micro_batch_size or share


class Tracing(Callback, MicroBatchObserver):
    """The last callback, so that it sees what the trainer and the others have done."""

    _state_follows_batches = False

    def __init__(self, variation: Variation, folder: Path) -> None:
        self._variation, self._folder = variation, folder
        self._passes = Counter[str]()  # of this step, by the name of the loss

    def __repr__(self) -> str:
        return "Tracing()"  # the same in every variation, as the rest of the config is

    def before_training(self, trainer: Trainer) -> None:
        self._trainer, self._rows = trainer, list[tuple[int, str, int, str, Any]]()
        if self._variation.covers_with is not None:
            stage = trainer._run.state.stage
            where = f" of stage {stage.number}" if stage.is_listed else ""
            self._rows += [(0, "coverage", 0, name + where, sums) for name, sums in cover(trainer)]
        has_streams, size = bool(streams_of(trainer)), trainer._run.evaluator.batch_size or 8
        trainer.eval_data = {split: _shorten(dataset, 2 * size) for split, dataset in trainer.eval_data.items()}
        if trainer.num_iterations == 0:
            self._note_tensors("initial")
        if trainer.rank == 0:
            data = trainer.train_data
            sharded = isinstance(data, IterableDataset) and deal(data, 2, in_step=True).way != "positions"
            facts = {"sharded": sharded, "streams": has_streams}
            self._rows += [(0, "fact", 0, name, value) for name, value in facts.items() if value]

    def before_forward(self, batch: Batch, position: int) -> None:
        iteration, indices, (samples, whole) = self._trainer.num_iterations + 1, batch.indices, _digests(batch)
        for row, digest in enumerate(samples):
            place = f"position {position + row} of the stream" if indices is None else f"dataset index {indices[row]}"
            self._rows.append((iteration, "sample", position + row, place, digest))
        self._rows.append((iteration, "batch", batch.number, f"micro-batch {batch.number}", whole))

    def after_forward(self, batch: Batch, terms: Mapping[str, torch.Tensor]) -> None:
        for name, term in terms.items():
            label = f"micro-batch {batch.number}" if name == "loss" else f"micro-batch {batch.number} {name}"
            self._passes[label] += 1
            earlier = self._passes[label] - 1
            label += f", in backward pass {earlier + 1}" if earlier else ""
            order = earlier * _MOST_MICRO_BATCHES + batch.number
            self._rows.append((self._trainer.num_iterations + 1, "loss", order, label, repr(to_plain(term))))

    def after_step(self, trainer: Trainer) -> None:
        self._passes.clear()
        self._note_tensors("tensor")
        if trainer.rank == 0:
            self._note_attributes()
        self._flush()
        if trainer.num_iterations == self._variation.signal_after:
            signal.raise_signal(signal.SIGTERM)

    def after_evaluation(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        if trainer.rank == 0:
            self._rows += [(trainer.num_iterations, "metric", 0, name, repr(value)) for name, value in metrics.items()]
            self._flush()

    def _note_tensors(self, kind: str) -> None:
        """On every rank, because a sharded one is gathered."""
        tensors = dict(self._trainer.model.state_dict())
        for prefix, model in self._trainer._run.state.weights.auxiliary.items():
            tensors |= model.state_dict(prefix=f"{prefix}.")
        for order, (name, value) in enumerate(tensors.items()):
            value = whole(value)
            if self._trainer.rank == 0:
                self._rows.append((self._trainer.num_iterations, kind, order, name, fingerprint(value)))

    def _note_attributes(self) -> None:
        trainer = self._trainer
        modules = ((f"self.model.{name}".rstrip("."), module) for name, module in trainer.model.named_modules())
        for prefix, owner in [("self", trainer), *modules]:
            for name, value in vars(owner).items():
                if isinstance(value, (int, float, list, torch.Tensor, np.ndarray, *GENERATORS)):
                    digest = fingerprint(list(_leaves(value)))
                    self._rows.append((trainer.num_iterations, "attribute", 0, f"{prefix}.{name}", digest))

    def _flush(self) -> None:
        with (self._folder / f"trace-{self._trainer.rank}").open("a") as file:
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


def _shorten(dataset: Any, limit: int) -> Any:
    if isinstance(dataset, IterableDataset):
        return _Start(dataset, limit)
    return dataset if len(dataset) <= limit else Subset(dataset, range(limit))


class _Start(IterableDataset[Any]):
    def __init__(self, dataset: Any, limit: int) -> None:
        (self._dataset, way), self._limit = deal(dataset, 1), limit
        self.splits_itself = way == "itself"

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._dataset, self._limit)
