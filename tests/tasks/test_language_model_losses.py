"""Hugging Face's causal models: the chunked loss, packed rows, and the losses of a mixture's sources."""

import logging

import pytest
import torch

from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files
from tests.support.groups import in_group
from tests.tasks.test_architectures import ARCHITECTURES, samples_and_batch, save_tiny

transformers = pytest.importorskip("transformers")

QUICK = ("llama", "gemma2", "mixtral", "bloom")
CAUSAL = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
    for name, (kind, _) in ARCHITECTURES.items()
    if kind == "CausalLM"
]
ON_THE_HEAD = {"r": 2, "target_modules": ["q_proj", "lm_head"], "init_lora_weights": False, "lora_dropout": 0.2}


def config(folder, name, samples, **entry):
    return {
        "out_dir": str(folder / "run"),
        "model": {"name": "huggingface", "model": save_tiny(folder / "model", name), **entry},
        "data": {"train": samples},
        "train": {"batch_size": 4, "iters": 1},
        "language_model": {"chunk_size": 64},
    }


def with_gradients(loss, model):
    return loss, torch.autograd.grad(loss, [parameter for parameter in model.parameters() if parameter.requires_grad])


def assert_is_own_loss_in_chunks(trainer, caplog, **tolerances):
    samples, batch = samples_and_batch("CausalLM")
    torch.manual_seed(0)
    with caplog.at_level(logging.INFO):
        ours = with_gradients(trainer.compute_loss(trainer.collate(samples)), trainer.model.train())
    assert "in chunks of 64" in caplog.text
    torch.manual_seed(0)
    torch.testing.assert_close(ours, with_gradients(trainer.model(**batch).loss, trainer.model), **tolerances)


@pytest.mark.parametrize("name", CAUSAL)
def test_the_chunked_loss_and_its_gradients_are_the_models_own(tmp_path, caplog, name):
    assert_is_own_loss_in_chunks(LanguageModelTrainer(config(tmp_path, name, [[1, 2]])), caplog)


@pytest.mark.parametrize(
    ("lora", "dtype"),
    [
        (ON_THE_HEAD | {"lora_dropout": 0.0}, "float32"),
        (ON_THE_HEAD | {"lora_dropout": 0.0}, "bfloat16"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "float32"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, "bfloat16"),
    ],
)
def test_with_lora_on_the_head_or_a_trained_copy_of_it(tmp_path, caplog, lora, dtype):
    pytest.importorskip("peft")
    trainer = LanguageModelTrainer(config(tmp_path, "granite", [[1, 2]], lora=lora, dtype=dtype))
    assert_is_own_loss_in_chunks(trainer, caplog, **({} if dtype == "float32" else {"rtol": 0.02, "atol": 2e-3}))


def sources():
    """The last has no targets, and the one before it is too rare for every step."""
    rows = torch.randint(3, 300, (12, 9), generator=torch.Generator().manual_seed(0)).tolist()
    datasets = [[row[: 3 + number] for number, row in enumerate(rows[:7])], rows[7:], [[5]]]
    return {"name": "concat", "datasets": datasets, "weights": [10, 1, 2], "names": ["web", "code", "empty"]}


def resume(configs):
    LanguageModelTrainer(configs | {"trainer_mode": "train_resume"}).train()


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_sources_loss_is_the_mean_over_its_targets_in_the_step(tmp_path, name):
    seen = {}

    class Watching(LanguageModelTrainer):
        def compute_loss(self, batch):
            seen.setdefault(self.num_iterations + 1, set()).update(self.batch_indices)
            return super().compute_loss(batch)

    configs = config(tmp_path, name, sources()) | {"optim": {"name": "SGD", "lr": 0.0}}
    configs["train"] = {"batch_size": 4, "micro_batch_size": 3, "iters": 3, "log_every": 1}
    (trainer := Watching(configs)).train()

    def loss(indices):
        rows = [torch.tensor(trainer.train_data[index]) for index in indices]
        logits = torch.cat([trainer.model(row[None]).logits[0, :-1] for row in rows])
        return torch.nn.functional.cross_entropy(logits, torch.cat([row[1:] for row in rows])).item()

    for source, own in {"web": set(range(7)), "code": set(range(7, 12))}.items():
        expected = {step: loss(indices & own) for step, indices in seen.items() if indices & own}
        assert files.curve(tmp_path / "run", f"train/loss/{source}") == pytest.approx(expected, rel=1e-5)
    assert 0 < len(expected) < 3 and any(12 in indices for indices in seen.values())
    assert not files.curve(tmp_path / "run", "train/loss/empty")


@pytest.mark.parametrize(
    ("name", "entry", "precision"),
    [("llama", {}, "fp32"), pytest.param("granite", {"lora": ON_THE_HEAD}, "bf16", marks=pytest.mark.slow)],
)
def test_the_same_bits_on_any_processes_sharded_or_not(tmp_path, caplog, name, entry, precision):
    pytest.importorskip("peft")
    configs = config(tmp_path, name, sources(), **entry)
    configs["train"] = {"batch_size": 5, "micro_batch_size": 2, "iters": 4, "log_every": 1, "precision": precision}
    configs["train"]["bitwise"], configs["language_model"]["z_loss"] = True, 0.01
    with caplog.at_level(logging.INFO):
        resume(configs)
    assert "in chunks of 64" in caplog.text
    configs["out_dir"], with_head = str(tmp_path / "broken"), ["*DecoderLayer", "*lm_head"]
    in_group(3, resume, configs | {"pause_at": 1})
    in_group(2, resume, configs | {"pause_at": 2, "distributed": {"shard": True}})
    configs["train"]["activation_checkpointing"] = with_head
    in_group(3, resume, configs | {"distributed": {"shard": {"modules": with_head}}})
    files.assert_same_state(tmp_path / "broken", tmp_path / "run")
    for key in ("train/loss", "train/z_loss", "train/loss/web", "train/loss/code"):
        assert files.curve(tmp_path / "broken", key) == files.curve(tmp_path / "run", key) != {}
