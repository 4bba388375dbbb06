"""`replay`, `diff`, `--smoke` and `samerun.launch`, as a user calls them."""

import re
import shlex
import subprocess
import sys

import pytest
import torch
from PIL import Image

from tests.support import files
from tests.support.project import PATIENCE, TOY, environment, sets

POISONED = """
import torch
from torch import nn

def points(size, poison=None, scale=300.0):
    x = torch.randn(size, 1, 8, 8, generator=torch.Generator().manual_seed(size))
    y = (x[:, 0, 0].sum(1) > 0).long()
    if poison is not None:
        x[poison] *= -scale  # so that the model is sure, and wrong
    return torch.utils.data.TensorDataset(x, y)

def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))

trainer_configs = {
    "model": {"name": network},
    "data": {"train": {"name": points, "size": 4000, "poison": 2345}},
    "optim": {"name": "AdamW", "lr": 0.01},
    "train": {"batch_size": 32, "epochs": 1, "log_every": 1},
    "checkpoint": {"every": 25},
}
"""


def samerun(project, *arguments, status=0):
    ended, out, error = project.command(*arguments, fork_ranks=True)
    assert ended == status, error
    return out + error


def test_a_poisoned_sample_ranks_first_and_the_run_without_it_has_no_spike(project):
    project.write_config(POISONED, task="classification")
    assert project.call("--nproc=2", fork_ranks=True)[0] == 0
    losses, before = files.curve(project.folder, "train/loss"), files.contents(project.folder)
    spike = max(losses, key=losses.get)
    assert losses[spike] > 10 and spike > 26

    out = samerun(project, "replay", project.folder, "--iter", spike, "--top=3", "--save=batch.pt")
    assert files.contents(project.folder) == before
    assert re.search(r"Its loss is [\d.]+: the logged one", out), out
    assert re.search(r"loss\n +2345 .* replay-\d+/2345.png\n", out) and re.search(r"\n +[\d.]+  1 \(Linear\)", out)
    assert f"norm is {files.curve(project.folder, 'train/grad_norm')[spike]:.4g}"[:-1] in out
    assert Image.open(project.root / f"replay-{spike}/2345.png").width > 8
    saved = torch.load(project.root / "batch.pt")
    assert [len(x) for x, _ in saved["micro_batches"]] == [16, 16] and 2345 in sum(saved["indices"], [])  # noqa: RUF017

    samerun(project, *shlex.split(re.search(r"without sample 2345:\n  samerun (.*)", out)[1]))
    mended = files.curve(project.folder, "train/loss")
    assert max(mended.values()) < 1 and len(mended) == len(losses) and files.deviations(project.folder) == []
    skip = sets(train__skip_samples={2345: spike})
    assert project.call("--nproc=2", "--out_dir=straight", *skip, fork_ranks=True)[0] == 0
    files.assert_same_run(project.folder, project.root / "straight")
    out = samerun(project, "diff", project.folder, "straight")
    assert "Config: the same" in out and "Curves: the same" in out and "all 4 of the model are the same" in out


def test_a_replay_follows_each_launch_with_its_own_settings_and_says_when_it_cannot(project):
    common = sets(train__log_every=4, checkpoint__every=None, checkpoint__keep=1, eval__monitor=None, eval__every=None)
    assert project.call(*common, "--nproc=3", "--pause_at=5", fork_ranks=True)[0] == 0
    assert project.call("--trainer_mode=train_resume", "--set=optim.lr=0.1")[0] == 0
    assert list(files.checkpoints(project.folder)) == [12]
    out = samerun(project, "replay", project.folder, "--iter=9")
    assert "from the start" in out and "At iteration 8, the loss is the logged one" in out, out
    project.config.write_text(project.config.read_text().replace("config()", "config(model__dropout=0.5)"))
    out = samerun(project, "replay", project.folder, "--iter=8")
    assert "NOT the logged one" in out and "model.dropout: unset -> 0.5" in out and "Code has changed" in out
    assert "from 1 to the run's 12" in samerun(project, "replay", project.folder, "--iter=13", status=2)


ROOT_OF_ZERO = """
from torch import nn
from tests.support.toy import Net

class Root(nn.Module):
    def forward(self, x):
        return (x - x.detach()).sqrt() + x

def network():
    (net := Net()).body.insert(3, Root())
    return net

trainer_configs["model"] = {"name": network}
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (TOY.replace("config()", "config(data__train__poison=17)"), r"the batch itself.*loss\n +17 +nan\n +\d+ +\d"),
        (TOY + ROOT_OF_ZERO, r"none in the forward pass.\nFirst gradient .* SqrtBackward0, in body.3 \(Root\)"),
        (TOY + ROOT_OF_ZERO.replace("x.detach()", "9"), r"not finite: the output of body.3 \(Root\)\."),
    ],
    ids=["data", "backward", "forward"],
)
def test_a_run_that_dies_of_a_nan_prints_the_command_that_finds_its_source(project, source, expected):
    project.write_config(source)
    status, _, error = project.call()
    out = samerun(project, *shlex.split(re.search(r"samerun (replay .*)", error)[1]))
    assert status == 1 and re.search(expected, out, re.DOTALL), out


@pytest.mark.slow
def test_a_stream_is_replayed_up_to_the_debugger(project):
    assert project.call("--set=data.train.name=tests.support.toy.Stream")[0] == 0
    command = [sys.executable, "-m", "samerun", "replay", project.folder, "--iter=6", "--pdb"]
    typed = "p 'at', trainer.num_iterations, len(micro_batches[0]['x'])\nc\n"
    done = subprocess.run(command, input=typed, capture_output=True, text=True, env=environment(), timeout=PATIENCE)
    assert "('at', 5, 24)" in done.stdout and "to the last bit" in done.stdout and "position" in done.stdout, (
        done.stderr
    )


SPLIT = """
import datasets, samerun, torch
from samerun.tasks.classification import ClassificationTrainer

