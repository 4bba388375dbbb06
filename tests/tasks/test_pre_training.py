"""The dataset `documents` in real runs, and in the commands that work on a run."""

import json
from contextlib import nullcontext

import pytest
import torch

from framework import UsageError
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files, huggingface
from tests.support.groups import in_group
from tests.support.project import sets

transformers = pytest.importorskip("transformers")

TEXTS = [f"On {n} May {1900 + 7 * n}" + " it rained" * (n % 5) for n in range(60)]


def config(folder):
    """The model's folder has one tokenizer, and the data names another."""
    huggingface.byte_tokenizer().save_pretrained(folder / "bytes")
    (folder / "notes.txt").write_text("\n\n".join(text.upper() for text in TEXTS))
    rows = huggingface.write_rows(folder / "rows.jsonl", [{"text": text} for text in TEXTS])
    web = {"name": "documents", "path": rows, "length": 24, "held_out": 0.2}
    notes = {"name": "documents", "path": str(folder / "notes.txt"), "length": 24, "separator": "\n\n"}
    sources = [web | {"tokenizer": str(folder / "bytes")}, {"name": "subset", "dataset": notes, "stop": 20}]
    stages = [{"iters": 4}, {"iters": 4, "data": {"train": {"weights": [0.2, 0.8]}}}]
    return {
        "model": {"name": "huggingface", "model": huggingface.saved_model(folder)},
        "data": {"train": {"name": "concat", "datasets": sources, "weights": [0.7, 0.3]}, "evaluate": {"val": web}},
        "optim": {"name": "AdamW", "lr": 0.01},
        "train": {"batch_size": 6, "micro_batch_size": 2, "bitwise": True, "stages": stages},
    }


def train(configs):
    LanguageModelTrainer(configs).train()


def test_the_packed_loss_is_that_of_the_documents_one_by_one(tmp_path):
    texts = {"name": "documents", "path": config(tmp_path)["data"]["evaluate"]["val"]["path"], "length": 2000}
    configs = {"out_dir": tmp_path / "run", "model": {"name": "huggingface", "model": str(tmp_path / "llama")}}
    train(
        configs | {"data": {"train": texts}, "optim": {"name": "SGD", "lr": 0}, "train": {"batch_size": 1, "iters": 1}}
    )
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "llama"), huggingface.tokenizer()
    documents = [torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]]) for text in TEXTS]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    expected = total / sum(ids.numel() - 1 for ids in documents)
    assert files.summary(tmp_path / "run")["last"]["train/loss"] == pytest.approx(expected, rel=1e-6)


def test_a_mixture_in_stages_through_the_commands(project):
    configs = config(project.root)
    project.write_config(f"trainer_configs = {configs!r}", task="language_model")

    def command(*words, status=0, **options):
        result = project.command(*words, **options)
        assert result[0] == status, result[1] + result[2]
        return result[1] + result[2]

    run = ("run", "--config_file", project.config)
    other_cache = {"XDG_CACHE_HOME": str(project.root / "cache")}
    command("check", "--config_file", project.config)
    command(*run, "--nproc=2", "--pause_at=2", *sets(data__num_workers=1), env=other_cache, fork_ranks=True)

    notes = project.root / "notes.txt"
    notes.write_text((before := notes.read_text()).replace("RAINED", "SNOWED"))
    assert "notes.txt changed" in command(*run, status=1)
    notes.write_text(before)
    other_end = huggingface.byte_tokenizer()
    other_end.eos_token = "<bos>"
    other_end.save_pretrained(project.root / "bytes")
    assert "its text gives other tokens" in command(*run, status=1)
    huggingface.byte_tokenizer().save_pretrained(project.root / "bytes")

    assert "Tokenized: 60 documents" in command(*run, env={"XDG_CACHE_HOME": str(project.root / "elsewhere")})
    in_group(1, train, configs | {"out_dir": project.root / "unbroken"})
    files.assert_same_state(project.folder, project.root / "unbroken")
    assert "notes.txt:" in command("replay", project.folder, "--iter", 6)

    prompts = huggingface.write_rows(project.root / "prompts.jsonl", [{"text": "On 3"}, {"text": "On 4 May"}])
    to_predict = sets(data__predict={"new": {"name": "documents", "path": prompts, "length": 24}})
    command(*run, "--trainer_mode", "predict", "--eval_path", project.folder, *to_predict)
    [written] = project.folder.rglob("new*.jsonl")
    predicted = list(map(json.loads, written.read_text().splitlines()))
    assert [row["file"] for row in predicted] == ["prompts.jsonl:1", "prompts.jsonl:2"] and "text" in predicted[0]

    (project.root / "rows.jsonl").unlink()  # an export needs no data
    command("export", project.folder, "--format", "huggingface", "--output", project.root / "exported")
    exported = transformers.AutoTokenizer.from_pretrained(project.root / "exported")
    assert exported.get_vocab() == huggingface.byte_tokenizer().get_vocab()
    assert (
        exported.eos_token_id in transformers.GenerationConfig.from_pretrained(project.root / "exported").eos_token_id
    )


