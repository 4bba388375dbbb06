"""One launch's hold on a run folder: the lock, and what to do with earlier files."""

import logging
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, ClassVar

from framework.checkpoint.store import CheckpointStore
from framework.config.identity import params_hash
from framework.config.plain import to_yaml
from framework.distributed import failures
from framework.distributed.context import ProcessContext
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
from framework.run_folder.json_files import replace_text, write_json
from framework.run_folder.retrace import RetraceFolder
from framework.session.command import LaunchCommand, how_to_go_back_to
from framework.session.log import LaunchLog
from framework.session.record import RunRecord
from framework.source.record import Code, LaterImports, code_versions, inherit_code

logger = logging.getLogger(__name__)


class FolderSession:
    """A launch's hold on its run folder, from taking the lock to its end.

    Nothing that an earlier run wrote is touched before `room_made` or a `begin_` method. All ranks call each.
    """

    _current: ClassVar["FolderSession | None"] = None

    def __init__(
        self, folder: RunFolder, owners: FolderOwners, log_file: LogFile, launch: Mapping[str, Any] | None
    ) -> None:
        self.folder, self.owners, self.context, self.launched = folder, owners, owners.context, launch is not None
        self.store = CheckpointStore(folder)
        self.mirroring: Mirroring | None = None
        self.fetched: tuple[Path, str] | None = None  # a folder with a copy of a mirror, and that mirror's URL
        self._log = LaunchLog(log_file, folder, self.context)
        self._record = RunRecord(folder, self.context, launch)
        self.restarted = self.is_job_restart  # or it is a branch that has come back from its mirror
        self.goes_on_unasked = False  # with no --trainer_mode, because the run is this launch's own
        self.obstacle: str | None = None  # or else why not, if the folder has a run
        self.command: LaunchCommand | None = None
        self._resumes = self._training = False
        self._foreign_origin: CheckpointRef | None = None
        self._later_imports: LaterImports | None = None  # on rank 0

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
            stack.callback(session._remove_retrace_folder)
            with session.reporting():
                if mirror is not None:
                    session.mirroring = Mirroring(mirror, folder, context, owners)
                    stack.callback(session.mirroring.release)
                stack.callback(session.note_imports)
                yield session

    def note_imports(self) -> None:
        """Add to the record of the code what has been imported since training began."""
        if self._training and self._later_imports is not None:
            with suppress(OSError, FolderLost):  # which the next save reports
                self._later_imports.store()

    def _remove_retrace_folder(self) -> None:
        """Only at the end of a launch, because a fork's first reads its checkpoint from there."""
        if self._training and self.context.is_main:
            with suppress(FolderLost):
                RetraceFolder(self.folder).remove_if_ended()

    @property
    def is_job_restart(self) -> bool:
        return self._record.is_job_restart

    def restore(self, mode: str, config: Mapping[str, Any]) -> None:
        """Find out whether this launch goes on with an earlier run. Claim the mirror, and bring the folder up to it."""
        record, names_origin = self._record, self._record.has_resume_from
        is_open = mode == "train_attmpt" and not (names_origin or self.restarted)
        if is_open and record.earlier:
            self.obstacle = self.context.on_main(lambda: EarlierRun.in_folder(self.folder).obstacle(config))
            self.goes_on_unasked = self.obstacle is None
        if self.mirroring is None:
            return
        has_run = bool(record.earlier)
        policy = ResumePolicy(mode, config, record.launch, record.job, self.restarted, has_run, self.goes_on_unasked)
        if self.mirroring.claim(policy):
            record.read()
            self.restarted = self.restarted or self.is_job_restart or names_origin or mode == "train"
            self.goes_on_unasked, self.obstacle = is_open and not self.restarted, None

    def command_to_go_on(self, *flags: str) -> str | None:
        """To paste into a shell, with these flags added. None in a script."""
        if self.command is None:
            return None
        if self._training or (self.restarted and self.store.list()):
            return self.command.to_resume(self.folder.path, *flags)
        # The folder is as it was, so the launch must begin in the same way again.
        return self.command.to_repeat(self.folder.path, self._resumes or self._record.has_resume_from, *flags)

    def advice_to_go_on(self, flags: str = "", paused: bool = False) -> str:
        """A sentence for the log, after a stop or a pause. `flags` are needed beside the mode."""
        if self.command is None or not self.command.whole:
            return f"Go on with --trainer_mode train_resume{flags}."
        if paused and self.command.goes_on_by_itself:
            return ""
        return f"To go on, run: {self.command.to_resume(self.folder.path)}{flags}"

    def how_to_go_back_to(self, attempt: Path) -> str:
        return how_to_go_back_to(attempt, self.folder.path, self.command, self.launched)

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

    def _run_as_given(self, run: Path) -> str:
        return self.fetched[1] if self.fetched is not None and run == self.fetched[0] else str(run.resolve())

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
                self._log.open_for_failure()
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
        return self._record.overrides

    def watched_by(self, watchdog: Watchdog, stop: StopRequest | None) -> AbstractContextManager[None]:
        if not self.launched and self.context.world_size == 1:
            if stop is None:
                return nullcontext()
            # Ending the process would take the user's notebook with it, so only if a signal has asked for that.
            watchdog.is_armed = lambda: stop.signal not in (None, signal.SIGINT)
        return watchdog.watching(lambda: self._log.file.descriptor, self._note_stall)

    def _note_stall(self) -> None:
        self._log.open_for_failure()
        if self._training:
            self.folder.end_if_running("failed")

    def note_start(self, continues: bool) -> None:
        """Whether this launch goes on with the run that the folder has."""
        self._resumes = continues
        self._log.note_start(continues)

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
            attempt = self.owners.on_each(lambda: self.folder.archive_after(samples))
            if attempt is not None and self.context.is_main:  # for a launch that goes on with that attempt
                versions = [version["folder"] for version in code_versions(self.folder)]
                with suppress(OSError):  # a full disk is reported by what the run needs
                    inherit_code(self.folder, RunFolder(attempt), versions)
            went_back = attempt is not None and self._record.has_resume_from and not self.restarted
            self._record.keeps_id = not went_back
        else:
            self._record.keeps_id = self._resumes and origin is None  # it had died before its first checkpoint
            self._record.forget_launches()
            self._foreign_origin = origin
            attempt = self.owners.on_each(lambda: self.folder.archive(with_trackers=not self._record.keeps_id))
        if attempt is not None:
            logger.info("Moved %s to %s", "later checkpoints" if self.store.holds(origin) else "earlier files", attempt)
            if self.context.is_main and list_checkpoints(attempt):
                logger.info("To go on with that attempt, %s", self.how_to_go_back_to(attempt))
        return attempt

    def begin_training(
        self, config: Mapping[str, Any], iteration: int, code: Callable[[], Code], cut_for: int | None = None
    ) -> None:
        """`cut_for` is the number of processes that the steps are cut for, if that is another."""
        origin, self._foreign_origin = self._foreign_origin, None

        def write() -> None:
            if origin is not None and origin.run is not None and iteration:
                self._record.inherit(RunFolder(origin.run), self._run_as_given(origin.run), iteration)
            version = code().write(self.folder, iteration)
            self._later_imports = LaterImports(self.folder, version)
            self._record.write(iteration, cut_for, self.mirroring.link if self.mirroring else None, version)
            replace_text(self.folder.train_config, to_yaml(config))
            write_json(self.folder.summary, {"status": "running", "params_hash": params_hash(config)})

        self.context.on_main(write)
        self._training = True
        self._log.begin(self.folder.train_log, config)

    def begin_evaluation(self, config: Mapping[str, Any]) -> None:
        if not self._log.is_open:  # not for a second checkpoint, or a call from within training
            self.context.on_main(lambda: replace_text(self.folder.eval_config, to_yaml(config)))
            self._log.begin(self.folder.eval_log, config)

    def begin_prediction(self, config: Mapping[str, Any], name: str) -> None:
        """`name` is that of its folder, which rank 0 has made."""
        self.context.barrier()  # waits until that is there
        if not self._log.is_open:
            self.context.on_main(lambda: replace_text(self.folder.predict / name / "config.yaml", to_yaml(config)))
            (self.folder.predict / name).mkdir(parents=True, exist_ok=True)  # on a host that does not share it
            self._log.begin(self.folder.predict / name / "log.txt", config)
