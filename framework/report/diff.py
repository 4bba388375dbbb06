"""`samerun diff`: what differs between two runs, and where their results part."""

import difflib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from framework.checkpoint.reading import iteration_of, read_checkpoint
from framework.config.plain import describe_changes
from framework.errors import UsageError, abridge
from framework.mirror.bucket import is_url
from framework.mirror.reading import MirroredRun
from framework.nested import fingerprint
from framework.report.runs import Run
from framework.run_folder.curves import read_rows
from framework.run_folder.json_files import Row
from framework.source.record import code_versions
from framework.state.migrations import migrate

_MOST_LINES, _MOST_TENSORS = 40, 12
_UNKNOWN = ["not on record for both runs"]


class Difference:
    def __init__(self, first: str, second: str) -> None:
        self._runs = _read(first), _read(second)
        self.results_differ = False  # known once the lines have been read
        self._parted_at: int | None = None

    def lines(self) -> Iterator[str]:
        one, other = self._runs
        yield from (f"A: {one.place}", f"B: {other.place}", "Changes read A -> B.")
        sections = {
            "Config": lambda: describe_changes(one.config, other.config),
            "Code": self._code,
            "Packages": self._packages,
            "Hardware": self._hardware,
            "Deviations": self._deviations,
            "Curves": self._curves,
            "Tensors": self._tensors,
        }
        for title, find in sections.items():
            found = list(find()) or ["none" if title == "Deviations" else "the same"]
            yield ""
            yield from [f"{title}: {found[0]}"] if len(found) == 1 else [f"{title}:", *(f"  {line}" for line in found)]

    def _versions(self) -> Iterator[tuple[str, Row, Row]]:
        """The code that each run had, for every stretch in which either had other code."""
        one, other = (code_versions(run.folder) for run in self._runs)
        starts = sorted({version["iter"] for version in (*one[1:], *other[1:])} | {0}) if one and other else []
        for start in starts:
            mine, theirs = ([v for v in all_ if v["iter"] <= start or v is all_[0]][-1] for all_ in (one, other))
            yield f"from iteration {start + 1}: " if start else "", mine, theirs

    def _code(self) -> Iterator[str]:
        versions, shown = list(self._versions()), set[tuple[str, str | None, str | None]]()
        yield from () if versions else _UNKNOWN
        for since, *pair in versions:
            files = [self._by_role(run, version) for run, version in zip(self._runs, pair, strict=True)]
            for role in sorted(files[0].keys() | files[1].keys()):
                names = [of_run.get(role) for of_run in files]
                digests = [version["files"].get(name) for version, name in zip(pair, names, strict=True)]
                if digests[0] != digests[1] and (role, *digests) not in shown:
                    shown.add((role, digests[0], digests[1]))
                    yield since + role + ("" if all(names) else f", only in {'A' if names[0] else 'B'}")
                    copies = [
                        run.folder.code / v["folder"] / str(n)
                        for run, v, n in zip(self._runs, pair, names, strict=True)
                    ]
                    yield from _changed_lines(*copies) if all(map(Path.is_file, copies)) else ()

    @staticmethod
    def _by_role(run: Run, version: Row) -> dict[str, str]:
        """Two runs' config files have other names, and are still to be compared."""
        own = "output/{}/{}/{}/{}.py".format(*(names := run.folder.read_record().get("config") or [""] * 3), names[-1])
        return {"the config file" if name == own else name: name for name in version["files"]}

    def _packages(self) -> list[str]:
        versions = list(self._versions())
        changes = {
            change: since for since, *pair in versions[::-1] for change in _changes(*(v["packages"] for v in pair))
        }
        return [since + change for change, since in changes.items()] if versions else _UNKNOWN

    def _hardware(self) -> list[str]:
        one, other = (list(_stretches(run.record.get("launches", []))) for run in self._runs)
        return [] if one == other else [*(f"A {line}" for line in one), *(f"B {line}" for line in other)]

    def _deviations(self) -> Iterator[str]:
        for letter, run in zip("AB", self._runs, strict=True):
            yield from (f"{letter} at iteration {d['iter']}: {d['message']}" for d in run.summary.get("deviations", ()))

    def _curves(self) -> Iterator[str]:
        one, other = (_values(run) for run in self._runs)
        shared = sorted(one.keys() & other.keys())
        if not shared:
            yield "they have no value logged at the same iteration"
            return
        differing = [key for key in shared if one[key] != other[key]]
        if not differing:
            ends = " and ".join(str(max(values)[0]) for values in (one, other))
            yield f"the same, to the last bit, in all {len(shared):,} values that both logged. They end at {ends}"
            return
        self.results_differ, self._parted_at = True, differing[0][0]
        before = max((step for step, _ in shared if step < self._parted_at), default=None)
        yield f"they part at iteration {self._parted_at}" + (
            ", the first that both logged" if before is None else f", and are the same through {before}"
        )
        for key in (key for key in differing if key[0] == self._parted_at):
            yield f"{key[1]}: {one[key]} -> {other[key]}"

    def _tensors(self) -> Iterator[str]:
        one, other = ({iteration_of(file): file for file in run.folder.checkpoints()} for run in self._runs)
        shared = sorted(step for step in one.keys() & other.keys() if step >= (self._parted_at or 0))
        if not shared:
            yield "the runs have no checkpoint on this disk at the same iteration" + " after that" * bool(
                self._parted_at
            )
            return
        step = shared[0] if self._parted_at else shared[-1]
        names, gaps = compare_weights(one[step], other[step])
        if not gaps:
            yield f"all {len(names)} of the model are the same, to the last bit, at iteration {step}"
            return
        self.results_differ = True
        yield f"{len(gaps)} of the model's {len(names)} differ at iteration {step}"
        largest = sorted(gaps, key=lambda name: -gaps[name][0])
        yield from (f"{name}: {gaps[name][1]}" for name in largest[:_MOST_TENSORS])
        if rest := largest[_MOST_TENSORS:]:
            yield f"and {abridge(rest, 4)}"
        if same := [name for name in names if name not in gaps]:
            yield f"the same: {abridge(same, 6)}"


