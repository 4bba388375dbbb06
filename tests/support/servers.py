"""Real PostgreSQL, PgBouncer, Redis and S3 servers, on the loopback address. Each yields its URL."""

import math
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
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
        self.allowance = math.inf  # bytes that clients may still send, after which they are kept waiting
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
                for arguments in ((*ends, True), (*ends[::-1], False)):
                    threading.Thread(target=self._pass_on, args=arguments, daemon=True).start()

    def _pass_on(self, source, sink, is_from_client):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                while is_from_client and self.allowance <= 0 and self._is_up:
                    time.sleep(0.01)
                self.allowance -= len(data) if is_from_client else 0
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


@contextmanager
def s3():
    """SeaweedFS, with an empty bucket "lab". `s3_environment` tells a client of it."""
    need_programs("weed")
    s3fs = pytest.importorskip("s3fs")
    ports = _free_twin_ports(4)
    flags = [f"-{name}.port={port}" for name, port in zip(("s3", "master", "volume", "filer"), ports, strict=True)]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3", "-s3.port.iceberg=0"]
    flags += ["-master.volumeSizeLimitMB=256", "-volume.max=50", "-master.raftHashicorp"]
    keys = s3_environment(url := f"http://127.0.0.1:{ports[0]}")

    def takes_a_file():
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", ports[0])).close()
            client = s3fs.S3FileSystem(endpoint_url=url, key="lab", secret="made-up", skip_instance_cache=True)
            client.makedirs("lab", exist_ok=True)
            for _ in range(2):  # once it has stored its first bytes, it holds up all writes until it is 15 s old
                client.pipe_file("lab/ready", b"ready")
            return True

    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        command = ["weed", "server", f"-dir={home}", *flags]
        with _serving(command, ["true"], signal.SIGKILL, cwd=home, env=os.environ | keys):
            wait_for(takes_a_file, "the S3 server")
            yield url


def s3_environment(url):
    keys = {"AWS_ACCESS_KEY_ID": "lab", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_EC2_METADATA_DISABLED": "true"}
    return keys | {"AWS_ENDPOINT_URL": url}


def _free_twin_ports(count):
    """SeaweedFS also takes the port 10,000 above each. Both lie below those that the kernel gives to clients."""
    ports = []
    with ExitStack() as held:
        while len(ports) < count:
            port = random.SystemRandom().randrange(12_000, 22_000)
            with suppress(OSError):
                for each in (port, port + 10_000):
                    held.enter_context(socket.create_server(("127.0.0.1", each)))
                ports.append(port)
    return ports


@pytest.fixture(params=["sqlite", "postgresql"])
def storage(request):
    """A search's flags for each database."""
    if request.param == "sqlite":
        yield []
    else:
        with postgresql() as url:
            yield ["--storage", url]
