"""`samerun submit` and `--executor slurm`, on a real Slurm."""

import os
import pty
import re
import sys

import pytest

from framework import Study, UsageError
from framework.cluster.slurm import SlurmSettings
from tests.integration.stages import test_shared_by_trials as shared
from tests.support import files, toy
from tests.support.parts import slurm
from tests.support.project import TOY, sets, wait_for
from tests.support.searches import HELD, LOSS, Search
from tests.support.tracked import samerun

pytest.importorskip("submitit")

BITWISE = {"train__bitwise": True, "train__micro_batch_size": 6, "train__iters": 40}
SAMERUN = [sys.executable, "-m", "framework"]
LOOPBACK = "--setup=export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo"
# Its hold ends with a stop signal too, so that it can save.
YIELDING = (
    HELD.replace("        while any(", "        while not stop_requested() and any(")
    + """
import signal
def stop_requested():
    return signal.getsignal(signal.SIGTERM).__self__.signal
"""
)


@pytest.fixture
def ask(project, monkeypatch):
    project.write_config(YIELDING)
    with slurm() as (env, asking):
        monkeypatch.setenv("SLURM_CONF", env["SLURM_CONF"])
        yield asking


def submit(project, capsys, *flags):
    return re.search(r"job (\d+)", samerun(capsys, "submit", "--config_file", project.config, *flags))[1]


@pytest.mark.slow
def test_a_job_saves_and_requeues_at_its_limit_and_when_preempted(project, capsys, ask):
    toy.train(project.root / "unbroken", **BITWISE)
    holds = [project.write(f"hold {iteration}", "") for iteration in (7, 20)]
    resources = ["--gpus=2", "--gpu_type=pretend", "--cpus=2", "--mem=1G", "--time=2h", "--partition=all"]
    job = submit(project, capsys, *resources, "--sbatch=comment=two words", LOOPBACK, "--device=cpu", *sets(**BITWISE))
    shown = ask("scontrol", "show", "job", job)
    for words in ("TimeLimit=02:00:00", "NumTasks=2", "CPUs/Task=2", "MinMemoryNode=1G", "pretend:2", "=two words"):
        assert words in shown

    def reach_the_limit():  # so that Slurm itself sends the warning signal, at its next look
        ask("scontrol", "update", "job", job, "TimeLimit=2")

    def preempt():
        ask("sbatch", "--partition=urgent", "--ntasks=4", "--output=/dev/null", "--wrap=true")

    for hold, blow in zip(holds, (reach_the_limit, preempt), strict=True):
        wait_for((project.folder / "held").exists, "training")
        blow()
        wait_for(lambda: ask("squeue", "--noheader", f"--jobs={job}", "--format=%T") == "PENDING\n", "the requeue")
        assert 0 <= files.summary(project.folder)["iter"] - int(hold.name[5:]) <= 3
        assert files.summary(project.folder)["status"] == "stopped"
        hold.unlink(), (project.folder / "held").unlink()
        ask("scontrol", "update", "job", job, "TimeLimit=120", "StartTime=now+2")  # within the second, Slurm refuses it
    wait_for(lambda: not ask("squeue", "--noheader"), "the job to end")
    assert "JobState=COMPLETED" in ask("scontrol", "show", "job", job)
    assert files.log(project.folder).count("has been restarted") == 2
    files.assert_same_run(project.folder, project.root / "unbroken")


@pytest.mark.slow
def test_a_cancelled_job_saves_and_stays_cancelled(project, capsys, ask):
    assert "Slurm refuses" in samerun(capsys, "submit", "--config_file", project.config, "--partition=no", status=2)
    project.write("hold 7", "")
    job = submit(project, capsys)
    wait_for((project.folder / "held").exists, "training")
    ask("scancel", job)
    wait_for(lambda: not ask("squeue", "--noheader"), "the job to end")
    assert files.summary(project.folder)["status"] == "stopped" and max(files.checkpoints(project.folder)) >= 7


@pytest.mark.slow
def test_a_snapshot_lets_the_project_be_edited_while_the_job_waits(project, capsys, ask):
    project.write_config(TOY + "from lab.rates import RATE\ntrainer_configs['optim']['lr'] = RATE\n")
    project.write("lab/rates.py", "RATE = 0.02\n")
    submitted = project.spawn(
        [*SAMERUN, "submit", "--config_file", project.config, "--snapshot", "--sbatch=begin=now+1hour"]
    )
    job = re.search(r"job (\d+)", submitted.ends_with(0).out)[1]
    project.write("lab/rates.py", "RATE = 0.5\n")
    project.config.write_text("half of an edit (")
    ask("scontrol", "update", "job", job, "StartTime=now")
    wait_for(lambda: not ask("squeue", "--noheader"), "the job to end")
    toy.train(project.root / "unbroken", optim__lr=0.02)
    files.assert_same_run(project.folder, project.root / "unbroken")


