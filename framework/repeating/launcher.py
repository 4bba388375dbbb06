"""Launching in the new run's folder, as the stored run was launched."""

import pickle
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from framework.config.files import ConfigFile
from framework.config.overrides import merge_overrides, parse_override
from framework.config.secrets import MASK
from framework.errors import Interrupted, UsageError, abridge
from framework.launching.devices import available_cores, plan_processes
from framework.launching.launcher import note_ending, set_environment
from framework.launching.processes import python_command, run_ranks
from framework.launching.request import LaunchRequest
from framework.launching.retracing import Retrace
from framework.launching.trust import check_stored_config
from framework.repeating.code import StoredCode
from framework.repeating.configs import RecordedConfig
from framework.repeating.options import Options
from framework.repeating.rank import RankSetup
from framework.replay.history import Leg, StoredRun

MIRROR = "checkpoint.mirror"


class LaunchFailed(Exception):
    """It has said why itself."""

    def __init__(self, status: int) -> None:
        self.status = status


@dataclass(frozen=True)
class Launch:
    """How one launch differs from the stored one that it takes after."""

    leg: Leg
    overrides: list[str]  # the user's, on top of the leg's
    processes: int | None = None
    config_file: str | None = None  # to run in the place of the stored code
    resume_from: Path | None = None
    pause_at: int | str | None = None
    repeats: bool = True  # whether its steps are the leg's own
    accept_deviation: bool = False
    asked: list[str] | None = None  # the user's --set values that may depart from the leg's, if not all `overrides`
    is_judged: bool = False  # afterwards, by its bits, so that nothing need stop it
    setup: RankSetup = field(default_factory=RankSetup)


