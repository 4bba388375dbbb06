"""`samerun report --watch`: writing the page again whenever a run has moved on.

A page from a file cannot fetch, but it can load a script. So a tiny one beside it says which edition is the newest.
That needs no server, and so works through any shared or mounted folder. The script is written again every few seconds,
so that the page can tell runs that rest from a command that was killed or frozen.
"""

import json
import logging
import shutil
import threading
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
_LONGEST_BEAT = 5  # seconds


class _Beacon:
    """The script beside the page. A thread keeps it fresh, because one look at many runs can outlast many beats."""

    def __init__(self, page: Path, interval: float) -> None:
        self.file, self.seconds = page.with_name(f"{page.name}.js"), min(interval, _LONGEST_BEAT)
        self.edition: str | None = None
        self.looking_since: float | None = None
        self._has_ended, self._writing = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "_Beacon":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        self._thread.join()
        with suppress(OSError):
            self.file.unlink()

    def write(self) -> None:
        with self._writing:
            since = self.looking_since
            news = {"edition": self.edition, "beat": time.time(), "busy": time.monotonic() - since if since else 0}
            replace_text(self.file, f"heartbeat({json.dumps(news)});\n", durable=False)

    def _beat(self) -> None:
        while not self._has_ended.wait(self.seconds):
            if self.edition:
                with suppress(OSError):  # the page then says that the command is silent
                    self.write()


def watch(read: Callable[[], Reading], write: Callable[[str], None], page: Path, interval: float) -> None:
    """Until it is interrupted. The page that it leaves is an ordinary one."""
    shown = None
    _warn_only_once()
    with _Beacon(page, interval) as beacon:
        facts = {"beacon": f"./{quote(beacon.file.name)}", "seconds": beacon.seconds}
        try:
            while True:
                started = beacon.looking_since = time.monotonic()
                runs, leaderboards = read()
                if (news := _news(runs, leaderboards)) != shown:
                    edition = uuid.uuid4().hex
                    write(render(runs, leaderboards, facts | {"edition": edition, "written": time.time()}))
                    shown, beacon.edition = news, edition
                    beacon.write()
                for copy in (run.folder.path for run in runs if run.url):
                    shutil.rmtree(copy, ignore_errors=True)
                beacon.looking_since = None
                time.sleep(max(interval, _REST * (time.monotonic() - started)))
        except KeyboardInterrupt:
            write(render(*read()))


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
