"""A mirror on a real S3 server, with what happens to machines and networks."""

import json
import os
import shutil
import signal
import uuid

import pytest
import torch

from tests.support import files, servers, sharded, toy
from tests.support.groups import in_group
from tests.support.parts import free_ports
from tests.support.project import MAIN, TORCHRUN, TOY, sets, wait_for

pytestmark = pytest.mark.slow

# A claim is renewed twice a second and lasts an hour, so it lapses only when a test moves the clocks forward.
CLOCK = """
import os, time, types
from framework.mirror import claim

claim.LEASE, claim._RENEWALS = 3600.0, 7200
claim.time = types.SimpleNamespace(**vars(time) | {"time": lambda: time.time() + float(os.environ["SECONDS_LATER"])})
"""

# A run waits after an iteration while the project has the file "hold <iteration>". Its checkpoints take a megabyte.
HELD = """
import pathlib, time, torch


@register_task("toy")
class Held(Toy):
    def after_step(self):
        super().after_step()
        while pathlib.Path(f"hold {self.num_iterations}").exists():
            pathlib.Path(f"held {self.num_iterations}").touch()
            time.sleep(0.01)

    def state_dict(self):
        return super().state_dict() | {"ballast": torch.zeros(2**18)}
"""


@pytest.fixture(scope="module")
def server():
    with servers.s3() as url:
        yield url


class Mirror:
    def __init__(self, project, server):
        self.project, self.server, self.url = project, server, f"s3://lab/{uuid.uuid4().hex}/my run[1]"
        self.client = pytest.importorskip("s3fs").S3FileSystem(
            endpoint_url=server, key="lab", secret="made-up", use_listings_cache=False
        )
        self.seconds_later = 0
        project.write_config(TOY + CLOCK + HELD + f"trainer_configs['checkpoint']['mirror'] = {self.url!r}")

    def start(self, machine, *flags, through=None, before=None):
        """A fork, unless `before` gives the command."""
        env = servers.s3_environment(through or self.server) | {"AWS_MAX_ATTEMPTS": "1"}
        env["SECONDS_LATER"] = str(self.seconds_later)
        if before:
            return self.project.start("--out_dir", machine, *flags, env=env, before=before)
        return self.project.fork("run", "--config_file", self.project.config, "--out_dir", machine, *flags, env=env)

    def command(self, *words):
        program = CLOCK + "from framework.cli.main import main\nraise SystemExit(main())"
        env = servers.s3_environment(self.server) | {"SECONDS_LATER": str(self.seconds_later)}
        return self.project.spawn([MAIN[0], "-c", program, *words], env=env)

    def let_claims_lapse(self):
        """For the launches and commands that start from now on."""
        self.seconds_later += 3600

    def names(self):
        return self.client.find(self.url)

    def iterations(self):
        """Of the checkpoints that the latest manifest lists."""
        manifests = [json.loads(self.client.cat_file(name)) for name in self.names() if "/manifests/" in name]
        latest = max(manifests, key=lambda manifest: manifest["version"], default={"checkpoints": ()})
        return sorted(int(name.split("[")[2].partition("]")[0]) for name in latest["checkpoints"])

    def hold(self, *iterations):
        for iteration in iterations:
            self.project.write(f"hold {iteration}", "")

    def let_go(self, iteration, until=None):
        (self.project.root / f"hold {iteration}").unlink()
        if until:
            self.wait_at(until)

    def wait_at(self, iteration):
        wait_for((self.project.root / f"held {iteration}").exists, f"iteration {iteration}")


@pytest.fixture
def mirror(project, server):
    return Mirror(project, server)


def assert_as_unbroken(root, machine, **changes):
    toy.train(root / "unbroken", **changes)
    files.assert_same_run(root / machine, root / "unbroken")


