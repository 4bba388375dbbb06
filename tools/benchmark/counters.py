"""What Linux has counted for this process: its memory, and the bytes on each of its connections."""

import os
import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

Connection = tuple[Any, Any]  # this end's address, and the other's
_BYTES_RECEIVED = struct.Struct("128xQ")  # in the kernel's tcp_info


def bytes_received() -> dict[Connection, int]:
    """The payload of each open TCP connection so far."""
    received = {}
    for descriptor in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # it is closed by now, or is no connection of TCP's
            if descriptor.readlink().name.startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor.name))) as end:
                    info = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                    received[_address(end.getsockname()), _address(end.getpeername())] = _BYTES_RECEIVED.unpack(info)[0]
    return received


def _address(address: Any) -> tuple[str, int]:
    """A server that listens on both protocols writes an IPv4 address in another way than its client does."""
    return address[0].removeprefix("::ffff:"), address[1]


def memory() -> int:
    """Resident bytes, without the pages of libraries and other files."""
    return _status("VmRSS") - _status("RssFile")


def peak_memory() -> int:
    """The same at its highest, since `reset_peak_memory`."""
    return _status("VmHWM") - _status("RssFile")


def reset_peak_memory() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _status(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(f"{name}:")).split()[1])
