"""One writer at a time, and what a reader makes of its claim. No test here waits for a lease to run out."""

import functools
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

import samerun
from framework.errors import UsageError
from framework.mirror import bucket as buckets
from framework.mirror import claim as claims
from framework.mirror.bucket import Bucket, Unreachable
from framework.mirror.claim import Claim, is_held
from framework.mirror.reading import MirroredRun
from tests.support import toy
from tests.support.parts import need_programs
from tests.support.project import PATIENCE, wait_for


@pytest.fixture
def clock(monkeypatch):
    """The claims' clock, which stands still but for what a test adds to `now`."""
    clock = SimpleNamespace(now=1e9, sleep=lambda seconds: time.sleep(0.01))
    clock.time = clock.monotonic = lambda: clock.now
    monkeypatch.setattr(claims, "time", clock)
    return clock


def test_a_slow_answer_does_not_make_a_living_writer_look_dead(url, tmp_path, clock, monkeypatch):
    Bucket(url).write("writers/1.json", json.dumps({"renewed": clock.now, "lease": claims.LEASE}).encode())
    read = Bucket.read

    def slowly(*arguments):
        clock.now += 2 * claims.LEASE
        return read(*arguments)

    monkeypatch.setattr(Bucket, "read", slowly)
    assert is_held(Bucket(url))
    assert not is_held(Bucket(url))  # now that its lease has really run out


def test_a_claim_that_was_slow_to_arrive_is_renewed_at_once(url, tmp_path, clock, monkeypatch):
    monkeypatch.setattr(claims, "LEASE", 100.0 * PATIENCE)
    create = Bucket.create

    def slowly(*arguments):
        create(*arguments)
        clock.now += 2 * claims.LEASE

    monkeypatch.setattr(Bucket, "create", slowly)
    claim = Claim(Bucket(url), tmp_path, waits=False)
    wait_for(lambda: is_held(Bucket(url)), "the renewal")
    claim.release(PATIENCE)


def test_a_claim_that_a_power_cut_has_emptied_is_not_held(url, clock):
    Bucket(url).write("writers/1.json", b"")
    assert not is_held(Bucket(url))


HOLDER = f"""
import sys, time
from framework.mirror import bucket, claim

claim.LEASE, claim._RENEWALS = {PATIENCE}, {10 * PATIENCE}
held = claim.Claim(bucket.Bucket(sys.argv[1]), sys.argv[2], waits=False)
time.sleep({PATIENCE})
"""


def test_a_container_with_the_same_name_and_path_is_another_writer(project, url, tmp_path):
    need_programs("unshare", root=True)
    project.spawn(["unshare", "--mount", sys.executable, "-c", HOLDER, url, tmp_path])
    wait_for(lambda: is_held(Bucket(url)), "the container's claim")
    with pytest.raises(UsageError, match="is in use by the launch"):
        Claim(Bucket(url), tmp_path, waits=True)


def test_a_run_that_ends_while_it_is_read_is_not_called_dead(url, tmp_path, monkeypatch):
    reached, ending, copy = threading.Event(), threading.Event(), MirroredRun.copy
    monkeypatch.setattr(claims, "LEASE", 100.0 * PATIENCE)

    def copy_and_let_it_end(*arguments):
        manifest = copy(*arguments)
        ending.set()
        wait_for(lambda: not is_held(Bucket(url)), "the end of the launch")
        return manifest

    def read():
        try:
            reached.wait(PATIENCE), wait_for(lambda: list(tmp_path.glob("mirror/manifests/*.json")), "a manifest")
            return samerun.read_runs(url)["status"].tolist()
        finally:
            ending.set()

    class Held(toy.Toy):
        def after_step(self):
            reached.set(), ending.wait(PATIENCE)

    monkeypatch.setattr(MirroredRun, "copy", copy_and_let_it_end)
    with ThreadPoolExecutor() as pool:
        statuses = pool.submit(read)
        toy.train(tmp_path / "run", Held, checkpoint__mirror=url, pause_at=1)
        assert statuses.result() == ["running"]