def rows():
    table = {"x": torch.randn(96, 4).tolist(), "y": [0, 1] * 48}
    return datasets.Dataset.from_dict(table).to_iterable_dataset(num_shards=4).shuffle(0, buffer_size=8)

@samerun.register_task("rows")
class Rows(ClassificationTrainer):
    def collate(self, samples):
        return [torch.tensor([row[key] for row in samples]) for key in "xy"]

trainer_configs = {
    "model": {"name": "Linear", "in_features": 4, "out_features": 2},
    "data": {"train": {"name": rows}},
    "train": {"batch_size": 16, "iters": 9, "log_every": 1},
    "checkpoint": {"every": 4},
}
"""


@pytest.mark.slow
def test_a_stream_that_was_split_over_processes_is_replayed_on_one(project):
    pytest.importorskip("datasets")
    project.write_config(SPLIT, task="rows")
    assert project.call("--nproc=2", fork_ranks=True)[0] == 0
    assert files.load(project.folder)["data"]["dealt_by"] == "shards"
    for step in (2, 8):
        out = samerun(project, "replay", project.folder, "--iter", step)
        assert re.search(r"Its loss is [\d.]+: the logged one", out) and "--nproc 2" in out, out


def test_diff_compares_the_moving_average(project):
    assert [project.call(f"--out_dir={n}", f"--set=ema.decay={n}", "--set=eval=false")[0] for n in (0.1, 0.2)] == [0, 0]
    assert "ema: body.0.weight" in samerun(project, "diff", "0.1", "0.2", status=1)


def test_diff_says_what_differs_and_where_the_runs_part(project):
    assert project.call("--out_dir=a")[0] == 0
    assert project.call("--out_dir=b", "--pause_at=6")[0] == 0
    project.config.write_text(project.config.read_text() + "# edited\n")
    flags = ["--trainer_mode=train_resume", "--set=optim.lr=0.1", "--nproc=2"]
    assert project.call("--out_dir=b", *flags, fork_ranks=True)[0] == 0
    out = samerun(project, "diff", "a", "b", status=1)
    for part in (
        "Config: optim.lr: 0.02 -> 0.1",
        "from iteration 7: the config file",
        "+# edited",
        "Packages: the same",
        "B from iteration 7: 2 process(es)",
        "they part at iteration 7, and are the same through 6",
        "differ at iteration 8",
        "the same: body.1.num_batches_tracked, never.weight, never.bias",
    ):
        assert part in out, out


@pytest.mark.slow
def test_a_smoke_test_resumes_and_leaves_nothing(project, tmp_path_factory):
    project.write_config(TOY.replace("config()", "config(train__iters=10**6, data__evaluate__val__size=10**6)"))
    before, scratch = files.contents(project.root), tmp_path_factory.mktemp("scratch")
    out = project.run("--smoke", env={"TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1"}).out
    assert "Resuming from" in out and "passed: 4 steps, evaluations, a save and a resume" in out
    assert files.contents(project.root) == before and not list(scratch.glob("samerun*"))


CELLS = (
    """
import samerun, torch
from tests.support import toy
torch.ones(300, 300, requires_grad=True).mm(torch.ones(300, 300)).sum().backward()  # which a fork would not survive

@samerun.register("wide")
class Wide(toy.Net):
    pass

class Mine(toy.Toy):
    pass

def train(folder):
    torch.backends.cudnn.benchmark = False
    trainer = Mine(toy.config(folder, model__name="wide", train__bitwise=True, train__micro_batch_size=6))
    trainer.train()
    return torch.distributed.is_initialized() and torch.distributed.get_world_size(), trainer.model

size, model = samerun.launch(train, ("two",), nproc=2)
print("Got", size, type(model) is Wide, train("one")[0])
""",
    """
def fail():
    raise ValueError("my own bug")

samerun.launch(fail, nproc=1)
""",
)


@pytest.mark.slow
def test_several_processes_from_a_notebook(project):
    start = pytest.importorskip("jupyter_client.manager").start_new_kernel
    manager, client = start(cwd=project.root, env=environment())
    try:
        messages = []
        replies = [client.execute_interactive(c, output_hook=messages.append, timeout=PATIENCE) for c in CELLS]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    shown = "".join(message["content"].get("text", "") for message in messages)
    assert [reply["content"]["status"] for reply in replies] == ["ok", "error"], shown
    assert "over gloo: 2 x" in shown and "Got 2 True False" in shown and "ValueError: my own bug" in shown
    files.assert_same_run(project.root / "two", project.root / "one")
