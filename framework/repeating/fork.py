"""`samerun fork`: a new run, which has a stored one's history up to an iteration."""

import math
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from framework.checkpoint.reading import peek_at_checkpoint
from framework.checkpoint.sharing import copy_rows, copy_training_texts
from framework.checkpoint.store import CheckpointStore, Pruned
from framework.config.files import ConfigFile
from framework.config.overrides import parse_override
from framework.config.secrets import masked
from framework.config.stages import has_stages
from framework.errors import RunFailure, UsageError, abridge
from framework.repeating.code import find_project
from framework.repeating.comparing import (
    Comparison,
    Gap,
    Values,
    config_of,
    first_steps,
    is_of_step,
    logged,
    reasons_to_round_otherwise,
)
from framework.repeating.configs import RecordedConfig
from framework.repeating.launcher import MIRROR, Launch, Launcher, masked_keys, without_mirror
from framework.repeating.options import Options
from framework.repeating.rank import RankSetup
from framework.repeating.retracing import had_deviation, held, legs_up_to, other_run_in, relatives_of, retrace_leg
from framework.repeating.stages import refuse_values_without_effect
from framework.replay.history import Leg, StoredRun
from framework.run_folder.checkpoints import CheckpointRef
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import Journal
from framework.run_folder.json_files import Row, read_json
from framework.run_folder.retrace import RetraceFolder
from framework.session.launches import as_parent
from framework.source.record import inherit_code

_ROUNDING = 0.02  # how far a loss may drift where the promise does not give the same bits


