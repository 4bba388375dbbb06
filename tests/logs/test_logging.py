import builtins
import fcntl
import functools
import logging
import logging.config
import os
import pty
import struct
import subprocess
import termios
from contextlib import suppress

import pytest
import torch
import yaml

from framework import UsageError
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.project import MAIN, TOY, Project, sets

TALKATIVE = """
import io, logging, sys, warnings
from PIL import Image

def talk(self):
    print(f"plain print {self.rank}")
    print(f"forced print {self.rank}", force=True)
    print(f"stderr print {self.rank}", file=sys.stderr)
    logging.debug(f"own debug {self.rank}")
    logging.getLogger(__name__).info(f"own \\x1b[31minfo\\x1b[0m {self.rank}")
    logging.warning(f"own warning {self.rank}")
    warnings.warn(f"python warning {self.rank}")
    for library in ("matplotlib.font_manager", "urllib3.connectionpool", "h5py._conv", "penman.layout"):
        logging.getLogger(library).debug("library chatter")
    Image.new("L", (1, 1)).save(png := io.BytesIO(), "png")
    Image.open(png).load()

Toy.after_training = talk
"""


@pytest.fixture(scope="module")
def talked(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("talked")) as project:
        project.write_config(TOY + TALKATIVE)
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init", "-q"], [*identity, "commit", "-q", "--allow-empty", "-m", "start"]):
            subprocess.run(["git", *command], cwd=project.root, check=True)
        return project, project.run("--nproc", 2), files.log(project.folder)


def test_print_is_silent_on_other_ranks_unless_forced(talked):
    _, job, _ = talked
    assert [f"plain print {rank}" in job.out for rank in (0, 1)] == [True, False]
    assert all(f"forced print {rank}" in job.out and f"stderr print {rank}" in job.err for rank in (0, 1))


def test_the_log_has_the_users_debug_and_no_library_chatter(talked):
    _, job, log = talked
    assert "own debug 0" in log and "own info 0" in log
    assert not any(text in log for text in ("own debug 1", "own info 1", "library chatter", "STREAM"))
    assert "own debug" not in job.out


def test_other_ranks_warnings_appear_with_the_rank(talked):
    _, job, log = talked
    assert "[rank 1] warning: own warning 1" in job.err and "python warning 1" in job.err
    assert "WARNING [rank 1] own warning 1" in log


def test_files_and_pipes_get_plain_periodic_lines(talked):
    _, job, log = talked
    for text in (job.out, log):
        assert "\x1b" not in text and "\r" not in text
        assert text.count("samples/s") == 12


def test_the_log_says_what_ran_and_on_what(talked):
    project, _, log = talked
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=project.root, text=True)[:12]
    count = sum(parameter.numel() for parameter in toy.Net().parameters())
    assert all(fact in log for fact in (commit, f"{count} parameters", torch.__version__, "2 x CPU"))


def test_the_runs_files(talked):
    folder = talked[0].folder
    assert yaml.safe_load((folder / "config_train.yaml").read_text())["model"] == {"name": "tests.support.toy.Net"}
    rows, summary = files.rows(folder), files.summary(folder)
    assert {key: rows[0][key] for key in ("iter", "samples", "epoch")} == {"iter": 1, "samples": 24, "epoch": 0.4}
    assert rows[0]["train/loss"] == pytest.approx(rows[0]["train/fit"] + rows[0]["train/size"])
    assert (summary["status"], summary["iter"], summary["samples"]) == ("finished", 12, 288)
    assert summary["last"]["val/loss"] == rows[-1]["val/loss"]
    assert summary["best"]["metrics"]["val/loss"] == min(files.curve(folder, "val/loss").values())


@pytest.mark.parametrize("no_color", [None, "1"])
@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_colour(project, no_color):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 120, 0, 0))
    job = project.start(*sets(nap=0.03), stdout=theirs, stderr=theirs, env={"NO_COLOR": no_color, "TERM": "xterm"})
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # how a terminal says that the other side has closed
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    job.ends_with(0)
    assert all(part in screen for part in (b"%|", b"loss ", b"samples/s", b" left"))
    assert (b"\x1b[" in screen, b"seed\x1b[" in screen) == (not no_color, not no_color)
    assert "\x1b" not in files.log(project.folder)


def force(**options):
    logging.basicConfig(force=True, **options)


def configure_by_dict():
    handlers = {"console": {"class": "logging.StreamHandler"}}
    logging.config.dictConfig(
        {"version": 1, "handlers": handlers, "root": {"handlers": ["console"], "level": "WARNING"}}
    )


def train_after(set_up, folder):
    class Noisy(toy.Toy):
        def after_step(self):
            if self.num_iterations == 2:
                set_up()
                logging.warning("said at once")

    toy.train(folder, Noisy)


@pytest.mark.parametrize("set_up", [force, functools.partial(force, level=logging.WARNING), configure_by_dict])
def test_the_log_outlives_the_users_own_set_up(tmp_path, set_up):
    in_group(1, train_after, set_up, tmp_path)
    log = files.log(tmp_path)
    assert (log.count("samples/s"), log.count("said at once"), log.count("Finished")) == (12, 1, 1)


OWN_LOOP = """
import logging
@register_task("toy", replace=True)
class OwnLoop:
    def __init__(self, configs): ...
    def train(self):
        logging.debug("own debug 0")
"""


@pytest.mark.parametrize(("source", "flags"), [(TALKATIVE, ["--verbose"]), (OWN_LOOP, [])], ids=["verbose", "own loop"])
def test_the_console_can_show_the_users_debug_records(project, source, flags):
    project.write_config(TOY + source)
    status, output, _ = project.call(*flags)
    assert (status, "own debug 0" in output) == (0, True)
    assert not any(text in output for text in ("library chatter", "STREAM", "Saving"))


@pytest.mark.slow
@pytest.mark.parametrize(("redirection", "warnings"), [(">&-", 1), ("| head -n 1", 0), ("> /dev/full", 0)])
def test_a_run_goes_on_with_no_stdout(project, redirection, warnings):
    project.write_config(TOY + "Toy.after_evaluation = lambda self, metrics: print(metrics, flush=True)")
    job = project.run("--nproc", 2, before=["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash", *MAIN])
    assert (len(job.err.splitlines()), job.err.count("Standard output is closed")) == (warnings, warnings)
    assert files.summary(project.folder)["status"] == "finished"


def test_a_batch_that_a_worker_cannot_send_is_explained(tmp_path):
    class Lazy(toy.Toy):
        def collate(self, samples):
            return super().collate(samples) | {"later": lambda: None}

    with pytest.raises(UsageError, match=r"cannot send its batch: .*lambda.*data\.num_workers to 0"):
        toy.train(tmp_path, Lazy, data__num_workers=1)


def test_a_script_gets_its_logging_and_print_back(tmp_path):
    root = logging.getLogger()
    before = (builtins.print, root.level, list(root.handlers))
    toy.train(tmp_path, train__iters=1)
    assert (builtins.print, root.level, root.handlers) == before
