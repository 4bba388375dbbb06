"""Short runs of one config under changed conditions, and the first thing in which they differ."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from framework.errors import Interrupted, UsageError
from framework.launching.devices import plan_processes
from framework.launching.launcher import set_environment
from framework.launching.processes import python_command, run_ranks
from framework.launching.request import LaunchRequest
from framework.verify.trace import MOST_COVERED, Trace, Variation

_FIX = "Samerun seeds the global generators and those in attributes, but not one that a call makes for itself."
# By check, then by the kind of the first difference; "" is for any other kind.
_CAUSES = {
    "repeat": {
        "sample": f"The dataset draws from an unseeded generator, or its order comes from a set or the disk. {_FIX}",
        "initial": "The model is built at import, or from an unseeded generator. Build it in build_model, or by name.",
        "": f"Something draws from the clock or from an unseeded generator. {_FIX}",
    },
    "resume": {
        "sample": "The dataset has state that changes as it is read. Let a sample depend on its index alone.",
        "": "State that isn't checkpointed, such as a global. Keep it in an attribute that is not transient.",
    },
    "workers": {
        "": "The dataset or collate has state that changes as it is read, of which each worker has a copy.",
    },
    "processes": {
        "sample": "The dataset depends on the rank or the number of processes. Leave the splitting to Samerun.",
        "": "The code depends on the rank or the process count, or carries state between micro-batches.",
    },
    "move": {
        "": "Each rank keeps state of its own, such as a hidden state for its samples, and on another process count "
        "all get rank 0's. Gather it in state_dict, or resume on the same count only.",
    },
}


@dataclass(frozen=True)
class Verdict:
    check: str
    result: Literal["same", "differs", "skipped"]
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ("\n" + " " * 11).join([f"{self.result:<9}{self.check}", *self.details])


class RunFailed(Exception):
    """The run has said why, on stderr."""

    def __init__(self, status: int) -> None:
        self.status = status


def verify(request: LaunchRequest, steps: int) -> Iterator[Verdict]:
    """Each check runs when its verdict is asked for. The config's own folder is not touched."""
    request.check()
    if not 4 <= steps <= 1000:
        raise UsageError(f"--steps should be from 4 to 1000, not {steps}.")
    set_environment()
    count, device = plan_processes(request.nproc, request.device)
    with tempfile.TemporaryDirectory(prefix="samerun-verify-") as scratch:
        yield from _checks(_Runner(replace(request, device=device), Path(scratch)), Variation(steps), count)


def _checks(runner: "_Runner", plain: Variation, count: int) -> Iterator[Verdict]:
    straight = runner.run("straight", plain, count)
    yield _compare("Run twice", "repeat", straight, runner.run("again", plain, count))

    runner.run("interrupted", replace(plain, signal_after=plain.steps // 2 - 1), count)
    resumed = runner.run("interrupted", plain, count, mode="train_resume")
    yield _compare("Stopped by SIGTERM and resumed", "resume", straight, resumed)

    if "streams" in straight.facts:
        yield from _coverage(runner, plain, count)
    if "sharded" in straight.facts:
        yield Verdict("Other worker and process counts", "skipped", ("A sharded IterableDataset depends on both.",))
        return
    yield _compare(
        "Other worker count", "workers", straight, runner.run("workers", replace(plain, other_workers=True), count)
    )

    # Under train.bitwise there is no rounding to allow for, so any difference is the user's code.
    title, exact = f"On 1 and {max(count, 2)} processes, with train.bitwise", replace(plain, bitwise_for=max(count, 2))
    if count == 1:
        runner = replace(runner, request=replace(runner.request, device="cpu"))  # there may be no second GPU
    try:
        one = runner.run("one", exact, 1)
    except RunFailed as failure:
        if failure.status != 2:
            raise
        yield Verdict(title, "skipped", ("train.bitwise was refused, for the reason above.",))
    else:
        several = max(count, 2)
        yield _compare(title, "processes", one, runner.run("several", exact, several))
        runner.run("moved", replace(exact, pause_at=plain.steps // 4 * 2), several)
        moved = runner.run("moved", exact, 1, mode="train_resume")
        yield _compare(f"Stopped on {several} processes and resumed on 1, with train.bitwise", "move", one, moved)


def _coverage(runner: "_Runner", plain: Variation, count: int) -> Iterator[Verdict]:
    if count == 1:
        runner = replace(runner, request=replace(runner.request, device="cpu"))  # there may be no second GPU
    alone = runner.run("alone", replace(plain, covers_with=0), 1).coverage
    shared = runner.run("shared", replace(plain, covers_with=2), several := max(count, 2)).coverage
    for name, (expected, reseeded) in alone.items():
        title, found = f"{name}: each sample once a pass, on {several} processes with 2 workers", shared[name][0]
        parts = [part for part in expected if expected[part] == reseeded.get(part)]  # the others are augmented
        if expected["count"] > MOST_COVERED or "count" not in parts:
            yield Verdict(title, "skipped", (f"Its length is random, or over {MOST_COVERED:,}. Try a part of it.",))
        elif all(expected[part] == found.get(part) for part in parts):
            yield Verdict(title, "same")
        else:
            counts = f"One reader gets {expected['count']} samples, and all together get {found.get('count', 0)}"
            others = ", but not the same ones." if found.get("count") == expected["count"] else "."
            cause = "Likely cause: Its shards overlap or leave samples out, or it looks at the rank."
            yield Verdict(title, "differs", (counts + others, cause))


def _compare(title: str, check: str, reference: Trace, other: Trace) -> Verdict:
    difference = reference.first_difference(other)
    if difference is None:
        return Verdict(title, "same")
    details = [
        f"First difference: {difference}",
        f"Likely cause: {_CAUSES[check].get(difference.kind, _CAUSES[check][''])}",
    ]
    if reference.nondeterministic and difference.kind not in ("sample", "batch"):
        details[1] = f"Likely cause: These are not repeatable on this device: {', '.join(reference.nondeterministic)}."
    suspects = [] if difference.kind == "sample" else reference.suspects(other, difference)
    return Verdict(title, "differs", (*details, *([f"Look at: {', '.join(suspects[:8])}"] if suspects else [])))


@dataclass(frozen=True)
class _Runner:
    request: LaunchRequest
    scratch: Path

    def run(self, name: str, variation: Variation, count: int, mode: str = "train") -> Trace:
        request = replace(self.request, out_dir=str(self.scratch / name), trainer_mode=mode)
        request = replace(request, pause_at=variation.pause_at)
        orders = json.dumps([asdict(request), asdict(variation)])
        ending = run_ranks(python_command("framework.verify.tracing:run_traced", orders), count, quiet=True)
        if ending.signal is not None:
            raise Interrupted(ending.signal)
        if ending.status != 0 and not (variation.signal_after and ending.status > 128):
            raise RunFailed(ending.status)
        return Trace(self.scratch / name)
