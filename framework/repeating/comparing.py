"""Holding steps that were trained again against the stored run's record of them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import yaml

from framework.errors import abridge
from framework.repeating.code import StoredCode
from framework.replay.history import Leg, StoredRun
from framework.run_folder.curves import read_rows
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import Journal
from framework.run_folder.json_files import Row

Values = dict[tuple[int, str], float | None]  # by iteration and name. None is a value that is not finite.


def is_of_step(name: str) -> bool:
    """Not what the user's code logs, which may be a time or a temperature."""
    return name == "train/loss" or name.startswith(("train/grad_norm", "train/lr"))


def is_result(name: str) -> bool:
    """The gradient's norm is left out: it may be measured otherwise, and if it matters, the weights show that."""
    return (
        name == "train/loss"
        or name.startswith("train/lr")
        or ("/" in name and not name.startswith(("train/", "time/")))
    )


def logged(folder: RunFolder, after: int, through: int, is_wanted: Callable[[str], bool]) -> Values:
    rows = (row for row in read_rows(folder.metrics) if after < row["iter"] <= through)
    return {(row["iter"], name): value for row in rows for name, value in row.items() if is_wanted(name)}


def first_steps(folder: RunFolder, through: int) -> Values:
    """What the journal of its start has, whether or not those steps were logged."""
    if (journal := Journal.read(folder.first_steps)) is None:
        return {}
    steps, size = journal.steps.values(), journal.header["size"]  # the loss of another size is another value
    names = {"loss": f"the loss of its first micro-batch of {size}", "grad_norm": "train/grad_norm in the journal"}
    return {(step["iter"], names[key]): step[key] for step in steps if step["iter"] <= through for key in names}


class Gap(NamedTuple):
    iteration: int
    name: str
    then: float | None
    now: float | None

    @property
    def share(self) -> float:
        """Below 0.1, a loss may be the small difference of large terms."""
        if self.then is None or self.now is None:
            return math.inf
        return abs(self.then - self.now) / max(abs(self.then), abs(self.now), 0.1)

    def __str__(self) -> str:
        then, now = ("not finite" if value is None else value for value in (self.then, self.now))
        return f"at iteration {self.iteration}, {self.name} is {now}, and was {then}"


@dataclass(frozen=True)
class Comparison:
    count: int  # of the values that both have
    gaps: list[Gap]  # earliest first

    @classmethod
    def of(cls, then: Values, now: Values) -> "Comparison":
        shared = [key for key in now if key in then]
        return cls(len(shared), [Gap(*key, then[key], now[key]) for key in shared if then[key] != now[key]])


def reasons_to_round_otherwise(run: StoredRun, leg: Leg, folder: RunFolder) -> Iterator[str]:
    """The conditions of the promise that did not hold, when this leg was trained again in the folder."""
    launch = [launch for launch in folder.read_record()["launches"] if launch["iter"] < leg.end][-1]
    train, now = config_of(folder).get("train", {}), launch["hardware"]
    for name, then in leg.hardware.items():
        if now.get(name) != then:
            yield f"{name}: {then} -> {now.get(name)}"
    if launch["processes"] != leg.processes and not train.get("bitwise"):
        yield f"processes: {leg.processes} -> {launch['processes']}"
    if now["device"] != "CPU" and not (train.get("deterministic") or train.get("bitwise")):
        yield "train.deterministic is off"
    if (code := StoredCode.of(run, leg)) is None:
        yield "the run has no record of its packages"
    elif changes := code.changed_packages():
        yield f"packages: {abridge(changes, 4)}"


def config_of(folder: RunFolder) -> Row:
    """That of its latest launch."""
    return dict(yaml.safe_load(folder.train_config.read_bytes())) if folder.train_config.exists() else {}
