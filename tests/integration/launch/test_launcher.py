import json
import os
import sys

import pytest
import yaml

from framework import UsageError
from framework.distributed.job import describe_job, is_restart
from framework.distributed.launchers import Launcher, Placement, Srun, detect_launcher
from framework.launching.devices import available_cores, plan_processes
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.project import MAIN, TORCHRUN, TOY, sets

REPORTS_ITS_PROCESS = """
import json, os, pathlib, torch
pathlib.Path(f"rank{os.environ.get('RANK')}").write_text(
    json.dumps({**os.environ, "pid": os.getpid(), "threads": torch.get_num_threads()})
)
"""


@pytest.mark.slow
def test_help_and_the_launcher_of_several_ranks_never_import_torch(project):
    def imports(*flags):
        job = project.spawn([sys.executable, "-X", "importtime", MAIN[1], *flags]).ends_with(0)
        return job.out, {line.rpartition("|")[2].strip() for line in job.err.splitlines()}

    usage, modules = imports("--help")
    assert "--trainer_mode" in usage
    assert "argparse" in modules and "torch" not in modules
    _, modules = imports("--config_file", project.config, "--nproc", 2)  # the flag is not passed on to the ranks
    assert "framework.launching.processes" in modules and not modules & {"torch", "tests.support.toy"}