@pytest.mark.slow
def test_a_studys_jobs_outlive_its_command_and_are_found_again(project, capsys, ask):
    study = Search(project, capsys).write(LOSS + "method: grid\nparameters: {events: {values: [{}, {9: crash}]}}")
    hold = project.write("hold 7", "")
    command = study.start("--executor=slurm", "--set=events={}", "--set=api_key=hunter2")
    wait_for(lambda: len(study.held()) == 2, "both jobs")
    command.process.kill()
    hold.unlink()
    study.run("--executor=auto", "--set=api_key=hunter2")
    with_secret = [file for file in study.folder.glob("trial-*/slurm/*") if b"hunter2" in file.read_bytes()]
    assert [file.stat().st_mode & 0o077 for file in with_secret] == [0, 0]
    assert study.column("state") == ["finished", "failed"] and "the user's own bug" in study.column("error")[1]
    assert ask("scontrol", "show", "jobs").count("JobId=") == 2
    toy.train(project.root / "unbroken")
    files.assert_same_run(study.folder / "trial-0", project.root / "unbroken")

    functions = Study(lambda _: os.environ["SLURM_JOB_GPUS"], {}, folder=project.root, slurm={"gpus_per_node": 1})
    functions.run()
    assert list(functions.outcomes["outcome"]) == ["0"]


@pytest.mark.slow
def test_a_studys_jobs_train_a_shared_stage_once(project, capsys, ask):
    project.write_config(HELD + shared.COUNTING)
    study = Search(project, capsys).write(LOSS + "method: grid\nparameters: {train.stages.2.iters: {values: [1, 2]}}")
    study.run("--executor=slurm")
    assert shared.steps_by_stage(study) == {0: 4, 1: 3, 2: 3}
    shared.assert_equals_lone_run(study, 1, shared.STAGES)


@pytest.mark.parametrize(
    ("limit", "minutes"), [("90", 90), ("12h", 720), ("1:30:01", 91), ("2-00", 2880), ("1-1:05", 1505)]
)
def test_time_limits(limit, minutes):
    assert SlurmSettings(time=limit).options(None)["time"] == minutes


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"time": "4:00"}, "minutes and seconds"),
        ({"time": "2", "grace": 120}, "leaves none"),
        ({"gpu_type": "a100"}, "needs a number of GPUs"),
        ({"sbatch": {"signal": "TERM"}}, "cannot set signal"),
        ({"sbatch": {"comment": "a\nreboot"}}, "not an option of sbatch"),
    ],
)
def test_mistakes(settings, words):
    with pytest.raises(UsageError, match=words):
        SlurmSettings(**settings).options(None)


@pytest.mark.parametrize(
    "settings",
    [
        {"gpus_per_node": 2},
        {"gpus_per_node": 2, "gpu_type": "a100"},
        {"sbatch": {"gres": "tmp:100,gpu:a100:1,gpu:v100"}},
        {"sbatch": {"gpus_per_node": 2}},
        {"sbatch": {"gpus": "a100:4"}, "nodes": 2},
    ],
)
def test_two_processes_never_share_a_gpu(settings):
    with pytest.raises(UsageError, match=r"3 processes and 2 GPU.*lower --nproc"):
        SlurmSettings(**settings).options(3)
    assert SlurmSettings(**settings).options(2)["ntasks-per-node"] == 2
    assert SlurmSettings(**settings).options(3, "cpu")["ntasks-per-node"] == 3


def test_submit_refuses_more_processes_than_gpus(project, capsys):
    assert "NCCL" in samerun(capsys, "submit", "--config_file", project.config, "--gpus=1", "--nproc=2", status=2)


PLACE = """
import sys
from framework.distributed.launchers import current_launcher, placement
with open("places", "a") as file:
    file.write(f"{sys.argv[1]} {current_launcher().name or None} {placement().rank}/{placement().size}\\n")
"""
TYPED = """
[ "$SLURM_PROCID" = 0 ] || exit 0
"$PYTHON" place.py shell
echo | "$PYTHON" place.py piped
setsid --wait "$PYTHON" place.py detached < /dev/null
srun --overlap -n2 "$PYTHON" place.py task
srun --overlap -n2 --unbuffered "$PYTHON" place.py unbuffered
sbatch --wait -n2 --wrap '"$PYTHON" place.py script; srun "$PYTHON" place.py script-task'
"""


@pytest.mark.slow
def test_an_interactive_shell_is_in_no_group_and_the_tasks_that_it_starts_are(project, ask):
    project.write("place.py", PLACE), project.write("typed.sh", TYPED)
    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs):
        shell = ["srun", "--pty", "-n2", "sh", "typed.sh"]
        project.spawn(shell, env={"PYTHON": sys.executable}, stdin=theirs, stdout=theirs).ends_with(0)
    alone = [f"{name} None 0/1" for name in ("shell", "piped", "detached", "script")]
    grouped = [f"{name} srun {rank}/2" for name in ("task", "unbuffered", "script-task") for rank in (0, 1)]
    assert sorted((project.root / "places").read_text().splitlines()) == sorted(alone + grouped)
