"""`samerun report`: one page that needs nothing else."""

import base64
import math
import mimetypes
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from framework.errors import import_extra
from framework.report.charts import Figure, colour, curve_charts
from framework.report.formats import columns_of, show
from framework.report.listing import list_groups, list_runs, ranked
from framework.report.runs import Run, differing_keys
from framework.report.tables import headline_metrics
from framework.run_folder.curves import is_evaluation, pictures, read_rows, training_pictures

_MOST_DRAWN, _MOST_WITH_PICTURES = 50, 8
_LARGEST_PICTURE = 2**20  # bytes


def render(runs: list[Run], sections: Mapping[str, Sequence[Figure]] | None = None) -> str:
    """`sections` has further figures, which come first."""
    plotly = import_extra("plotly.offline", "plotly", "samerun report")
    jinja = import_extra("jinja2", "jinja2", "samerun report")
    runs, differing, groups = ranked(runs), differing_keys(runs), list_groups(runs).brief
    template = jinja.Template(_asset("page.html"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page: str = template.render(
        runs=list_runs(runs).brief,
        deviations={run.name: run.summary["deviations"] for run in runs if run.deviations},
        groups=groups if len(groups) < len(runs) and "seed" in differing else [],
        drawn=min(len(runs), _MOST_DRAWN),
        sections={**(sections or {}), **curve_charts(runs[:_MOST_DRAWN], headline_metrics(runs))},
        galleries=[gallery for run in runs[:_MOST_WITH_PICTURES] if (gallery := _gallery(run))],
        shared={key: value for key, value in runs[0].config.items() if key not in differing},
        show=show,
        colour=colour,
        columns_of=columns_of,
        plotly=plotly.get_plotlyjs(),
        script=_asset("page.js"),
        style=_asset("page.css"),
    )
    return page


def _asset(name: str) -> str:
    return (resources.files("framework.report") / name).read_text(encoding="utf-8")


def _gallery(run: Run) -> dict[str, Any] | None:
    """The pictures of its best evaluation, or else of its latest, and the latest that training has logged."""
    if not run.folder.train_predictions.exists():
        return None
    rows = {row["iter"]: row for row in read_rows(run.folder.metrics) if is_evaluation(row)}
    row = rows.get((run.summary.get("best") or {}).get("iter")) or rows.get(max(rows, default=0))
    files = (pictures(run.folder, row) if row else {}) | training_pictures(run.folder, -1, math.inf)
    images = {
        name: f"data:{mimetypes.guess_type(file.name)[0]};base64,{base64.b64encode(file.read_bytes()).decode()}"
        for name, file in files.items()
        if file.stat().st_size <= _LARGEST_PICTURE
    }
    return {"run": run.name, "iter": row and row["iter"], "images": images} if images else None
