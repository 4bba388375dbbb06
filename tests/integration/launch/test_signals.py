"""Real signals to real jobs."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.project import MAIN, TORCHRUN, have_ended, sets, wait_for

LONG = {"train__iters": 100_000, "train__log_every": 1, "data__num_workers": 1, "nap": 0.01}
QUIET = {"eval__every": None, "checkpoint__every": None}


@pytest.mark.parametrize(
    ("number", "target", "processes"),
    [
        (signal.SIGTERM, "launcher", 2),
        (signal.SIGUSR1, "rank 1", 2),
        (signal.SIGINT, "group", 2),
        (signal.SIGTERM, "group", 2),
        (signal.SIGUSR1, "group", 1),
        (signal.SIGINT, "group", 1),
        (signal.SIGHUP, "group", 2),
    ],
)
@pytest.mark.slow
def test_a_signal_saves_and_exits(project, number, target, processes):
    job = project.start("--nproc", processes, *sets(**LONG, **QUIET))
    project.wait_for_iteration(job, 3)
    family = job.descendants()
    os.kill(job.rank(1).pid if target == "rank 1" else -job.pid if target == "group" else job.pid, number)
    assert job.ends_with(128 + number).err == ""
    summary = files.summary(project.folder)
    assert (summary["status"], list(files.checkpoints(project.folder))) == ("stopped", [summary["iter"]])
    assert have_ended(family)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_under_nohup_a_hang_up_changes_nothing(project, processes):
    job = project.start("--nproc", processes, *sets(**LONG, **QUIET), before=["nohup", *MAIN])
    project.wait_for_iteration(job, 3)
    os.killpg(job.pid, signal.SIGHUP)
    project.wait_for_iteration(job, files.rows(project.folder)[-1]["iter"] + 20)
    job.process.terminate()
    job.ends_with(143)


STUCK_SCRIPT = """
from tests.support import toy
toy.train("output/toy/group/run", events={3: "hang"}, distributed__timeout=2)
"""


@pytest.mark.slow
def test_a_script_that_hangs_does_not_outlive_sigterm(project):
    job = project.spawn([sys.executable, project.write("script.py", STUCK_SCRIPT)])
    project.wait_for_iteration(job, 2)
    job.process.terminate()
    assert "hang_in_python" in job.ends_with(1).err


def stop_from_each_rank(folder):
    stopped = []
    for rank, step in enumerate((1, 2, 6)):
        trainer = toy.Toy(
            toy.config(folder, trainer_mode="train", events={step: f"SIGTERM@{rank}"}, train__log_every=50, **QUIET)
        )
        with pytest.raises(SystemExit):
            trainer.train()
        stopped.append((trainer.num_iterations, list(files.checkpoints(folder))))
        toy.torch.distributed.barrier()
    return stopped


def test_all_ranks_stop_at_the_same_step_two_later(tmp_path):
    assert in_group(3, stop_from_each_rank, tmp_path) == [[(3, [3]), (4, [4]), (8, [8])]] * 3


@pytest.mark.slow
def test_a_signal_cuts_a_long_evaluation_short(project):
    reads = project.root / "reads"
    slow = {"size": 100_000, "delay": 0.01, "reads": str(reads), "name": "tests.support.toy.Points"}
    job = project.start("--nproc", 2, *sets(data__evaluate__val=slow, data__num_workers=1))
    wait_for(lambda: len(reads.read_text().split()) > toy.PROBED + 50, "the evaluation")
    os.killpg(job.pid, signal.SIGTERM)
    job.ends_with(143)
    assert (list(files.checkpoints(project.folder)), files.curve(project.folder, "val/loss")) == ([3], {})
    assert project.call("--trainer_mode=train_resume", *sets(data__evaluate__val__size=8))[0] == 0
    assert list(files.curve(project.folder, "val/loss")) == [3, 6, 9, 12]


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow
def test_a_second_ctrl_c_quits_without_waiting_for_the_step(project, processes):
    job = project.start("--nproc", processes, *sets(events={3: "hang"}, data__num_workers=1))
    project.wait_for_iteration(job, 2)
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(1)  # into the step that hangs
    family = job.descendants()
    os.killpg(job.pid, signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(1)
    os.killpg(job.pid, signal.SIGINT)
    assert "Traceback" not in job.ends_with(130).err
    assert files.summary(project.folder)["status"] == "stopped"
    wait_for(lambda: have_ended(family), "the ranks and workers to end")


@pytest.mark.parametrize("launcher", ["ours", "torchrun"])
@pytest.mark.slow
def test_nothing_outlives_a_killed_launcher(project, launcher):
    before = [*MAIN, "--nproc", 2] if launcher == "ours" else [*TORCHRUN, "--standalone", "--nproc-per-node=2", MAIN[1]]
    job = project.start(*sets(**LONG, **QUIET, events={4: "hang"}), before=before)
    project.wait_for_iteration(job, 3)
    family = job.descendants()
    assert len(family) == 4
    job.process.kill()
    wait_for(lambda: have_ended(family), "the ranks and workers to end")


@pytest.mark.slow
def test_a_signal_to_torchrun_saves(project):
    job = project.start(*sets(**LONG, **QUIET), before=[*TORCHRUN, "--standalone", "--nproc-per-node=2", MAIN[1]])
    project.wait_for_iteration(job, 3)
    job.process.terminate()
    job.wait()
    summary = files.summary(project.folder)
    assert (summary["status"], list(files.checkpoints(project.folder))) == ("stopped", [summary["iter"]])


@pytest.mark.slow
def test_a_closed_pipe_does_not_cost_the_checkpoint(project):
    """Ctrl-C ends the `tee` of `samerun run ... | tee log` first."""
    job = project.start(*sets(**LONG, **QUIET), stdout=subprocess.PIPE)
    project.wait_for_iteration(job, 3)
    job.process.stdout.close()
    project.wait_for_iteration(job, (project.folder / "metrics.jsonl").read_text().count("\n") + 2)
    job.process.send_signal(signal.SIGINT)
    job.ends_with(130)
    assert files.checkpoints(project.folder)
