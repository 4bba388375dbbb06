import re

import pytest
import torch
from torch import nn

from framework import Trainer, UsageError
from framework.optim.layers import layer_depths
from framework.torch_compat import CAN_SHARD
from tests.support import files
from tests.support.groups import in_group

pytestmark = pytest.mark.oldest

DATA = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(4), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Backwards(nn.Module):
    """It creates its parts last to first, and their names tell nothing."""

    def __init__(self):
        super().__init__()
        self.d, self.c = nn.Linear(4, 2), nn.LayerNorm(4)
        self.b = nn.ModuleList([Block(), Block()])
        self.a, self.offset, self.gain = nn.Linear(4, 4), nn.Parameter(torch.zeros(4)), nn.Parameter(torch.ones(()))

    def forward(self, x):
        if len(self.b) == 0 or self.c is None:
            return x
        return self.d(self.features(x.to(self.d.weight.dtype) if x.ndim > 1 else x[None])) * self.gain

    def features(self, x):
        x = self.a(x) + self.offset
        for block in self.b:
            x = block(x)
        return self.c(x)


class Extended(Backwards):
    def __init__(self):
        super().__init__()
        self.after, self.before = nn.Linear(2, 2), nn.Linear(4, 4)

    def forward(self, x):
        return self.after(super().forward(self.before(x)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.layer1 = nn.Linear(4, 4), nn.Sequential(Block())
        self.layer2, self.fc = nn.Sequential(nn.Linear(4, 4), Block(), Block()), nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(self.layer2(self.layer1(self.stem(x))))


class Routed(Block):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([Block(), Block()])


def plain():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 4), nn.Linear(4, 2))


def with_experts():
    return nn.Sequential(nn.Linear(4, 4), Routed(), Routed(), nn.Linear(4, 2))


def twins():
    return nn.ModuleDict({"query": Residual(), "passage": Residual()})


BACKWARDS = {"a": 3, "offset": 3, "b.0": 2, "b.1": 1, "c": 0, "d": 0, "gain": 0}
RESIDUAL = {"stem": 4, "layer1": 3, "layer2.0": 2, "layer2.1": 2, "layer2.2": 1, "fc": 0}


def depth_by_hand(name, table):
    return next(depth for path, depth in table.items() if f"{name}.".startswith(f"{path}."))


@pytest.mark.parametrize(
    ("build", "table"),
    [
        (Backwards, BACKWARDS),
        (Extended, BACKWARDS | {"before": 3, "after": 0}),
        (Residual, RESIDUAL),
        (plain, {"0": 2, "1": 2, "3": 1, "4": 0}),
        (with_experts, {"0": 3, "1": 2, "2": 1, "3": 0}),
        (twins, {f"{twin}.{path}": depth for twin in ("query", "passage") for path, depth in RESIDUAL.items()}),
    ],
)
def test_layers_are_counted_in_the_order_in_which_they_run(build, table):
    model = build()
    depths = layer_depths(model)
    names = dict(model.named_parameters())
    assert {name: depths[p] for name, p in names.items()} == {name: depth_by_hand(name, table) for name in names}


class Fit(Trainer):
    def build_train_data(self):
        return list(DATA)

    def compute_loss(self, batch):
        return (self.model(batch) - 1).square().mean()


def fit(out_dir, optim=None, trainer=Fit, **changes):
    configs = {
        "out_dir": out_dir,
        "trainer_mode": "train_resume",
        "model": {"name": Backwards},
        "optim": {"name": "SGD", "lr": 0.1, "momentum": 0.5, "layer_decay": 0.5} | (optim or {}),
        "train": {"batch_size": 12, "micro_batch_size": 4, "iters": 8, "log_every": 1, "bitwise": True},
    }
    built = trainer(configs | changes)
    first = {name: value.clone() for name, value in built.model.state_dict().items()}
    built.train()
    return None if "distributed" in changes else first


@pytest.mark.parametrize(
    "scheduler",
    [
        None,
        {"name": "cosine", "min_lr": 0.05},
        {"name": "CosineAnnealingLR", "eta_min": 0.05},
        {"name": "OneCycleLR", "max_lr": 0.2, "cycle_momentum": False},
    ],
)
def test_it_equals_a_plain_loop_under_any_scheduler(tmp_path, scheduler):
    # The rule takes every parameter of the head, so that `train/lr` is the rate of no parameter.
    optim = {"scheduler": scheduler, "warmup": 2, "freeze": "b.0.norm"}
    optim["groups"] = [{"match": ["c", "d", "gain", "a.bias"], "lr_scale": 2.0, "weight_decay": 0.1}]
    model = Backwards()
    model.load_state_dict(fit(tmp_path / "with", optim))
    fit(tmp_path / "without", optim | {"layer_decay": None})
    logged, expected = (
        [files.curve(tmp_path / run, f"train/lr{n}") for n in ("", "/1")] for run in ("with", "without")
    )
    assert logged == [pytest.approx(curve) for curve in expected]
    assert {key for key in files.rows(tmp_path / "with")[0] if "lr" in key} == {"train/lr", "train/lr/1"}

    model.b[0].norm.requires_grad_(False)
    has_rule = {name: bool(re.match(r"c\.|d\.|gain|a\.bias", name)) for name, _ in model.named_parameters()}
    groups = [{"params": [p], "weight_decay": 0.1 * has_rule[name]} for name, p in model.named_parameters()]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.5)
    for step in range(1, 9):
        for name, group in zip(has_rule, optimizer.param_groups, strict=True):
            group["lr"] = expected[has_rule[name]][step] * 0.5 ** depth_by_hand(name, BACKWARDS)
        optimizer.zero_grad()
        (model(DATA) - 1).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(files.load(tmp_path / "with")["model"], model.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_log_names_the_scales_once_and_other_runs_keep_their_groups(tmp_path):
    fit(tmp_path / "with")
    lines = re.findall(r"^  ([\d.]+) +(.*)$", files.log(tmp_path / "with"), re.MULTILINE)
    assert lines == [("0.125", "offset, a"), ("0.25", "b.0"), ("0.5", "b.1"), ("1", "gain, d, c")]
    fit(tmp_path / "without", {"layer_decay": None})
    [group] = files.load(tmp_path / "without")["optimizer"]["param_groups"]
    assert group.keys() == torch.optim.SGD([torch.zeros(1)], lr=0.1).param_groups[0].keys()


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"distributed": {"shard": True}}], ids=["whole", "sharded"])
def test_a_stop_and_another_process_count_change_no_bit(tmp_path, changes):
    changes = changes if CAN_SHARD else {}
    optim = {"warmup": 2, "scheduler": "linear"}
    fit(tmp_path / "unbroken", optim)
    fit(tmp_path / "broken", optim, pause_at=3)
    in_group(2, fit, tmp_path / "broken", optim, pause_at=6, **changes)
    fit(tmp_path / "broken", optim)
    files.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")


