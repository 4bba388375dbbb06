"""Runs and searches on a real Ray cluster, whose nodes are killed."""

import json
import signal
import sys

import pytest
import torch

from tests.support import files, toy
from tests.support.held import BITWISE, hold_steps
from tests.support.project import sets, wait_for
from tests.support.ray_cluster import RAY, ray_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as made:
        yield made


@pytest.fixture
def add_node(cluster):
    nodes = []
    yield lambda **options: nodes.append(cluster.add_node(**options)) or nodes[-1]
    for node in nodes:
        node.kill()


def start(project, cluster, command, *flags):
    place = "--to=ray" if command == "submit" else "--executor=ray"
    return project.start(*flags, before=[*cluster.enter, sys.executable, "-m", "samerun", command, place])


def launches(folder):
    return json.loads((folder / "run.json").read_text())["launches"]


def test_a_run_loses_a_node_and_a_rank_is_stopped_and_keeps_its_bits(cluster, add_node, project):
    toy.train(project.root / "unbroken", **BITWISE)
    hold, node = hold_steps(project), add_node()

    def trains_in_launch(number):
        def has_begun():
            assert job.process.poll() is None, job.wait().err
            return len(parts := job.read()[0].split("Devices")) == number + 1 and "val/loss" in parts[-1]

        wait_for(has_begun, f"launch {number}")

    job = start(project, cluster, "submit", "--nodes=2", "--trainer_mode=train", *sets(**BITWISE))
    trains_in_launch(1)
    wait_for(lambda: files.checkpoints(project.folder), "a checkpoint to go on from")
    project.config.write_text("raise SystemExit('The workers should have the code as it was submitted.')")
    assert len(node.ranks()) == len(cluster.head.ranks()) == 1
    node.kill()
    trains_in_launch(2)
    cluster.head.ranks()[0].kill()
    trains_in_launch(3)
    job.process.send_signal(signal.SIGINT)
    assert "Stopped by SIGTERM" in job.ends_with(130).out and job.out.count("has lost a worker") == 2
    assert not cluster.head.ranks()

    hold_steps(project), hold.unlink()
    start(project, cluster, "submit", *sets(**BITWISE)).ends_with(0)
    assert [launch["processes"] for launch in launches(project.folder)] == [2, 2, 2, 1]
    assert not list(project.folder.glob(".probe*"))
    files.assert_same_run(project.folder, project.root / "unbroken")


STUDY = """
method: grid
metric: {name: val/loss, goal: minimize}
parameters:
  optim.lr: {values: [0.01, 0.03]}
"""


def test_a_study_loses_a_node_and_has_the_results_of_an_unbroken_one(cluster, add_node, project):
    hold, node = hold_steps(project), add_node()
    flags = ["--study_file", project.write("sweep.yaml", STUDY), "--cpus=2", "--env=OMP_NUM_THREADS=1"]
    job = start(project, cluster, "study", *flags, *sets(train__iters=120))
    trials = [project.folder / f"studies/sweep/trial-{number}" for number in range(2)]
    wait_for(lambda: job.process.poll() is not None or all(map(files.checkpoints, trials)), "both trials")
    assert len(node.ranks()) == len(cluster.head.ranks()) == 1, job.read()
    node.kill()
    hold.unlink()
    assert "Up to 2 at once" in job.ends_with(0).out
    assert sorted(len(launches(trial)) for trial in trials) == [1, 2]
    for trial, lr in zip(trials, (0.01, 0.03), strict=True):
        toy.train(project.root / f"unbroken {lr}", train__iters=120, optim__lr=lr)
        files.assert_same_run(trial, project.root / f"unbroken {lr}")


POPULATION = """
metric: {name: val/loss, goal: minimize}
population: 2
interval: 6
parameters:
  optim.lr: {min: 0.001, max: 0.1, distribution: log_uniform_values}
"""


def test_a_population_has_the_results_that_it_has_on_one_machine(cluster, project):
    flags = ["--study_file", project.write("pbt.yaml", POPULATION), "--workers=2"]
    start(project, cluster, "pbt", *flags).ends_with(0)
    assert project.command("pbt", "--config_file", project.config, *flags)[0] == 0
    on_ray, here = (torch.load(file) for file in sorted(project.folder.glob("**/best_weights.pt")))
    files.assert_same_bits(on_ray, here)


