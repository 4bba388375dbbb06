"""A real MLflow server on the loopback address, and reading from it with no client of MLflow's."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote, urlencode
from urllib.request import Request, urlopen

import pytest

from tests.support.parts import free_ports
from tests.support.project import wait_for


@contextmanager
def serving():
    if not (find_spec("mlflow") and find_spec("flask")):
        pytest.skip("MLflow's server is not installed")
    [port] = free_ports(1)
    flags = ["--backend-store-uri=sqlite:///runs.db", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    env = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with tempfile.TemporaryDirectory() as home:
        env["PATH"] = home  # if it finds docker, it removes containers that it takes for its own
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-m", "mlflow", "server", *flags]
        process = subprocess.Popen(command, cwd=home, env=env, start_new_session=True, **quiet)
        server = Server(f"http://127.0.0.1:{port}", Path(home))

        def answers():
            assert process.poll() is None
            with suppress(OSError):
                return server.get("experiments/get", experiment_id=0)

        try:
            wait_for(answers, "MLflow's server")
            yield server
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Server:
    def __init__(self, url, home):
        self.url, self.home = url, home

    def get(self, endpoint, **query):
        with urlopen(f"{self.url}/api/2.0/mlflow/{endpoint}?{urlencode(query)}") as answer:
            return json.load(answer)

    def post(self, endpoint, **body):
        headers = {"Content-Type": "application/json"}
        with urlopen(Request(f"{self.url}/api/2.0/mlflow/{endpoint}", json.dumps(body).encode(), headers)) as answer:
            return json.load(answer)

    def runs_of(self, folder):
        """The runs that are not deleted, in any experiment, with the name that this folder's runs get."""
        experiments = [each["experiment_id"] for each in self.post("experiments/search", max_results=99)["experiments"]]
        named = f"attributes.run_name = '{folder.parent.name}/{folder.name}'"
        found = self.post("runs/search", experiment_ids=experiments, filter=named, order_by=["start_time"])
        return [StoredRun(self, run) for run in found.get("runs", [])]


class StoredRun:
    def __init__(self, server, run):
        self._server, self.info = server, run["info"]
        self.id, self.status = self.info["run_id"], self.info["status"]
        self.params, self.tags, self.metrics = (
            {item["key"]: item["value"] for item in run["data"].get(kind, [])} for kind in ("params", "tags", "metrics")
        )

    def curve(self, name):
        """Each point, so that a step that was sent twice shows."""
        points = self._server.get("metrics/get-history", run_id=self.id, metric_key=name, max_results=25_000)
        return sorted((int(point["step"]), point["value"]) for point in points.get("metrics", []))

    def files(self, folder):
        listed = self._server.get("artifacts/list", run_id=self.id, path=folder)
        return sorted(file["path"] for file in listed.get("files", []))

    def read(self, path):
        with urlopen(f"{self._server.url}/get-artifact?run_uuid={self.id}&path={quote(path)}") as answer:
            return answer.read()
