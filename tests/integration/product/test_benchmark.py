"""The benchmark compares like with like. Its timings are no part of the tests."""

import os
from importlib.util import find_spec
from itertools import product

import pytest
import torch

from tests.support.groups import forkserver, in_group
from tools.benchmark import contenders, rounds, workloads
from tools.benchmark.inference_memory import peak_of

CONTENDERS = (contenders.plain_loop, *contenders.PEERS, contenders.samerun)


def train_each(folder):
    for tuned, contender in product((False, True), CONTENDERS):
        os.chdir(folder / str(tuned))
        ticks = []
        # One batch holds all the samples, so the order in which each contender deals them makes no difference.
        workload = workloads.Workload(
            workloads.mlp, lambda: (torch.randn(32, 64), torch.randint(10, (32,))), 32, 1, whole_batches=tuned
        )
        entry = contenders.Entry(workload, 1, torch.device("cpu"), lambda ticks=ticks: ticks.append(1))
        if tuned:
            entry.tune()
        contender(entry)
        torch.save((len(ticks), entry.model.state_dict()), contender.__name__)


@pytest.mark.slow
def test_every_contender_takes_the_same_step_tuned_or_not(tmp_path):
    if not all(map(find_spec, ("lightning", "accelerate", "ignite"))):
        pytest.skip("the benchmark extra is not installed")
    folders = [tmp_path / str(tuned) for tuned in (False, True)]
    for folder in folders:
        folder.mkdir()
    process = forkserver.Process(target=train_each, args=(tmp_path,))
    process.start()
    process.join()
    baseline = torch.load(folders[0] / "plain_loop")
    for folder, contender in product(folders, CONTENDERS):
        torch.testing.assert_close(torch.load(folder / contender.__name__), baseline, atol=1e-4, rtol=0)


def test_the_large_models_have_their_published_sizes():
    with torch.device("meta"):
        cnn, transformer = (workloads.WORKLOADS[name].model() for name in ("resnet50", "gpt2"))
        assert workloads.loss_of(cnn, torch.empty(2, 3, 224, 224), torch.empty(2, dtype=torch.long)).shape == ()
    assert sum(parameter.numel() for parameter in cnn.parameters()) == 25_557_032
    assert sum(parameter.numel() for parameter in transformer.parameters()) // 10**6 == 124


def test_a_ratio_pairs_the_rounds():
    assert rounds.ratio([2, 20, 600], [1, 10, 100]) == "2.00 (2.00 to 4.00)"


@pytest.mark.slow
def test_an_export_is_checked_without_a_second_copy_of_the_weights(tmp_path):
    def peak(job, width):
        return in_group(1, peak_of, job, str(tmp_path / str(width)), width)[0]

    for width in (2, 768):
        peak("train", width)
    weights = 36 * 768 * 769 * 4
    assert peak("export as safetensors", 768) - peak("export as safetensors", 2) < 1.5 * weights