def test_a_node_without_the_project_gets_its_code_needs_a_mirror_and_saves_when_drained(
    cluster, add_node, project, tmp_path_factory
):
    toy.train(project.root / "unbroken", **BITWISE)
    elsewhere = tmp_path_factory.mktemp("mounted")
    (
        project.write("trainers/__init__.py", "import lab.sizes\nlab.sizes.ITERS *= 2"),
        project.write("lab/sizes.py", "ITERS = 60"),
    )
    hold = hold_steps(project, "from lab.sizes import ITERS\ntrainer_configs['train']['iters'] = ITERS", elsewhere)
    node = add_node(cpus=3, hides=project.root)
    flags = [
        "--cpus=3",
        "--env=OMP_NUM_THREADS=1",
        *sets(train__bitwise=True, train__micro_batch_size=4, checkpoint__every=1000),
    ]
    refused = start(project, cluster, "submit", *flags)
    assert f"cannot see {project.folder}" in refused.ends_with(2).err

    job = start(project, cluster, "submit", *flags, f"--set=checkpoint.mirror=file://{elsewhere}/run")
    wait_for(lambda: job.process.poll() is not None or "iter 5/" in job.read()[0], "training")
    drain = ["drain-node", f"--node-id={node.id}", "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot"]
    project.spawn([*cluster.enter, *RAY, *drain, "--deadline-remaining-seconds=120"]).ends_with(0)
    wait_for(lambda: job.process.poll() is not None or "Stopped by SIGTERM" in job.read()[0], "the save")
    node.kill(), hold.unlink(), add_node(cpus=3)
    assert "has only its Python files" in job.ends_with(0).err and "The run is in its mirror" in job.out
    files.assert_same_run(project.folder, project.root / "unbroken")
    assert {launch["config"] for launch in launches(project.folder)} == {"output/toy/group/run/run.py"}
    assert project.command("replay", project.folder, "--iter=3")[0] == 0


def test_a_failure_is_not_tried_again_and_a_loss_only_so_often(cluster, project):
    failed = start(project, cluster, "submit", *sets(events={2: "crash"}))
    assert failed.ends_with(1).err.count("Crash: the user's own bug") == 1
    lost = start(project, cluster, "submit", "--retries=1", *sets(events={2: "SIGKILL"}))
    assert lost.ends_with(1).err.count("killed by SIGKILL") == 2 and "raise --retries" in lost.err


FUNCTION = """
import os, samerun
def trial(config):
    assert (os.environ["MLFLOW_TRACKING_URI"], os.environ["HF_TOKEN"], os.getenv("OTHER")) == ("a", "b", None)
    return {"gpus": os.environ["CUDA_VISIBLE_DEVICES"]}
os.environ.update(MLFLOW_TRACKING_URI="a", HF_TOKEN="b", OTHER="c")
study = samerun.Study(trial, {"x": [1, 2]}, ray={"gpus_per_node": 1, "env": ["HF_TOKEN"]})
study.run()
print(sorted(study.outcomes["gpus"]))
"""


def test_trials_of_a_function_get_their_gpus_and_the_variables_that_are_passed_on(cluster, add_node, project):
    add_node(gpus=2)
    job = project.spawn([*cluster.enter, sys.executable, project.write("tune.py", FUNCTION)]).ends_with(0)
    assert job.out.endswith("['0', '1']\n")


def test_an_address_that_leads_to_no_node_is_refused(cluster, project):
    for address, words in {
        "127.0.0.1:6380": "No Ray cluster answers",
        "http://127.0.0.1:8265": "ray job submit",
    }.items():
        assert words in start(project, cluster, "submit", f"--address={address}").ends_with(2).err


def test_a_run_that_has_no_room_says_why_and_stops_at_ctrl_c(cluster, project):
    job = start(project, cluster, "submit", "--gpus=8", "--gpu_type=a100")
    wait_for(lambda: job.process.poll() is not None or "Sent to Ray" in job.read()[0], "the command")
    job.process.send_signal(signal.SIGINT)
    assert "8 GPU(s), and GPUs of the type 'a100'. The cluster's nodes have room for 0" in job.ends_with(130).err