class Launcher:
    def __init__(self, run: StoredRun, options: Options, command: list[str], project: Path | None) -> None:
        self._run, self._options, self._command = run, options, command
        self._project = Path(options.project).expanduser().absolute() if options.project else project
        self.micro_batch_size = run.micro_batch_size()
        self.masked_files: list[str] = []  # of all that was run
        self._said: set[str] = set()

    def check(self, launches: Sequence[Launch]) -> None:
        """For all that is known to stop one of them, before those before it have taken their time."""
        for launch in launches:
            self._config_file(launch)
            replaced = tuple(f"{parse_override(text)[0]}." for text in launch.overrides)
            for key in sorted(masked_keys(launch.leg)):
                if not f"{key}.".startswith(replaced):
                    raise UsageError(
                        f"The run had a --set value for {key}, which looks like a secret and so is not stored. Give "
                        f"--set {key}=... again."
                    )

    def announce(self, launches: Sequence[Launch]) -> None:
        """What is not as it was for the stored run."""
        for launch in launches:
            if (code := StoredCode.of(self._run, launch.leg)) and (changes := code.changed_packages()):
                self._say_once(f"Packages that differ from the run's: {abridge(changes, 40)}")
            if launch.config_file is None and not self.runs_stored_code(launch.leg):
                self._say_once(f"The run has no copy of its code, so {self._config_file(launch)} runs as it is today.")

    def runs_stored_code(self, leg: Leg) -> bool:
        code = StoredCode.of(self._run, leg)
        return self._project is not None and code is not None and code.can_run(leg)

    def recorded_config(self, leg: Leg) -> RecordedConfig | None:
        return RecordedConfig.of(self._run, leg, self._project) if self.runs_stored_code(leg) else None

    def _config_file(self, launch: Launch) -> Path:
        leg, run = launch.leg, self._options.run
        if launch.config_file is not None:
            return ConfigFile.find(launch.config_file).path
        file = self._project / leg.config if self._project and leg.config else None
        if file and self.runs_stored_code(leg):
            return file
        if file is None or not file.is_file():
            cause = "was made by a script" if leg.config is None else "has no copy of its code, and its config is gone"
            raise UsageError(f"{run} {cause}. Name a file with its config in --config_file.")
        check_stored_config(file, self._options.source.path)
        return file

    def start(self, launch: Launch) -> None:
        """Returns once it has paused or finished."""
        set_environment()
        leg, options, file = launch.leg, self._options, self._config_file(launch)
        count, device = self._processes(launch)
        with tempfile.TemporaryDirectory(prefix="samerun-code-") as scratch:  # which others cannot read
            is_stored = launch.config_file is None and self.runs_stored_code(leg)
            if is_stored:
                self._write_code(leg, Path(scratch))
            # A fork's own steps are cut as after any resume. At iteration 0, no checkpoint says how that is.
            keeps_cuts = launch.repeats or (leg.end == 0 and count <= leg.cut_for)
            retrace = Retrace(
                self._command,
                leg.overrides,
                scratch if is_stored else None,
                leg.cut_for if keeps_cuts else None,
                self.micro_batch_size if keeps_cuts else None,
                goes_on_by_itself=launch.repeats,
            )
            request = LaunchRequest(
                str(file),
                "train_resume",
                device=device,
                overrides=launch.overrides,
                out_dir=str(options.folder.path),
                resume_from=str(launch.resume_from) if launch.resume_from else None,
                pause_at=launch.pause_at,
                accept_deviation=launch.accept_deviation or options.accept_deviation,
                retrace=retrace,
            )
            setup = replace(launch.setup, threads=self._threads(launch, count))
            if is_stored:
                setup = self._with_checks(setup, launch, Path(scratch))
            if launch.config_file is None:
                setup = replace(setup, cwd=self._working_directory(leg))
            ending = run_ranks(python_command("framework.repeating.rank:run_rank", setup.argument(request)), count)
        if ending.status != 0:
            note_ending(options.folder, ending)
            if self.masked_files and ending.status < 128:
                print(f"If a secret is the cause: {self._lacking()} Put it back there, or give it with --set.")
            raise LaunchFailed(ending.status)
        if ending.signal is not None:  # it came as the launch was ending anyway
            print(f"To go on, run: {shlex.join(self._command)}")
            raise Interrupted(ending.signal)

    def _with_checks(self, setup: RankSetup, launch: Launch, scratch: Path) -> RankSetup:
        """Stored code may read what was not stored, and then is not what it was."""
        if recorded := self.recorded_config(launch.leg):
            (file := scratch / "config.pickle").write_bytes(pickle.dumps(recorded))
            setup = replace(setup, recorded_config=str(file))
        goes_on = launch.is_judged or self._options.accept_deviation
        return replace(
            setup,
            project=str(self._project),
            asked=launch.overrides if launch.asked is None else launch.asked,
            command_to_accept=None if goes_on else shlex.join([*self._command, "--accept_deviation"]),
            records_departures=not launch.is_judged,
        )

    def _write_code(self, leg: Leg, into: Path) -> None:
        code = StoredCode.of(self._run, leg)
        assert code is not None and self._project is not None
        if masked := code.write_runnable(into, self._project):
            self.masked_files = sorted({*self.masked_files, *masked})
            self._say_once(self._lacking())

    def _lacking(self) -> str:
        return (
            f"The stored code has {MASK} for a secret that the project no longer has, in "
            f"{abridge(self.masked_files, 6)}."
        )

    def _processes(self, launch: Launch) -> tuple[int, str | None]:
        """Those of the stored launch, as far as this machine has devices for them."""
        was_on_cpu = launch.leg.hardware.get("device") == "CPU"
        device = self._options.device or ("cpu" if was_on_cpu else None)
        if launch.processes is not None:
            return plan_processes(launch.processes, device)
        available, device = plan_processes(None, device)
        if device != "cuda" and (was_on_cpu or not launch.leg.hardware):
            return launch.leg.processes, device
        return min(launch.leg.processes, available), device

    def _threads(self, launch: Launch, processes: int) -> int | None:
        """A fork's own steps have the parent's number only where that does not slow them."""
        threads: int | None = launch.leg.hardware.get("threads")
        if processes != launch.leg.processes or threads is None:
            return None
        return threads if launch.repeats or threads * processes <= available_cores() else None

    def _working_directory(self, leg: Leg) -> str | None:
        """That of the stored launch, from which its relative paths start."""
        if self._project is None:
            return None
        if leg.cwd is None:  # an earlier release did not note it
            is_inside = Path.cwd().is_relative_to(self._project.resolve())
            return None if is_inside or not self._project.is_dir() else str(self._project)
        return str(folder) if (folder := self._project / leg.cwd).is_dir() else None

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            print(line, flush=True)


def masked_keys(leg: Leg) -> set[str]:
    return {parse_override(text)[0] for text in leg.overrides if MASK in text}


def without_mirror(leg: Leg, run: StoredRun) -> Leg:
    """The new run remembers that it has none, because the config may name the stored run's."""
    has_one = "mirror" in run.record or any(parse_override(text)[0] == MIRROR for text in leg.overrides)
    return replace(leg, overrides=merge_overrides(leg.overrides, [f"{MIRROR}=null"])) if has_one else leg
