"""The task contrastive on several processes, across a kill, and under the commands that repeat or vary a run."""

import json

import pytest

from tests.support import files, pairs
from tests.support.groups import in_group
from tests.support.project import sets

pytestmark = pytest.mark.slow

CONFIG = """
from samerun import register_task
from tests.support import pairs

register_task("contrastive")(pairs.{trainer})
trainer_configs = pairs.config(
    model__dropout=0.3,
    model__norm=True,
    data__train__size=30,
    optim={{"name": "AdamW", "lr": 0.02, "clip_grad_norm": 1.0}},
    contrastive={{"symmetric": True, "learn_temperature": True}},
    train__bitwise=True,
    train__iters=6,
    checkpoint__every=1,
)
"""


def succeeds(result):
    status, output, error = result
    assert status == 0, output + error
    return output


@pytest.mark.parametrize("trainer", ["Killable", "WithModelsScale"])
def test_the_same_bits_on_any_process_count_sharded_or_not_across_kills(project, trainer):
    project.write_config(CONFIG.format(trainer=trainer), task="contrastive")
    succeeds(project.call("--out_dir=unbroken"))
    status, _, error = project.call("--nproc=2", env={"KILL_AT": "3"}, fork_ranks=True)
    assert status != 0 and "SIGKILL" in error
    succeeds(project.call("--nproc=3", "--pause_at=4", *sets(distributed__shard=True), fork_ranks=True))
    succeeds(project.call("--nproc=3", *sets(distributed__shard=False), fork_ranks=True))
    unbroken = project.root / "unbroken"
    files.assert_same_state(project.folder, unbroken)
    files.assert_same_bits(files.load(project.folder)["criterion"], files.load(unbroken)["criterion"])
    assert files.curve(project.folder, "train/loss") == files.curve(unbroken, "train/loss")
    assert files.summary(project.folder)["last"] == files.summary(unbroken)["last"]
    assert not files.deviations(project.folder) and not (project.folder / "attempts").exists()


@pytest.mark.parametrize("changes", [{"train__micro_batch_size": 14}, {"distributed__shard": True}], ids=str)
def test_without_bitwise_two_processes_agree_with_one(tmp_path, changes):
    """In the first case one rank has no micro-batch."""
    pairs.train(tmp_path / "one", contrastive__loss=pairs.SigmoidLoss)
    in_group(2, pairs.train, tmp_path / "two", contrastive__loss=pairs.SigmoidLoss, **changes)
    one, two = files.load(tmp_path / "one"), files.load(tmp_path / "two")
    for part in ("model", "criterion"):
        for name, value in one[part].items():
            assert two[part][name].flatten().tolist() == pytest.approx(value.flatten().tolist(), abs=1e-5)


@pytest.mark.parametrize("trainer", [pairs.WithModelsBias, pairs.WithModelsLayer])
def test_a_loss_that_uses_a_sharded_weight_is_refused(tmp_path, trainer):
    with pytest.raises(AssertionError, match=r"UsageError: .*sharded"):
        in_group(2, pairs.train, tmp_path, trainer, distributed__shard=True)


def test_stages_a_found_micro_batch_size_averaged_weights_and_spikes(tmp_path):
    stages = [{"iters": 2}, {"iters": 2, "contrastive": {"temperature": 100.0}}]
    callbacks = ["skip_spikes", {"name": "swa", "start": 1, "every": 1}]
    train = {"batch_size": 14, "micro_batch_size": "auto", "log_every": 1, "stages": stages, "callbacks": callbacks}
    pairs.train(tmp_path, train=train, model__dropout=0.3, model__norm=True)
    losses = files.curve(tmp_path, "train/loss")
    assert losses[3] == pytest.approx(2.639, abs=0.02) != losses[2]  # the logarithm of 14


def test_a_run_is_replayed_and_studied(project):
    project.write_config(CONFIG.format(trainer="Killable"), task="contrastive")
    succeeds(project.call("--set=eval.patience=5"))
    output = succeeds(project.command("replay", project.folder, "--iter=4"))
    assert "the logged one, to the last bit" in output
    space = {"contrastive.temperature": {"values": [0.05, 0.5]}}
    study = {"method": "grid", "metric": {"name": "val/mrr@10"}, "parameters": space}
    file = project.write("sweep.yaml", json.dumps(study))
    assert "val/mrr@10" in succeeds(project.command("study", "--config_file", project.config, "--study_file", file))


def test_a_project_keeps_its_own_task_and_its_own_key_of_that_name(project):
    source = """
        import torch

        from samerun import Trainer, register_task

        @register_task("contrastive")
        class Own(Trainer):
            def compute_loss(self, batch):
                return self.model(batch).sum() * 0 + self.configs["contrastive"]["margin"]

        trainer_configs = {
            "model": {"name": "Linear", "in_features": 2, "out_features": 2},
            "data": {"train": list(torch.ones(4, 2))},
            "contrastive": {"margin": 3.0},
            "train": {"batch_size": 4, "iters": 1},
        }
    """
    project.write_config(source, task="contrastive")
    succeeds(project.call("--set=contrastive.margin=5.0"))
    assert files.curve(project.folder, "train/loss") == {1: 5.0}
    assert project.call("--set=contrastive.temperature=0.1")[0] == 2  # which that trainer does not read
