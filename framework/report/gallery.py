"""The pictures that runs wrote, small enough to go into one page."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from framework.errors import import_extra
from framework.report.runs import Run
from framework.run_folder.checkpoints import iteration_in_name, samples_in_name
from framework.run_folder.curves import PICTURE_LABELS, pictures_in

T = TypeVar("T")

MOST_RUNS = 8
MOST_FRAMES, _MOST_PICTURES = 24, 800  # of one gallery, and of the page
_LARGEST, _ALL = 2**20, 2**25  # bytes of one picture, and of all
_LONGEST_SIDE = 2000  # pixels, of one that has to be shrunk


@dataclass(frozen=True)
class Picture:
    name: str
    source: str | None  # a data URL
    note: str = ""
    panels: Sequence[str] = ()  # what its columns show
    classes: dict[str, str] = field(default_factory=dict)  # their colours


@dataclass(frozen=True)
class Gallery(Generic[T]):
    """Frames that the reader steps through with a slider."""

    run: str
    kind: str
    frames: dict[int, T]  # by iteration
    best: int | None
    total: int | None  # of frames on disk, if that is known
    name: str = ""  # if its frames show one name only

    @property
    def first(self) -> int:
        """The iteration that is shown at first."""
        return max(self.frames) if self.best is None else self.best


def galleries(runs: Sequence[Run]) -> tuple[list[Gallery[list[Picture]]], int]:
    """Those of the first runs that have pictures, and how many runs have any."""
    found = [(run, kinds) for run in runs if (kinds := _frames_by_kind(run))]
    series = [(run, kind, frames) for run, kinds in found[:MOST_RUNS] for kind, frames in kinds.items()]
    widths = sum(max(map(len, frames.values())) for _, _, frames in series)
    most = min(max(_MOST_PICTURES // max(widths, 1), 2), MOST_FRAMES)
    chosen = [spread(frames, most, run.best_iteration) for run, _, frames in series]
    room = min(_ALL // max(sum(len(files) for frames in chosen for files in frames.values()), 1), _LARGEST)
    made = []
    for (run, kind, on_disk), frames in zip(series, chosen, strict=True):
        best = run.best_iteration if kind == "evaluation" and run.best_iteration in frames else None
        shown = {n: [_picture(name, file, room) for name, file in files.items()] for n, files in frames.items()}
        made.append(Gallery(run.name, kind, shown, best, len(on_disk)))
    return made, len(found)


def _frames_by_kind(run: Run) -> dict[str, dict[int, dict[str, Path]]]:
    def steps(folder: Path) -> list[Path]:
        return sorted(folder.glob("epc*"), key=lambda step: samples_in_name(step) or 0)

    kinds = {
        "evaluation": {iteration_in_name(step) or 0: pictures_in(step) for step in steps(run.folder.train_predictions)},
        "training": {
            iteration_in_name(step) or 0: {f"train/{file.stem}": file for file in sorted(step.glob("*.png"))}
            for step in steps(run.folder.train_images)
        },
    }
    kinds = {kind: {n: files for n, files in frames.items() if files} for kind, frames in kinds.items()}
    return {kind: frames for kind, frames in kinds.items() if frames}


def spread(frames: dict[int, T], most: int, best: int | None) -> dict[int, T]:
    """Evenly from the first to the last, and the best."""
    iterations = list(frames)
    kept = {iterations[round(n * (len(frames) - 1) / (most - 1))] for n in range(most)}
    return {n: files for n, files in frames.items() if n in kept or n == best}


def _picture(name: str, file: Path, room: int) -> Picture:
    pillow = import_extra("PIL.Image", "pillow", "A report with pictures")
    try:
        content, note = file.read_bytes(), ""
        image = pillow.open(io.BytesIO(content), formats=("PNG", "JPEG"))
        labels, kind = json.loads(image.info.get(PICTURE_LABELS, "{}")), image.format.lower()
        if len(content) > room:
            note = f"shrunk from {image.width} by {image.height} pixels and {len(content) / 2**20:.1f} MiB"
            content, kind = _shrunk(image, room), "webp"
    except (OSError, ValueError, pillow.DecompressionBombError) as error:
        return Picture(name, None, f"{file.name} cannot be shown ({type(error).__name__}). It is in {file.parent}")
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return Picture(name, source, note, labels.get("panels", ()), labels.get("classes", {}))


def _shrunk(image: Any, room: int) -> bytes:
    if image.mode.startswith("I"):  # of 16 bits, which converting would cut off at 255
        image = image.convert("I").point(lambda value: value / 257)
    image, side = image.convert("RGBA"), min(max(image.size), _LONGEST_SIDE)
    while True:
        image.thumbnail((side, side))
        image.save(file := io.BytesIO(), "WEBP", quality=85, method=0)
        if file.tell() <= room or side <= 64:
            return file.getvalue()
        side = int(side * 0.9 * (room / file.tell()) ** 0.5)