def compare_weights(one: Path, other: Path) -> tuple[list[str], dict[str, tuple[float, str]]]:
    """The names of two checkpoints' tensors, and how far apart those are that differ."""
    mine, theirs = (_weights(migrate(read_checkpoint(file, with_optimizer=False))) for file in (one, other))
    names = list(mine | theirs)
    return names, {name: gap for name in names if (gap := _gap(mine.get(name), theirs.get(name))) is not None}


def _read(given: str) -> Run:
    if is_url(given):
        return Run.fetch(MirroredRun(given), with_curves=True)
    if not (Path(given).expanduser() / "summary.json").is_file():
        raise UsageError(f"{given} is not a run's folder: it has no summary.json. `samerun runs` lists the runs.")
    return Run.read(Path(given))


def _changes(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    names = sorted(name for name in {*one, *other} if one.get(name) != other.get(name))
    return [f"{name}: {one.get(name, 'none')} -> {other.get(name, 'none')}" for name in names]


def _changed_lines(one: Path, other: Path) -> Iterator[str]:
    old, new = (file.read_text(encoding="utf-8", errors="replace").splitlines() for file in (one, other))
    lines = list(difflib.unified_diff(old, new, n=1, lineterm=""))[2:]
    yield from (f"    {line}" for line in lines[:_MOST_LINES])
    if len(lines) > _MOST_LINES:
        yield f"    and {len(lines) - _MOST_LINES} more lines: diff {one} {other}"


def _stretches(launches: list[Row]) -> Iterator[str]:
    """A line for each launch on other hardware than the one before."""
    before = None
    for launch in launches:
        hardware = launch.get("hardware")
        now = f"{launch['processes']} process(es)" + (
            " on {device} ({processor}), {threads} thread(s) each".format(**hardware) if hardware else ""
        )
        if now != before:
            yield f"from iteration {launch['iter'] + 1}: {now}"
        before = now


def _values(run: Run) -> dict[tuple[int, str], Any]:
    rows = read_rows(run.folder.metrics)
    return {
        (row["iter"], name): row[name] for row in rows for name in row if "/" in name and not name.startswith("time/")
    }


def _weights(saved: Mapping[str, Any]) -> dict[str, Any]:
    """With those that are evaluated in the model's place."""
    others = {
        f"{key}: {name}": value for key in ("ema", "evaluation_weights") for name, value in saved.get(key, {}).items()
    }
    return {**saved["model"], **(saved.get("frozen") or {}), **others}


def _gap(one: Any, other: Any) -> tuple[float, str] | None:
    """How far apart two entries of a state dict are: a number to sort by, and in words. Text is a fingerprint."""
    if one is None or other is None:
        return math.inf, f"only in {'B' if one is None else 'A'}"
    digests = [value if isinstance(value, str) else fingerprint(value) for value in (one, other)]
    if digests[0] == digests[1]:
        return None
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return math.inf, "differs"
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return math.inf, f"{one.dtype} {tuple(one.shape)} -> {other.dtype} {tuple(other.shape)}"
    one, other = one.to_dense().double(), other.to_dense().double()
    share = ((one - other).norm() / one.norm().maximum(other.norm())).nan_to_num().item()
    return share, f"by {share:.2g} of its norm, and at most by {(one - other).abs().max():.2g}"