def test_the_same_command_goes_on_from_a_wiped_disk_and_readers_take_the_url(mirror, tmp_path):
    mirror.hold(5)
    job = mirror.start("disk", "--set=checkpoint.keep=2", before=MAIN)
    mirror.wait_at(5), wait_for(mirror.iterations, "an upload")
    assert "running" in mirror.command("runs", mirror.url).ends_with(0).out
    job.process.send_signal(signal.SIGTERM), mirror.let_go(5)
    job.ends_with(143)
    stopped_at = max(files.checkpoints(tmp_path / "disk"))
    assert mirror.iterations()[-1] == stopped_at  # the signal has waited for the upload
    shutil.rmtree(tmp_path / "disk")

    mirror.start("disk", "--set=checkpoint.keep=2", before=MAIN).ends_with(0)
    assert_as_unbroken(tmp_path, "disk", checkpoint__keep=2)
    log = files.log(tmp_path / "disk")
    assert f"Stopped by SIGTERM at iteration {stopped_at}" in log and "Resume check passed" in log
    assert mirror.iterations() == list(files.checkpoints(tmp_path / "unbroken"))
    assert sum(name.endswith("ckpt.pth.tar") for name in mirror.names()) == len(mirror.iterations())

    [listed] = json.loads(mirror.command("runs", mirror.url.rpartition("/")[0], "--json").ends_with(0).out)
    assert (listed["path"], listed["status"], listed["iter"]) == (mirror.url, "finished", 12)
    mirror.command("export", mirror.url, "--output", "best").ends_with(0)
    best = files.summary(tmp_path / "unbroken")["best"]
    files.assert_same_bits(
        torch.load(tmp_path / "best/model.pt"), files.load(tmp_path / "unbroken", best["iter"])["model"]
    )
    mirror.start("evaluated", "--trainer_mode=eval", "--eval_path", mirror.url).ends_with(0)
    rows = {row["iter"]: row for row in files.rows(tmp_path / "evaluated", "eval.jsonl")}
    assert list(rows) == mirror.iterations() and rows[best["iter"]]["val/loss"] == best["metrics"]["val/loss"]
    assert rows[12]["checkpoint"].startswith(f"{mirror.url}/epc[") and not list(tmp_path.glob("evaluated/**/*.tar"))


def test_a_kill_during_an_upload_leaves_the_checkpoint_before_it(mirror, tmp_path):
    mirror.hold(5, 9)
    with servers.Link(mirror.server) as link:
        job = mirror.start("first", "--set=eval=false", through=link.url)
        mirror.wait_at(5), wait_for(lambda: mirror.iterations() == [4], "the first upload")
        link.allowance = 2**19  # half a checkpoint
        mirror.let_go(5, until=9), wait_for(lambda: link.allowance <= 0, "the second upload")
        job.end()
    assert list(files.checkpoints(tmp_path / "first")) == [4, 8] and mirror.iterations() == [4]
    mirror.let_go(9)
    assert "running" in mirror.command("runs", mirror.url).ends_with(0).out
    mirror.let_claims_lapse()
    assert "dead" in mirror.command("runs", mirror.url).ends_with(0).out
    mirror.start("second", "--set=eval=false").ends_with(0)
    assert "at iteration 4." in files.log(tmp_path / "second") and mirror.iterations() == [4, 8, 12]
    assert_as_unbroken(tmp_path, "second", eval=False)


def test_training_goes_on_while_the_server_is_away_and_the_mirror_catches_up(mirror, tmp_path):
    mirror.hold(2, 11)
    with servers.Link(mirror.server) as link:
        job = mirror.start("disk", "--set=eval=false", through=link.url)
        mirror.wait_at(2), link.cut(), mirror.let_go(2, until=11)
        wait_for(lambda: "Training goes on, and the upload is tried again" in files.log(tmp_path / "disk"), "a warning")
        job.process.send_signal(signal.SIGTERM), mirror.let_go(11)
        wait_for(lambda: "Waiting for the upload" in files.log(tmp_path / "disk"), "the stop")
        assert mirror.iterations() == [] and job.process.poll() is None
        link.mend(), job.wait()
        assert mirror.iterations()[-1] == max(files.checkpoints(tmp_path / "disk")) >= 11
        assert "The mirror is back" in files.log(tmp_path / "disk")

        link.cut()  # and a launch that begins during an outage
        longer = ["--trainer_mode=train_resume", "--set=train.iters=16"]
        job, stranger = mirror.start("disk", *longer, through=link.url), mirror.start("empty", through=link.url)
        assert "It may hold a run to go on with" in stranger.ends_with(2).err
        wait_for(lambda: files.summary(tmp_path / "disk").get("iter") == 16, "the end of training")
        link.mend(), job.ends_with(0)
    assert mirror.iterations() == list(files.checkpoints(tmp_path / "disk"))


