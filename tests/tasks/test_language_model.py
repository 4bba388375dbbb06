import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from framework import UsageError
from framework.data.datasets import TokenWindows
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files
from tests.support.groups import in_group
from trainers.transformer import Transformer

SEQUENCES = [[(3 * n + place) % 7 for place in range(length)] for n, length in enumerate([9, 1, 1, 2, 7, 3, 9])]


def train(folder, micro_batch_size):
    configs = {
        "out_dir": folder,
        "model": {"name": Transformer, "vocabulary": 7, "context": 8, "layers": 1, "heads": 2, "width": 8},
        "data": {"train": SEQUENCES, "evaluate": {"val": SEQUENCES}},
        "optim": {"name": "SGD", "lr": 0.0},
        "train": {"batch_size": 7, "micro_batch_size": micro_batch_size, "iters": 1},
    }
    trainer = LanguageModelTrainer(configs)
    trainer.train()
    return trainer.model.state_dict(), [parameter.grad for parameter in trainer.model.parameters()]


@pytest.mark.parametrize(("processes", "micro_batch_size"), [(1, 1), (2, 3)])
def test_every_token_counts_alike_over_uneven_lengths(tmp_path, processes, micro_batch_size):
    weights, gradients = in_group(processes, train, tmp_path, micro_batch_size)[0]
    model = Transformer(7, 8, 1, 2, 8)
    model.load_state_dict(weights)
    rows = [torch.tensor(sequence) for sequence in SEQUENCES if len(sequence) > 1]
    loss = torch.cat(
        [nn.functional.cross_entropy(model(row[None, :-1])[0], row[1:], reduction="none") for row in rows]
    ).mean()
    torch.testing.assert_close(gradients, list(torch.autograd.grad(loss, list(model.parameters()))))
    last = files.summary(tmp_path)["last"]
    expected = [loss.item(), loss.item(), math.exp(loss.item())]
    assert [last["train/loss"], last["val/loss"], last["val/perplexity"]] == pytest.approx(expected, rel=1e-5)


@given(st.integers(2, 60), st.integers(1, 12))
def test_windows_predict_every_token_once(tmp_path_factory, length, context):
    np.arange(length, dtype=np.uint16).tofile(file := tmp_path_factory.mktemp("tokens") / "ids.bin")
    windows = list(TokenWindows(file, context))
    assert torch.cat([window[1:] for window in windows]).tolist() == list(range(1, length))
    assert [len(window) for window in windows[:-1]] == [context + 1] * (len(windows) - 1)
    assert len(TokenWindows(file, context, stride=1)) == max(length - context, 1)


def test_a_large_token_file_is_mapped_not_read(tmp_path):
    tokens = np.lib.format.open_memmap(tmp_path / "ids.npy", "w+", np.uint32, (10**8,))
    tokens[9 * 10**7] = 77_000
    tokens.flush()
    tracemalloc.start()
    first = TokenWindows("ids.npy", 4, span=(0.9, 1), root=tmp_path)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first.tolist(), peak < 10**6) == ([77_000, 0, 0, 0, 0], True)


def test_a_file_that_is_no_tokens(tmp_path):
    (tmp_path / "odd.bin").write_bytes(b"abc")
    with pytest.raises(UsageError, match=r"odd\.bin is not a flat array of token ids"):
        TokenWindows(tmp_path / "odd.bin", 4)


@pytest.mark.parametrize(
    ("fields", "targets"),
    [
        ({}, [2, 3, 4]),
        ({"labels": [-100, -100, 3, 4]}, [-100, 3, 4]),
        ({"labels": [2, 3, 4, 9]}, [2, 3, 4]),  # shifted already
        ({"labels": 7}, [2, 3, 4]),  # a class, for some other task
        ({"attention_mask": [1, 1, 1, 0]}, [2, 3]),
        ({"attention_mask": [0, 1, 1, 1], "labels": [1, 2, -100, 4]}, [-100, 4]),
    ],
)
def test_labels_and_masks_choose_the_targets(fields, targets):
    sample = {"input_ids": [1, 2, 3, 4], **fields}
    model = torch.nn.Embedding(5, 5)
    trainer = LanguageModelTrainer(
        {"model": model, "data": {"train": [sample]}, "train": {"batch_size": 1, "iters": 1}}
    )
    assert trainer.collate([sample])[1].tolist() == [targets]
