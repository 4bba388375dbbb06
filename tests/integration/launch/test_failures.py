"""One rank's failure ends the job, and the log has the first cause."""

import signal
import subprocess

import pytest

from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.project import MAIN, TORCHRUN, TOY, have_ended, sets, wait_for

LONG = {"train__iters": 100_000, "data__num_workers": 1, "eval__every": None, "checkpoint__every": None}
OURS = [*MAIN, "--nproc", 3]
UNDER_TORCHRUN = [*TORCHRUN, "--standalone", "--nproc-per-node=2", MAIN[1]]


def failed_log(project, job):
    job.ends_with(1)
    log = files.log(project.folder)
    assert files.summary(project.folder)["status"] == "failed"
    assert "Connection closed by peer" not in log and "gloo/" not in log
    return log


@pytest.mark.parametrize("before", [OURS, UNDER_TORCHRUN], ids=["ours", "torchrun"])
@pytest.mark.slow
def test_an_exception_on_one_rank(project, before):
    job = project.start(*sets(**LONG, events={5: "crash@1"}), before=before)
    log = failed_log(project, job)
    assert log.count("ERROR") == 1
    assert "ERROR [rank 1] Traceback" in log and "in crash" in log and "the user's own bug" in log
    assert job.err.count("the user's own bug") == 2  # the line that raises it, and the message


@pytest.mark.parametrize(
    ("before", "event", "account"),
    [
        (OURS, "SIGKILL@1", "rank 1 was killed by SIGKILL"),
        (OURS, "vanish@0", "rank 0 exited with status 7"),
        (UNDER_TORCHRUN, "SIGSEGV@1", "lost rank 1"),
    ],
    ids=["killed", "exited", "torchrun"],
)
@pytest.mark.slow
def test_a_dead_rank(project, before, event, account):
    assert account in failed_log(project, project.start(*sets(**LONG, events={5: event}), before=before))


@pytest.mark.slow
def test_a_dead_loader_worker(project):
    job = project.start("--nproc", 2, *sets(**LONG))
    project.wait_for_iteration(job, 3)
    family = job.descendants()
    job.rank(1).children()[0].kill()
    log = failed_log(project, job)
    assert "ERROR [rank 1]" in log and "DataLoader worker" in log and "ERROR [rank 0]" not in log
    wait_for(lambda: have_ended(family), "the other worker to end")


@pytest.mark.slow
def test_a_hang_gives_every_ranks_step_phase_and_stack(project):
    log = failed_log(project, project.start(*sets(**LONG, events={5: "hang@1"}, distributed__timeout=4), before=OURS))
    assert log.count("No progress") == 3
    assert all(f"Rank {rank} is at step" in log for rank in range(3))
    assert "Rank 1 is at step 4, in forward, backward or the update" in log and "in hang_in_python" in log


@pytest.mark.slow
def test_a_hang_that_holds_the_gil(project):
    job = project.start("--nproc", 2, *sets(**LONG, events={5: "hog@1"}, distributed__timeout=4))
    log = failed_log(project, job)
    assert "Rank 0 is at step" in log and "in hang_holding_the_gil" in log


@pytest.mark.slow
def test_sitting_in_the_debugger_is_no_hang(project):
    project.write_config(TOY + "Toy.after_evaluation = lambda self, metrics: breakpoint()")
    job = project.start(*sets(train__iters=2, distributed__timeout=2), stdin=subprocess.PIPE)
    wait_for(lambda: "val/loss" in files.log(project.folder), "the evaluation")
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(5)
    job.process.communicate(b"continue\n")
    job.ends_with(0)


def fail_then_train(folder):
    with pytest.raises(Exception, match="not finite"):
        toy.train(folder / "first", data__train__poison=3)
    return toy.train(folder / "second", train__iters=1, nap=4)


def test_a_script_may_go_on_after_a_run_has_failed(tmp_path):
    assert in_group(2, fail_then_train, tmp_path) == [0, 0]


def test_a_sample_that_fails_to_load_is_named(tmp_path):
    class Patchy(toy.Points):
        def __getitem__(self, index):
            return super().__getitem__(index + 1)

    with pytest.raises(RuntimeError, match="Sample 59 of Patchy failed to load: IndexError"):
        toy.train(tmp_path, data__train__name=Patchy, data__num_workers=1)


@pytest.mark.parametrize(("event", "account"), [("crash", "the user's own bug"), ("hang", "evaluating val")])
@pytest.mark.slow
def test_a_failure_as_a_resume_starts_is_logged(project, event, account):
    toy.train(project.folder, events={5: "SIGTERM"})
    assert project.call("--trainer_mode=train_resume", *sets(events={"eval 5": event}, distributed__timeout=2))[0] == 1
    assert account in files.log(project.folder)


@pytest.mark.slow
def test_being_suspended_is_no_hang(project):
    job = project.start(*sets(train__iters=100, nap=0.02, distributed__timeout=3))
    project.wait_for_iteration(job, 3)
    job.process.send_signal(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(6)
    job.process.send_signal(signal.SIGCONT)
    assert job.ends_with(0).err == "" and "most recent call" not in files.log(project.folder)


@pytest.mark.slow
def test_reading_a_stream_up_to_where_it_was_is_no_hang(project):
    changes = {"data__train": {"name": "tests.support.toy.Stream", "size": 999}, "data__num_workers": 1}
    assert project.call(*sets(**changes, events={11: "SIGTERM"}, train__micro_batch_size=24))[0] == 143
    slow = {"data__train__delay": 0.015, "distributed__timeout": 2}
    assert project.call("--trainer_mode=train_resume", *sets(**slow))[0] == 0
