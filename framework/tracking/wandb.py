"""Weights & Biases."""

import functools
import inspect
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.config.secrets import MASK
from framework.errors import UsageError, import_extra, suggest
from framework.tracking.tracker import TrackedRun, Tracker

_OURS = ("id", "resume", "resume_from", "fork_from", "config", "dir", "reinit")
# An offline file is a LevelDB log: blocks of chunks, each with a checksum, a length and a kind.
_BLOCK, _CHUNK_HEADER, _FILE_HEADER = 32768, struct.Struct("<IHB"), 7
_WHOLE, _LAST_PART = 1, 4


class WandbTracker(Tracker):
    def __init__(self, run_name: str | None = None, **options: Any) -> None:
        """`options` are those of `wandb.init`. Its `name` is `run_name` here, where "name" picks the tracker."""
        self._wandb = import_extra("wandb", "wandb", 'Tracking with "wandb"')
        known = {*inspect.signature(self._wandb.init).parameters, "run_name"} - {*_OURS, "name"}
        for option in options.keys() - known:
            hint = "Samerun sets it, to keep one run across resumes." if option in _OURS else suggest(option, known)
            raise UsageError(f'track: "wandb" takes no option {option!r}. {hint}')
        if isinstance(given := options.get("settings"), self._wandb.Settings):
            options["settings"] = {key: getattr(given, key) for key in given.model_fields_set}
        self._name, self._options = run_name, options

    def start(self, run: TrackedRun) -> int:
        """W&B cannot forget steps. So a resumed run, which repeats itself exactly, sends those that are new."""
        stored, settings = _last_stored_step(run), dict[str, Any](console="off")
        if "finish_timeout" in self._wandb.Settings.model_fields:  # or with no network the process would never exit
            settings["finish_timeout"] = 50
        if MASK in str(run.config):  # its metadata has the command line, and so any secret given with --set
            settings["x_disable_meta"] = True
        init = functools.partial(
            self._wandb.init,
            id=run.id,
            name=self._name or run.name,
            dir=run.folder,
            resume="allow",
            allow_val_change=True,
            config={**run.config, "params_hash": run.params_hash},
            **self._options | {"settings": settings | self._options.get("settings", {})},
        )
        # Ours becomes `wandb.run`, for the user's own `wandb.log`, unless they have begun a run, which stays theirs.
        # A hosted sweep is the exception: it assigns one run to the process, and reads the metric from that.
        theirs = self._wandb.run
        self._run = init(reinit="return_previous" if theirs is None or theirs.sweep_id else "create_new")
        if self._run.id != run.id and not self._run.sweep_id:  # one of theirs that is not `wandb.run`, or is only now
            self._run = init(reinit="create_new")
        return stored if self._run.offline else max(int(self._run.step) - 1, 0)

    def log(self, iteration: int, values: Mapping[str, float], images: Mapping[str, Path]) -> None:
        pictures = {name: self._wandb.Image(str(file)) for name, file in images.items()}
        self._run.log({**values, **pictures}, step=iteration, commit=True)

    def log_texts(self, iteration: int, texts: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        for name, rows in texts.items():
            data = [list(row.values()) for row in rows]
            table = self._wandb.Table(columns=list(rows[0]), data=data, allow_mixed_types=True)
            self._run.log({name: table}, step=iteration, commit=False)  # `log` follows

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._run.summary.update(summary)
        self._run.finish(exit_code=int(summary["status"] == "failed"))


def _last_stored_step(run: TrackedRun) -> int:
    """From the offline files themselves: W&B's process holds back the end of what it is given, and may be killed."""
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    for file in sorted(run.folder.glob(f"wandb/offline-run-*/run-{run.id}.wandb"), reverse=True):
        for data in reversed(list(_records(file.read_bytes()))):
            with suppress(DecodeError):
                for item in Record.FromString(data).history.item:
                    if "_step" in (item.key, *item.nested_key):
                        return int(json.loads(item.value_json))
    return 0


def _records(data: bytes) -> Iterator[bytes]:
    place, record = _FILE_HEADER, b""
    while place + _CHUNK_HEADER.size <= len(data):
        if (room := -place % _BLOCK) and room < _CHUNK_HEADER.size:
            place += room
            continue
        _, length, kind = _CHUNK_HEADER.unpack_from(data, place)
        place += _CHUNK_HEADER.size + length
        record += data[place - length : place]
        if kind in (_WHOLE, _LAST_PART) and place <= len(data):
            yield record
            record = b""