@pytest.mark.slow
def test_each_rank_gets_the_environment_and_its_share_of_the_cores(project):
    project.write_config(TOY + REPORTS_ITS_PROCESS)
    env = {"OMP_NUM_THREADS": None, "MKL_NUM_THREADS": None, "DGLBACKEND": "mine", "CUDA_VISIBLE_DEVICES": "3,GPU-ab12"}
    project.run("--device", "cpu", env=env)
    for rank in (0, 1):
        seen = json.loads((project.root / f"rank{rank}").read_text())
        assert seen["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:512"
        assert (seen["TOKENIZERS_PARALLELISM"], seen["PYDEVD_DISABLE_FILE_VALIDATION"]) == ("false", "1")
        assert (seen["DGLBACKEND"], seen["LOCAL_RANK"], seen["WORLD_SIZE"]) == ("mine", str(rank), "2")
        assert int(seen["OMP_NUM_THREADS"]) == max(available_cores() // 2, 1)


def test_one_process_runs_in_place_from_any_folder_name(project):
    source = """
from dataclasses import dataclass
from tests.support.toy import Net
@dataclass
class Decay:
    rate: float
class Wide(Net):
    pass
trainer_configs["optim"]["scheduler"] = {"name": "LambdaLR", "lr_lambda": lambda step: Decay(0.5).rate ** step}
trainer_configs["model"] = {"name": Wide}
"""
    project.write_config(TOY + REPORTS_ITS_PROCESS + source, group="v1.2 [final]", name="lr-0.1 (b) é[x]")
    job = project.run(*sets(data__num_workers=1), before=[sys.executable, "-m", "framework", "run"])
    assert json.loads((project.root / "rankNone").read_text())["pid"] == job.pid
    assert files.curve(project.folder, "train/lr")[4] == 0.01
    written = yaml.safe_load((project.folder / "config_train.yaml").read_text())
    assert (written["task"], written["group"], written["config"]) == ("toy", "v1.2 [final]", "lr-0.1 (b) é[x]")
    assert written["optim"]["scheduler"]["lr_lambda"] == "lambda step: Decay(0.5).rate ** step"
    assert project.call("--trainer_mode=train_resume", "--set=train.iters=13")[0] == 0
    assert "at iteration 12" in files.log(project.folder)


@pytest.mark.slow
def test_launches_side_by_side_and_under_torchrun_are_the_same_run(project):
    jobs = [project.start("--nproc", 2, "--out_dir", name) for name in "ab"]
    jobs.append(project.start("--out_dir", "c", before=[*TORCHRUN, "--standalone", "--nproc-per-node=2", MAIN[1]]))
    for job in jobs:
        job.ends_with(0)
    assert jobs[0].err == ""
    in_group(2, toy.train, project.root / "script")
    for name in "abc":
        files.assert_same_run(project.root / name, project.root / "script")


def test_a_folder_in_use_is_refused(project):
    first = project.fork("run", "--config_file", project.config, *sets(nap=0.05, train__iters=10_000))
    project.wait_for_iteration(first, 1)
    status, _, error = project.call()
    assert (status, "is in use by another launch" in error) == (2, True)
    assert not (project.folder / "attempts").exists()
    first.process.kill()
    first.wait()
    assert project.call()[0] == 0


def test_a_fresh_start_moves_the_earlier_attempt_aside_whole(project):
    notes = project.write("output/toy/group/run/notes.md", "mine")
    for seed, mode in ((1, "train_attmpt"), (2, "train")):
        assert project.call("--trainer_mode", mode, *sets(seed=seed))[0] == 0
    second = {name: data for name, data in files.contents(project.folder).items() if not name.startswith("attempts")}
    assert project.call(*sets(train__iters=2))[0] == 0
    assert files.contents(project.folder / "attempts/2") == {
        name: data for name, data in second.items() if name not in ("notes.md", "run.py", ".lock")
    }
    assert [files.load(project.folder / f"attempts/{n}")["seed"] for n in (1, 2)] == [1, 2]
    assert (list(files.checkpoints(project.folder)), files.load(project.folder)["seed"]) == ([2], 3)
    assert notes.read_text() == "mine"


def test_a_resume_remembers_what_was_set_and_logs_what_changed(project):
    resume = ("--trainer_mode", "train_resume")
    assert project.call(*resume, *sets(model__width=8, optim__scheduler=None, train__iters=4))[0] == 0
    assert "starts afresh" in files.log(project.folder)
    assert project.call(*resume, *sets(train__iters=6, optim__lr=0.5))[0] == 0
    assert project.call(*resume, *sets(train__epochs=4))[0] == 0
    assert list(files.curve(project.folder, "train/lr").values()) == [0.01] + [0.02] * 3 + [0.5] * 6
    assert "optim.lr: 0.02 -> 0.5" in files.log(project.folder)
    assert files.log(project.folder).count("Config:") == 3


def test_resume_from_goes_back_or_forks_and_loses_nothing(project):
    assert project.call(*sets(model__width=8))[0] == 0
    saved, rows = files.checkpoints(project.folder), files.rows(project.folder)
    assert project.call("--resume_from", saved[4].parent, "--out_dir", "fork")[0] == 0
    files.assert_same_run(project.root / "fork", project.folder)

    assert project.call("--resume_from", saved[8], *sets(optim__lr=0.001))[0] == 0
    assert list(files.checkpoints(project.folder / "attempts/1")) == [n for n in saved if n > 8]
    assert files.rows(project.folder / "attempts/1") == rows
    now = files.rows(project.folder)
    assert [row["iter"] for row in now] == [row["iter"] for row in rows]
    assert now[:10] == rows[:10] and now[-1] != rows[-1]


def test_a_projects_own_tasks_beat_ours(project):
    project.write(
        "trainers/__init__.py",
        """
        from framework import register, register_task
        from tests.support.toy import Net, Toy
        register("net")(Net)
        register_task("decorated")(Toy)
        task_to_trainer = {"classification": Toy}
        """,
    )
    for task in ("classification", "decorated"):
        project.write_config("from tests.support.toy import config\ntrainer_configs = config(model='net')", task=task)
        assert project.call()[0] == 0
        assert "train/fit" in files.summary(project.folder)["last"]


def test_this_checkouts_trainers_package_lists_the_tasks():
    from framework import register_task
    from trainers import task_to_trainer

    register_task("listed")(toy.Toy)
    assert task_to_trainer.pop("listed") is toy.Toy
    assert task_to_trainer["classification"].__name__ == "ClassificationTrainer"


@pytest.mark.parametrize(
    ("visible", "installed", "nproc", "device", "plan"),
    [
        ("0, 2,5,", 0, None, None, (3, "cuda")),
        ("GPU-8f2a-11,MIG-GPU-8f2a/1/0", 0, None, None, (2, "cuda")),
        ("0,1,2", 0, 2, None, (2, "cuda")),
        ("0,1", 0, None, "cpu", (2, "cpu")),
        ("0", 0, 4, "cpu", (4, "cpu")),
        ("-1", 4, 2, None, (2, None)),
        (None, 4, None, None, (4, "cuda")),
        (None, 4, None, "cpu", (1, "cpu")),
        (None, 0, None, None, (1, None)),
    ],
)
def test_the_number_of_processes(monkeypatch, tmp_path, visible, installed, nproc, device, plan):
    listing = "".join(f"GPU {n}: Card (UUID: GPU-{n})\n  MIG 1g Device 0\n" for n in range(installed))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{listing}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES") if visible is None else monkeypatch.setenv(
        "CUDA_VISIBLE_DEVICES", visible
    )
    assert plan_processes(nproc, device) == plan


def test_one_gpu_spelt_two_ways_is_a_duplicate(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,01")
    with pytest.raises(UsageError, match="duplicate"):
        plan_processes(None, None)


def test_a_task_finds_its_place_among_uneven_slurm_nodes(monkeypatch):
    env = {"PROCID": 9, "LOCALID": 1, "NODEID": 2, "STEP_NUM_TASKS": 11, "STEP_TASKS_PER_NODE": "4(x2),3"}
    for name, value in env.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert detect_launcher() == Srun(Placement(9, 11, 1, 3))
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")  # the batch script itself
    assert detect_launcher() == Launcher(Placement())


def test_only_a_restart_of_the_same_job_counts_as_one(monkeypatch):
    def job(number, restarts, agents=()):
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restarts))
        return describe_job(list(agents))

    assert is_restart(job(7, 1), job(7, 0))
    assert not is_restart(job(7, 0), job(7, 0))  # the command again, within one allocation
    assert not is_restart(job(8, 1), job(7, 0))
    assert not is_restart(job(7, 1), {})
    assert is_restart(job(7, 0, ["b", "c"]), job(7, 0, ["a", "b"]))  # rank 0's host has gone
    assert not is_restart(job(7, 0, ["c"]), job(7, 0, ["a", "b"]))


def test_resume_from_follows_a_link(project):
    assert project.call(*sets(model__width=8, events={5: "SIGTERM"}))[0] == 143
    (project.folder / "latest").symlink_to(files.checkpoints(project.folder)[5].parent.name)
    assert project.call("--resume_from", project.folder / "latest")[0] == 0
    assert not (project.folder / "attempts").exists()


def test_a_restarted_job_does_not_need_its_resume_from_any_more(project):
    assert project.call(*sets(eval=False, checkpoint__keep=1, events={2: "SIGTERM", 6: "SIGTERM"}))[0] == 143
    flags = ("--resume_from", files.checkpoints(project.folder)[2])
    for restarts, status in (("0", 143), ("1", 0)):
        assert project.call(*flags, env={"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": restarts})[0] == status
    assert project.call(*flags)[0] == 2


def test_a_renamed_run_remembers_what_was_set(project):
    assert project.call(*sets(model__width=8, events={5: "SIGTERM"}))[0] == 143
    project.config = project.folder.parent.rename(project.root / "output/toy/renamed") / "run/run.py"
    assert project.call("--trainer_mode=train_resume")[0] == 0
