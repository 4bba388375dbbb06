"""One launch's hold on a run folder: the lock, the log, and what to do with earlier files."""

import logging
import os
import signal
import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from framework.checkpoint.store import CheckpointStore
from framework.config.identity import params_hash
from framework.config.overrides import show_override
from framework.config.plain import to_yaml
from framework.distributed import failures
from framework.distributed.context import ProcessContext
from framework.distributed.job import describe_job, is_restart
from framework.distributed.launchers import current_launcher
from framework.distributed.shared_folder import FolderOwners, find_folder_owners
from framework.distributed.signals import StopRequest
from framework.distributed.watchdog import Watchdog
from framework.errors import Diverged, FolderLost, Interrupted, UsageError
from framework.logs.capture import capture_logs
from framework.logs.handlers import FILE_ONLY, LogFile
from framework.mirror.mirror import MirrorTarget
from framework.mirror.mirroring import Mirroring
from framework.mirror.resume_policy import ResumePolicy
from framework.run_folder.checkpoints import CheckpointRef, list_checkpoints, samples_in
from framework.run_folder.earlier_run import EarlierRun
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import read_json, replace_text, write_json
from framework.session.command import LaunchCommand
from framework.source.record import Code
from framework.tracking.banner import describe_hardware, log_setting

logger = logging.getLogger(__name__)


