"""Hugging Face's causal models: the chunked loss, packed rows, and the losses of a mixture's sources."""

import logging

import pytest
import torch

from framework import UsageError
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files, huggingface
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


TEXTS = ["On 4 May it rained all day", "No", "We met in 1984", "It was late, and the last train had gone", "Yes"]


def documents(folder, **options):
    rows = huggingface.write_rows(folder / "texts.jsonl", [{"text": text} for text in TEXTS])
    return {"name": "documents", "path": rows, "length": 20, **options}


def one_by_one(model, sample):
    """The loss of each target, and the documents."""
    starts = (sample["position_ids"] == 0).nonzero().flatten()
    parts = sample["input_ids"].tensor_split(starts[1:])
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids in parts])
    return torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in parts]), reduction="none"), parts


@pytest.mark.parametrize("name", CAUSAL)
def test_the_packed_loss_is_that_of_the_documents_one_by_one(tmp_path, name):
    """Bloom's attention takes no positions, and Bamba's state runs on from one document into the next."""
    balance = {"router_aux_loss_coef": 0.0} if "router_aux_loss_coef" in ARCHITECTURES[name][1] else {}
    configs = config(tmp_path, name, documents(tmp_path), **balance)
    if name in ("bloom", "bamba"):
        with pytest.raises(UsageError, match=r'see those before it.*Or set "separate" to False\.$'):
            LanguageModelTrainer(configs)
        configs["data"]["train"]["separate"] = False
        LanguageModelTrainer(configs).train()
        return
    trainer = LanguageModelTrainer(configs)
    rows, model = [trainer.train_data[index] for index in range(len(trainer.train_data))], trainer.model
    assert len(rows) > 2 and len(rows[-1]["input_ids"]) < 21 and (rows[1]["position_ids"] == 0).sum() > 2
    for samples in (rows, rows[:-1]):  # with padding, and without
        apart = torch.cat([one_by_one(model, sample)[0] for sample in samples]).mean()
        packed = trainer.compute_loss(trainer.collate(samples))
        torch.testing.assert_close(with_gradients(packed, model), with_gradients(apart, model))


def test_a_model_that_has_its_cache_on_keeps_documents_apart_too(tmp_path):
    class WithCache(LanguageModelTrainer):
        def build_model(self):
            return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)

    trainer = WithCache(config(tmp_path, "llama", documents(tmp_path)))
    sample = trainer.train_data[1]
    assert trainer.model.config.use_cache
    torch.testing.assert_close(
        trainer.compute_loss(trainer.collate([sample])), one_by_one(trainer.model, sample)[0].mean()
    )


def test_a_prediction_for_a_packed_row_goes_on_from_its_last_document(tmp_path):
    configs = config(tmp_path, "llama", documents(tmp_path)) | {"eval": {"generate": {"max_new_tokens": 3}}}
    configs["data"]["evaluate"] = {"val": documents(tmp_path)}
    file = (trainer := LanguageModelTrainer(configs)).write_predictions()["val"]
    for index, row in enumerate(files.rows(file.parent, file.name)):
        losses, parts = one_by_one(trainer.model, trainer.eval_data["val"][index])
        answer = trainer.model.generate(parts[-1][None], max_new_tokens=3)[0, len(parts[-1]) :]
        assert (row["loss"], row["text"]) == (pytest.approx(losses.mean().item()), trainer.tokenizer.decode(answer))
    assert index > 1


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


@pytest.mark.parametrize(("chunk_size", "deviations"), [(64, ["arithmetic"]), (10**6, [])])
def test_a_bitwise_run_that_takes_up_chunks_is_marked(tmp_path, chunk_size, deviations):
    configs = config(tmp_path, "llama", samples_and_batch("CausalLM")[0]) | {"trainer_mode": "train_resume"}
    configs["train"] = {"batch_size": 4, "micro_batch_size": 2, "iters": 2, "bitwise": True}
    LanguageModelTrainer(configs | {"language_model": {"chunked_loss": False}, "pause_at": 1}).train()
    LanguageModelTrainer(configs | {"language_model": {"chunk_size": chunk_size}}).train()
    assert [deviation["kind"] for deviation in files.summary(tmp_path / "run")["deviations"]] == deviations
