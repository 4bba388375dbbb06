"""The files of one checkpoint's predictions, written so that a launch can go on wherever the last one was killed."""

import logging
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

from framework.data.fingerprints import Fingerprint, are_alike
from framework.errors import UsageError
from framework.metrics.prediction_rows import EncodedBatch
from framework.run_folder.folder import PREDICTION_RECORD, RunFolder
from framework.run_folder.json_files import Row, read_json, strict, write_json
from framework.source.imported import edited

logger = logging.getLogger(__name__)

FORMAT = 1
_ROUNDING = 1e-6  # by which another machine's samples may differ
_NOT_BEGUN = {"batches": 0, "rows": 0, "bytes": 0, "crc": 0, "whole": False, "probe": None}
# From a split's name and a number of batches, something by which to know its data again.
Probe = Callable[[str, int], list[Fingerprint]]


class PredictionWriter:
    """Rank 0's. A split's rows are in `<split>.jsonl.partial` until they are whole, and the record says how far."""

    def __init__(self, folder: RunFolder, name: str, identity: Row, splits: Iterable[str], probe: Probe) -> None:
        """`identity` has all that decides the predictions, the data aside."""
        self._folder, self._name, self._probe = folder, name, probe
        self._record = read_json(self.path / PREDICTION_RECORD)
        if self._record.get("format", FORMAT) > FORMAT:
            raise UsageError(f"{self.path} is from a newer Samerun. Upgrade, or give another --out_dir.")
        if self._record and not self._record["finished"]:
            if (change := self._what_has_changed(strict(identity))) is None:
                return
            logger.info("The unfinished prediction begins again, because its %s changed.", change)
        if self._record:
            folder.set_predictions_aside(folder.predict, name)
            logger.info("Moved the earlier predictions to %s", folder.predict / "earlier" / name)
        progress = {split: dict(_NOT_BEGUN) for split in splits}
        self._record = {"format": FORMAT, "finished": False, "of": identity, "splits": progress}
        self.path.mkdir(parents=True, exist_ok=True)
        self._save_record()

    @property
    def path(self) -> Path:
        return self._folder.predict / self._name

    def progress(self, split: str) -> Row:
        return self._record["splits"][split]  # type: ignore[no-any-return]

    def _what_has_changed(self, identity: Row) -> str | None:
        before = self._record["of"]
        for key in (key for key in identity if key != "code" and identity[key] != before[key]):
            return key
        if edited(before["code"], identity["code"]):
            return "code"
        for split, done in self._record["splits"].items():
            if done["probe"] and not self._has_same_data(split, *done["probe"]):
                return "data"
            if not self._has_rows(split):
                return "rows on disk"
        return None

    def _has_same_data(self, split: str, batches: int, before: list[Fingerprint]) -> bool:
        now = strict(self._probe(split, batches))
        return len(now) == len(before) and all(
            are_alike(*pair, _ROUNDING, arrays_only=False) for pair in zip(now, before, strict=True)
        )

    def _has_rows(self, split: str) -> bool:
        """Nothing is synced, so a power cut may have lost some."""
        done, crc = self.progress(split), 0
        if done["whole"] and self._whole(split).exists():
            return True
        self._partial(split).touch()
        with self._partial(split).open("r+b") as file:
            file.truncate(done["bytes"])
            while chunk := file.read(2**20):
                crc = zlib.crc32(chunk, crc)
        return bool(crc == done["crc"])

    def add(self, split: str, batches: list[EncodedBatch]) -> None:
        done = self.progress(split)
        for name, content in (pair for batch in batches for pair in batch.files.items()):
            (self.path / split).mkdir(exist_ok=True)
            (self.path / name).write_bytes(content)
        lines = b"".join(batch.lines for batch in batches)
        with self._partial(split).open("ab") as file:
            file.write(lines)
        done["batches"] += len(batches)
        done["rows"] += sum(batch.size for batch in batches)
        done["bytes"], done["crc"] = done["bytes"] + len(lines), zlib.crc32(lines, done["crc"])
        if done["probe"] is None or done["batches"] >= 2 * done["probe"][0]:  # seldom, for it reads samples again
            done["probe"] = [done["batches"], self._probe(split, done["batches"])]
        self._save_record()

    def end_split(self, split: str) -> Path:
        self.progress(split)["whole"] = True
        self._save_record()
        if self._partial(split).exists():
            self._partial(split).replace(self._whole(split))
        return self._whole(split)

    def finish(self) -> None:
        self._record["finished"] = True
        self._save_record()

    def _whole(self, split: str) -> Path:
        return self.path / f"{split}.jsonl"

    def _partial(self, split: str) -> Path:
        return self.path / f"{split}.jsonl.partial"

    def _save_record(self) -> None:
        write_json(self.path / PREDICTION_RECORD, self._record, durable=False)
