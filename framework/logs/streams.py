"""Going on when stdout or stderr is closed, or leads nowhere any more."""

import errno
import os
import sys
from typing import Any

from framework.errors import is_disk_full


def reopen_closed_streams() -> None:
    """Or the next file to be opened would get the stream's number, and with it whatever is printed."""
    closed = [
        name
        for name in ("stdin", "stdout", "stderr")
        if getattr(getattr(sys, name), "closed", getattr(sys, name) is None)
    ]
    for name in closed:  # in this order, each takes the lowest free number, which is its own
        stream = open(os.devnull, "r" if name == "stdin" else "w", encoding="utf-8")  # noqa: PTH123, SIM115
        os.set_inheritable(stream.fileno(), True)
        setattr(sys, name, stream)
    if "stdout" in closed:
        print("warning: Standard output is closed, so only a run's own files will show its progress.", file=sys.stderr)


def forget_if_unread(stream: Any, error: Exception) -> bool:
    """Whether the error means that the stream's reader, terminal or disk has gone. The run still has to save."""
    is_gone = isinstance(error, OSError) and (error.errno in (errno.EPIPE, errno.EIO) or is_disk_full(error))
    if not is_gone or stream not in (sys.__stdout__, sys.__stderr__):
        return False
    sink = os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, stream.fileno())
    os.close(sink)
    return True
