"""The few settings that a launcher needs before there are ranks, read without importing the user's code into it."""

import json
import os
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from framework.errors import UsageError
from framework.launching.processes import outside_group, python_command
from framework.launching.project import load_project
from framework.launching.request import LaunchRequest


@dataclass(frozen=True)
class LaunchSettings:
    timeout: float
    mirror: str | None


def peek(request: LaunchRequest) -> LaunchSettings:
    """Loads the config in a process of its own. Any failure of that is a `UsageError`."""
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        (file := Path(scratch, "request")).write_text(request.to_json(), encoding="utf-8")
        command, environment = python_command(f"{__name__}:answer", str(file)), outside_group(os.environ)
        ending = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
        if ending.returncode:
            raise UsageError(ending.stderr.strip() or f"Loading the config ended with status {ending.returncode}.")
        return LaunchSettings(**json.loads(file.read_bytes()))


def answer(file: str) -> str | None:
    """Replaces the request in `file` with its settings. Returns a failure's account, for `sys.exit` to print."""
    from framework.config.secrets import masked_output
    from framework.config.validation import group_settings, mirror_url
    from framework.distributed.failures import describe

    try:
        _, configs, _ = load_project(LaunchRequest.from_json(Path(file).read_text(encoding="utf-8")))
        settings = LaunchSettings(group_settings(configs).timeout, mirror_url(configs))
    except Exception as error:
        return masked_output(describe(error))
    Path(file).write_text(json.dumps(asdict(settings)), encoding="utf-8")
    return None
