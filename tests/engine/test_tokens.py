"""Counting in tokens, and what is logged of them."""

import json

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from framework import Trainer, UsageError
from framework.tracking.flops import flops_per_token, peak_of
from tests.support import files
from tests.support.groups import in_group


class Rows(torch.utils.data.Dataset):
    def __init__(self, size=40, length=10):
        self.size, self.tokens_per_sample = size, length

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.full((1,), float(index))


class Uneven(Rows):
    def __init__(self):
        self.size, self.lengths = 40, [1 + index % 7 for index in range(40)]


class Fit(Trainer):
    def build_model(self):
        return nn.Linear(1, 3, bias=False)

    def compute_loss(self, batch):
        return self.model(batch).square().mean()


def train(folder, train, data=Rows, **more):
    train = ({} if "batch_tokens" in train else {"batch_size": 4}) | {"log_every": 1} | train
    Fit({"data": {"train": data}, "train": train, "out_dir": folder, "trainer_mode": "train_resume", **more}).train()


@pytest.mark.oldest
def test_lengths_and_intervals_in_tokens_are_those_in_steps(tmp_path):
    def optim(warmup, decay):
        return {"warmup": warmup, "scheduler": {"name": "wsd", "decay": decay}}

    train(tmp_path / "steps", {"iters": 25, "log_every": 2}, optim=optim(3, 5), checkpoint={"every": 10})
    in_tokens = {"optim": optim("100tok", "0.2ktok"), "checkpoint": {"every": "400tok"}}
    train(tmp_path / "tokens", {"tokens": 1e3, "log_every": "80tok"}, pause_at="0.8ktok", **in_tokens)
    assert files.summary(tmp_path / "tokens")["iter"] == 20
    train(tmp_path / "tokens", {"tokens": 1e3, "log_every": "80tok"}, **in_tokens)
    files.assert_same_run(tmp_path / "tokens", tmp_path / "steps")
    assert list(files.checkpoints(tmp_path / "tokens")) == [10, 20, 25]


def test_the_count_goes_on_through_stages_with_longer_rows(tmp_path):
    train(tmp_path, {"stages": [{"tokens": 80}, {"tokens": 400, "data.train": {"name": Rows, "length": 50}}]})
    assert files.curve(tmp_path, "train/tokens") == {1: 40, 2: 80, 3: 280, 4: 480}


def test_uneven_samples_are_counted_alike_on_any_number_of_processes(tmp_path):
    settings = {"epochs": 2, "batch_tokens": 24, "micro_batch_tokens": 8}
    train(tmp_path / "one", settings, Uneven)
    in_group(2, train, tmp_path / "moved", settings, Uneven, pause_at=3)
    train(tmp_path / "moved", settings, Uneven)
    counts = files.curve(tmp_path / "one", "train/tokens")
    assert counts == files.curve(tmp_path / "moved", "train/tokens") and max(counts.values()) == 2 * sum(
        Uneven().lengths
    )


@pytest.mark.parametrize("settings", [{"tokens": 100}, {"iters": 5, "log_every": "1ktok"}])
def test_samples_of_unknown_length_are_refused_before_the_first_step(tmp_path, settings):
    with pytest.raises(UsageError, match="tokens_per_sample"):
        train(tmp_path, settings, [torch.ones(1)] * 8)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_the_log_says_first_what_each_set_will_give(tmp_path):
    mixed = {
        "name": "concat",
        "datasets": [Rows, {"name": Rows, "size": 10}],
        "names": ["web", "code"],
        "weights": [4, 1],
    }
    train(tmp_path, {"stages": [{"iters": 25}, {"iters": 5, "data.train.weights": [1, 1]}]}, mixed)
    before_first_step = files.log(tmp_path).partition("iter 1/30")[0]
    assert "web: 80.0%, 800 tokens, 2 passes\n  code: 20.0%, 200 tokens, 2 passes" in before_first_step
    assert "In stage 1, the sets will give:\n  web: 50.0%, 100 tokens, 0.25 passes" in before_first_step


def test_the_speed_and_the_utilisation_follow_from_the_time_of_a_step(tmp_path):
    train(tmp_path, {"iters": 3, "peak_flops": 1e9})
    for row in map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()):
        assert row["time/mfu"] == pytest.approx(row["time/tokens_per_second"] * 6 * 3 / 1e9)
    assert "tokens/s  MFU" in files.log(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "own"),
    [
        ("llama", {"num_key_value_heads": 2}),
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("mixtral", {"num_key_value_heads": 4, "experts_implementation": "eager"}),
    ],
)
def test_the_flops_are_those_that_torch_counts(architecture, own):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(architecture, vocab_size=300, attn_implementation="eager", **sizes | own)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(300, (2, 24))).logits.sum().backward()
    assert flops_per_token(model, 24) * 48 == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_gpus_are_known_by_the_names_that_they_give():
    names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA L40S",
        "NVIDIA RTX A1000",
        "CPU",
    ]
    assert list(map(peak_of, names)) == [989e12, 756e12, 312e12, 362e12, None, None]