def test_a_second_writer_is_refused_and_one_that_was_cut_off_gives_way(mirror, tmp_path):
    mirror.hold(5)
    with servers.Link(mirror.server) as link:
        first = mirror.start("first", "--set=eval=false", "--set=checkpoint.keep=1", through=link.url)
        mirror.wait_at(5), wait_for(lambda: mirror.iterations() == [4], "the upload")
        for mode in ("train", "train_resume"):
            assert (
                f"in use by the launch in {tmp_path}/first"
                in mirror.start("second", "--trainer_mode", mode).ends_with(2).err
            )
        link.cut(), mirror.let_claims_lapse()
        mirror.start("second", "--trainer_mode=train_resume", "--pause_at=4").ends_with(0)
        before = {name for name in mirror.names() if "/writers/" not in name}
        link.mend(), mirror.let_go(5)
        assert "Another launch has taken over the mirror" in first.ends_with(1).err
    assert {name for name in mirror.names() if "/writers/" not in name} == before
    mirror.let_claims_lapse()  # a launch waits only a second for the server to take its release
    mirror.start("third", "--trainer_mode=train_resume").ends_with(0)
    assert_as_unbroken(tmp_path, "third", eval=False)


def on_hosts(folders, server, url, **changes):
    """Each rank has the folder of its host."""
    from framework.distributed import shared_folder

    shared_folder.NFS_LAG = 0
    os.environ.update(servers.s3_environment(server))
    sharded.resume(folders[sharded.rank()], checkpoint__mirror=url, checkpoint__keep=1, **changes)


def test_hosts_that_share_no_folder_come_and_go(mirror, tmp_path):
    def launch(hosts, **changes):
        in_group(len(hosts), on_hosts, [tmp_path / host for host in hosts], mirror.server, mirror.url, **changes)

    launch("aabb", pause_at=1)
    assert [len(list(tmp_path.glob(f"{host}/epc*/shards/*.distcp"))) for host in "ab"] == [2, 2]
    launch("bc", pause_at=2)  # rank 0 is on a host that had only shards
    launch("cad", pause_at=3, shard=False)
    launch("ab", pause_at=4)  # both are behind
    launch("a")  # which has half of its newest checkpoint
    sharded.train(tmp_path / "unbroken", shard=False)
    files.assert_same_state(tmp_path / "a", tmp_path / "unbroken")
    assert [row for row in files.rows(tmp_path / "a") if not row.get("paused")] == files.rows(tmp_path / "unbroken")
    assert files.log(tmp_path / "a").count("as before the stop, bit for bit") == 4


def test_two_hosts_under_torchrun_train_and_evaluate_with_no_shared_folder(mirror, tmp_path):
    mirror.project.config.write_text(
        mirror.project.config.read_text()
        + "\nfrom framework.distributed import shared_folder\nshared_folder.NFS_LAG = 0"
    )

    def launch(hosts, *flags):
        mirror.let_claims_lapse()
        torchrun = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
        jobs = [mirror.start(h, *flags, before=[*torchrun, f"--node-rank={n}", MAIN[1]]) for n, h in enumerate(hosts)]
        return [job.ends_with(0) for job in jobs]

    changes = {"train__bitwise": True, "train__micro_batch_size": 6, "optim__lr": 0.03}
    launch("ab", "--pause_at=6", *sets(distributed__shard=True, **changes))
    launch("cd", "--trainer_mode=train_resume")  # only the mirror knows of those values
    toy.train(tmp_path / "unbroken", **changes)
    mirror.command("export", mirror.url, "--checkpoint=last", "--output=last").ends_with(0)
    files.assert_same_bits(torch.load(tmp_path / "last/model.pt"), files.load(tmp_path / "unbroken")["model"])
    assert files.rows(tmp_path / "c") == files.rows(tmp_path / "unbroken")
    launch(
        "ef", "--trainer_mode=eval", "--eval_path", f"{mirror.url}/{files.checkpoints(tmp_path / 'c')[12].parent.name}"
    )
    [row] = files.rows(tmp_path / "e", "eval.jsonl")
    assert row["val/loss"] == files.curve(tmp_path / "c", "val/loss")[12]
