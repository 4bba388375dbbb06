"""A network namespace of the benchmark's own, whose loopback device can be slowed down. Needs Linux, and root."""

import ctypes
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BYTES_A_SECOND = 10**9 // 8
_SHAPE = f"tc qdisc add dev lo root tbf rate {8 * BYTES_A_SECOND}bit burst 512kb latency 2s"


@dataclass(frozen=True)
class Link:
    """All ranks share its one queue, in both directions."""

    namespace: str

    def enter(self) -> None:
        """For this thread, and those that it starts from now on."""
        with Path(self.namespace).open() as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), self.namespace)

    def slow_down(self) -> None:
        subprocess.run(["nsenter", f"--net={self.namespace}", *_SHAPE.split()], check=True, capture_output=True)


@contextmanager
def new_link() -> Iterator[Link]:
    """The namespace has no name. It is held by a process that ends when this one does."""
    command, pipe = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, text=True) as holder:
        assert holder.stdout is not None
        if (answer := holder.stdout.readline().strip()) != "up":
            raise OSError(answer)
        yield Link(f"/proc/{holder.pid}/ns/net")


def why_no_link() -> str | None:
    try:
        with new_link() as link:
            link.slow_down()
    except OSError as error:
        reason = str(error)
    except subprocess.CalledProcessError as error:
        reason = " ".join(error.stderr.decode().split())
    else:
        return None
    return f"a slow link needs a network namespace, and so root, unshare, nsenter, ip and tc ({reason})"
