"""Samerun's command line, in processes that do not each import torch.

As a program it is `samerun` with forked ranks, for a Python that has no fork server.
"""

import functools
import os
import pkgutil
import signal
import subprocess
import sys

from tests.support.groups import forkserver


class ForkedCommand:
    """A fork of the server that runs a command line, with those methods of `Popen` that a job needs."""

    def __init__(self, arguments, cwd, env, outputs, fork_ranks):
        self._process = forkserver.Process(target=_run, args=(arguments, cwd, env, outputs, fork_ranks))
        self._process.start()
        self.arguments, self.pid = arguments, self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.arguments, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, cwd, env, outputs, fork_ranks):
    from framework.cli.main import main

    if fork_ranks:
        _fork_ranks()
    os.chdir(cwd)
    os.environ.update(env)
    for descriptor, file in enumerate(outputs, start=1):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    sys.exit(main(arguments))


def _fork_ranks():
    """As a study's trial does, for `run`, `verify`, `fork` and `reproduce`."""
    from framework.launching import launcher
    from framework.launching.processes import run_ranks
    from framework.repeating import launcher as repeating
    from framework.verify import checks
    from framework.verify.against import attempts

    launcher.launch = functools.partial(launcher.launch, as_job=True)

    def run_forked(command, count, quiet=False, output=None):
        return run_ranks(functools.partial(_enter, *command[-2:], quiet, output), count)

    checks.run_ranks = attempts.run_ranks = repeating.run_ranks = run_forked


def _enter(entry, argument, quiet, output):
    """What a `python_command` does."""
    if output is not None:
        os.dup2(output, 2)
    if quiet:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return pkgutil.resolve_name(entry)(argument)


if __name__ == "__main__":
    from framework.cli.main import main
    from framework.launching.worker import lasting_imports

    with lasting_imports():
        import torch._dynamo  # noqa: F401

        import framework.launching.driver  # noqa: F401
    _fork_ranks()
    sys.exit(main())
