"""`samerun reproduce`: training a stored run again from its start, and saying whether the bits are the same."""

from collections.abc import Iterator
from dataclasses import replace

from framework.config.identity import changed_deciding_keys
from framework.config.overrides import merge_overrides, parse_override
from framework.config.plain import masked_alike
from framework.errors import RunFailure, UsageError, abridge
from framework.repeating.code import find_project
from framework.repeating.comparing import Comparison, config_of, is_result, logged, reasons_to_round_otherwise
from framework.repeating.launcher import MIRROR, Launch, Launcher
from framework.repeating.options import Options
from framework.repeating.rank import RankSetup
from framework.repeating.retracing import had_deviation, held, legs_up_to, other_run_in, relatives_of, retrace_leg
from framework.replay.history import Leg, StoredRun
from framework.report.diff import compare_weights
from framework.run_folder.json_files import read_json
from framework.run_folder.retrace import RetraceFolder

_OTHER_CAUSES = "a file or an environment variable that the code reads, or a fault that `samerun verify` finds"


class Reproduction:
    """The same command goes on from wherever an earlier one has got to, and at the end compares again."""

    def __init__(self, options: Options) -> None:
        self._options, self._folder, self._command = options, options.folder, options.command("reproduce")
        self._run = run = StoredRun(options.run)
        self._legs = legs_up_to(run, 0, run.reached)
        if not self._legs:
            raise UsageError(f"{options.run} has taken no step yet, so there is none to do again.")
        self._launcher = Launcher(run, options, self._command, find_project(run))

    def train(self) -> None:
        options, run, done = self._options, self._run, self._done()
        if options.config_file and all(map(self._launcher.runs_stored_code, self._legs)):
            raise UsageError(
                f"{options.run} has its own copy of its code, so leave out --config_file. To train today's code "
                "with its --set values, use samerun fork --at 0."
            )
        launches = [self._launch(leg) for leg in self._legs if leg.end > done]
        self._launcher.check(launches)
        self._launcher.announce(launches)
        original = {"id": run.record.get("id"), "path": str(run.folder.path.resolve()), "set": options.shown_overrides}
        with held(self._folder) as retrace:
            retrace.update(command=self._command, relatives={"reproduces": original}, done=done)
            for launch in launches:
                retrace_leg(run, self._launcher, launch, self._folder)
                retrace.update(done=launch.leg.end)
            retrace.end()

    def _done(self) -> int:
        """The iteration up to which an earlier command has got."""
        if (relatives := relatives_of(self._folder)) is None:
            return 0
        if not ((noted := relatives.get("reproduces")) and self._options.names(noted)):
            raise other_run_in(self._options)
        if plan := RetraceFolder(self._folder).read():
            return int(plan["done"])
        if noted["set"] != self._options.shown_overrides:
            raise other_run_in(self._options)
        return int(read_json(self._folder.summary).get("iter", 0))

    def _launch(self, leg: Leg) -> Launch:
        options, run = self._options, self._run
        is_end = leg.is_latest and run.summary["status"] == "finished"
        overrides = [text for text in leg.overrides if parse_override(text)[0].partition(".")[0] != "track"]
        if config_of(run.folder).get("track") and not options.sets("track"):  # remembered, for a later resume
            overrides = merge_overrides(overrides, ["track=[]"])
        return Launch(
            replace(leg, overrides=leg.overrides if options.sets("track") else overrides),
            options.overrides,
            options.nproc,
            None if self._launcher.runs_stored_code(leg) else options.config_file,
            pause_at=None if is_end else leg.end,
            accept_deviation=had_deviation(run, leg),
            is_judged=True,
            setup=RankSetup(must_save=not is_end, tracks=options.sets("track"), mirrors=options.sets(MIRROR)),
        )

    # The verdict.

    def verdict(self) -> tuple[bool, list[str]]:
        """Whether the bits are the same, and the lines that say so."""
        name, again = self._options.run, StoredRun(self._folder.path)
        findings = list(self._findings(again))
        lines = [line for _, line in findings]
        if all(agrees for agrees, _ in findings):
            return True, [f"The bits are the same as those of {name}.", *lines]
        causes = list(dict.fromkeys(self._causes(again))) or [_OTHER_CAUSES]
        lines += ["Possible causes:", *(f"  {cause}" for cause in causes)]
        return False, [f"The bits are NOT the same as those of {name}.", *lines]

    def _findings(self, again: StoredRun) -> Iterator[tuple[bool, str]]:
        """Each with whether the two runs agree in it."""
        run, end = self._run, self._legs[-1].end
        values = Comparison.of(*(logged(one.folder, 0, end, is_result) for one in (run, again)))
        shared = max(run.checkpoints.keys() & again.checkpoints.keys(), default=None)
        if not values.count and shared is None:
            raise RunFailure(f"{self._options.run} has no logged loss and no checkpoint to compare the new run with.")
        if again.reached < end:
            yield False, f"It has finished at iteration {again.reached}, and the run went on to {end}."
        if values.gaps:
            yield False, f"Of {values.count:,} logged values, {len(values.gaps):,} differ. First, {values.gaps[0]}."
        else:
            yield True, f"All {values.count:,} logged losses and metrics are the same."
        if shared is None:
            yield True, "The two have no checkpoint at the same iteration, so their weights are not compared."
            return
        names, gaps = compare_weights(run.checkpoints[shared], again.checkpoints[shared])
        if gaps:
            yield False, f"{len(gaps)} of the model's {len(names)} tensors differ at iteration {shared}."
        else:
            yield True, f"All {len(names)} tensors of the model are the same at iteration {shared}."

    def _causes(self, again: StoredRun) -> Iterator[str]:
        run, now = self._run, config_of(self._folder)
        if keys := changed_deciding_keys(masked_alike(config_of(run.folder), now), now):
            yield f"the config has other values for {abridge(keys, 6)}"
        then, digests = run.summary.get("data_digests", {}), again.summary.get("data_digests", {})
        if changed := [name for name in then if digests.get(name, then[name]) != then[name]]:
            yield f"the data has changed: {abridge(changed, 6)}"
        if self._launcher.masked_files:
            yield f"a masked secret in {abridge(self._launcher.masked_files, 6)}"
        if first := run.launches[0]["iter"]:
            yield f"the run has no record of how it came to iteration {first}"
        if not all(map(self._launcher.runs_stored_code, self._legs)):
            yield "today's code was run, and may not be the run's"
        for leg in self._legs:
            yield from reasons_to_round_otherwise(run, leg, self._folder)
