"""Real PostgreSQL and Redis servers, on the loopback address. Each yields its URL."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.parts import free_ports, need_programs
from tests.support.project import wait_for

_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@contextmanager
def _serving(command, probe, **options):
    server = subprocess.Popen(list(map(str, command)), **_QUIET, **options)
    try:
        wait_for(lambda: subprocess.run(list(map(str, probe)), check=False, **_QUIET).returncode == 0, command[0])
        yield
    finally:
        server.send_signal(signal.SIGINT)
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
