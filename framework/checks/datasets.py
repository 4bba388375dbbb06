"""Whether the datasets are those that the checkpoint was saved with."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from torch.utils.data import IterableDataset

from framework.checkpoint.store import Checkpoint
from framework.config.settings import Settings
from framework.config.task_keys import keys_of_tasks
from framework.data.datasets.chat_entries import vocabulary_digest
from framework.data.datasets.classes import class_names
from framework.data.datasets.documents import token_checksums
from framework.data.datasets.file_fingerprints import changed_files, fingerprint_files
from framework.data.datasets.source_files import is_all_files
from framework.data.dealing import deal
from framework.data.folds import Folds
from framework.data.probing import differing_samples, probe
from framework.distributed.context import ProcessContext
from framework.errors import abridge
from framework.seeding import generators_kept
from framework.source.usage import own_methods, usage_of
from framework.state.attributes import Attributes
from framework.state.deviations import Deviations
from framework.state.objects.changes import is_opaque_iterator
from framework.state.objects.snapshot import Undo
from framework.state.objects.walker import Node
from framework.trainer_protocol import TrainerProtocol

logger = logging.getLogger(__name__)

OTHER_VOCABULARY = "The tokenizer has other tokens than the checkpoint was trained with. Restore it."
_CHANGES_SCORES = re.compile(r"dpo\.|grpo\.(reward|temperature|top_|max_new_tokens)")
_TRAIN = "train"  # which no split can be called
_ROUNDING, _ROUNDING_ELSEWHERE = 1e-4, 1e-2  # another processor or library may decode and resize otherwise


class DataCheck:
    """A built-in dataset is known by all the content of its files, and any other by some of its samples.

    The samples are those of the dataset as it was built, before any state is restored, so they are the same in every
    launch of a run.
    """

    def __init__(
        self,
        trainer: TrainerProtocol,
        settings: Settings,
        attributes: Attributes,
        deviations: Deviations,
        context: ProcessContext,
        folds: Folds | None,
    ) -> None:
        self._trainer, self._settings, self._attributes, self._folds = trainer, settings, attributes, folds
        self._deviations, self._context = deviations, context
        self._now: dict[str, dict[str, Any]] = {}
        self._then: Mapping[str, dict[str, Any]] = {}
        self._datasets: dict[str, Any] = {}
        self.changed_splits: set[str] = set()

    def _built_datasets(self) -> dict[str, Any]:
        trains = {_TRAIN: self._trainer.train_data} if "train_data" in vars(self._trainer) else {}
        return {**trains, **self._trainer.eval_data}

    def probe(self) -> None:
        """Once, and before a checkpoint is loaded. Rank 0 reads for all."""
        if self._now or not self._settings.trains:
            return
        self._datasets = self._built_datasets()
        for name, dataset in self._datasets.items():
            self._now[name] = {"length": len(dataset) if hasattr(dataset, "__len__") else None}
            if checksums := token_checksums(dataset):
                self._now[name]["tokens"] = checksums
            if self._context.is_main and not (name == _TRAIN and is_all_files(dataset)):
                self._now[name] |= self._samples_of(dataset)

    def _samples_of(self, dataset: Any) -> dict[str, Any]:
        holders, is_stream = self._attributes.holders, isinstance(dataset, IterableDataset)
        parts = list(holders.within([Node("", dataset)]))
        if any(is_opaque_iterator(part.value) for part in parts):  # what is read from it would be gone
            return {}
        in_worker = self._settings.data.num_workers > 0 and not is_stream
        with ExitStack() as stack:
            stack.enter_context(self._attributes.generators.seeded())
            stack.enter_context(generators_kept(self._context.device))
            if holders.reading.written_on_self and not (in_worker or is_stream):
                stack.callback(Undo(parts).restore)
            samples = probe(dataset, self._settings.seed, in_worker)
        splits_itself = is_stream and deal(dataset, 1).way == "itself"
        return {"samples": samples, "processes": self._context.world_size if splits_itself else None}

    def compare(self, edited: list[str], is_elsewhere: bool) -> None:
        """Before training, with the config's keys that have changed since the checkpoint. A collective."""
        self.probe()
        for name, dataset in self._datasets.items():
            self._now[name] |= {"files": fingerprint_files(dataset, self._context), "classes": class_names(dataset)}
        tolerance = _ROUNDING_ELSEWHERE if is_elsewhere else _ROUNDING
        if _TRAIN in self._then and self._context.is_main:
            self._compare_training_set(edited, tolerance)
        self.changed_splits = self._context.on_main(lambda: set(self._changed_splits(edited, tolerance)))
        self._then = {}

    def samples_of_training_set(self) -> Mapping[str, Any]:
        self.probe()
        return self._now[_TRAIN]

    def has_training_set(self, then: Mapping[str, Any]) -> bool:
        """Whether that is the one of this record, as far as can be seen. A collective."""
        self.probe()
        now = self._now[_TRAIN] | {"files": fingerprint_files(self._datasets[_TRAIN], self._context)}
        return self._context.on_main(
            lambda: then["length"] == now["length"] and not _difference(then, now, _ROUNDING_ELSEWHERE)[0]
        )

    def _compare_training_set(self, edited: list[str], tolerance: float) -> None:
        then, now = self._then[_TRAIN], self._now[_TRAIN]
        if then["length"] != now["length"]:  # which the loader refuses, with its own way out
            return
        difference, checked = _difference(then, now, tolerance)
        if not difference:
            logger.info("Data check %s.", f"passed: {checked} as at the checkpoint" if checked else "not made")
        elif keys := self._keys_that_shape("data.train", "build_train_data", edited):
            logger.info("The training set has changed with %s: %s.", abridge(keys, 4), difference)
        else:
            message = f"The training set is not the one that the checkpoint was saved with: {difference}."
            self._deviations.add("data", f"{message} Restore the data, or the code that reads it.")

    def _changed_splits(self, edited: list[str], tolerance: float) -> Iterator[str]:
        if self._is_cut_otherwise(edited) or self._is_scored_otherwise(edited):
            yield from self._trainer.eval_data
        for split in self._trainer.eval_data.keys() & self._now.keys():
            then, now = self._then.get(split), self._now[split]
            # A path may change while the content stays, which only the fingerprints of files can show.
            is_edited = any(f"{key}.".startswith(f"data.evaluate.{split}.") for key in edited)
            if is_edited and not (then and is_all_files(self._datasets[split])):
                yield split
            if then and (then["length"] != now["length"] or _difference(then, now, tolerance)[0]):
                yield split

    def _is_cut_otherwise(self, edited: list[str]) -> bool:
        """Whether `eval.max_batches` now ends each split at another sample."""
        settings, keys = self._settings.eval, {"eval.max_batches"}
        if settings.max_batches:
            keys.add("eval.batch_size")
        if settings.max_batches and not settings.batch_size:
            keys |= {"train.batch_size", "train.micro_batch_size"}
        return not keys.isdisjoint(edited)

    def _is_scored_otherwise(self, edited: list[str]) -> bool:
        own = keys_of_tasks(type(self._trainer))
        return any(_CHANGES_SCORES.match(key) and key.partition(".")[0] in own for key in edited)

    def _keys_that_shape(self, section: str, builder: str, edited: list[str]) -> list[str]:
        """Those of the dataset's entry, and those that the code which builds it names."""
        usage = usage_of(own_methods(type(self._trainer), builder, "__init__"), [type(self._trainer)])

        def shapes(key: str) -> bool:
            first, *rest = key.split(".")
            if f"{key}.".startswith(f"{section}."):
                return True
            if key.startswith("data.evaluate"):
                return False
            is_own = first not in Settings.model_fields or first == "data"
            return (is_own and usage.names(first)) or (bool(rest) and rest[-1] in usage.strings)

        return list(filter(shapes, edited))

    def _check_classes(self, checkpoint: Checkpoint) -> None:
        """A class that has another number than in training would be scored as some other class."""
        trained = checkpoint.get("classes") or []
        for name, dataset in self._built_datasets().items() if trained else ():
            now = class_names(dataset)
            if not now or now in (trained, self._then.get(name, {}).get("classes")):
                continue
            is_other_task = name != _TRAIN and (set(now).isdisjoint(trained) or now[: len(trained)] == trained)
            if not is_other_task:
                message = (
                    f"The checkpoint was trained on the classes {abridge(trained, 8)}, and "
                    f"{'the training set' if name == _TRAIN else f'the split {name!r}'} now has {abridge(now, 8)}. "
                    'Restore the labels, or give the dataset "classes" in the order of the checkpoint. If they were '
                    "only renamed and keep their numbers, give --accept_deviation."
                )
                self._deviations.require_acceptance("data", message, checkpoint.iteration)

    @cached_property
    def _vocabulary(self) -> str | None:
        return vocabulary_digest(self._trainer.configs)

    @property
    def digests(self) -> dict[str, str]:
        """Of the content of each built-in dataset's files, and of how the samples are dealt to the folds."""
        digests = {name: found["files"][0]["digest"] for name, found in self._now.items() if found.get("files")}
        return digests | ({"folds": self._cut["digest"]} if self._cut else {})

    @property
    def _cut(self) -> dict[str, Any] | None:
        return self._folds.record if self._folds else None

    def _check_folds(self, checkpoint: Checkpoint) -> None:
        """Another cut would evaluate the weights on samples that they were trained on."""
        then, now = checkpoint.get("folds"), self._cut
        if then == now or (now is None and self._settings.trainer_mode == "predict"):
            return
        before, after = (f"fold {cut['fold']} of {cut['count']}" if cut else "no fold" for cut in (then, now))
        change = (
            f"The checkpoint has held out {before}, and this launch would hold out {after}. Change train.folds back"
        )
        if before == after:
            change = (
                f"Other samples are now in {after} than the checkpoint has held out. Restore the training set with its "
                "order, groups and targets, and the version of scikit-learn"
            )
        message = f"{change}. To mix the two all the same, give --accept_deviation."
        self._deviations.require_acceptance("data", message, checkpoint.iteration)

    def state_dict(self) -> dict[str, Any]:
        optional = {"vocabulary": self._vocabulary, "folds": self._cut}
        return {"datasets": self._now} | {key: value for key, value in optional.items() if value}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self._then = checkpoint["datasets"]
        self._check_folds(checkpoint)
        if (trained := checkpoint.get("vocabulary")) and self._vocabulary not in (None, trained):
            self._deviations.require_acceptance(
                "data", f"{OTHER_VOCABULARY} Or give --accept_deviation.", checkpoint.iteration
            )
        if self._settings.trainer_mode != "predict":  # which names classes by the checkpoint's
            self._check_classes(checkpoint)


def _difference(then: Mapping[str, Any], now: Mapping[str, Any], tolerance: float) -> tuple[str | None, str]:
    """What differs, if anything does. And what was compared, as the subject of a sentence."""
    checked = []
    if then.get("files") and now["files"]:
        if files := changed_files(then["files"], now["files"]):
            return f"{abridge(files, 6)} changed", ""
        checked.append("the training set's files")
    if "tokens" in then and "tokens" in now and then["tokens"] != now["tokens"]:
        return "its text gives other tokens, as with another tokenizer", ""
    if "samples" in then and "samples" in now and then["processes"] == now["processes"]:
        indices, count = differing_samples(then["samples"], now["samples"], tolerance)
        if indices:
            return f"of {count} samples that were compared, those at index {abridge(indices, 4)} differ", ""
        if count:
            checked.append(f"{count} training samples")
    return None, (checked and f"{' and '.join(checked)} are") or ""
