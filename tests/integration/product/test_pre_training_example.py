"""The shipped Llama and the guide's, cut short, on Tiny Shakespeare."""

import re
import shutil
import sys

import pytest

from tests.support import files
from tests.support.parts import data_set
from tests.support.project import ROOT, sets

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

CONFIG = """
    import os, signal, samerun

    class Killing(samerun.Callback):
        def after_step(self, trainer):
            if str(trainer.num_iterations) == os.environ.get("KILL_AT"):
                os.kill(os.getpid(), signal.SIGKILL)

    trainer_configs = {{
        "extends": "{root}/output/language_model/shakespeare/llama/llama.py",
        "data.root": "{data}",
        "optim.warmup": "6ktok",
        "train.callbacks": [Killing],
        "train.log_every": 1,
        "train.stages.0.tokens": 15_000,
        "train.stages.1.tokens": 12_000,
        "checkpoint.every": 2,
        "eval.max_batches": 1,
    }}
"""


@pytest.mark.parametrize("shard", [False, True])
def test_the_same_bits_on_one_two_and_three_processes_across_kills(project, shard):
    project.write_config(CONFIG.format(root=ROOT, data=data_set("shakespeare")), task="language_model")
    assert project.call("--out_dir=unbroken")[0] == 0
    for processes, kill_at in ((2, "4"), (3, "8"), (1, "")):
        flags = f"--nproc={processes}", *sets(distributed__shard=shard)
        status, _, error = project.call(*flags, env={"KILL_AT": kill_at}, fork_ranks=True)
        assert bool(status) == bool(kill_at), error
    files.assert_same_run(project.folder, project.root / "unbroken")
    assert list(files.curve(project.folder, "train/loss/comedies")) == list(range(1, 10))
    assert files.deviations(project.folder) == [] and "Resuming" in files.log(project.folder)


def test_the_guide_leads_from_a_folder_of_text_to_a_model(project):
    config, use, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/pre-training.md").read_text(), re.S)
    shutil.copytree(data_set("shakespeare"), project.root / "corpus")
    project.write_config(config, task="language_model")
    assert project.call(*sets(train__tokens=30_000, optim__warmup=2, eval__max_batches=1))[0] == 0
    assert files.summary(project.folder)["last"]["val/loss"] < 4  # a new model has 5.55
    status, _, error = project.command("export", project.folder, "--format=huggingface", "--output=model")
    assert status == 0, error
    assert project.spawn([sys.executable, "-c", use]).ends_with(0).out.startswith("The")
