"""dpo and grpo keep the promise, and work with the commands around a run."""

import pytest
import torch

from tests.support import files, huggingface, post_training
from tests.support.gpus import ON_GPUS
from tests.support.groups import in_group
from tests.support.kills import killing_after_step
from tests.support.post_training import texts

pytestmark = pytest.mark.slow
pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

LORA = {"r": 2, "target_modules": "all-linear"}
# Five micro-batches, which divide by no process count.
BITWISE = {"train": {"batch_size": 9, "micro_batch_size": 2, "iters": 6, "log_every": 1, "bitwise": True}}
OF_TASK = {"dpo": {"dpo__sft_weight": 0.1}, "grpo": {"grpo__beta": 0.1, "grpo__updates": 2}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = huggingface.saved_model(tmp_path_factory.mktemp("model"))
    # So the answers end at different lengths, and the ranks call the model unequally often.
    transformers.GenerationConfig(eos_token_id=list(range(1, 120)), pad_token_id=0).save_pretrained(folder)
    return folder


def train_until_killed(task, model, folder, at, **changes):
    post_training.Eventful.after_step = killing_after_step(folder, at)
    post_training.train(task, model, folder, **changes)


@pytest.mark.parametrize("task", ["dpo", "grpo"])
@pytest.mark.parametrize(
    ("lora", "precision", "legs"),
    [(None, "fp32", [(2, False), (3, True), (1, False)]), (LORA, "bf16", [(2, True), (1, False), (3, False)])],
    ids=["whole", "lora"],
)
def test_the_same_bits_on_any_processes_sharded_or_not_across_kills(tmp_path, llama, task, lora, precision, legs):
    shared = (
        BITWISE | OF_TASK[task] | {"lora": lora, "train__precision": precision, "language_model": {"chunk_size": 128}}
    )
    post_training.train(task, llama, tmp_path / "unbroken", **shared)
    for (processes, shard), at in zip(legs, (3, 5, None), strict=True):
        arguments, changes = (task, llama, tmp_path / "broken"), shared | {"distributed__shard": shard}
        if at is None:
            in_group(processes, post_training.train, *arguments, **changes)
        else:
            with pytest.raises(FileNotFoundError, match="result-0"):
                in_group(processes, train_until_killed, *arguments, at, **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert files.deviations(tmp_path / "broken") == [] and files.log(tmp_path / "broken").count("Resuming from") == 2
    assert min(files.curve(tmp_path / "broken", "train/grad_norm").values()) > 0
    assert task == "dpo" or texts(tmp_path / "broken") == texts(tmp_path / "unbroken")


def test_by_default_another_process_count_samples_the_same_answers(tmp_path, llama):
    changes = {"train__batch_size": 2, "optim": {"name": "SGD", "lr": 0.1}}  # so that a rank has no prompt
    post_training.train("grpo", llama, tmp_path / "unbroken", **changes)
    assert post_training.train("grpo", llama, tmp_path / "broken", events={1: "SIGTERM"}, **changes) == 143
    in_group(3, post_training.train, "grpo", llama, tmp_path / "broken", **changes)
    for name in ("train/reward", "val/reward"):
        assert files.curve(tmp_path / "broken", name) == pytest.approx(files.curve(tmp_path / "unbroken", name))
    torch.testing.assert_close(files.load(tmp_path / "broken")["model"], files.load(tmp_path / "unbroken")["model"])


def write_config(project, task, model, **changes):
    configs = post_training.config(task, model, **changes)
    configs[task] |= {"rewards": ["tests.support.post_training.brevity"]} if task == "grpo" else {}
    project.write_config(f"trainer_configs = {configs!r}", task=task)


def test_a_replay_has_the_answers_of_the_step(project, llama):
    write_config(project, "grpo", llama, train__micro_batch_size=2, grpo__updates=2)
    assert project.call("--nproc=2", fork_ranks=True)[0] == 0
    status, said, error = project.command("replay", project.folder, "--iter=4")
    assert status == 0 and "NOT" not in said and "each alone" in said, said + error
    for iteration, are_shown in ((4, True), (3, False)):
        rows = [row for row in texts(project.folder)[iteration] if row["answer"].isprintable()]
        assert (
            rows and all(f"answer {row['answer']!r}  reward {row['reward']:.4g}" in said for row in rows) == are_shown
        )


@pytest.mark.parametrize(("task", "key"), [("dpo", "dpo.beta"), ("grpo", "grpo.temperature")])
def test_a_study_tunes_a_key_that_the_config_leaves_out(project, llama, task, key):
    """The values are far apart, because this model's logits are nearly level: near ones give the same answers."""
    pytest.importorskip("optuna")
    write_config(project, task, llama, eval={"every": 2}, train__iters=2)
    sweep = project.write(
        f"output/{task}/group/run/sweep.yaml",
        f"method: grid\nmetric: {{name: val/loss}}\nparameters:\n  {key}:\n    values: [0.02, 2.0]\n",
    )
    status, said, error = project.command("study", "--study_file", sweep, "--config_file", project.config)
    assert status == 0, said + error
    losses = [files.curve(file.parent, "val/loss")[2] for file in project.folder.rglob("metrics.jsonl")]
    assert len(set(losses)) == 2 and f"{min(losses):.3g}"[:-1] in said


@ON_GPUS
@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_on_gpus_a_stopped_run_ends_with_the_same_bits(tmp_path, gpus, llama, task):
    changes = BITWISE | OF_TASK[task] | {"lora": LORA, "train__precision": "bf16", "train__iters": 4}
    changes["model__use_kernels"] = False  # which transformers would fetch from the Hub
    gpus.call(1, post_training.train, task, llama, tmp_path / "unbroken", **changes)
    gpus.call(2, post_training.train, task, llama, tmp_path / "broken", pause_at=2, **changes)
    gpus.call(1, post_training.train, task, llama, tmp_path / "broken", **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
