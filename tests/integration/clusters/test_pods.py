"""`samerun run` as the command of several pods, which here share one machine's network."""

import json
import signal
import socket
import subprocess
import sys

import pytest

from tests.support import files, toy
from tests.support.held import BITWISE, hold_steps
from tests.support.parts import free_ports, two_hosts
from tests.support.project import MAIN, TOY, sets, wait_for
from tests.support.servers import s3_environment

SLOW_TO_BUILD = """
import os, time
Toy.build_model = lambda self: (os.mkdir(f"at {self.rank}"), time.sleep(600))
"""
LEAKS = """
import os
from tests.support.toy import EVENTS
EVENTS["leak"] = lambda: int(os.environ["API_KEY"])
"""


@pytest.fixture
def port():
    return free_ports(1)[0]


@pytest.fixture
def pod(project, port):
    """Starts one, with the variables that Kubeflow's PyTorchJob sets."""

    def start(index, *flags, count=2, nproc="auto", before=MAIN, enter=(), **more):
        place = {"MASTER_ADDR": "localhost", "MASTER_PORT": port}
        env = place | {f"PET_{name}": value for name, value in place.items()} | {"RANK": index, "WORLD_SIZE": count}
        env |= {"PET_NODE_RANK": index, "PET_NNODES": count, "PET_NPROC_PER_NODE": nproc} | more
        command = [*before, "--config_file", project.config, *flags] if before is MAIN else before
        return project.spawn([*enter, *command], env={name: str(value) for name, value in env.items()})

    return start


def says(job, words):
    wait_for(lambda: words in job.read()[1], words)


@pytest.mark.slow
def test_pods_come_late_and_again_and_a_run_moves_from_kubeflow_to_sagemaker(project, pod, port):
    toy.train(project.root / "unbroken", **BITWISE)
    hold, flags = hold_steps(project), sets(**BITWISE)
    first, evicted = pod(0, *flags, count=3), pod(1, *flags, count=3)
    says(evicted, "Waiting for pod 2.")
    with socket.create_connection(("127.0.0.1", port)) as probe:
        probe.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        evicted.process.terminate()
        evicted.ends_with(143)
        says(first, "Waiting for pod 1, pod 2.")
    pods = [first, pod(1, *flags, count=3), pod(2, *flags, count=3)]
    project.wait_for_iteration(first, 5)
    pods[2].process.terminate()
    assert [job.wait().status for job in pods] == [143] * 3 and not any("error" in job.err for job in pods)
    assert files.load(project.folder)["num_iterations"] == files.rows(project.folder)[-1]["iter"]

    hold.unlink()
    names = ["127.0.0.2", "127.0.0.1"]
    env = {"SM_HOSTS": json.dumps(names), "SM_NETWORK_INTERFACE_NAME": "lo", "MASTER_PORT": str(port)}
    hosts = [project.start(*flags, "--nproc=2", env=env | {"SM_CURRENT_HOST": name}) for name in names]
    assert [job.ends_with(0).out != "" for job in hosts] == [False, True]
    assert "processes: 3 -> 4" in files.log(project.folder)
    files.assert_same_run(project.folder, project.root / "unbroken")


@pytest.mark.slow
def test_a_pod_that_never_comes_is_named(project, pod):
    project.write_config(TOY + "trainer_configs['distributed'] = {'timeout': 4}")
    there = [pod(index, count=3) for index in (0, 2)]
    alone = pod(1, PET_MASTER_PORT=(elsewhere := free_ports(1)[0]))
    assert any("The job's pod 1 did not come within 4 s" in job.ends_with(1).err for job in there)
    assert (
        f"pod 0 did not come within 4 s. It should listen at localhost, on port {elsewhere}" in alone.ends_with(1).err
    )