class Fork:
    """The same command goes on from wherever an earlier one has got to."""

    def __init__(self, options: Options, iteration: int, pause_at: int | str | None) -> None:
        self._options, self._iteration, self._pause_at = options, iteration, pause_at
        self._folder, self._retrace = options.folder, RetraceFolder(options.folder)
        self._command = options.command("fork", "--at", str(iteration))
        self._command_to_accept = shlex.join([*self._command, "--accept_deviation"])

    def train(self) -> None:
        options, relatives = self._options, relatives_of(self._folder)
        if relatives is None:
            self._check_parent(parent := StoredRun(options.run))
            with held(self._folder):
                self._begin(parent)
                self._follow_parent()
            return
        noted = relatives.get("parent")
        if not (noted and noted["iter"] == self._iteration and options.names(noted)):
            raise other_run_in(options)
        if self._retrace.read():  # the --set values have had no effect yet, so they may be corrected
            with held(self._folder):
                self._check_values(StoredRun(self._retrace.parent.path))
                self._follow_parent()
        elif noted.get("set") == options.shown_overrides:
            self._go_on()
        else:
            raise other_run_in(options)

    # Beginning.

    def _check_parent(self, parent: StoredRun) -> None:
        if not 0 <= self._iteration <= parent.reached:
            raise UsageError(
                f"--at should be from 0 to {parent.reached}, which is as far as {self._options.run} has got, and not "
                f"{self._iteration}."
            )
        self._check_values(parent)
        if self._is_unchecked(parent) and _first_on_record(parent) is None and not self._options.accept_deviation:
            raise UsageError(
                f"{self._options.run} has no record of any step, so nothing can show that the fork begins as it did. "
                f"Fork at one of its checkpoints. Or, to go on all the same, run:\n  {self._command_to_accept}"
            )
        launcher = Launcher(parent, self._options, self._command, find_project(parent))
        launcher.check([*self._launches_to_catch_up(parent, launcher), self._own_launch(parent)])

    def _check_values(self, parent: StoredRun) -> None:
        values, seed = dict(map(parse_override, self._options.overrides)), config_of(parent.folder).get("seed", 0)
        if self._iteration and values.get("seed", seed) != seed:
            raise UsageError(
                f"The seed decides the whole run, so it cannot change from {seed} at iteration {self._iteration}. "
                "Leave it out, or fork with --at 0."
            )
        recorded = RecordedConfig.of(parent, self._leg_at_fork(parent), None)
        if self._options.config_file is None and recorded and has_stages(recorded.values):
            ended = sum(end["iter"] <= self._iteration for end in parent.summary.get("stages", ()))
            refuse_values_without_effect(recorded.values, ended, self._options.overrides)
        mirror = parent.record.get("mirror", {}).get("url")
        if mirror and str(masked(values.get(MIRROR))).rstrip("/") == mirror:
            raise UsageError(f"{mirror} is the mirror of {self._options.run}. Give the fork one of its own.")

    def _begin(self, parent: StoredRun) -> None:
        """Take all that is needed of the parent at once: it may be pruning, and may be deleted."""
        copy, iteration = self._retrace.parent, self._iteration
        shutil.rmtree(copy.path, ignore_errors=True)  # what a killed command has left
        copy.path.mkdir()
        while checkpoint := parent.checkpoints.get(start := self._start_in(parent)):
            try:
                CheckpointStore(copy).copy_in(CheckpointRef(checkpoint), checkpoint.parent.name, _best_at(checkpoint))
                break
            except Pruned:
                del parent.checkpoints[start]
        copy_rows(parent.folder, copy, max(iteration, _first_on_record(parent) or 0))
        copy_training_texts(parent.folder, copy, iteration)
        inherit_code(parent.folder, copy, [launch["code"] for launch in parent.launches])
        for file in filter(Path.exists, (parent.folder.summary, parent.folder.train_config)):
            shutil.copyfile(file, copy.path / file.name)
        copy.write_record(parent.record | {"launches": parent.launches})
        project = find_project(parent)
        self._retrace.update(
            command=self._command,
            relatives={"parent": as_parent(parent.record, str(parent.folder.path.resolve()), iteration)},
            project=project and str(project),
            micro_batch_size=parent.micro_batch_size(),
            done=start,
        )
        self._tell_of_later_changes(parent)

    def _start_in(self, parent: StoredRun) -> int:
        return max((done for done in parent.checkpoints if done <= self._iteration), default=0)

    def _tell_of_later_changes(self, parent: StoredRun) -> None:
        own = self._leg_at_fork(parent)
        for leg in legs_up_to(parent, self._iteration, parent.reached):
            changes = [text.partition("=")[0] for text in leg.overrides if text not in own.overrides]
            changes += ["its code or packages"] if leg.code != own.code else []
            changes += ["its number of processes"] if leg.processes != own.processes else []
            if changes:
                print(f"After iteration {leg.start}, the parent changed {abridge(changes, 6)}. The fork does not.")
                return

    # Reaching the iteration.

    def _follow_parent(self) -> None:
        plan, parent = self._retrace.read(), StoredRun(self._retrace.parent.path)
        self._note(set=self._options.shown_overrides)
        self._retrace.update(command=self._command)
        launcher = self._launcher(parent, self._options)
        launches = [launch for launch in self._launches_to_catch_up(parent, launcher) if launch.leg.end > plan["done"]]
        own = self._own_launch(parent)
        launcher.check([*launches, own])
        launcher.announce([*launches, own])
        if self._is_unchecked(parent) and not plan.get("start_is_checked"):
            self._try_start(parent)
            self._retrace.update(start_is_checked=True)
        for launch in launches:
            retrace_leg(parent, launcher, replace(launch, resume_from=self._origin(parent)), self._folder)
            self._check_leg(parent, launch.leg, self._folder)
            self._retrace.update(done=launch.leg.end)
        self._retrace.update(is_ready=True)
        print(f"The fork leaves {self._options.run} after iteration {self._iteration}.", flush=True)
        launcher.start(replace(own, resume_from=self._origin(parent)))

    def _launcher(self, parent: StoredRun, options: Options) -> Launcher:
        plan = self._retrace.read()
        launcher = Launcher(parent, options, self._command, plan["project"] and Path(plan["project"]))
        launcher.micro_batch_size = plan["micro_batch_size"]
        return launcher

    def _is_unchecked(self, parent: StoredRun) -> bool:
        """Whether the fork makes the parent's first weights anew, and shares no step with it that is on record."""
        if self._start_in(parent) in parent.checkpoints:
            return False
        if self._iteration == 0 and (self._options.config_file or self._options.sets("pretrained")):
            return False  # it is to begin otherwise
        return (_first_on_record(parent) or math.inf) > self._iteration

    def _try_start(self, parent: StoredRun) -> None:
        """Train as the parent did up to its first step on record, in a folder that is then thrown away."""
        if (end := _first_on_record(parent)) is None:
            self._note(deviation=f"{self._options.run} has no record of any step to compare the fork's start with.")
            return
        print(f"Training up to iteration {end} on the side, to check that the fork begins as its parent.", flush=True)
        options = replace(self._options, out_dir=str(self._retrace.path / "trial"))
        launcher = self._launcher(parent, options)
        launches = self._launches_to_catch_up(parent, launcher, end)
        launcher.check(launches)
        shutil.rmtree(options.folder.path, ignore_errors=True)  # what a killed command has left
        for launch in launches:
            # A fork at 0 has no step with the parent's value of a key that it sets.
            launcher.start(launch if self._iteration else replace(launch, asked=options.overrides))
            self._check_leg(parent, launch.leg, options.folder)
        shutil.rmtree(options.folder.path)

    def _origin(self, parent: StoredRun) -> Path | None:
        """None once the folder has the checkpoint itself. Its record is written after that."""
        return None if self._folder.record.exists() else parent.checkpoints.get(self._start_in(parent))

    def _launches_to_catch_up(self, parent: StoredRun, launcher: Launcher, end: int | None = None) -> list[Launch]:
        options, launches, last = self._options, [], self._leg_at_fork(parent)
        for leg in legs_up_to(parent, self._start_in(parent), end or self._iteration):
            needed, recorded = options.values_for({*masked_keys(leg), "data.root"}), launcher.recorded_config(leg)
            values = [text for text in options.overrides if text in needed or (recorded and recorded.has(text))]
            has_forks_config = options.config_file is None and leg.code == last.code
            setup = RankSetup(
                must_save=True,
                tracks=False,
                mirrors=False,
                later_overrides=options.overrides if has_forks_config else [],
            )
            launch = Launch(leg, values, pause_at=leg.end, accept_deviation=had_deviation(parent, leg), setup=setup)
            launches.append(
                launch if launcher.runs_stored_code(leg) else replace(launch, config_file=options.config_file)
            )
        return launches

    def _check_leg(self, parent: StoredRun, leg: Leg, folder: RunFolder) -> None:
        """The launch has held its first steps against the journal itself, and has stopped if they differed."""
        run, steps = self._options.run, f"iterations {leg.start + 1} to {leg.end}"
        comparison = Comparison.of(*(_on_record(one, leg) for one in (parent.folder, folder)))
        summary = read_json(folder.summary)
        if summary["iter"] < leg.end:
            raise RunFailure(f"{run} went on to iteration {leg.end}, and its steps now finish at {summary['iter']}.")
        journal = _journal_of(parent, leg)
        if not (gaps := comparison.gaps or _gaps_to_journal(journal, leg.end, summary["last"])):
            if comparison.count:
                print(f"All {comparison.count} values that the parent recorded in {steps} are the same, bit for bit.")
            elif journal is None:
                print(f"The parent logged no loss in {steps}, so there is none to compare.")
            return
        reasons = "; ".join(reasons_to_round_otherwise(parent, leg, folder))
        beyond = [gap for gap in gaps if gap.share > _ROUNDING and not gap.name.startswith("train/grad_norm")]
        if reasons and not beyond:
            print(f"The parent's losses in {steps} are the same up to rounding ({reasons}).")
            return
        difference = f"These are not the steps of {run}: {(beyond if reasons else gaps)[0]}."
        if not self._options.accept_deviation:
            cause = "Its data, its pretrained weights or another file that it reads may differ"
            cause += f", or rounding may have grown ({reasons})" if reasons else ""
            raise RunFailure(
                f"{difference} {cause}. Fork at one of its checkpoints, or remove the cause, each with an empty "
                "--out_dir. Or, to go on all the same and have the deviation recorded, run:\n  "
                + self._command_to_accept
            )
        print(difference)
        self._note(deviation=difference)

    def _note(self, **facts: object) -> None:
        """For the fork's run.json, under "parent"."""
        self._retrace.update(relatives={"parent": self._retrace.read()["relatives"]["parent"] | facts})

    # The fork's own steps.

    def _leg_at_fork(self, parent: StoredRun) -> Leg:
        """That of the last step before the fork, or else of the first step."""
        step = max(self._iteration, 1)
        return without_mirror(replace(parent.legs_between(step - 1, step)[0], end=self._iteration), parent)

    def _own_launch(self, parent: StoredRun) -> Launch:
        leg, given = self._leg_at_fork(parent), self._options.config_file
        if given and leg.config and not _is_config(given, leg.config):
            # Values that were set on another config may mean nothing on this one.
            leg = replace(leg, overrides=[text for text in leg.overrides if parse_override(text)[0] == MIRROR])
        return self._launch_like(leg, self._options.overrides)

    def _go_on(self) -> None:
        """As its own latest launch, which has had the --set values and may have had later ones."""
        fork = StoredRun(self._folder.path, has_steps=False)  # it may have been killed as it began
        [leg] = fork.legs_between(fork.reached, fork.reached + 1)
        leg = replace(leg, end=max(fork.checkpoints, default=0))
        launch = self._launch_like(leg, self._options.values_for(masked_keys(leg)))
        launch = replace(launch, asked=self._options.overrides)
        launcher = Launcher(fork, self._options, self._command, find_project(fork))
        launcher.check([launch])
        launcher.announce([launch])
        launcher.start(launch)

    def _launch_like(self, leg: Leg, overrides: list[str]) -> Launch:
        options = self._options
        return Launch(leg, overrides, options.nproc, options.config_file, pause_at=self._pause_at, repeats=False)