class FolderSession:
    """Nothing that an earlier run wrote is touched before `room_made` or a `begin_` method. All ranks call each."""

    _current: ClassVar["FolderSession | None"] = None

    def __init__(
        self, folder: RunFolder, owners: FolderOwners, log_file: LogFile, launch: Mapping[str, Any] | None
    ) -> None:
        self.folder, self.owners, self.context, self.launched = folder, owners, owners.context, launch is not None
        self.store = CheckpointStore(folder)
        self.mirroring: Mirroring | None = None
        self.fetched: tuple[Path, str] | None = None  # a folder with a copy of a mirror, and that mirror's URL
        self._log_file, self._launch = log_file, launch or {}
        self._training = self._owns_log = False
        self._job = describe_job(
            self.context.all_gather_object(current_launcher().restart_id())
        )  # waits for every rank
        self._earlier = self.context.on_main(folder.read_record)
        self.restarted = self.is_job_restart  # or it is a branch that has come back from its mirror
        self.goes_on_unasked = False  # with no --trainer_mode, because the run is this launch's own
        self.obstacle: str | None = None  # or else why not, if the folder has a run
        self.command: LaunchCommand | None = None
        self._resumes = self._is_same_run = False

    @classmethod
    @contextmanager
    def hold(
        cls,
        out_dir: Path | None,
        context: ProcessContext,
        launch: Mapping[str, Any] | None = None,
        mirror: MirrorTarget | None = None,
        reads_url: bool = False,
    ) -> Iterator["FolderSession"]:
        """The launcher opens the session, with what to record of its `launch`, and a trainer joins it.

        In a plain script the trainer opens its own. Hosts need share no folder if the run has a `mirror`, or only
        `reads_url`.
        """
        if out_dir is None:
            raise UsageError('The run has no folder for its files. Add "out_dir" to the config.')
        folder = RunFolder(out_dir)
        if cls._current is not None and cls._current.folder.given_path == folder.path:
            yield cls._current
            return
        with ExitStack() as stack:
            log_file = stack.enter_context(capture_logs(context.rank, context.world_size))
            context.on_main(lambda: stack.enter_context(folder.locked()))
            mirror = context.on_main(lambda: mirror)  # rank 0 alone may remember a --set for it
            owners = find_folder_owners(folder, context, may_be_several=mirror is not None or reads_url)
            if owners.has_this_rank and not context.is_main:
                stack.enter_context(folder.locked())
            context.barrier()  # waits until every folder is there
            stack.enter_context(folder.followed())
            stack.callback(setattr, cls, "_current", cls._current)
            if launch is None:
                stack.callback(failures.forget)
            cls._current = session = cls(folder, owners, log_file, launch)
            with session.reporting():
                if mirror is not None:
                    session.mirroring = Mirroring(mirror, folder, context, owners)
                    stack.callback(session.mirroring.release)
                yield session

    @property
    def is_job_restart(self) -> bool:
        """Whether torchrun or Slurm has started again the job that last trained this run."""
        return is_restart(self._job, self._earlier.get("job", {}))

    def restore(self, mode: str, config: Mapping[str, Any]) -> None:
        """Find out whether this launch goes on with an earlier run. Claim the mirror, and bring the folder up to it."""
        names_origin = self._launch.get("resume_from") is not None
        is_open = mode == "train_attmpt" and not (names_origin or self.restarted)
        if is_open and self._earlier:
            self.obstacle = self.context.on_main(lambda: EarlierRun.in_folder(self.folder).obstacle(config))
            self.goes_on_unasked = self.obstacle is None
        if self.mirroring is None:
            return
        policy = ResumePolicy(
            mode, config, self._launch, self._job, self.restarted, bool(self._earlier), self.goes_on_unasked
        )
        if self.mirroring.claim(policy):
            self._earlier = self.context.on_main(self.folder.read_record)
            self.restarted = self.restarted or self.is_job_restart or names_origin or mode == "train"
            self.goes_on_unasked, self.obstacle = is_open and not self.restarted, None

    def command_to_go_on(self, *flags: str) -> str | None:
        """To paste into a shell, with these flags added. None in a script."""
        if (command := self.command) is None:
            return None
        start = ["--trainer_mode", "train_resume"]
        if not (self._training or (self.restarted and self.store.list())):
            # The folder is as it was, so the launch must begin in the same way again.
            if not self._resumes and self._launch.get("resume_from") is None:
                start = ["--trainer_mode", command.mode]
            start += command.source
        return command.text(self.folder.path, *start, *command.changes, *flags)

    def how_to_go_back_to(self, attempt: Path) -> str:
        """One of `attempts/`, which has a checkpoint."""
        if (command := self.command) is None:
            if self.launched:
                return f"give --resume_from {attempt}"
            return f"call trainer.load_ckpt({str(list_checkpoints(attempt)[-1])!r}) before train()"
        its_config = Path(os.path.normpath(self.folder.path / read_json(attempt / "run.json").get("config_file", "")))
        if its_config.is_file():  # several configs may have used this folder
            command = replace(command, config_file=its_config)
        return f"run: {command.text(self.folder.path, '--resume_from', str(attempt))}"

    def checkpoints(self) -> list[CheckpointRef]:
        """The run's, oldest first. Some may be in the mirror alone, until `provide` has fetched them."""

        def names() -> list[str]:
            mirrored = self.mirroring.checkpoint_names() if self.mirroring else ()
            return sorted(dict.fromkeys([*(found.name for found in self.store.list()), *mirrored]), key=samples_in)

        return list(map(self.store.ref, self.context.on_main(names)))

    def provide(self, checkpoint: CheckpointRef) -> None:
        """Have one of those in every host's folder."""
        if self.mirroring is not None:
            self.mirroring.fetch(checkpoint.name)
            self.owners.broadcast(self.folder.path, checkpoint.name)

    def as_given(self, checkpoint: CheckpointRef) -> str:
        """Its path, or the URL that it was fetched from."""
        if self.fetched is not None and checkpoint.run == self.fetched[0]:
            return f"{self.fetched[1]}/{checkpoint.name}"
        return str(checkpoint)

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
        if not self.launched and self.context.world_size == 1:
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

    def note_start(self, continues: bool) -> None:
        """Whether this launch goes on with the run that the folder has."""
        self._resumes = continues
        self._owns_log = continues or not self.folder.train_log.exists()

    @contextmanager
    def room_made(self, origin: CheckpointRef | None, samples: int, needed: int) -> Iterator[Path | None]:
        """Move aside whatever doesn't lead up to `origin`, the checkpoint to go on from. Gives where it went.

        The disk must have `needed` bytes free. If the launch fails in here all the same, the files come back.
        """
        self.context.on_main(lambda: self.folder.check_room(needed))
        attempt = self._make_room(origin, samples)
        try:
            yield attempt
        except Exception:
            if attempt is not None and self.context.is_main:
                self._training = False
                self.folder.unarchive(attempt)
            raise

    def _make_room(self, origin: CheckpointRef | None, samples: int) -> Path | None:
        if self.store.holds(origin):
            attempt = self._on_owners(lambda: self.folder.archive_after(samples))
            went_back = attempt is not None and self._launch.get("resume_from") is not None and not self.restarted
            self._is_same_run = not went_back
        else:
            self._is_same_run = self._resumes and origin is None  # it had died before its first checkpoint
            self._earlier["launches"] = []
            attempt = self._on_owners(lambda: self.folder.archive(with_trackers=not self._is_same_run))
        if attempt is not None:
            logger.info("Moved %s to %s", "later checkpoints" if self.store.holds(origin) else "earlier files", attempt)
            if self.context.is_main and list_checkpoints(attempt):
                logger.info("To go on with that attempt, %s", self.how_to_go_back_to(attempt))
        return attempt

    def _on_owners(self, move: Callable[[], Path | None]) -> Path | None:
        attempt = move() if self.owners.has_this_rank else None
        return self.context.all_gather_object(attempt)[0]  # waits for every owner

    def begin_training(
        self, config: Mapping[str, Any], iteration: int, code: Callable[[], Code], cut_for: int | None = None
    ) -> None:
        """`cut_for` is the number of processes that the steps are cut for, if that is another."""

        def write() -> None:
            code().write(self.folder, iteration)
            launches = [launch for launch in self._earlier.get("launches", []) if launch["iter"] < iteration]
            for earlier in filter(lambda launch: launch.get("overrides"), launches):  # 0.2.0 knew fewer secrets
                earlier["overrides"] = list(map(show_override, earlier["overrides"]))
            launch = {"iter": iteration, "processes": self.context.world_size, "overrides": self.overrides}
            if cut_for not in (None, self.context.world_size):
                launch["cut_for"] = cut_for
            launches.append(launch | {"hardware": describe_hardware(self.context.device)})
            run_id = (self._is_same_run and self._earlier.get("id")) or uuid.uuid4().hex[:12]
            process = {"host": socket.gethostname(), "pid": os.getpid(), "job": self._job}
            link = {"mirror": self.mirroring.link} if self.mirroring else {}
            self.folder.write_record({"id": run_id, **self._launch, **process, "launches": launches, **link})
            replace_text(self.folder.train_config, to_yaml(config))
            write_json(self.folder.summary, {"status": "running", "params_hash": params_hash(config)})

        self.context.on_main(write)
        self._training = True
        self._log_file.open(self.folder.train_log)
        log_setting(config, self.context)

    def begin_evaluation(self, config: Mapping[str, Any]) -> None:
        if self._log_file.descriptor is None:  # not for a second checkpoint, or a call from within training
            self.context.on_main(lambda: replace_text(self.folder.eval_config, to_yaml(config)))
            self._log_file.open(self.folder.eval_log)
            log_setting(config, self.context)

    def begin_prediction(self, config: Mapping[str, Any], name: str) -> None:
        """`name` is that of its folder, which rank 0 has made."""
        self.context.barrier()  # waits until that is there
        if self._log_file.descriptor is None:
            self.context.on_main(lambda: replace_text(self.folder.predict / name / "config.yaml", to_yaml(config)))
            (self.folder.predict / name).mkdir(parents=True, exist_ok=True)  # on a host that does not share it
            self._log_file.open(self.folder.predict / name / "log.txt")
            log_setting(config, self.context)
