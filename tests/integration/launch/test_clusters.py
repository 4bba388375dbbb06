"""torchrun across two hosts, and Slurm."""

import shlex

import pytest

from tests.support import files, toy
from tests.support.parts import free_ports, slurm, two_hosts
from tests.support.project import MAIN, ROOT, TORCHRUN, TOY, sets, wait_for

BITWISE = {"train__bitwise": True, "train__micro_batch_size": 4, "train__iters": 30}

# Steps crawl while a file named for the present number of processes is there, so the test can act at its leisure.
HELD = """
import os, pathlib, time
def hold(self):
    if self.num_iterations > 5 and pathlib.Path(f"hold {os.environ.get('WORLD_SIZE')}").exists():
        time.sleep(0.5)
Toy.before_update = hold
"""


@pytest.fixture
def hosts():
    with two_hosts() as made:
        yield made


def start_on(project, hosts, number, *flags, nodes="1:2", processes=1, first=()):
    (enter, address), rendezvous = (
        hosts[number],
        f"is_host={int(number == 0)},last_call_timeout=2,keep_alive_interval=1",
    )
    torchrun = [
        *TORCHRUN,
        f"--nnodes={nodes}",
        f"--nproc-per-node={processes}",
        "--max-restarts=5",
        "--monitor-interval=0.2",
    ]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={hosts[0][1]}:29400", f"--rdzv-conf={rendezvous}"]
    before = [*enter, *first, *torchrun, "--rdzv-id=one-job", f"--local-addr={address}", MAIN[1]]
    env = {"GLOO_SOCKET_IFNAME": "wire", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # or torchrun stalls at a join
    return project.start(*flags, before=before, env=env)


@pytest.mark.slow
def test_an_elastic_job_loses_a_host_gains_one_and_keeps_its_bits(hosts, project):
    changes = BITWISE | {"train__iters": 400}
    toy.train(project.root / "unbroken", **changes)
    project.write_config(TOY + HELD)
    project.write("hold 1", ""), project.write("hold 2", "")

    def trains_on(processes):
        wait_for(
            lambda: files.log(project.folder).rpartition("Devices")[2].partition(": ")[2][:1] == str(processes),
            "a start",
        )
        goal = max(files.summary(project.folder).get("iter", 0), 5) + 5
        wait_for(lambda: files.summary(project.folder).get("iter", 0) >= goal, f"iteration {goal}")

    survivor, doomed = (start_on(project, hosts, number, *sets(**changes)) for number in (0, 1))
    trains_on(2)
    doomed.end()
    trains_on(1)
    newcomer = start_on(project, hosts, 1, *sets(**changes), processes=2)
    survivor.ends_with(0), newcomer.ends_with(0)

    assert "processes: 2 -> 1" in files.log(project.folder) and "processes: 1 -> 3" in files.log(project.folder)
    files.assert_same_run(project.folder, project.root / "unbroken")


@pytest.mark.slow
def test_a_host_that_cannot_see_the_run_folder_is_an_error(hosts, project):
    toy.train(project.root / "run", events={5: "SIGTERM"})
    before = files.contents(project.root / "run")
    own_disk = ["sh", "-c", 'mount -t tmpfs none run && exec "$@"', "sh"]  # `ip netns exec` keeps the mount private
    flags = ("--out_dir=run", "--trainer_mode=train_resume")
    jobs = [start_on(project, hosts, n, *flags, nodes="2", first=own_disk * n) for n in (0, 1)]
    wait_for(lambda: any("is not shared: rank 1" in job.read()[1] for job in jobs), "the message")
    for job in jobs:
        job.end()
    assert {n: d for n, d in files.contents(project.root / "run").items() if not n.startswith(".probe")} == before


CRASHES_ONCE = """
import os
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    trainer_configs["events"] = {7: "crash@1"}
"""


@pytest.mark.slow
def test_torchrun_restarts_resume_but_a_new_torchrun_starts_afresh(project):
    project.write_config(TOY + CRASHES_ONCE)
    toy.train(project.root / "unbroken", **BITWISE)

    before = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_ports(1)[0]}", MAIN[1]]
    project.run(*sets(**BITWISE), before=before)
    assert "has been restarted" in files.log(project.folder)
    files.assert_same_run(project.folder, project.root / "unbroken")
    project.run(*sets(train__iters=2), before=before)
    assert (files.summary(project.folder)["iter"], files.summary(project.folder / "attempts/1")["iter"]) == (2, 30)


@pytest.mark.slow
def test_srun_tasks_form_a_group_and_a_requeued_job_resumes(project):
    changes = BITWISE | {"train__iters": 200}
    toy.train(project.root / "unbroken", **changes)
    project.write_config(TOY + HELD)
    hold = project.write("hold 2", "")
    command = shlex.join(["srun", *MAIN, "--config_file", str(project.config), *sets(**changes)])
    requeue = next(
        line for line in (ROOT / "docs/reference/clusters.md").read_text().splitlines() if "scontrol requeue" in line
    )
    loopback = "export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo"
    script = project.write("job.sh", f"#!/bin/sh\n{loopback}\n{command}\n{requeue}\n")
    with slurm() as (env, ask):
        job = (
            project.spawn(["sbatch", "--parsable", "--ntasks=2", "--requeue", script], env=env).ends_with(0).out.strip()
        )
        wait_for(lambda: files.summary(project.folder).get("iter", 0) > 6, "training")
        ask("scancel", "--signal=USR1", job)  # as --signal does before the time limit
        wait_for(lambda: ask("squeue", "--noheader", "--format=%T").strip() == "PENDING", "the job to be requeued")
        assert files.summary(project.folder)["status"] == "stopped"
        hold.unlink()
        ask("scontrol", "update", "job", job, "StartTime=now+2")  # within the second, Slurm refuses it
        wait_for(lambda: not ask("squeue", "--noheader"), "the job to end")
    assert "has been restarted" in files.log(project.folder) and "2 x CPU" in files.log(project.folder)
    files.assert_same_run(project.folder, project.root / "unbroken")
