"""Stands in for W&B's server, on the loopback address: one sweep, which hands out its points, and the runs' curves."""

import gzip
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Sweep:
    def __init__(self, config, points):
        self.config, self.left, self.size = config, list(points), len(points)
        self.runs, self.history, self.exit_codes, self.to_stop = {}, defaultdict(list), {}, set()
        self._lock = threading.Lock()

    def answer(self, operation, variables):
        with self._lock:
            return getattr(self, operation, lambda _: {})(variables)

    def GetViewer(self, _):
        viewer = {"id": "1", "entity": "lab", "username": "lab", "name": "lab", "email": None, "admin": False}
        return {"viewer": viewer | {"flags": "{}", "deletedAt": None, "teams": {"edges": []}, "apiKeys": {"edges": []}}}

    Viewer = GetDefaultEntity = GetViewer

    def GetSweep(self, variables):
        sweep = {"__typename": "Sweep", "id": "1", "name": "abc123", "state": "RUNNING", "config": self.config}
        counts = {"runCount": self.size - len(self.left), "runCountExpected": self.size}
        return {"project": {"sweep": sweep | counts if variables["name"] == "abc123" else None}}

    def ProbeProjectInput(self, _):
        return {"ProjectType": {"fields": []}}

    def ProbeRunInput(self, _):
        return {"RunType": {"fields": []}}

    def ServerFeaturesQuery(self, _):
        return {"serverInfo": {"features": []}}

    def CreateAgent(self, _):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def Heartbeat(self, variables):
        running = json.loads(variables["runState"])
        commands = [{"type": "stop", "run_id": run} for run in running if run in self.to_stop]
        if not running and self.left:
            run, values = f"run{self.size - len(self.left)}", self.left.pop(0)
            commands = [{"type": "run", "run_id": run, "args": {key: {"value": v} for key, v in values.items()}}]
        elif not running:
            commands = [{"type": "exit"}]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    def UpsertBucket(self, variables):
        name = variables.get("name") or variables["id"]
        self.runs.setdefault(name, {}).update({key: value for key, value in variables.items() if value})
        project = {"id": "1", "name": "cells", "entity": {"id": "1", "name": "lab"}}
        bucket = {"id": name, "name": name, "displayName": name, "project": project, "historyLineCount": 0}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def RunResumeStatus(self, _):
        return {"model": {"id": "1", "name": "cells", "entity": {"id": "1", "name": "lab"}, "bucket": None}}

    def CreateRunFiles(self, variables):
        return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": []}}

    def stream(self, run, body):
        self.history[run] += map(json.loads, body.get("files", {}).get("wandb-history.jsonl", {}).get("content", []))
        if body.get("complete"):
            self.exit_codes[run] = body.get("exitcode", 0)
        return {}


@contextmanager
def serving(sweep, home):
    """Yields the environment for a client. Whatever is meant for another host comes here too, and is refused."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            data = gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data
            if self.path == "/graphql":
                body = json.loads(data)
                name = re.search(r"(?:query|mutation) (\w+)", body["query"])  # older clients ask for the viewer unnamed
                answer = {"data": sweep.answer(name[1] if name else "Viewer", body.get("variables"))}
            else:
                answer = sweep.stream(self.path.split("/")[-2], json.loads(data)) if "file_stream" in self.path else {}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {
                **dict.fromkeys(("WANDB_BASE_URL", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"), url),
                **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
                **{f"WANDB_{kind}_DIR": str(home) for kind in ("CONFIG", "CACHE", "DATA")},
                **{"WANDB_API_KEY": "0" * 40, "WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "online"},
            }
        finally:
            server.shutdown()