@pytest.mark.parametrize(
    ("trained", "evaluated", "fix"),
    [
        ({"held_out": 0.3}, {"held_out": 0.3, "separator": "\n"}, 'the same "separator"'),
        ({"held_out": 0.3}, {}, 'Give the split "held_out": 0.3'),
        ({"held_out": 0.3}, {"held_out": 0.3, "split": "train"}, None),
    ],
)
def test_entries_of_one_file_must_agree_in_what_they_hold_out(tmp_path, trained, evaluated, fix):
    configs = config(tmp_path) | {"out_dir": tmp_path / "run", "train": {"batch_size": 1, "iters": 1}}
    notes = {"name": "documents", "path": tmp_path / "notes.txt", "length": 24, "separator": "\n\n"}
    configs["data"] = {"train": notes | trained, "evaluate": {"val": notes | evaluated}}
    with pytest.raises(UsageError, match=fix) if fix else nullcontext():
        assert len(LanguageModelTrainer(configs).eval_data["val"]) > 1


def test_rows_longer_than_a_table_of_positions_are_refused(tmp_path):
    configs = config(tmp_path) | {"out_dir": tmp_path / "run", "train": {"batch_size": 1, "tokens": "2ktok"}}
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "tokenizer": str(tmp_path / "bytes")}
    configs["model"] = {"name": "huggingface", "architecture": "gpt2", **sizes}
    assert LanguageModelTrainer(configs | {"model": configs["model"] | {"n_positions": 24}}).total_iterations == 84
    with pytest.raises(UsageError, match="only 23 positions"):
        LanguageModelTrainer(configs | {"model": configs["model"] | {"n_positions": 23}})


def test_the_weights_are_not_paired_with_a_later_tokenizer_or_config(project):
    configs = config(project.root) | {"train": {"batch_size": 2, "iters": 1}}

    def refusal(*words, **of_model):
        project.write_config(
            f"trainer_configs = {configs | {'model': configs['model'] | of_model}!r}", "language_model"
        )
        status, _, error = project.command(*words)
        return error if status else ""

    export = "export", project.root / "run", "--format=huggingface", "--output=exported"
    project.write_config("", "language_model")
    run = "run", "--config_file", project.config, "--out_dir=run"
    assert not refusal(*run)
    assert "model.rms_norm_eps: unset -> 0.1" in refusal(*export, rms_norm_eps=0.1)
    file = project.root / "bytes/tokenizer.json"
    vocabulary = (described := json.loads(before := file.read_text()))["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(described))
    assert "has other tokens" in refusal(*export)
    assert "has other tokens" in refusal(*run, "--trainer_mode=eval", "--eval_path=run")
    file.write_text(before)
    assert not refusal(*export)