def test_pods_that_disagree_are_a_mistake_in_each(pod):
    for job in [pod(0, nproc=2), pod(1, nproc=3)]:
        assert "Pod 0 expects 2 processes in each pod, and pod 1 expects 3" in job.ends_with(2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "flags", "status", "words"),
    [
        ("# another comment", ["--set=data.num_workers=0"], 0, ""),
        ("", ["--set=seed=4"], 2, "Ranks 0 and 1 were given different commands: --set seed."),
        ("Toy.heat = 2.0", [], 2, "Ranks 0 and 1 have different code: output/toy/group/run/run.py."),
        ("trainer_config['seed'] = 4", [], 2, "NameError"),
    ],
)
def test_a_pod_with_another_command_or_image_ends_the_job_for_good(project, pod, code, flags, status, words):
    other = project.write("image/output/toy/group/run/run.py", TOY + code)
    for job in [pod(0), pod(1, f"--config_file={other}", f"--out_dir={project.folder}", *flags)]:
        assert words in job.ends_with(status).err


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_the_pods_that_are_left_end_as_evicted_ones_do_even_if_their_ranks_notice_nothing(project, pod, lost):
    flags = sets(events={3: f"hog@{1 - lost}"})  # NCCL, too, would not see that the other end has gone
    pods = [pod(0, *flags), pod(1, *flags)]
    wait_for(lambda: "iter 2/" in pods[0].read()[0], "training")
    pods[lost].end()
    assert f"because of pod {lost}. It was killed" in pods[1 - lost].ends_with(143).err


@pytest.mark.slow
def test_an_eviction_before_training_is_no_failure(project, pod):
    project.write_config(TOY + SLOW_TO_BUILD)
    pods = [pod(0), pod(1)]
    wait_for(lambda: len(list(project.root.glob("at *"))) == 2, "the trainers")
    pods[1].process.send_signal(signal.SIGTERM)
    assert [job.wait().status for job in pods] == [143, 143]


@pytest.mark.slow
def test_every_pod_shows_a_failure_without_its_secret_and_a_deviation_has_the_status_of_a_mistake(project, pod):
    secret = "hunter2-4f9a8b7c6d5e"
    project.write_config(TOY + LEAKS)
    for job in [pod(index, *sets(events={6: "leak@1"}), API_KEY=secret) for index in (0, 1)]:
        assert "invalid literal for int()" in job.ends_with(1).err and secret not in job.err
    assert files.summary(project.folder)["status"] == "failed"

    project.write_config(TOY + "Toy.load_state_dict = lambda self, state: None")  # so it forgets its heat
    for job in [pod(index, "--trainer_mode=train_resume") for index in (0, 1)]:
        assert "has stopped at a deviation" in job.ends_with(2).err


@pytest.mark.slow
def test_an_eviction_after_the_last_save_leaves_the_run_finished(project, pod):
    project.write_config(TOY + "import atexit, os\natexit.register(os.kill, os.getpid(), 15)")
    assert [job.wait().status for job in [pod(0), pod(1)]] == [0, 0]


@pytest.mark.slow
def test_a_mirror_that_gives_no_answer_is_worth_another_pod(pod, port):
    pytest.importorskip("s3fs")
    closed = s3_environment(f"http://127.0.0.1:{port}") | {"AWS_MAX_ATTEMPTS": 1}
    assert "Cannot use the mirror" in pod(0, "--set=checkpoint.mirror=s3://lab/run", count=1, **closed).ends_with(1).err


@pytest.mark.slow
def test_a_new_pod_waits_for_the_one_before_it_and_does_not_start_over_another_jobs_run(project, pod):
    hold, flags = hold_steps(project), ["--trainer_mode=train", *sets(train__iters=120)]
    old = pod(0, *flags, count=1, SAMERUN_JOB_ID="a")
    project.wait_for_iteration(old, 5)
    new = pod(0, *flags, "--pause_at=60", count=1, SAMERUN_JOB_ID="a")
    says(new, "Waiting until an earlier pod")
    old.end(), hold.unlink()
    assert "has been restarted" in new.ends_with(0).out
    assert project.call("--trainer_mode=train")[0] == 0
    for job in [pod(index, *flags, SAMERUN_JOB_ID="a") for index in (0, 1)]:
        assert f"has moved this job's run to {project.folder}/attempts/1" in job.ends_with(2).err


@pytest.mark.slow
def test_a_network_that_lets_only_the_first_port_through_is_named(pod):
    with two_hosts() as [(first, address), (second, _)]:
        for rule in ("pref 1 ipproto tcp dport 29500 table main", "pref 2 ipproto tcp prohibit"):
            subprocess.run([*second, "ip", "rule", "add", *rule.split()], check=True)
        place = {"PET_MASTER_ADDR": address, "PET_MASTER_PORT": 29500}
        pod(0, enter=first, **place)
        assert "reach each other on every port" in pod(1, enter=second, **place).ends_with(1).err


@pytest.mark.slow
def test_the_doctor_examines_all_pods(pod):
    pods = [pod(index, before=[sys.executable, "-m", "samerun", "doctor"]) for index in (0, 1)]
    assert "hold between all ranks" in pods[0].ends_with(0).out and pods[1].ends_with(0).out == ""
