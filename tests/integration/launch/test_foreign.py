"""Trainers that don't inherit from ours."""

import json
import signal

import pytest

from tests.support import files
from tests.support.parts import oldest_python
from tests.support.project import MAIN, wait_for

TRAINERS = """
import json, pathlib, time
import torch, torch.distributed as dist

class Foreign:
    def __init__(self, configs):
        self.configs, self.folder = configs, pathlib.Path(configs["out_dir"])
        assert not configs.get("broken")

    def note(self, *call):
        with open(f"calls{dist.get_rank()}", "a") as file:
            file.write(json.dumps(call) + "\\n")

    def train(self):
        total = torch.ones(1)
        dist.all_reduce(total)
        self.note("train", self.configs["trainer_mode"], total.item())
        time.sleep(self.configs.get("sleep", 0))
        for name in ("epc[1]_sap[900]", "epc[1_25]_iter[9]_sap[1000]", "epc[2]_sap[2000]"):
            (self.folder / name).mkdir(exist_ok=True)
            if "2000" not in name:
                (self.folder / name / "ckpt.pth.tar").write_text("not for torch")

    def load_ckpt(self, path, *, load_model, load_schedule, load_random, load_optimize):
        self.note(path.split("/")[-2], load_model, load_schedule, load_random, load_optimize)

    def evaluate(self):
        self.note("evaluate", len(self.configs["eval_ckpts"]))

task_to_trainer = {"own": Foreign}
"""


@pytest.fixture
def foreign(project):
    project.write("trainers/__init__.py", TRAINERS)
    project.write_config("trainer_configs = {'train': 'whatever it likes', 'distributed': True}", task="own")
    return project


@pytest.mark.slow
def test_all_three_modes_on_two_processes(foreign):
    foreign.run("--nproc", 2)
    for mode in (["train_resume"], ["eval", "--eval_path", foreign.folder]):
        assert foreign.call("--nproc", 2, "--trainer_mode", *mode, fork_ranks=True)[0] == 0
    for rank in (0, 1):
        assert list(map(json.loads, (foreign.root / f"calls{rank}").read_text().splitlines())) == [
            ["train", "train_attmpt", 2],
            ["epc[1_25]_iter[9]_sap[1000]", True, True, True, True],
            ["train", "train_resume", 2],
            ["epc[1]_sap[900]", True, True, False, False],
            ["evaluate", 2],
            ["epc[1_25]_iter[9]_sap[1000]", True, True, False, False],
            ["evaluate", 2],
        ]
    assert files.summary(foreign.folder)["status"] == "finished"
    assert {"train.txt", "eval.txt", "config_train.yaml", "config_eval.yaml"} <= files.contents(foreign.folder).keys()


def test_a_failing_constructor_leaves_the_earlier_run_in_place(foreign):
    assert foreign.call()[0] == 0
    before = files.contents(foreign.folder)
    assert foreign.call("--set", "broken=true")[0] == 1
    assert files.contents(foreign.folder) == before


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow
def test_a_signal_ends_it_at_once(foreign, processes):
    job = foreign.start("--nproc", processes, "--set", "sleep=1000")
    wait_for((foreign.root / "calls0").exists, "training")
    job.process.send_signal(signal.SIGTERM)
    job.ends_with(143)
    assert files.summary(foreign.folder)["status"] == "stopped"


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow
def test_detectron2s_comm_works_in_every_worker(project, processes):
    project.write_config(
        """
        from detectron2.utils import comm
        from framework import register_task

        @register_task("toy")
        class Asks:
            def __init__(self, configs): ...
            def train(self):
                print("ranks", comm.all_gather((comm.get_rank(), comm.get_local_rank(), comm.get_local_size())))

        trainer_configs = {}
        """
    )
    job = project.run("--nproc", processes, before=[oldest_python(), MAIN[1]])
    assert f"ranks {[(rank, rank, processes) for rank in range(processes)]}" in job.out


def test_an_unfinished_run_goes_on_with_no_mode(foreign):
    assert foreign.call()[0] == 0
    (foreign.folder / "summary.json").write_text(json.dumps(files.summary(foreign.folder) | {"status": "running"}))
    assert foreign.call()[0] == 0
    assert list(map(json.loads, (foreign.root / "calls0").read_text().splitlines()))[1:] == [
        ["epc[1_25]_iter[9]_sap[1000]", True, True, True, True],
        ["train", "train_resume", 1],
    ]


def test_a_mirror_is_refused_but_a_key_of_its_own_with_that_name_is_not(foreign, tmp_path):
    status, _, error = foreign.call(f"--set=checkpoint.mirror=file://{tmp_path}/mirror")
    assert status == 2 and "cannot be mirrored" in error
    assert foreign.call("--set=checkpoint.mirror=true")[0] == 0