def _first_on_record(run: StoredRun) -> int | None:
    return 1 if first_steps(run.folder, 1) else min(run.losses, default=None)


def _on_record(folder: RunFolder, leg: Leg) -> Values:
    """Only a launch from the start writes its first steps. After any other, the fork's file is the parent's own."""
    values = logged(folder, leg.start, leg.end, is_of_step) | (first_steps(folder, leg.end) if leg.start == 0 else {})
    return dict(sorted(values.items(), key=lambda item: item[0][0]))


def _journal_of(parent: StoredRun, leg: Leg) -> Journal | None:
    """Where a launch began at the checkpoint, its journal may be that of the launch before, with other values."""
    checkpoint = parent.checkpoints.get(leg.start)
    if checkpoint is None or any(launch["iter"] == leg.start for launch in parent.launches):
        return None
    return Journal.beside(checkpoint)


def _gaps_to_journal(journal: Journal | None, iteration: int, last: Row) -> list[Gap]:
    """For the last step, which was seldom logged. The resume check excuses a config that now has other values."""
    then = journal.steps.get(iteration, {}).get("grad_norm") if journal else None
    now = last.get("train/grad_norm")
    if not then or not now or math.isclose(then, now, rel_tol=1e-6):  # the journal has it in float32
        return []
    return [Gap(iteration, "train/grad_norm", then, now)]


def _is_config(given: str, in_project: str) -> bool:
    file = ConfigFile.find(given)
    return file.path == file.project / in_project


def _best_at(checkpoint: Path) -> str | None:
    best = peek_at_checkpoint(checkpoint).get("selection", {}).get("best")
    return str(best["checkpoint"]) if best else None
