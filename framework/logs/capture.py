"""Taking over logging and `print` for the length of a run, and giving them back."""

import builtins
import functools
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from framework.config.secrets import without_known_secrets
from framework.logs.handlers import Console, LogFile
from framework.logs.streams import forget_if_unread, reopen_closed_streams
from framework.source.imported import LIBRARY_FOLDERS

# The filter below would drop their debug records too, but only after each was built: PIL makes several per image.
_CHATTY_LIBRARIES = ("PIL", "matplotlib", "urllib3", "h5py", "penman", "numba", "filelock", "fsspec", "httpx", "httpx2")
_captured: "tuple[Console, LogFile] | None" = None


@contextmanager
def capture_logs(rank: int, world_size: int) -> Iterator[LogFile]:
    """Rank 0 reports everything, and the other ranks their warnings and errors. Nested calls share the outer one."""
    global _captured
    _keep_our_loggers_enabled()
    if _captured is not None:
        yield _captured[1]
        return
    root, tag = logging.getLogger(), f"[rank {rank}] " if world_size > 1 else ""
    handlers = console, log_file = Console(tag), LogFile(tag)
    with ExitStack() as undo:
        reopen_closed_streams()
        undo.callback(log_file.close_file)
        for handler in handlers:
            handler.addFilter(_is_not_library_chatter)
            if rank != 0:
                handler.setLevel(logging.WARNING)
            undo.callback(root.removeHandler, handler)
        _keep_attached(root, handlers, undo)
        for logger in (root, logging.getLogger("framework")):  # ours too, because the user's code may set the root's
            _set_level(logger, logging.DEBUG, undo)
        for library in map(logging.getLogger, _CHATTY_LIBRARIES):
            _set_level(library, library.level or logging.WARNING, undo)
        logging.captureWarnings(True)
        undo.callback(logging.captureWarnings, False)
        _replace_print(rank, undo)
        _captured = console, log_file
        try:
            yield log_file
        finally:
            _captured = None


def show_debug_records() -> None:
    """The user's own, on the console too, for as long as the logs are captured."""
    if _captured is not None and _captured[0].level == logging.INFO:
        _captured[0].setLevel(logging.DEBUG)


def _keep_attached(root: logging.Logger, handlers: Sequence[logging.Handler], undo: ExitStack) -> None:
    """`basicConfig(force=True)` and `dictConfig` take the root's handlers away, at any moment and with no hook.

    So each record, as it is made, first puts them back.
    """
    make_record = logging.getLogRecordFactory()

    def attach() -> None:
        if any(handler not in root.handlers for handler in handlers):
            root.handlers = [handler for handler in root.handlers if handler not in handlers]
            _make_room(root, undo)
            root.handlers += handlers

    def attach_and_make_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        if _captured is not None and _captured[0] in handlers:  # the user's own factory may call this for ever
            attach()
        return make_record(*args, **kwargs)

    def give_back() -> None:
        if logging.getLogRecordFactory() is attach_and_make_record:
            logging.setLogRecordFactory(make_record)

    attach()
    logging.setLogRecordFactory(attach_and_make_record)
    undo.callback(give_back)


class _NeverDisabled(logging.Logger):
    disabled = property(lambda self: False, lambda self, value: None)


def _keep_our_loggers_enabled() -> None:
    """By default, `dictConfig` and `fileConfig` disable every logger that exists."""
    logging.getLogger("py.warnings")
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if type(logger) is logging.Logger and (name.startswith("framework.") or name == "py.warnings"):
            logger.__class__ = _NeverDisabled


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
    return record.levelno > logging.DEBUG or record.name == "root" or not record.pathname.startswith(LIBRARY_FOLDERS)


def _replace_print(rank: int, undo: ExitStack) -> None:
    original = builtins.print

    @functools.wraps(original)
    def print_on_rank_zero(*values: Any, force: bool = False, file: Any = None, **options: Any) -> None:
        # Only stdout is silenced: tracebacks are printed too, to stderr or into a string.
        if rank == 0 or force or file not in (None, sys.stdout):
            if file in (None, sys.stdout, sys.stderr):  # which a study or Slurm keeps in a file
                values = tuple(without_known_secrets(str(value)) for value in values)
            try:
                original(*values, file=file, **options)
            except OSError as error:
                if not forget_if_unread(file or sys.stdout, error):
                    raise

    builtins.print = print_on_rank_zero
    undo.callback(setattr, builtins, "print", original)
