"""Sharded Hugging Face models, which no process ever holds whole."""

import re
from pathlib import Path

import pytest
import torch

from framework.huggingface.loading import load_model
from framework.shards import whole
from framework.tasks.language_model import LanguageModelTrainer
from framework.torch_compat import CAN_SHARD
from tests.support import files
from tests.support.groups import in_group
from tests.tasks.test_architectures import ARCHITECTURES, save_tiny

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")
pytestmark = pytest.mark.skipif(not CAN_SHARD, reason="torch is too old to shard")


class OwnBuild(LanguageModelTrainer):
    def build_model(self):
        model = super().build_model()
        assert type(model.lm_head.weight) is torch.nn.Parameter
        torch.nn.init.uniform_(model.lm_head.weight[0])
        return model


def new(name, **changes):
    return {"name": "huggingface", "architecture": name, "tokenizer": "bytes", **ARCHITECTURES[name][1], **changes}


def configs(folder, shard=True, **changes):
    samples = [[3 + number, 4, 5, 6 + number] for number in range(6)]
    train = {"batch_size": 6, "micro_batch_size": 1, "iters": 2, "bitwise": True} | changes.pop("train", {})
    return {
        "out_dir": str(folder),
        "data": {"train": samples},
        "train": train,
        "distributed": {"shard": shard},
    } | changes


def first_weights(folder, cases, shard):
    found = {}
    for case, (task, changes) in cases.items():
        trainer = task(configs(folder, shard, **changes))
        models = torch.nn.ModuleDict({"model": trainer.model, **trainer.auxiliary_models})
        found[case] = {name: whole(t.detach()) for name, t in (*models.named_parameters(), *models.named_buffers())}
    return found


@pytest.mark.slow
def test_the_first_weights_are_the_same_on_any_number_of_processes_sharded_or_not(tmp_path):
    saved = {name: {"name": "huggingface", "model": save_tiny(tmp_path / name, name)} for name in ("llama", "mixtral")}
    transformers.AutoModelForCausalLM.from_pretrained(saved["llama"]["model"]).save_pretrained(
        tmp_path / "several", max_shard_size=3000
    )
    index = str(tmp_path / "several/model.safetensors.index.json")
    beside = {
        "auxiliary_models": {
            "copy": {},
            "teacher": saved["mixtral"] | {"dtype": "bfloat16"},
            "new": new("gpt2", auto_class="AutoModelForCausalLM"),
        }
    }
    changes = {
        "new, tied": {"model": new("llama")},
        "new experts": {"model": new("gpt_oss")},
        "new hybrid": {"model": new("bamba")},
        "fused keys": {"model": saved["mixtral"]},
        "lora": {"model": saved["llama"] | {"lora": True, "dtype": "bfloat16"}},
        "dora": {"model": saved["llama"] | {"lora": {"use_dora": True, "modules_to_save": ["lm_head"]}}},
        "pissa": {"model": saved["llama"] | {"lora": {"init_lora_weights": "pissa"}}},
        "pretrained": {"model": new("llama", vocab_size=300), "pretrained": index, "train": beside},
    }
    cases = {case: (LanguageModelTrainer, of_case) for case, of_case in changes.items()}
    cases |= {f"own, {case}": (OwnBuild, changes[case]) for case in ("new, tied", "fused keys")}
    (expected,) = in_group(1, first_weights, tmp_path / "run", cases, False)
    plain = transformers.AutoModelForCausalLM.from_pretrained(saved["llama"]["model"], dtype=torch.float32)
    assert all(torch.equal(expected["pretrained"][f"copy.{name}"], p) for name, p in plain.named_parameters())
    for size, shard in ((2, True), (3, True), (2, False)):
        for found in in_group(size, first_weights, tmp_path / "run", cases, shard):
            files.assert_same_bits(found, expected)


def train(folder, shard, **changes):
    LanguageModelTrainer(configs(folder, shard, trainer_mode="train_resume", **changes)).train()


def test_a_new_model_trains_through_stages_and_a_stop_to_the_bits_of_one_process(tmp_path):
    changes = {"model": new("llama"), "train": {"iters": None, "stages": [{"iters": 2}, {"iters": 1}]}}
    in_group(1, train, tmp_path / "whole", False, **changes)
    in_group(2, train, tmp_path / "sharded", True, pause_at=1, **changes)
    in_group(3, train, tmp_path / "sharded", True, **changes)
    files.assert_same_state(tmp_path / "sharded", tmp_path / "whole")


def resident(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(folder, task, changes, checkpoint=None):
    tiny = {"name": "huggingface", "model": str(folder.parent / "tiny"), "lora": True}
    LanguageModelTrainer(configs(folder, model=tiny))  # so that imports do not count
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident("VmRSS")
    trainer = task(configs(folder, **changes))
    if checkpoint:
        trainer.load_ckpt(checkpoint)
    return resident("VmHWM") - before


@pytest.mark.slow
def test_no_rank_needs_much_more_memory_than_its_shard(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 320, "num_hidden_layers": 28}
    entry = new("mixtral", **sizes)  # whose files have a key for each expert
    model = load_model(auto_class="AutoModelForCausalLM", **{k: v for k, v in entry.items() if k != "name"})
    size, saved = sum(p.nbytes for p in model.parameters()), {"name": "huggingface", "model": str(tmp_path / "saved")}
    model.bfloat16().save_pretrained(tmp_path / "saved", max_shard_size="40MB")
    pytest.importorskip("safetensors.torch").save_file(model.state_dict(), file := tmp_path / "model.safetensors")

    save_tiny(tmp_path / "tiny", "llama")

    def peak(changes, *checkpoint, task=LanguageModelTrainer):
        return max(in_group(4, peak_growth, tmp_path / "run", task, changes, *checkpoint)) / size

    assert peak({"model": entry}, task=OwnBuild) > 0.9
    lora = saved | {"lora": {"target_modules": ["q_proj"]}}
    for changes in ({"model": entry}, {"model": saved}, {"model": lora}, {"model": entry, "pretrained": str(file)}):
        assert peak(changes) < 0.5, changes
    stateless = {"model": entry, "optim": {"name": "SGD", "lr": 0.1}}
    in_group(2, train, tmp_path / "trained", True, pause_at=1, **stateless)
    (checkpoint,) = (tmp_path / "trained").glob("epc*/*.p*")
    assert peak(stateless, str(checkpoint)) < 0.75  # its shard, and its rows of the checkpoint
