"""What the command tells the worker of a stretch, and what that leaves behind in its folder."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, PlainSerializer

from framework.launching.request import LaunchRequest
from framework.run_folder.json_files import read_json, replace_text
from framework.verify.against.record import Launch, Values

JOURNALS = "steps-after-{}.jsonl"  # one for each stage
_Fraction = Annotated[Any, AfterValidator(Fraction), PlainSerializer(str)]  # which older pydantic does not know


class Orders(BaseModel):
    request: LaunchRequest
    launch: Launch
    latest_overrides: list[str]  # the --set values that the run ended with
    patterns: list[str]  # for parameters, in the run's config
    eval_batch_size: int | None  # of the evaluation that the run began with
    checkpoint: Path | None
    end: int
    evaluates: bool
    nudge: float = 0.0  # the share by which to disturb the weights, as rounding might


class Facts(BaseModel):
    """Beside the journals and metrics. The worker writes them as it learns them, for it may fail at any point."""

    config: dict[str, Any] | None = None  # today's, as a record has it
    latest_config: dict[str, Any] | None = None  # the same with the run's latest --set values, and not the stretch's
    as_written: dict[str, Any] = {}  # the same without any --set value
    conditions: dict[str, Any] = {}  # for the same bits
    repeatable: bool = False
    tolerance: float = 0.0
    has_begun: bool = False  # the trainer was built, and the checkpoint loaded
    selected: dict[str, list[int]] = {}  # the numbers of the parameters that each pattern matches
    samples_in: dict[int, dict[str, _Fraction]] = {}  # by stage, the samples of each unit that a length may have
    has_runs_trial: bool = False  # its first evaluation has had the batches that the run's had
    left_behind: list[str] = []  # of the checkpoint's state
    evaluation: Values = {}  # of the checkpoint
    has_after_evaluation: bool = False
    draws: bool = False  # whether the first forward pass drew random numbers on the device
    reached: int | None = None  # the iteration at which it ended, unless it failed
    names: dict[str, list[str]] | None = None  # those that a checkpoint would have had at the end
    packages: dict[str, str] = {}  # the installed ones, with their versions
    modules: list[str] = []  # those that were imported

    def write(self, folder: Path) -> None:
        replace_text(folder / "facts.json", self.model_dump_json(), durable=False)

    @classmethod
    def read(cls, folder: Path) -> "Facts":
        return cls.model_validate(read_json(folder / "facts.json"))
