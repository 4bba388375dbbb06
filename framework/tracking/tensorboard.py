"""TensorBoard event files."""

import html
import os
import re
import textwrap
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framework.config.plain import to_yaml
from framework.errors import import_extra
from framework.tracking.tracker import TrackedRun, Tracker


class TensorBoardTracker(Tracker):
    def __init__(self, log_dir: str | Path | None = None) -> None:
        """With a `log_dir` that many runs share, each gets a folder there."""
        import_extra("tensorboard", "tensorboard", 'Tracking with "tensorboard"')
        from torch.utils.tensorboard import SummaryWriter

        self._open, self._log_dir = SummaryWriter, log_dir

    def start(self, run: TrackedRun) -> int:
        shared = Path(self._log_dir).expanduser() / f"{run.name}-{run.id}" if self._log_dir else None
        kept = min(run.delivered, run.iteration)
        # TensorBoard then forgets what earlier files hold from that step on.
        self._writer = self._open(shared or self._held(run.folder) / "tensorboard", purge_step=kept + 1)
        # Indented, which to TensorBoard's Markdown means: leave it as it is.
        self._writer.add_text("config", textwrap.indent(to_yaml(run.config), "    "), kept + 1)
        return kept

    def _held(self, folder: Path) -> Path:
        """A path that follows a rename. The writer opens its file anew each time, and another run may be there."""
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return held if (held := Path(f"/proc/self/fd/{descriptor}")).is_dir() else folder

    def log(self, iteration: int, values: Mapping[str, float], images: Mapping[str, Path]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, iteration)
        for name, file in images.items():
            with import_extra("PIL.Image", "pillow", "Tracking pictures").open(file) as image:
                self._writer.add_image(name, np.asarray(image.convert("RGB")), iteration, dataformats="HWC")
        self._writer.flush()  # it counts as delivered once this returns

    def log_texts(self, iteration: int, texts: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        for name, rows in texts.items():
            # TensorBoard reads text as Markdown, except within a block of HTML.
            body = "".join(_html_row("td", row.values()) for row in rows)
            self._writer.add_text(name, f"<table>{_html_row('th', rows[0])}{body}</table>", iteration)

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._writer.close()


def _html_row(tag: str, cells: Iterable[Any]) -> str:
    return f"<tr>{''.join(f'<{tag}>{_as_html(cell)}</{tag}>' for cell in cells)}</tr>"


def _as_html(cell: Any) -> str:
    """With its line breaks and its indentation."""
    text = "" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell)
    return re.sub(r"(?m)^ | (?= )", "&nbsp;", html.escape(text.expandtabs(4))).replace("\n", "<br>")
