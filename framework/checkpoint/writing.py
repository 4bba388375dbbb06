"""Saving in the background: copy the state, then write, sync, rename and prune while training goes on."""

import os
import shutil
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from framework.checkpoint.seal import seal
from framework.device import synchronize
from framework.errors import RunFailure
from framework.nested import map_tensors
from framework.run_folder.checkpoints import FILE_NAME
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import JOURNAL

_DRAFT = ".saving"  # always the same name, so that kills leave one draft at most


class Snapshot:
    """Copies state into buffers on the host that it reuses, because fresh memory costs more than the copy does."""

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}

    def take(self, state: Mapping[str, Any]) -> Any:
        """The result is valid until the next call."""
        copies: dict[tuple[Any, ...], torch.Tensor] = {}

        def copy(tensor: torch.Tensor, path: str) -> torch.Tensor:
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.to("cpu", copy=True)
            identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if identity not in copies:  # tied weights are stored once
                buffer = self._buffers.get(path)
                if buffer is None or (buffer.shape, buffer.dtype) != (tensor.shape, tensor.dtype):
                    buffer = self._buffers[path] = torch.empty_like(tensor, device="cpu", pin_memory=not tensor.is_cpu)
                copies[identity] = buffer.copy_(tensor, non_blocking=True)
            return copies[identity]

        copied = map_tensors(state, copy, "checkpoint")
        for device in {device for device, *_ in copies}:
            synchronize(device)  # waits for the copies off an accelerator
        return copied


class CheckpointWriter:
    """One save at a time."""

    def __init__(self, folder: RunFolder, keep: int | None, check: Callable[[Any], None]) -> None:
        """`check` sees each copy before it is written, and may raise a RunFailure."""
        self._folder, self._keep, self._check = folder, keep, check
        self._snapshot = Snapshot()
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    def start(self, state: Mapping[str, Any], name: str, protected: Collection[str]) -> None:
        """Returns as soon as `state` may change again. Pruning spares the folders named in `protected`."""
        self.wait()
        arguments = (self._snapshot.take(state), name, protected)
        self._thread = threading.Thread(target=self._write, args=arguments, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the save under way, and raise if it failed. Returns whether one has ended since the last call."""
        if self._thread is None:
            return False
        self._thread.join(timeout)
        if self._thread.is_alive():
            return False
        self._thread = None
        if self._failure is not None:
            raise self._failure
        return True

    def _write(self, state: Any, name: str, protected: Collection[str]) -> None:
        def write(draft: BinaryIO) -> None:
            torch.save(state, draft)
            seal(draft)

        try:
            self._check(state)
            if self._folder.metrics.exists():
                _sync(self._folder.metrics)  # a resume counts on the rows up to here
            publish(self._folder, name, write)
            self._prune(protected)
        except RunFailure as failure:
            self._failure = failure
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch.save wraps it
            file = self._folder.given_path / name / FILE_NAME
            self._failure = RunFailure(
                f"Could not save {file}: {cause}. Earlier checkpoints are whole. Make room or mend the disk "
                "(checkpoint.keep limits how many stay), then go on with --trainer_mode train_resume."
            )

    def _prune(self, protected: Collection[str]) -> None:
        for file in self._folder.checkpoints()[: -self._keep] if self._keep else ():
            if file.parent.name not in protected:
                file.unlink()
                file.with_name(JOURNAL).unlink(missing_ok=True)
                with suppress(OSError):  # whatever else the user put in the folder stays
                    file.parent.rmdir()


def copy_checkpoint(source: Path, folder: RunFolder, name: str) -> None:
    with source.open("rb") as original:
        publish(folder, name, lambda draft: shutil.copyfileobj(original, draft))
    with suppress(FileNotFoundError):
        shutil.copyfile(source.with_name(JOURNAL), folder.path / name / JOURNAL)


def publish(folder: RunFolder, name: str, write: Callable[[BinaryIO], None]) -> None:
    """Make a checkpoint appear whole or not at all, whenever the process is killed or the power fails."""
    (folder.path / _DRAFT).mkdir(exist_ok=True)
    try:
        with (folder.path / _DRAFT / FILE_NAME).open("w+b") as opened:
            write(opened)
            opened.flush()
            os.fsync(opened.fileno())
        run = folder.path  # asked again, because it may have been renamed during a long write
        if (run / name).exists():
            (run / _DRAFT / FILE_NAME).replace(run / name / FILE_NAME)
        else:
            (run / _DRAFT).rename(run / name)
        _sync(run / name)
        _sync(run)
    finally:
        shutil.rmtree(folder.path / _DRAFT, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
