"""Muon with AdamW, and any other optimizers that share a backward pass, against plain loops."""

import copy

import pytest
import torch
from torch import nn

from framework import Trainer, UsageError
from framework.optim.muon import hidden_matrices
from framework.torch_compat import CAN_SHARD
from tests.support import files
from tests.support.groups import in_group

IDS, STEPS = torch.arange(12) % 7, 6
needs_torchs_muon = pytest.mark.skipif(
    not hasattr(torch.optim, "Muon"), reason="this torch has no Muon to compare with"
)


class Network(nn.Module):
    """Odd sizes, so that the shards are unequal, with a tall and a wide matrix in each block."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 13), nn.Linear(13, 7)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(13, 37), nn.GELU(), nn.Linear(37, 13)) for _ in range(2)))

    def forward(self, ids):
        return 10 * nn.functional.cross_entropy(self.head(self.blocks(self.embed(ids))), (ids + 1) % 7)


def hidden_and_rest(model):
    hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
    return hidden, [p for p in model.parameters() if all(p is not other for other in hidden)]


class Fit(Trainer):
    def build_model(self):
        return Network()

    def build_train_data(self):
        return list(IDS)

    def epoch_indices(self, epoch, key):
        return range(len(IDS))

    def compute_loss(self, batch):
        return self.model(batch)


def make(folder, optim, trainer=Fit, train=None, **more):
    train = {"batch_size": len(IDS), "iters": STEPS, "log_every": 1} | (train or {})
    return trainer({"optim": optim, "train": train, "out_dir": folder, "trainer_mode": "train_resume", **more})


def train(*arguments, **more):
    make(*arguments, **more).train()


def assert_equals_plain_loop(folder, trainer, optimizers_of, clip, decays=False, exact=False):
    model, losses = copy.deepcopy(trainer.model), []
    optimizers = optimizers_of(model)
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(one, STEPS) for one in optimizers if decays]
    for _ in range(STEPS):
        model.zero_grad()
        (loss := model(IDS)).backward()
        losses.append(loss.item())
        clip(model)
        for stepped in (*optimizers, *schedulers):
            stepped.step()
    trainer.train()
    torch.testing.assert_close(
        trainer.model.state_dict(), model.state_dict(), **{"rtol": 0, "atol": 0} if exact else {}
    )
    assert list(files.curve(folder, "train/loss").values()) == pytest.approx(losses, rel=1e-5)


def clip_all(model):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@needs_torchs_muon
@pytest.mark.parametrize("own", [{}, {"nesterov": False, "adjust_lr_fn": "original", "momentum": 0.8}])
def test_muon_alone_is_torchs_two_optimizers(tmp_path, own):
    def optimizers_of(model):
        hidden, rest = hidden_and_rest(model)
        muon = torch.optim.Muon(hidden, 0.02, 0.05, **{"adjust_lr_fn": "match_rms_adamw"} | own)
        return muon, torch.optim.AdamW(rest, 0.02, (0.9, 0.95), weight_decay=0.05, fused=True)

    optim = {"name": "Muon", "lr": 0.02, "weight_decay": 0.05, "betas": (0.9, 0.95), "scheduler": "cosine", **own}
    assert_equals_plain_loop(tmp_path, make(tmp_path, optim), optimizers_of, lambda _: None, decays=True, exact=True)


@pytest.mark.oldest
def test_a_rule_names_its_optimizer(tmp_path):
    def optimizers_of(model):
        embedding = torch.optim.Adagrad(model.embed.parameters(), 0.02 * 3, weight_decay=0.01)
        head = torch.optim.SGD(model.head.parameters(), 0.1, momentum=0.9, weight_decay=0)
        return embedding, head, torch.optim.AdamW(model.blocks.parameters(), 0.02, (0.8, 0.9), weight_decay=0.01)

    groups = [
        {"match": "embed", "optimizer": "Adagrad", "lr_scale": 3},
        {"match": "head", "optimizer": {"name": "SGD", "lr": 0.1, "momentum": 0.9}, "weight_decay": 0},
    ]
    optim = {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.01, "groups": groups, "clip_grad_norm": 1.0}
    assert_equals_plain_loop(tmp_path, make(tmp_path, optim | {"scheduler": "cosine"}), optimizers_of, clip_all, True)


def two_optimizers(model):
    hidden, rest = hidden_and_rest(model)
    return {"hidden": torch.optim.SGD(hidden, 0.1), "rest": torch.optim.Adam(rest, 0.02)}


class WithDict(Fit):
    def build_optimizer(self):
        return two_optimizers(self.model)


class WithOwnStep(WithDict):
    def take_step(self, step):
        super().take_step(step)


@pytest.mark.oldest
@pytest.mark.parametrize("trainer", [WithDict, WithOwnStep])
def test_a_dict_of_optimizers_shares_the_pass_if_nothing_tells_their_turns_apart(tmp_path, trainer):
    made = make(tmp_path, {"clip_grad_norm": 1.0}, trainer)
    assert_equals_plain_loop(tmp_path, made, lambda model: list(two_optimizers(model).values()), clip_all)


def test_parts_with_limits_of_their_own_are_clipped_apart(tmp_path):
    def clip(model):
        nn.utils.clip_grad_norm_(model.head.parameters(), 0.1)

    optim = {"name": "SGD", "lr": 0.05, "parts": {"embed": {}, "blocks": {}, "head": {"clip_grad_norm": 0.1}}}
    assert_equals_plain_loop(tmp_path, make(tmp_path, optim), lambda m: [torch.optim.SGD(m.parameters(), 0.05)], clip)


@pytest.mark.parametrize(
    "shard", [False, pytest.param(True, marks=pytest.mark.skipif(not CAN_SHARD, reason="old torch"))]
)
def test_muon_has_the_same_bits_on_any_number_of_processes(tmp_path, shard):
    optim = {"name": "Muon", "lr": 0.02, "clip_grad_norm": 1.0, "warmup": 2, "layer_decay": 0.8}
    bitwise = {"bitwise": True, "micro_batch_size": 2}
    train(tmp_path / "one", optim, Fit, bitwise)
    for ranks, pause_at in ((3, 2), (2, 4), (1, None)):
        in_group(ranks, train, tmp_path / "moved", optim, Fit, bitwise, pause_at=pause_at, distributed={"shard": shard})
    files.assert_same_state(tmp_path / "moved", tmp_path / "one")
    assert files.deviations(tmp_path / "moved") == []


def test_a_stage_that_brings_muon_keeps_what_stays_with_adamw(tmp_path):
    train(tmp_path, {}, Fit, {"iters": None, "stages": [{"iters": 3}, {"iters": 2, "optim": {"name": "Muon"}}]})
    states = list(files.load(tmp_path)["optimizer"]["state"].values())
    assert [int(state["step"]) for state in states if "step" in state] == [5] * 7
    assert sum(state.keys() == {"momentum_buffer"} for state in states) == 4


@pytest.mark.parametrize(
    ("optim", "words"),
    [
        ({"name": "Muon", "momentun": 0.9}, "momentum"),
        ({"name": "Muon", "groups": [{"match": "blocks.*.weight", "betas": (0.5, 0.5)}]}, "Unknown option"),
        ({"groups": [{"match": "blocks", "optimizer": "Muon"}]}, "for real matrices"),
        ({"groups": [{"match": "head", "optimizer": "Moun"}]}, "optim.groups.0.optimizer"),
        ({"groups": [{"match": "head", "optimizer": "LBFGS"}]}, "must have all parameters"),
        ({"name": "Muon", "groups": [{"match": "blocks", "optimizer": "SGD"}]}, "would get none"),
    ],
)
def test_refusals(tmp_path, optim, words):
    with pytest.raises(UsageError, match=words):
        train(tmp_path, optim)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "gemma2", "opt", "phi"])
def test_muon_gets_the_matrices_of_the_blocks_and_no_others(architecture):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(architecture, num_hidden_layers=2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    hidden = hidden_matrices(model)
    in_blocks = {name for name, p in model.named_parameters() if p.ndim == 2 and (".0." in name or ".1." in name)}
    assert {name for name, p in model.named_parameters() if p in hidden} == in_blocks


def test_the_log_says_who_trains_what(tmp_path):
    train(tmp_path, {"name": "Muon"})
    assert f"Muon trains {4 * 13 * 37:,} parameters: blocks.*.*.weight\n" in files.log(tmp_path)
    assert "AdamW trains 289 parameters: embed.weight, head.weight, head.bias, blocks.*.*.bias\n" in files.log(tmp_path)
