"""Which steps to train again, and from where."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from framework.verify.against.record import OF_TRAINING, Launch, Record

FURTHEST = 1000  # steps that are trained beyond --steps, where nothing nearer can be compared


@dataclass(frozen=True)
class Stretch:
    start: int  # the iterations that are done before it
    end: int
    checkpoint: Path | None
    launch: Launch
    evaluates: bool = False  # its checkpoint, before the first step
    latest_overrides: list[str] = field(default_factory=list)  # the run's, for today's config to be compared with

    def with_overrides(self, own: list[str], latest: list[str]) -> "Stretch":
        return replace(self, launch=self.launch.model_copy(update={"overrides": own}), latest_overrides=latest)

    def __str__(self) -> str:
        origin = self.checkpoint.parent.name if self.checkpoint else "the start"
        if self.end == self.start:
            return f"The evaluation of {origin}"
        return f"{describe_steps(self.start + 1, self.end)}, from {origin}"


def describe_steps(first: int, last: int) -> str:
    return f"Iterations {first} to {last}" if last > first else f"Iteration {first}"


def choose_stretches(record: Record, checkpoints: Mapping[int, Path], steps: int) -> list[Stretch]:
    """The start, the start of each later stage, and the latest checkpoint that has recorded steps after it."""
    found = {at: _stretch_from(record, at, file, steps) for at, file in {0: None, **checkpoints}.items()}
    possible = {at: stretch for at, stretch in found.items() if stretch is not None}
    later = [stretch for at, stretch in sorted(possible.items()) if at > 0]
    near = [stretch for stretch in later if stretch.end - stretch.start <= steps] or later
    # After a pause only one loss is on record, which shows nothing of an update.
    latest = [*near[-1:], *[stretch for stretch in near if stretch.end - stretch.start > 1][-1:]]
    starts = {0, *record.stage_ends, *(stretch.start for stretch in latest)}
    chosen = [possible[at] for at in sorted(starts & possible.keys())]
    if not any(_has_whole_evaluation(record, stretch) for stretch in chosen):
        last = max(filter(record.evaluation_at, checkpoints), default=0)
        if last and (launch := record.launch_of(last)):
            chosen.append(Stretch(last, last, checkpoints[last], launch, evaluates=True))
    return [replace(stretch, latest_overrides=record.latest_overrides) for stretch in chosen]


def from_the_start(record: Record, stretch: Stretch) -> Stretch | None:
    """One that comes to the same steps with no checkpoint, if they are near enough."""
    launch = record.launch_of(1)
    is_near = stretch.end <= FURTHEST and stretch.end in record.within_reach(0)
    return replace(stretch, start=0, checkpoint=None, launch=launch, evaluates=False) if launch and is_near else None


def _stretch_from(record: Record, start: int, checkpoint: Path | None, steps: int) -> Stretch | None:
    launch, reached = record.launch_of(start + 1), record.within_reach(start)
    trained = [at for at in reached if record.steps[at].keys() & OF_TRAINING]
    if launch is None or not trained or trained[0] > start + max(steps, FURTHEST):
        return None
    end = max(at for at in reached if at <= max(start + steps, trained[0]))
    # The checkpoint was evaluated with the settings of the launch that saved it.
    evaluates = start > 0 and bool(record.evaluation_at(start)) and record.next_change(start - 1) != start
    return Stretch(start, end, checkpoint, launch, evaluates)


def _has_whole_evaluation(record: Record, stretch: Stretch) -> bool:
    return stretch.evaluates or any(map(record.evaluation_at, range(stretch.start + 1, stretch.end + 1)))
