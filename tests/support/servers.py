"""Real PostgreSQL, PgBouncer and Redis servers, on the loopback address. Each yields its URL."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.parts import free_ports, need_programs
from tests.support.project import wait_for

_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def _serving(command, probe, stop=signal.SIGINT, **options):
    server = subprocess.Popen(list(map(str, command)), **_QUIET, **options)
    try:
        wait_for(lambda: subprocess.run(list(map(str, probe)), check=False, **_QUIET).returncode == 0, command[0])
        yield
    finally:
        server.send_signal(stop)
        server.wait()


@contextmanager
def postgresql():
    pytest.importorskip("psycopg")
    initdb = next(Path("/usr/lib/postgresql").glob("*/bin/initdb"), None) or shutil.which("initdb")
    programs = Path(initdb or pytest.skip("PostgreSQL is not installed")).parent
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as home:
        owner = {"cwd": home, "user": pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None}  # it refuses root
        os.chown(home, owner["user"] or -1, -1)
        subprocess.run([programs / "initdb", "-A", "trust", "-U", "lab", "-N", "data"], check=True, **_QUIET, **owner)
        settings = ["--listen_addresses=127.0.0.1", "--fsync=off"]
        command = [programs / "postgres", "-D", "data", "-p", port, "-k", home, *settings]
        with _serving(command, [programs / "pg_isready", "-h", "127.0.0.1", "-p", port, "-U", "lab"], **owner):
            yield f"postgresql://lab@127.0.0.1:{port}/postgres"


@contextmanager
def pgbouncer(url, mode):
    """In front of the PostgreSQL at `url`."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    program = program or pytest.skip("PgBouncer is not installed")
    need_programs("pg_isready")
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as home:
        Path(home).chmod(0o755)
        Path(home, "pool.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={urlsplit(url).port} user=lab\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = {mode}\n"
        )
        user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None  # it refuses root
        probe = ["pg_isready", "-h", "127.0.0.1", "-p", port, "-U", "lab", "-d", "postgres"]
        with _serving([program, "pool.ini"], probe, signal.SIGKILL, cwd=home, user=user):
            yield f"postgresql://lab@127.0.0.1:{port}/postgres"


class Link:
    """A way to one of these servers, at `url`, that a test can cut for some clients while others stay connected."""

    def __init__(self, url):
        self._target, self._listener = ("127.0.0.1", urlsplit(url).port), socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f":{self._target[1]}", f":{self._listener.getsockname()[1]}")
        self._sockets, self._is_up, self._lock = [], True, threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self):
        with self._lock:
            self._is_up = False
            while self._sockets:
                with self._sockets.pop() as end, suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._is_up = True

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                with self._lock:
                    if not self._is_up:
                        client.close()
                        continue
                    self._sockets += (ends := [client, socket.create_connection(self._target)])
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    @staticmethod
    def _pass_on(source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@contextmanager
def redis():
    need_programs("redis-server", "redis-cli")
    pytest.importorskip("redis")
    [port] = free_ports(1)
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with _serving(command, ["redis-cli", "-h", "127.0.0.1", "-p", port, "ping"]):
        yield f"redis://127.0.0.1:{port}"


@pytest.fixture(params=["sqlite", "postgresql"])
def storage(request):
    """A search's flags for each database."""
    if request.param == "sqlite":
        yield []
    else:
        with postgresql() as url:
            yield ["--storage", url]
