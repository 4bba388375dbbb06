"""`--trainer_mode predict`: `predict_step` for each sample once, with the rows in the dataset's order."""

import functools
import hashlib
import json
import logging
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from framework.checks.before_training import check_splits
from framework.config.identity import canonical, deciding_keys
from framework.config.settings import TrainSettings
from framework.data.building import data_root
from framework.data.datasets.documents import wait_for_tokenizing
from framework.data.evaluation import ALL, PredictionPass
from framework.data.fingerprints import fingerprint_sample
from framework.data.loading import Batch, check_dataset
from framework.distributed.context import ProcessContext
from framework.distributed.watchdog import Watchdog
from framework.engine.evaluation import name_of_weights
from framework.engine.run import Run
from framework.errors import UsageError
from framework.metrics.prediction_files import PredictionWriter
from framework.metrics.prediction_rows import EncodedBatch, encode_batch
from framework.metrics.texts import write_texts_of_split
from framework.nested import fingerprint
from framework.run_folder.json_files import Row
from framework.session.folder import FolderSession
from framework.shards import whole
from framework.state.current import Split

logger = logging.getLogger(__name__)

_LOG_EVERY = 30  # seconds


def predict(run: Run) -> dict[str, Path]:
    """Returns the file of each split."""
    run.seeder.seed_for("build", "predict_data")
    with data_root(run.settings.data.root):
        check_splits(datasets := run.trainer.build_predict_data(), "build_predict_data")
    wait_for_tokenizing(datasets.values(), run.context)
    if not datasets:
        raise UsageError("There is nothing to predict. Add data.predict to the config, or a split to data.evaluate.")
    with run.working(), FolderSession.hold(run.settings.out_dir, run.context) as session:
        run.state.weights.first.announce()
        run.state.attributes.seed_generators_of(datasets)
        watchdog = Watchdog(run.settings.distributed.timeout)
        with run.inference.models_ready(run.evaluator.batch_size):
            prediction = _Prediction(run, session, datasets, watchdog)
            with session.watched_by(watchdog, None), session.reporting():
                return prediction.of_every_split()


class _Prediction:
    """The passes over the splits of one prediction, each from where an earlier launch has left it."""

    def __init__(self, run: Run, session: FolderSession, datasets: Mapping[str, Any], watchdog: Watchdog) -> None:
        self._run, self._datasets, self._watchdog = run, datasets, watchdog
        self._folder, self._name, identity = (
            session.folder,
            name_of_weights(run.state, session.store),
            _identity(run, datasets),
        )
        if run.context.is_main:
            self._writer = PredictionWriter(session.folder, self._name, identity, datasets, self._probe)
        session.begin_prediction(run.state.provenance.config, self._name)
        self._logged = time.monotonic()

    def of_every_split(self) -> dict[str, Path]:
        files = {split: self._of_split(split) for split in self._datasets}
        self._run.context.on_main(lambda: self._writer.finish())
        return files

    def _of_split(self, split: str) -> Path:
        run, context = self._run, self._run.context
        done = context.on_main(lambda: self._writer.progress(split))
        if done["rows"] and not done["whole"]:
            logger.info("Going on with %s after %s rows.", split, f"{done['rows']:,}")
        encoded: list[EncodedBatch] = []

        def write() -> None:
            write_texts_of_split(run.state, context)
            by_share = dict(context.gather_object((context.dp_rank, encoded)))  # waits for every rank's batch
            if context.is_main:
                self._writer.add(split, [batch for of_share in by_share.values() for batch in of_share])
                self._log_now_and_then(split)
            encoded.clear()

        if not done["whole"]:
            one_pass = self._pass(split, context, run.settings.data.num_workers)
            one_pass.check_readers()
            with self._inside(split):
                mine = one_pass.batches(run.trainer.collate, *self._sizes, ALL[done["batches"] :])
                with closing(run.inference.deal(split, mine, self._beat, write)) as batches:
                    for batch in batches:
                        encoded.append(run.parallelism.call(functools.partial(self._encode, split, batch)))
        if not (rows := context.on_main(lambda: self._writer.progress(split)["rows"])):
            raise UsageError(f"The prediction set {split!r} is empty: it gave no samples. Check its path and filters.")
        file = context.on_main(lambda: self._writer.end_split(split))
        logger.info("Wrote %s rows to %s", f"{rows:,}", file)
        return file

    def _encode(self, split: str, batch: Batch) -> EncodedBatch:
        values, _ = self._run.inference.call(self._run.trainer.predict_step, split, batch)
        first = batch.number * (self._run.evaluator.batch_size or 0) if batch.indices is None else int(batch.indices[0])
        dataset, folds, places = self._datasets[split], self._run.folds, range(first, first + batch.size)
        is_fold = (
            folds is not None and dataset is folds.held_out
        )  # whose rows are known by their place in the whole set
        return encode_batch(values, split, [dataset.indices[place] for place in places] if is_fold else places)

    def _probe(self, split: str, batches: int) -> list[Any]:
        """Fingerprints of the first batch and of the last so far. A stream is not read that far again."""
        dataset, found = self._datasets[split], []
        alone = self._pass(split, ProcessContext(self._run.context.device), 0)
        numbers = {0, batches - 1} if not isinstance(dataset, IterableDataset) else {0}
        with self._inside(split):
            for number in sorted(numbers):
                read = alone.batches(self._run.trainer.collate, *self._sizes, range(number, number + 1))
                found += [fingerprint_sample(batch.data) for batch in read]
        return found

    @property
    def _sizes(self) -> tuple[int | None, TrainSettings]:
        return self._run.evaluator.batch_size, self._run.settings.train

    def _pass(self, split: str, context: ProcessContext, workers: int) -> PredictionPass:
        return PredictionPass(split, self._datasets[split], context, self._run.settings.seed, workers)

    def _inside(self, split: str) -> AbstractContextManager[Any]:
        def folder() -> Path:
            return self._folder.predict / self._name / split

        return self._run.state.current.in_split(Split(split, folder, self._sizes[0], predicted=self._datasets[split]))

    def _beat(self, split: str) -> None:
        self._watchdog.beat(f"predicting {split}", self._run.state.progress.iteration)

    def _log_now_and_then(self, split: str) -> None:
        if time.monotonic() - self._logged > _LOG_EVERY:
            self._logged, length = time.monotonic(), check_dataset(self._datasets[split], split)
            logger.info(
                "%s: %s%s rows", split, f"{self._writer.progress(split)['rows']:,}", f" of {length:,}" if length else ""
            )


def _identity(run: Run, datasets: Mapping[str, Any]) -> Row:
    """Rows go on from those of an earlier launch only if all this is the same. A collective."""
    config = run.state.provenance.config
    keys = deciding_keys(config) | {"predict": (config.get("data") or {}).get("predict"), "seed": run.settings.seed}
    weights = [fingerprint(whole(value)) for value in run.trainer.model.state_dict().values()]
    parts = {"weights": weights, "config": canonical(keys)}
    digests = {name: hashlib.sha256(json.dumps(part).encode()).hexdigest()[:16] for name, part in parts.items()}
    lengths = [[split, check_dataset(dataset, split)] for split, dataset in datasets.items()]
    return digests | {"data": lengths, "code": run.state.provenance.code.identity()["files"]}
