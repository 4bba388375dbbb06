"""GPU leases between real processes, with file locks and with Redis. Only NVML is a stand-in."""

import itertools
import json
import subprocess
import sys
from contextlib import nullcontext

import pytest

from framework import UsageError
from framework.cluster.redis_locks import RedisLocks
from tests.support.nvml import pynvml
from tests.support.nvml.pynvml import UUIDS
from tests.support.parts import need_programs
from tests.support.project import MAIN, ROOT, TOY, have_ended, wait_for
from tests.support.searches import Search
from tests.support.servers import Link, redis

# With no real GPU to train on, a run notes what it was given, waits for as long as it is told to, and ends.
HOLDER = """
import json, os, pathlib, sys, time

def note(event):
    with open("events", "a") as file:
        row = {"event": event, "pid": os.getpid(), "gpus": os.environ["CUDA_VISIBLE_DEVICES"].split(",")}
        file.write(json.dumps(row) + "\\n")

if os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("GPU-"):
    note("begin")
    time.sleep(0.1)
    while pathlib.Path("hold").exists():
        time.sleep(0.02)
    note("end")
    sys.exit(0)
"""
ALONE = HOLDER + "trainer_configs = {}"


def events(project, kind=None):
    rows = map(json.loads, (project.root / "events").read_text().splitlines())
    return [row for row in rows if kind in (None, row["event"])]


def most_at_once(project):
    """The most holders that any GPU had, and the most GPUs that were held."""
    holders, crowd, spread = dict.fromkeys(UUIDS, 0), 0, 0
    for row in events(project):
        for gpu in row["gpus"]:
            holders[gpu] += 1 if row["event"] == "begin" else -1
        crowd, spread = max(crowd, *holders.values()), max(spread, sum(map(bool, holders.values())))
    return crowd, spread


@pytest.fixture
def env(project):
    project.write_config(ALONE)
    path = f"{ROOT}/tests/support/nvml:{ROOT}"
    leases = str(project.root / "leases")
    return {
        "PYTHONPATH": path,
        "NVML_STAND_IN": str(project.root),
        "CUDA_VISIBLE_DEVICES": None,
        "SAMERUN_LEASES": leases,
    }


@pytest.fixture(params=["files", "redis"])
def shared(request, env):
    with redis() if request.param == "redis" else nullcontext(env["SAMERUN_LEASES"]) as place:
        yield env | {"SAMERUN_LEASES": place}


@pytest.mark.slow
def test_sixteen_contenders_for_four_gpus_never_overlap(project, shared):
    hold = project.write("hold", "")
    jobs = [project.start("--gpus=auto:1", env=shared) for _ in range(16)]
    wait_for(lambda: sum("Waiting for 1 free GPU" in job.read()[0] for job in jobs) >= 12, "all to contend")
    wait_for(lambda: len(events(project)) >= 4, "four to hold")
    hold.unlink()
    for job in jobs:
        job.ends_with(0)
    assert len(events(project, "end")) == 16 and most_at_once(project) == (1, 4)


def test_a_killed_holders_gpus_come_free_and_waiting_says_what_for(project, shared):
    project.write("hold", ""), project.write("used-0", "60")
    holder = project.start("--gpus=1,3", env=shared)
    wait_for(lambda: len(events(project)) == 2, "a rank on each")
    waiter = project.start("--gpus=auto:2", env=shared)
    said = wait_for(lambda: waiter.read()[0], "it to wait")
    assert "GPU 0 has 60% of its memory in use" in said and "GPU 3 is leased (" in said and f"pid {holder.pid})" in said
    ranks = holder.descendants()
    holder.process.kill()
    wait_for(lambda: len(events(project)) == 4, "the waiter's ranks")
    assert have_ended(ranks) and [row["gpus"] for row in events(project)][::2] == [UUIDS[1::2], UUIDS[1:3]]


def test_it_stays_inside_cuda_visible_devices_and_goes_by_uuid(project, env):
    project.write("used-2", "60")
    project.run("--gpus=auto:1", "--free_below=0.7", env=env | {"CUDA_VISIBLE_DEVICES": "2"})
    assert events(project)[0]["gpus"] == [UUIDS[2]]
    for flag, visible, words in [
        ("--gpus=0", "GPU-cccc,3", "outside CUDA_VISIBLE_DEVICES. Choose from 2, 3"),
        ("--gpus=auto:3", "0,1", "needs 3 GPUs, and the pool has 2"),
        ("--gpus=7", None, "not one GPU of this machine"),
        ("--gpus=all", None, "Give auto:N"),
    ]:
        assert words in project.run(flag, env=env | {"CUDA_VISIBLE_DEVICES": visible}, status=2).err
    project.write("mixed", "")
    assert "number differently" in project.run("--gpus=auto:1", env=env | {"CUDA_VISIBLE_DEVICES": "1"}, status=2).err


@pytest.mark.slow
def test_a_study_shares_its_gpus_among_small_trials_and_takes_orders(project, env, capsys):
    project.write_config(HOLDER + TOY)
    hold, study = (
        project.write("hold", ""),
        Search(project, capsys).write("method: grid\nparameters: {seed: {min: 1, max: 9}}"),
    )
    job = study.start("--gpus=0", "--trials_per_gpu=2", env=env)
    wait_for(lambda: len(events(project)) == 2, "two trials on one GPU")
    other = project.start("--gpus=0", env=env)
    wait_for(lambda: "GPU 0 is leased" in other.read()[0], "another command to be kept off it")
    other.end()
    study.start("--add_gpus=3", "--remove_gpus=0", env=env).ends_with(0)
    wait_for(lambda: "GPUs are now: 3" in job.read()[0], "the order")
    hold.unlink()
    job.ends_with(0)
    used = [row["gpus"] for row in events(project, "begin")]
    assert [(gpus, len(list(same))) for gpus, same in itertools.groupby(used)] == [(UUIDS[:1], 2), (UUIDS[3:], 7)]
    assert most_at_once(project)[0] == 2