def rates_by_part(folder):
    saved = files.load(folder)["optimizer"]
    return {part: [(len(g["params"]), g["lr"]) for g in saved[part]["param_groups"]] for part in saved}


def test_a_resume_may_change_the_decay(tmp_path):
    fit(tmp_path, pause_at=3)
    fit(tmp_path, {"layer_decay": 1.0})
    assert [group["lr"] for group in files.load(tmp_path)["optimizer"]["param_groups"]] == [0.1] * 4


def test_a_stage_may_bring_the_key_and_take_it_away(tmp_path):
    """With a decay of 1 only the groups change, so the momentum must have followed its parameters."""
    stages = [{"iters": 3}, {"iters": 3, "optim": {"layer_decay": 1.0}}, {"iters": 2, "optim": {"layer_decay": None}}]
    train = {"batch_size": 12, "micro_batch_size": 4, "bitwise": True}
    fit(tmp_path / "stages", {"layer_decay": None}, train=train | {"stages": stages})
    fit(tmp_path / "plain", {"layer_decay": None})
    assert len(files.load(tmp_path / "stages", 6)["optimizer"]["param_groups"]) == 4
    files.assert_same_state(tmp_path / "stages", tmp_path / "plain")


def test_parts_share_one_count_unless_they_have_the_key_themselves(tmp_path):
    parts = {"stem": {}, "layer1": {"layer_decay": None}, "layer2": {"layer_decay": 0.25}, "fc": {}}
    fit(tmp_path, {"parts": parts}, model={"name": Residual})
    assert rates_by_part(tmp_path) == {
        "stem": [(0, 0.1), (2, 0.1 / 16)],
        "layer1": [(6, 0.1)],
        "layer2": [(0, 0.1), (6, 0.1 / 4), (6, 0.1 / 16), (2, 0.1 / 64)],
        "fc": [(2, 0.1)],
    }


def test_a_model_of_one_layer_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"only one layer.*optim\.groups"):
        fit(tmp_path, model={"name": "Linear", "in_features": 4, "out_features": 2})


class OwnOptimizer(Fit):
    def build_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=self.configs["optim"]["lr"])


class OwnDecay(Fit):
    def build_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=self.configs["optim"]["layer_decay"] / 10)


class Wrapping(Fit):
    def build_optimizer(self):
        return super().build_optimizer()


def test_an_optimizer_that_would_ignore_the_key_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"optim\.layer_decay: Your build_optimizer"):
        fit(tmp_path / "ignored", trainer=OwnOptimizer)


def test_code_of_the_users_may_read_the_key_or_pass_it_on(tmp_path):
    fit(tmp_path / "own", trainer=OwnDecay)
    fit(tmp_path / "wrapped", trainer=Wrapping)
    fit(
        tmp_path / "argument",
        {"name": lambda params, lr, momentum, layer_decay: torch.optim.SGD(params, layer_decay / 5)},
    )
    runs = ("own", "wrapped", "argument")
    rates = [[group["lr"] for group in files.load(tmp_path / run)["optimizer"]["param_groups"]] for run in runs]
    assert rates == [[0.05], [0.1, 0.05, 0.025, 0.0125], [0.1]]


class TwoLists(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Sequential(Block(), Block()) for _ in range(2))
        self.downsample_layers, self.head = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), nn.Linear(4, 2)

    def forward(self, x):
        for stage, downsample in zip(self.stages, self.downsample_layers, strict=True):
            x = stage(downsample(x))
        return self.head(x)


def test_a_list_of_downsamplings_is_dealt_out_among_the_stages():
    depths = layer_depths(model := TwoLists())
    assert [depths[layer.weight] for layer in (*model.downsample_layers, model.head)] == [5, 2, 0]


class Misleading(Residual):
    def forward(self, x, has_features=False):
        return self.fc(x) if has_features else super().forward(x)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_order_that_the_graph_contradicts_is_refused(tmp_path, precision):
    with pytest.raises(UsageError, match=r"fc.weight, which comes after that, only 0.0625"):
        fit(tmp_path, model={"name": Misleading}, train={"batch_size": 12, "iters": 1, "precision": precision})
