"""Taking over logging and `print` for the length of a run, and giving them back."""

import builtins
import functools
import logging
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from framework.logs.handlers import Console, LogFile

# The filter below would drop their debug records too, but only after each was built: PIL makes several per image.
_CHATTY_LIBRARIES = ("PIL", "matplotlib", "urllib3", "h5py", "penman", "numba", "filelock", "fsspec")
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


@contextmanager
def capture_logs(rank: int, world_size: int) -> Iterator[LogFile]:
    """Rank 0 reports everything, and the other ranks their warnings and errors. Nested calls share the outer one."""
    root = logging.getLogger()
    for handler in root.handlers:
        if isinstance(handler, LogFile):
            yield handler
            return
    tag = f"[rank {rank}] " if world_size > 1 else ""
    log_file = LogFile(tag)
    with ExitStack() as undo:
        undo.callback(log_file.close_file)
        _make_room(root, undo)
        for handler in (Console(tag), log_file):
            handler.addFilter(_is_not_library_chatter)
            if rank != 0:
                handler.setLevel(logging.WARNING)
            root.addHandler(handler)
            undo.callback(root.removeHandler, handler)
        _set_level(root, logging.DEBUG, undo)
        for library in map(logging.getLogger, _CHATTY_LIBRARIES):
            _set_level(library, library.level or logging.WARNING, undo)
        logging.captureWarnings(True)
        undo.callback(logging.captureWarnings, False)
        _replace_print(rank, undo)
        yield log_file


@contextmanager
def announcing() -> Iterator[None]:
    """Show Samerun's own records on the console, in a process that runs no training itself."""
    ours, console = logging.getLogger("framework"), Console("")
    with ExitStack() as undo:
        ours.addHandler(console)
        undo.callback(ours.removeHandler, console)
        _set_level(ours, logging.INFO, undo)
        undo.callback(setattr, ours, "propagate", ours.propagate)
        ours.propagate = False
        yield


def _make_room(root: logging.Logger, undo: ExitStack) -> None:
    """A script's own console handler would repeat our lines, and its other handlers never asked for debug records."""
    for handler in list(root.handlers):
        if getattr(handler, "stream", None) in (sys.stdout, sys.stderr):
            root.removeHandler(handler)
            undo.callback(root.addHandler, handler)
        else:
            _set_level(handler, max(handler.level, root.level), undo)


def _set_level(target: logging.Logger | logging.Handler, level: int, undo: ExitStack) -> None:
    undo.callback(target.setLevel, target.level)
    target.setLevel(level)


def _is_not_library_chatter(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG or record.name == "root" or not record.pathname.startswith(_LIBRARY_FOLDERS)


def _replace_print(rank: int, undo: ExitStack) -> None:
    original = builtins.print

    @functools.wraps(original)
    def print_on_rank_zero(*values: Any, force: bool = False, file: Any = None, **options: Any) -> None:
        # Only stdout is silenced: tracebacks are printed too, to stderr or into a string.
        if rank == 0 or force or file not in (None, sys.stdout):
            original(*values, file=file, **options)

    builtins.print = print_on_rank_zero
    undo.callback(setattr, builtins, "print", original)
