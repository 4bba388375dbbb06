"""`samerun report --watch`: writing the page again whenever a run has moved on.

A page from a file cannot fetch, but it can load a script. So a tiny one beside it says which edition is the newest.
That needs no server, and so works through any shared or mounted folder.
"""

import logging
import shutil
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from framework.report.page import render
from framework.report.runs import Run
from framework.report.verdicts import Leaderboard
from framework.run_folder.json_files import replace_text
from framework.run_folder.texts import text_files

Reading = tuple[list[Run], Sequence[Leaderboard]]
_REST = 4  # times as long as an edition took, so that a long report does not take a core from training


def watch(read: Callable[[], Reading], write: Callable[[str], None], page: Path, interval: float) -> None:
    """Until it is interrupted. The page that it leaves is an ordinary one."""
    beacon, shown = page.with_name(f"{page.name}.js"), None
    _warn_only_once()
    try:
        while True:
            started, (runs, leaderboards) = time.monotonic(), read()
            if (news := _news(runs, leaderboards)) != shown:
                edition = {"edition": uuid.uuid4().hex, "beacon": f"./{quote(beacon.name)}", "seconds": interval}
                write(render(runs, leaderboards, edition | {"time": time.strftime("%H:%M:%S")}))
                replace_text(beacon, f'newestEdition("{edition["edition"]}");\n', durable=False)
                shown = news
            for copy in (run.folder.path for run in runs if run.url):
                shutil.rmtree(copy, ignore_errors=True)
            time.sleep(max(interval, _REST * (time.monotonic() - started)))
    except KeyboardInterrupt:
        write(render(*read()))
    finally:
        with suppress(OSError):
            beacon.unlink()


def _news(runs: Sequence[Run], leaderboards: Sequence[Leaderboard]) -> str:
    """Differs whenever the page would."""
    of_runs = [(run.name, run.summary, run.entry, list(map(_size, _growing_files(run)))) for run in runs]
    return repr((of_runs, [(board.winner, board.tally, board.failures) for board in leaderboards]))


def _growing_files(run: Run) -> list[Path]:
    return [run.folder.metrics, run.folder.train_log, *text_files(run.folder.train_images).values()]


def _size(file: Path) -> int | None:
    with suppress(OSError):
        return file.stat().st_size
    return None


def _warn_only_once() -> None:
    said = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        was_said = record.getMessage() in said
        said.add(record.getMessage())
        return not was_said

    for name in ("framework.report.runs", "framework.search.report_sections"):
        logging.getLogger(name).addFilter(is_new)
