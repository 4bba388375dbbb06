"""One launch's hold on a run folder: the lock, the log, where to resume, and what to do with earlier files."""

import logging
import os
import shutil
import signal
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, ClassVar

from framework.checkpoint.writing import copy_checkpoint
from framework.config.identity import params_hash
from framework.config.overrides import show_override
from framework.config.plain import to_yaml
from framework.distributed import failures
from framework.distributed.collectives import gather_objects, on_rank_zero
from framework.distributed.context import world
from framework.distributed.job import describe_job, is_restart, torchrun_identity
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.engine.protocol import Loadable
from framework.errors import DamagedCheckpoint, Diverged, FolderLost, Interrupted, UsageError, abridge
from framework.logs.capture import capture_logs
from framework.logs.handlers import FILE_ONLY, LogFile
from framework.run_folder.checkpoints import FILE_NAME, run_of
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import replace_text, write_json
from framework.source.record import Code
from framework.tracking.banner import log_setting

logger = logging.getLogger(__name__)

WHOLE_STATE = {"load_model": True, "load_schedule": True, "load_random": True, "load_optimize": True}


class Session:
    """Nothing that an earlier run wrote is touched before `room_made` or a `begin_` method. All ranks call each."""

    _current: ClassVar["Session | None"] = None

    def __init__(self, folder: RunFolder, log_file: LogFile, launch: Mapping[str, Any] | None) -> None:
        self.folder, self.launched = folder, launch is not None
        self._log_file, self._launch = log_file, launch or {}
        self._training = self._owns_log = False
        self._job = describe_job(gather_objects(torchrun_identity()))  # waits for every rank
        self._earlier = on_rank_zero(folder.read_record)
        self.restarted = is_restart(self._job, self._earlier.get("job", {}))
        self._resumes = self._is_same_run = False

    @classmethod
    @contextmanager
    def hold(cls, out_dir: Path, launch: Mapping[str, Any] | None = None) -> Iterator["Session"]:
        """The launcher opens the session, with what to record of its `launch`, and a trainer joins it.

        In a plain script the trainer opens its own.
        """
        folder = RunFolder(out_dir)
        if cls._current is not None and cls._current.folder.given_path == folder.path:
            yield cls._current
            return
        with ExitStack() as stack:
            log_file = stack.enter_context(capture_logs(world().rank, world().size))
            on_rank_zero(lambda: stack.enter_context(folder.locked()))
            check_shared(folder)
            stack.enter_context(folder.followed())
            stack.callback(setattr, cls, "_current", cls._current)
            if launch is None:
                stack.callback(failures.forget)
            cls._current = session = cls(folder, log_file, launch)
            with session.reporting():
                yield session

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Put a failure's first cause in the log and the summary."""
        try:
            yield
        except Interrupted:
            raise
        except BaseException as error:
            failed = isinstance(error, Exception) or (isinstance(error, SystemExit) and bool(error.code))
            if self._training:
                self.folder.end_if_running("failed" if failed else "stopped", diverged=isinstance(error, Diverged))
            if failed and not isinstance(error, UsageError):
                self._open_log_early()
            if failed:  # in a script, Python prints it
                failures.report(
                    error, lambda account: logger.error(account, extra=None if self.launched else FILE_ONLY)
                )
            raise

    @classmethod
    def note_stopped(cls) -> None:
        if cls._current is not None and cls._current._training:
            cls._current.folder.end_if_running("stopped")

    @property
    def overrides(self) -> list[str] | None:
        return list(map(show_override, self._launch["overrides"])) if self.launched else None

    def watched_by(self, watchdog: Watchdog, stop: StopRequest | None) -> AbstractContextManager[None]:
        if not self.launched and world().size == 1:
            if stop is None:
                return nullcontext()
            # Ending the process would take the user's notebook with it, so only if a signal has asked for that.
            watchdog.is_armed = lambda: stop.signal not in (None, signal.SIGINT)
        return watchdog.watching(lambda: self._log_file.descriptor, self._note_stall)

    def _note_stall(self) -> None:
        self._open_log_early()
        if self._training:
            self.folder.end_if_running("failed")

    def _open_log_early(self) -> None:
        """A failure before training begins belongs in train.txt too, unless that is still an earlier attempt's."""
        if self._owns_log and self._log_file.descriptor is None:
            with suppress(OSError, FolderLost):  # which must not hide the failure
                self._log_file.open(self.folder.train_log)

    def resumes(self, mode: str) -> bool:
        if self.restarted and mode != "train_resume":
            logger.info("This job has been restarted, so it resumes its run.")
        self._resumes = self.restarted or mode == "train_resume"
        self._owns_log = self._resumes or not self.folder.train_log.exists()
        return self._resumes

    def checkpoints(self) -> list[Path]:
        """Those to resume from, newest first."""
        files = on_rank_zero(self.folder.checkpoints)[::-1]
        if not files:
            logger.info("%s has no checkpoint yet, so the run starts afresh.", self.folder.path)
            earlier = [file.parents[1] for file in self.folder.path.glob(f"attempts/*/epc*/{FILE_NAME}")]
            if earlier and world().rank == 0:
                latest = max(earlier, key=lambda attempt: (len(attempt.name), attempt.name))
                logger.warning("An earlier attempt has checkpoints. To go on with that, give --resume_from %s", latest)
        return files

    def load_newest(self, trainer: Loadable) -> None:
        """Load the newest checkpoint that is whole, if the run has any."""
        files, damaged = self.checkpoints(), list[str]()
        for file in files:
            damage = None
            try:
                trainer.load_ckpt(str(file), **WHOLE_STATE)
            except DamagedCheckpoint as error:
                damage = str(error).partition(". Use ")[0]
            damages = [found for found in gather_objects(damage) if found]  # waits for every rank's attempt
            if not damages:
                for account in damaged if world().rank == 0 else ():
                    logger.warning("%s. Going on from an earlier checkpoint.", account)
                return
            damaged.append(damages[0])
        if damaged:
            raise UsageError(
                f"None of the run's checkpoints loads. {abridge(damaged, 3)}. Restore one from a copy, or start afresh "
                "with --trainer_mode train, which keeps these files under attempts/."
            )

    @contextmanager
    def room_made(self, origin: Path | None, samples: int, needed: int) -> Iterator[Path | None]:
        """Move aside whatever doesn't lead up to `origin`, the checkpoint to go on from. Gives where it went.

        The disk must have `needed` bytes free. If the launch fails in here all the same, the files come back.
        """
        on_rank_zero(lambda: self.folder.check_room(needed))
        attempt = self._make_room(origin, samples)
        try:
            yield attempt
        except Exception:
            if attempt is not None and world().rank == 0:
                self._training = False
                self.folder.unarchive(attempt)
            raise

    def _make_room(self, origin: Path | None, samples: int) -> Path | None:
        if self.holds(origin):
            attempt = on_rank_zero(lambda: self.folder.archive_after(samples))
            went_back = attempt is not None and self._launch.get("resume_from") is not None and not self.restarted
            self._is_same_run = not went_back
        else:
            self._is_same_run = self._resumes and origin is None  # it had died before its first checkpoint
            self._earlier["launches"] = []
            attempt = on_rank_zero(lambda: self.folder.archive(with_trackers=not self._is_same_run))
        if attempt is not None:
            logger.info("Moved %s to %s", "later checkpoints" if self.holds(origin) else "earlier files", attempt)
        return attempt

    def holds(self, checkpoint: Path | None) -> bool:
        run = checkpoint and run_of(checkpoint)
        return bool(run and run.resolve() == self.folder.path.resolve())

    def adopt(self, origin: Path, name: str, best_name: str | None) -> None:
        """Copy in a checkpoint from elsewhere, with its history and its best, so that the folder stands alone."""
        if world().rank != 0:
            return
        if source := run_of(origin):
            if RunFolder(source).metrics.exists():
                shutil.copyfile(RunFolder(source).metrics, self.folder.metrics)
            if best_name and best_name != name and (source / best_name / FILE_NAME).exists():
                copy_checkpoint(source / best_name / FILE_NAME, self.folder, best_name)
        copy_checkpoint(origin, self.folder, name)

    def begin_training(self, config: Mapping[str, Any], iteration: int, code: Callable[[], Code]) -> None:
        def write() -> None:
            code().write(self.folder, iteration)
            launches = [launch for launch in self._earlier.get("launches", []) if launch["iter"] < iteration]
            launches.append({"iter": iteration, "processes": world().size})
            run_id = (self._is_same_run and self._earlier.get("id")) or uuid.uuid4().hex[:12]
            process = {"host": socket.gethostname(), "pid": os.getpid(), "job": self._job}
            self.folder.write_record({"id": run_id, **self._launch, **process, "launches": launches})
            replace_text(self.folder.train_config, to_yaml(config))
            write_json(self.folder.summary, {"status": "running", "params_hash": params_hash(config)})

        on_rank_zero(write)
        self._training = True
        self._log_file.open(self.folder.train_log)
        log_setting(config)

    def begin_evaluation(self, config: Mapping[str, Any]) -> None:
        if self._log_file.descriptor is None:  # not for a second checkpoint, or a call from within training
            on_rank_zero(lambda: replace_text(self.folder.eval_config, to_yaml(config)))
            self._log_file.open(self.folder.eval_log)
            log_setting(config)


def check_shared(folder: RunFolder) -> None:
    """Rank 0 may come back on any host. One that cannot see the folder would then start afresh without a word."""
    if world().size == 1:
        return

    def leave_mark() -> Path:
        mark = folder.path / f".probe-{uuid.uuid4().hex}"
        mark.touch()
        return mark

    mark = folder.path / on_rank_zero(leave_mark).name
    answers = gather_objects((_appears(mark), f"rank {world().rank} on {socket.gethostname()}"))  # waits for every look
    if world().rank == 0:
        mark.unlink()
    if blind := [who for sees, who in answers if not sees]:
        raise UsageError(
            f"The run folder {folder.path} is not shared: {abridge(blind, 4)} cannot see what rank 0 writes there. "
            "Put it on a file system that every host mounts, with --out_dir."
        )


def _appears(file: Path) -> bool:
    """An NFS client remembers for a while that a name was missing. Listing the folders above makes it look again."""

    def found() -> bool:
        return file.exists() or bool(list(file.parents[1].glob("*")) and list(file.parent.glob(file.name)))

    failures.wait_until(found, 10)
    return found()