@pytest.mark.slow
def test_a_function_gets_its_gpus(project, env):
    code = (
        "import os, framework\n"
        "study = framework.Study(lambda _: os.environ['CUDA_VISIBLE_DEVICES'], {}, gpus='auto:2')\n"
        "study.run(); print(study.outcomes['outcome'][0])"
    )
    pytest.importorskip("optuna")
    assert project.spawn([sys.executable, "-c", code], env=env).ends_with(0).out.endswith(",".join(UUIDS[:2]) + "\n")


def test_a_card_without_memory_figures_is_free_and_a_lost_one_is_not(project, env):
    errors = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION)
    for index, error in enumerate(errors):
        project.write(f"error-{index}", str(error))
    job = project.run("--gpus=auto:2", env=env)
    assert events(project)[0]["gpus"] == UUIDS[1:3] and (job.out + job.err).count("no memory figures") == 2
    waiter = project.start("--gpus=0", env=env)
    assert "GPU 0 does not answer NVML" in wait_for(lambda: waiter.read()[0], "it to wait")


@pytest.mark.parametrize(
    ("limit", "status", "words"), [("size=4k", 0, "name no holder"), ("nr_inodes=2", 2, "Free some space")]
)
def test_a_full_disk_under_the_leases_gives_one_message(project, env, limit, status, words):
    need_programs("unshare", "mount", root=True)
    if subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("cannot make a mount namespace")
    fill = f'mkdir leases && mount -t tmpfs -o {limit} none leases && echo > leases/filler && exec "$@"'
    job = project.run(
        "--gpus=0,1", before=["unshare", "--mount", "sh", "-c", fill, "sh", *MAIN], env=env, status=status
    )
    said = job.out + job.err
    assert said.count("No space left on device") == 1 and words in said and "Traceback" not in said


def ask_redis(url, *command):
    return subprocess.run(["redis-cli", "-u", url, *command], capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_a_lease_whose_connection_is_cut_is_taken_again_or_its_run_stops(project, env):
    project.write("hold", "")
    with redis() as url, Link(url) as link:
        holder = project.start("--gpus=0", "--leases", link.url, env=env)
        wait_for(lambda: events(project), "it to hold")
        for _ in range(2):
            assert ask_redis(url, "client", "kill", "type", "pubsub") == "1\n"
            wait_for(lambda: f"pid {holder.pid}" in ask_redis(url, "pubsub", "channels"), "it to hold again")
        rival = project.start("--gpus=0", "--leases", url, env=env)
        assert f"pid {holder.pid})" in wait_for(lambda: rival.read()[0], "the rival to wait")

        link.cut()
        wait_for(lambda: len(events(project)) == 2 and "is away" in "".join(holder.read()), "the rival to hold")
        link.mend()
        said = "".join(holder.ends_with(143).read())
        assert "lease of GPU 0 is lost" in said and f"pid {rival.pid}." in said and rival.process.poll() is None


@pytest.mark.slow
def test_a_study_stops_the_trial_on_a_lost_gpu_and_resumes_it_on_another(project, env, capsys):
    project.write_config(HOLDER + TOY)
    hold, study = project.write("hold", ""), Search(project, capsys).write("experiments: [{seed: 1}]")
    with redis() as url, Link(url) as link:
        job = study.start("--gpus=0,1", "--leases", link.url, env=env)
        wait_for(lambda: events(project), "the trial")
        link.cut()
        rival = wait_for(lambda: RedisLocks(url, print).acquire(UUIDS[0]), "the lease to be free")
        link.mend()
        wait_for(lambda: len(events(project)) == 2, "the trial to move")
        hold.unlink()
        job.ends_with(0)
        rival.release()
    assert [(row["event"], *row["gpus"]) for row in events(project)] == [
        ("begin", UUIDS[0]),
        ("begin", UUIDS[1]),
        ("end", UUIDS[1]),
    ]
    assert study.column("state") == ["finished"]


def test_each_mistake_with_redis_has_its_message_and_the_rights_that_it_names_suffice():
    def refusal(url):
        with pytest.raises(UsageError) as caught:
            RedisLocks(url, print)
        assert "hunter" not in str(caught.value)
        return str(caught.value)

    with redis() as url:
        ask_redis(url, "acl", "setuser", "ann", "on", ">hunter2", "resetchannels", "+@connection", "+@pubsub")
        ask_redis(url, "acl", "setuser", "bob", "on", ">hunter2", "resetchannels")
        for user in ("ann", "bob"):
            theirs = url.replace("//", f"//{user}:hunter2@")
            ask_redis(url, *refusal(theirs).partition("run: ")[2].replace("<user>", user).split())
            RedisLocks(theirs, print).acquire(user).release()
        assert "refuses the user name or password" in refusal(theirs.replace("hunter2", "hunter3"))
        assert "unknown option 'colour'" in refusal(f"{theirs}?colour=red")
        assert "socket_timeout" in refusal(f"{url}?socket_timeout=soon")
        ask_redis(url, "config", "set", "requirepass", "hunter2")
        assert "refuses the user name or password" in refusal(url)
    assert "Start it" in refusal(url)
