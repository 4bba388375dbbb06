"""A user's project in a temporary folder, and its command line."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.forked_commands import ForkedCommand

ROOT = Path(__file__).parents[2]
MAIN = [sys.executable, str(ROOT / "tools/main.py")]
WITH_FORKED_RANKS = ["-m", "tests.support.forked_commands", "run"]  # in place of MAIN[1], for another Python
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# Every wait ends here at the latest. It is no claim about speed: the machine may be busy.
PATIENCE = 180

TOY = """
from framework import register_task
from tests.support.toy import Toy, config

register_task("toy")(Toy)
trainer_configs = config()
"""


def sets(**values):
    return [f"--set={key.replace('__', '.')}={value!r}" for key, value in values.items()]


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            if result := condition():
                return result
        time.sleep(0.01)
    raise AssertionError(f"Gave up waiting for {what}")


def environment(**changes):
    """A PYTHONPATH goes before this process's own, through which a machine with no network may supply packages."""
    merged = {**os.environ, "PYTHONPATH": str(ROOT), **changes}
    if merged["PYTHONPATH"] is not None:
        inherited = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        merged["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*merged["PYTHONPATH"].split(os.pathsep), *inherited]))
    return {name: value for name, value in merged.items() if value is not None}


class Job:
    def __init__(self, command, cwd, env=None, **options):
        self._out, self._err = tempfile.TemporaryFile("w+"), tempfile.TemporaryFile("w+")  # noqa: SIM115
        options = {"stdin": subprocess.DEVNULL, "stdout": self._out, "stderr": self._err} | options
        command, env = list(map(str, command)), environment(**env or {})
        self.process = subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **options)
        self.pid, self._family = self.process.pid, []

    def descendants(self):
        found = psutil.Process(self.pid).children(recursive=True)
        self._family += found
        return found

    def rank(self, number):
        children = psutil.Process(self.pid).children()
        return next(child for child in children if child.environ().get("RANK") == str(number))

    def read(self):
        """Its stdout and stderr so far."""
        return [os.pread(file.fileno(), 2**24, 0).decode() for file in (self._out, self._err)]

    def wait(self):
        self.status = self.process.wait(PATIENCE)
        self.out, self.err = self.read()
        return self

    def ends_with(self, status):
        assert self.wait().status == status, self.out[-3000:] + self.err[-6000:]
        return self

    def end(self):
        if self.process.poll() is None:
            self.descendants()
            self.process.kill()
            self.process.wait()
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._out.close(), self._err.close()


class ForkedJob(Job):
    """Samerun's command line in a fork of the server."""

    def __init__(self, words, cwd, env, fork_ranks):
        self._out, self._err = tempfile.NamedTemporaryFile("w+"), tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.process = ForkedCommand(list(map(str, words)), cwd, env, [self._out.name, self._err.name], fork_ranks)
        self.pid, self._family = self.process.pid, []


def have_ended(processes):
    def ended(process):
        with suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(ended, processes))


class Project:
    def __init__(self, root):
        self.root, self._jobs = root, []
        self.write_config(TOY)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for job in self._jobs:
            job.end()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def write_config(self, text, task="toy", group="group", name="run"):
        self.config = self.write(f"output/{task}/{group}/{name}/{name}.py", text)
        self.folder = self.config.parent

    def spawn(self, command, **options):
        self._jobs.append(Job(command, self.root, **options))
        return self._jobs[-1]

    def start(self, *flags, before=MAIN, **options):
        return self.spawn([*before, "--config_file", self.config, *flags], **options)

    def run(self, *flags, status=0, **options):
        return self.start(*flags, **options).ends_with(status)

    def wait_for_iteration(self, job, iteration):
        def reached():
            assert job.process.poll() is None, job.wait().err
            lines = (self.folder / "metrics.jsonl").read_text().split("\n")[:-1]  # the summary may lag behind a hang
            return bool(lines) and json.loads(lines[-1])["iter"] >= iteration

        wait_for(reached, f"iteration {iteration}")

    def call(self, *flags, env=None, fork_ranks=False):
        return self.command("run", "--config_file", self.config, *flags, env=env, fork_ranks=fork_ranks)

    def command(self, *words, env=None, fork_ranks=False):
        """Waits for `fork`. Returns its status, stdout and stderr."""
        job = self.fork(*words, env=env, fork_ranks=fork_ranks).wait()
        return job.status, job.out, job.err

    def fork(self, *words, env=None, fork_ranks=False):
        """Starts the command line in a process that has imported torch already."""
        self._jobs.append(ForkedJob(words, self.root, env or {}, fork_ranks))
        return self._jobs[-1]
