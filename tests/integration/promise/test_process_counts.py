"""The third and fourth rows of the promise."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from framework import UsageError
from framework.data.batch_plan import split_evenly
from framework.parallel.tree_sum import TreeSum, subtrees
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.scenarios import move_between, samples_by_step


def test_every_count_sees_the_same_augmented_samples_and_rates(tmp_path):
    changes = {"train__batch_size": 22}
    toy.train(tmp_path / "one", seen=tmp_path / "seen by one", **changes)
    move_between([3, 4, 1, 2], tmp_path / "moved", seen=tmp_path / "seen by several", **changes)
    assert len(expected := samples_by_step(tmp_path / "seen by one")) == 12
    assert samples_by_step(tmp_path / "seen by several") == expected
    assert files.curve(tmp_path / "moved", "train/lr") == files.curve(tmp_path / "one", "train/lr")
    assert "processes: 3 -> 4" in files.log(tmp_path / "moved")


@pytest.mark.oldest
def test_with_fixed_micro_batches_weights_differ_by_rounding_only(tmp_path):
    changes = {"train__micro_batch_size": 5, "optim": {"name": "SGD", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}}
    toy.train(tmp_path / "one", **changes)
    move_between([3, 2, 4], tmp_path / "moved", **changes)
    torch.testing.assert_close(files.load(tmp_path / "moved")["model"], files.load(tmp_path / "one")["model"])


@pytest.mark.oldest
@pytest.mark.parametrize(("micro_batch_size", "counts"), [(2, [3, 5, 2, 6]), (7, [4, 3, 5]), (5, [2])])
def test_bitwise_gives_the_same_bits_on_any_count(tmp_path, micro_batch_size, counts):
    changes = {"train__micro_batch_size": micro_batch_size, "train__bitwise": True}
    toy.train(tmp_path / "one", **changes)
    move_between(counts, tmp_path / "moved", **changes)
    files.assert_same_run(tmp_path / "moved", tmp_path / "one")


def test_bitwise_trains_like_the_default(tmp_path):
    """Weight decay would move a parameter that got a zero gradient where it should have none."""
    changes = {"train__micro_batch_size": 5, "optim": {"name": "SGD", "lr": 0.1, "weight_decay": 0.1}}
    toy.train(tmp_path / "default", **changes)
    in_group(2, toy.train, tmp_path / "bitwise", **changes, train__bitwise=True)
    torch.testing.assert_close(files.load(tmp_path / "bitwise")["model"], files.load(tmp_path / "default")["model"])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"train__micro_batch_size": None}, "needs train.micro_batch_size"),
        ({"model": lambda: nn.SyncBatchNorm.convert_sync_batchnorm(toy.Net())}, "body.1 is a SyncBatchNorm"),
        ({"model": lambda: nn.Embedding(3, 3, sparse=True)}, "sparse gradients"),
        ({"data__train__name": toy.Stream}, "needs a dataset with random access"),
        ({"optim": {"name": "LBFGS"}}, "LBFGS evaluates the loss again"),
    ],
)
def test_bitwise_refuses_what_it_cannot_keep_exact(tmp_path, changes, reason):
    with pytest.raises(UsageError, match=reason):
        toy.train(tmp_path, **{"train__bitwise": True, "train__micro_batch_size": 4} | changes)


class Formula(str):
    def add_(self, other):
        return Formula(f"({self}+{other})")


def halve(leaves):
    """The tree by its definition: split at the largest power of two."""
    if len(leaves) == 1:
        return str(leaves[0])
    left = 2 ** ((len(leaves) - 1).bit_length() - 1)
    return f"({halve(leaves[:left])}+{halve(leaves[left:])})"


@given(st.integers(1, 70), st.integers(1, 70))
def test_any_dealing_adds_up_the_same_tree(leaves, ranks):
    root = TreeSum()
    for share in split_evenly(leaves, ranks):
        local = TreeSum()
        for leaf in share:
            local.push(range(leaf, leaf + 1), Formula(leaf))
        assert [held for held, _ in local.pending] == subtrees(share)
        for held, value in local.pending:
            root.push(held, value)
    assert root.total() == halve(range(leaves))


def test_fp16_with_a_rank_that_gets_no_micro_batch(tmp_path):
    changes = {"train__micro_batch_size": 24, "train__precision": "fp16", "train__iters": 3}
    assert in_group(2, toy.train, tmp_path, **changes) == [0, 0]
