"""What a run computed, as far as it is on record, and the small file that `--save` makes of that."""

import bisect
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from framework.config.identity import deciding_keys
from framework.config.overrides import parse_override
from framework.errors import UsageError
from framework.launching.devices import MOST_PROCESSES
from framework.run_folder.json_files import replace_text

FORMAT = 1
_FORMAT_KEY = "samerun_record"
_FIRST_KEPT, _KEPT_OF_STAGE, _LATER_KEPT, _EVALUATIONS_KEPT = 20, 3, 12, 4  # iterations in a saved record
# The values of a step, in the order in which they arise. Any other name is a metric of an evaluation.
OF_TRAINING = ("lr", "lowest_lr", "loss", "batch_loss", "grad_norm", "movement", "buffers")

Values = dict[str, float | None]  # None stands for one that is not finite


class Launch(BaseModel):
    """How the run computed its steps, from `start` up to the next launch's."""

    start: int = Field(ge=0)
    overrides: list[str] = []  # its --set values, and the numbers that the config file had then and lost later
    edited: list[str] = []  # other keys that were edited later, whose values cannot be given back
    processes: int = Field(ge=1, le=MOST_PROCESSES)
    cut_for: int = Field(ge=1)
    micro_batch_size: int | None = Field(default=None, ge=1)
    device: str | None = None
    threads: int | None = Field(default=None, ge=1)
    conditions: dict[str, Any] = {}  # for the same bits
    repeatable: bool = False  # False too if its conditions are not known for sure
    tolerance: float = Field(default=0.0, ge=0, le=1)
    packages: str = ""  # like "numpy=2.1.0 torch=2.3.1"

    def continues(self, before: "Launch", is_stream: bool) -> bool:
        """Whether one launch would have computed the steps of both, apart from rounding."""
        cuts_alike = self.micro_batch_size is not None or self.cut_for == before.cut_for
        reads_alike = not is_stream or self.processes == before.processes
        return cuts_alike and reads_alike and self._settings() == before._settings()

    def _settings(self) -> tuple[Any, ...]:
        values = dict(map(parse_override, self.overrides))
        return deciding_keys(values), values.get("seed"), self.edited, self.micro_batch_size


class FirstBatch(BaseModel):
    """The first micro-batch of a step that begins a journal."""

    size: int
    indices: list[int] = []
    samples: dict[str, list[tuple[Any, float | None, float | None]]] = {}
    matrices: int | None = None  # a checksum of the shapes of those whose movement is recorded
    eval_batch_size: int | None = Field(default=None, ge=1)
    generators: list[str] | None = None


class Record(BaseModel):
    config: dict[str, Any] = {}  # of the latest launch: the keys that decide a result
    overrides: list[str] | None = None  # the --set values that went into `config`
    launches: list[Launch] = Field(min_length=1)
    stage_ends: list[int] = []
    first_batches: dict[int, FirstBatch] = {}  # by iteration
    steps: dict[int, Values]  # by iteration. 0 has the evaluation of a batch that the run began with.

    @property
    def latest_overrides(self) -> list[str]:
        """A file that does not list them has only those of its last launch, which later ones may have replaced."""
        if self.overrides is not None:
            return self.overrides
        values = {text: parse_override(text) for text in self.launches[-1].overrides}
        return [text for text, (key, value) in values.items() if self.config.get(key, value) == value]

    def launch_of(self, iteration: int) -> Launch | None:
        """The one that took this step. A run that began at another's checkpoint may not know."""
        return next((launch for launch in reversed(self.launches) if launch.start < iteration), None)

    def next_change(self, start: int) -> int | None:
        """The first iteration beyond `start` after which the run went on with other settings."""
        first, is_stream = self.launch_of(start + 1), any(not batch.indices for batch in self.first_batches.values())
        later = (launch for launch in self.launches if launch.start > start)
        return next((launch.start for launch in later if not (first and launch.continues(first, is_stream))), None)

    def within_reach(self, start: int) -> list[int]:
        """The recorded iterations that training on from `start` comes to."""
        change = self.next_change(start)
        return [at for at in sorted(self.steps) if at > start and (change is None or at <= change)]

    def evaluation_at(self, iteration: int) -> Values:
        return {name: value for name, value in self.steps.get(iteration, {}).items() if name not in OF_TRAINING}

    def without_checkpoints(self) -> "Record":
        """The first steps, and a few later ones for whoever trains on that far. As small for a run of any length."""
        reached = self.within_reach(0) if self.launch_of(1) else []
        evaluated = [at for at in reached if self.evaluation_at(at)]
        kept = {0, *reached[:_FIRST_KEPT], *_thinned(reached[_FIRST_KEPT:], _LATER_KEPT)}
        kept.update(_thinned(evaluated, _EVALUATIONS_KEPT))
        for end in self.stage_ends:
            kept.update([at for at in reached if at > end][:_KEPT_OF_STAGE])
        first, *later = self.launches
        others = [launch for launch in later if launch.start < max(kept) and not _computes_alike(launch, first)]
        rest = [launch.model_copy(update={"repeatable": False, "packages": ""}) for launch in others[:1]]
        return Record(
            config=self.config,
            overrides=self.latest_overrides,
            launches=[first, *rest],
            stage_ends=self.stage_ends,
            first_batches={at: batch for at, batch in self.first_batches.items() if at == 1},
            steps={at: self.steps[at] for at in sorted(kept & self.steps.keys())},
        )

    def save(self, file: Path) -> None:
        """It replaces only an earlier record."""
        if file.exists() and _FORMAT_KEY not in _parsed(file):
            raise UsageError(f"--save would overwrite {file}, which is not a record. Choose another file.")
        content = {_FORMAT_KEY: FORMAT, **self.model_dump(mode="json")}
        steps = ",\n".join(f'    "{at}": {json.dumps(values)}' for at, values in content.pop("steps").items())
        lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in content.items())
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            replace_text(file, f'{{\n{lines}  "steps": {{\n{steps}\n  }}\n}}\n')  # a line for each step, to read a diff
        except OSError as error:
            raise UsageError(f"--save cannot write to {file}: {error.strerror}. Choose another file.") from None

    @classmethod
    def load(cls, file: Path) -> "Record":
        content = _parsed(file)
        if _FORMAT_KEY not in content:
            raise UsageError(
                f"{file} is not a record in valid JSON. Give --against a run's folder, or a file from --save."
            )
        if content[_FORMAT_KEY] != FORMAT:
            raise UsageError(f"{file} has format {content[_FORMAT_KEY]!r}, from a newer Samerun. Upgrade to open it.")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            place, problem = ".".join(map(str, error.errors()[0]["loc"])), error.errors()[0]["msg"]
            raise UsageError(f"{file} is damaged ({place}: {problem}). Write it again with --save.") from None


def _parsed(file: Path) -> dict[str, Any]:
    """Empty, unless it is a JSON object."""
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}. Check the path and its permissions.") from None
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _computes_alike(launch: Launch, other: Launch) -> bool:
    return launch.repeatable and (launch.conditions, launch.packages) == (other.conditions, other.packages)


def _thinned(iterations: Sequence[int], count: int) -> Iterable[int]:
    """The first, the last, and between them more of the early ones, which take less time to reach."""
    if not iterations:
        return ()
    first, last = iterations[0], iterations[-1]
    points = (round(first * (last / first) ** (number / (count - 1))) for number in range(count))
    return (iterations[bisect.bisect_left(iterations, point)] for point in points)