def test_launches_that_claim_a_folder_at_once_get_different_numbers(url, tmp_path, monkeypatch):
    """Each is held just before it opens the first claim, after any look at whether that exists."""
    together = threading.Barrier(3)

    def held(original, file, mode="r", *arguments, **options):
        if str(file).endswith("writers/1.json") and "r" not in mode:
            together.wait(PATIENCE)
        return original(file, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", functools.partialmethod(functools.partial(held, Path.open)))
    monkeypatch.setattr("builtins.open", functools.partial(held, open))
    with ThreadPoolExecutor(3) as pool:
        made = list(pool.map(lambda name: Claim(Bucket(url), tmp_path / name, waits=False), "abc"))
    for claim in made:
        claim.release(PATIENCE)
    assert sorted(claim.number for claim in made) == [1, 2, 3]


class ScriptedS3(BaseHTTPRequestHandler):
    """Answers conditional writes with the server's `refusals` first, and holds each part of a large upload."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body, server = self.rfile.read(int(self.headers.get("Content-Length", 0))), self.server
        if "partNumber" in self.path:
            server.parts.append(self.path), server.takes_parts.wait(2 * PATIENCE)
        elif "If-None-Match" in self.headers and server.refusals:
            status, code, winners = server.refusals.pop(0)
            server.objects |= {self.path: winners} if winners else {}
            return self.answer(status, f"<Error><Code>{code}</Code><Message>Refused</Message></Error>".encode())
        server.objects[self.path] = body
        return self.answer(200, b"")

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer(200, b"<Result><UploadId>1</UploadId></Result>")

    def do_GET(self):
        if "list-type" in self.path:
            self.answer(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>")
        elif self.path in self.server.objects:
            self.answer(200, self.server.objects[self.path])
        else:
            self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("ETag", '"1"'), self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def s3(monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 32)
    monkeypatch.setattr(buckets, "_CREATE_PAUSE", 0)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadingHTTPServer(("127.0.0.1", 0), ScriptedS3)
    server.objects, server.refusals, server.parts, server.takes_parts = {}, [], [], threading.Event()
    options = {"anon": True, "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
    options |= {"client_kwargs": {"region_name": "us-east-1"}, "config_kwargs": {"read_timeout": 3 * PATIENCE}}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.takes_parts.set(), server.shutdown(), server.server_close()


@pytest.mark.parametrize(
    ("refusals", "outcome"),
    [
        ([(412, "PreconditionFailed", b"theirs")], FileExistsError),
        ([(409, "ConditionalRequestConflict", b"theirs")], FileExistsError),
        ([(409, "ConditionalRequestConflict", None), (412, "PreconditionFailed", b"theirs")], FileExistsError),
        ([(409, "ConditionalRequestConflict", None)], None),
        ([(403, "AccessDenied", None)] * 20, Unreachable),
    ],
    ids=["412", "409", "409 and then 412", "409 with no winner", "no permission"],
)
def test_a_lost_race_on_s3_is_told_from_an_outage(s3, refusals, outcome):
    s3.refusals, bucket = list(refusals), Bucket("s3://lab/run")
    if outcome is None:
        bucket.create("writers/1.json", b"ours")
        assert bucket.read("writers/1.json") == b"ours"
    else:
        with pytest.raises(outcome):
            bucket.create("writers/1.json", b"ours")


def test_a_claim_is_renewed_while_an_upload_has_all_its_connections(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "LEASE", 0.3)
    bucket = Bucket("s3://lab/run")
    claim = Claim(bucket, tmp_path, waits=False)
    bucket._fs.put_file = functools.partial(bucket._fs.put_file, chunksize=1024, max_concurrency=10)
    (tmp_path / "large").write_bytes(bytes(10 * 1024))
    with (tmp_path / "large").open("rb") as file, ThreadPoolExecutor() as pool:
        upload = pool.submit(bucket.upload, file, "large")
        try:
            wait_for(lambda: len(s3.parts) == 10, "all parts to be under way")
            since = time.monotonic()
            wait_for(lambda: claim.renewed > since, "a renewal")
        finally:
            s3.takes_parts.set(), claim.release(PATIENCE)
        upload.result()
