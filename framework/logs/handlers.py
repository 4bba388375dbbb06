"""The two places that a record goes: the console and the run's log file."""

import logging
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from pygments import highlight
from pygments.formatters import TerminalFormatter
from pygments.lexers.data import YamlLexer
from termcolor import colored
from tqdm import tqdm

from framework.config.secrets import masked_output
from framework.logs.streams import forget_if_unread

# For the `extra` argument of a logging call.
FILE_ONLY = {"file_only": True}
AS_YAML = {"as_yaml": True}

_COLOUR_CODES = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, colour: str, stream: TextIO) -> str:
    return colored(text, colour, force_color=True) if wants_colour(stream) else _COLOUR_CODES.sub("", text)


class Console(logging.Handler):
    """Information goes to stdout and warnings to stderr, above the progress bar if there is one."""

    def __init__(self, rank_tag: str) -> None:
        super().__init__(logging.INFO)
        self.rank_tag = rank_tag
        self.addFilter(lambda record: not getattr(record, "file_only", False))
        self.addFilter(lambda record: record.levelno > logging.DEBUG or not record.name.startswith("framework."))

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        try:
            text = masked_output(self.format(record)).rstrip()
            if not wants_colour(stream):
                text = _COLOUR_CODES.sub("", text)
            elif getattr(record, "as_yaml", False):
                text = highlight(text, YamlLexer(), TerminalFormatter()).rstrip()
            if record.levelno >= logging.WARNING:
                colour = "yellow" if record.levelno == logging.WARNING else "red"
                text = f"{paint(f'{self.rank_tag}{record.levelname.lower()}:', colour, stream)} {text}"
            clock = paint(logging.Formatter().formatTime(record, "%H:%M:%S"), "green", stream)
            with tqdm.external_write_mode(stream, nolock=True):
                stream.write(f"{clock} {text}\n")  # in one piece, so that ranks don't mix their lines
                stream.flush()
        except Exception as error:
            if not forget_if_unread(stream, error):
                self.handleError(record)


class LogFile(logging.Handler):
    """Holds records back until `open`: a launch that fails its checks must not touch an earlier run's log."""

    def __init__(self, rank_tag: str) -> None:
        super().__init__(logging.DEBUG)
        layout = f"%(asctime)s %(levelname)s {rank_tag}%(message)s"
        self.setFormatter(logging.Formatter(layout, "%Y-%m-%d %H:%M:%S"))
        self.descriptor: int | None = None
        self._held: list[str] = []

    def open(self, path: Path) -> None:
        self.close_file()
        self.descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)  # every rank appends
        self._write_held()

    def close_file(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._held.append(masked_output(_COLOUR_CODES.sub("", self.format(record))).rstrip() + "\n")
        except Exception:
            self.handleError(record)
        self._write_held()

    def _write_held(self) -> None:
        if self.descriptor is not None:
            text, self._held = "".join(self._held), []
            with suppress(OSError):  # a full disk is reported by the save that it breaks
                os.write(self.descriptor, text.encode(errors="backslashreplace"))
