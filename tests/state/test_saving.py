"""Whatever changes in an attribute comes back after a resume, with no code for it."""

import collections
import copy
import dataclasses
import enum
import fractions
import functools
import itertools
import os
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from framework.errors import RunFailure
from framework.state.objects.definitions import find_definition
from samerun import UsageError
from tests.support import files
from tests.support.groups import in_group
from tests.support.natural import Plain, assert_resumes_exactly, saved_attributes, train


class Mode(enum.Enum):
    WARM = 1
    COLD = 2


@dataclasses.dataclass(frozen=True)
class Point:
    x: float


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Options(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


Pair = collections.namedtuple("Pair", "left right")

VALUES = [
    *(None, True, 2**80, -0.0, float("inf"), "text \udc80", b"\x00\xff", b"", 1j, range(2, 9, 3), slice(1, None)),
    *(Mode.COLD, Path("a/b"), fractions.Fraction(1, 3), torch.bfloat16, torch.Size([2, 3]), np.dtype("<u2")),
    *(np.float32(0.1), np.int8(-3), np.bool_(True), np.str_("a")),
    *({1, "a", (2, 3)}, frozenset({4}), (1, [2, {"kind": "keep"}]), {(1, 2): 3, None: 4}, Pair(1, 2), Options(a=1)),
    *(collections.deque([1, 2], 5), collections.OrderedDict(b=1, a=2), collections.Counter("aab")),
    *(collections.defaultdict(list, a=[1]), Point(0.5), Slotted(3), SimpleNamespace(a=1), Point, functional.l1_loss),
    *(np.arange(6).reshape(2, 3).T, np.array(["a", "bc"]), np.array([None, "x"], object), np.zeros((0, 2), ">f4")),
    *(np.array([(1, 0.5)], [("a", "i4"), ("b", "f8")]), np.array(3.0), np.array(["2020-01-01"], "M8[D]")),
    *(torch.tensor([1.5], dtype=torch.bfloat16), torch.eye(2).to_sparse(), nn.Parameter(torch.ones(2))),
]


@pytest.mark.oldest
def test_each_kind_of_value_comes_back_as_it_was(tmp_path):
    class Keeping(Plain):
        def after_step(self):
            if self.num_iterations == 1:
                self.values = copy.deepcopy(VALUES)

    resumed, _ = assert_resumes_exactly(tmp_path, Keeping, pauses=[2])
    for value, expected in zip(resumed.values, VALUES, strict=True):
        assert type(value) is type(expected) and (repr(value) == repr(expected) or value == expected)


def test_what_was_shared_stays_shared(tmp_path):
    class Sharing(Plain):
        def after_step(self):
            if self.num_iterations == 1:
                self.one = self.other = [self.model[0].weight, self.train_data, self]
                self.one.append(self.one)

    resumed, _ = assert_resumes_exactly(tmp_path, Sharing, pauses=[2])
    weight, data, trainer, itself = resumed.one
    assert weight is resumed.model[0].weight and data is resumed.train_data and trainer is resumed
    assert itself is resumed.one is resumed.other
    assert files.checkpoints(tmp_path / "broken")[2].stat().st_size < 60_000


class WithTeacher(Plain):
    def __init__(self, configs):
        super().__init__(configs)
        self.teacher = self.new_teacher() if configs["made"] == "in the constructor" else None

    def new_teacher(self):
        return copy.deepcopy(self.model).requires_grad_(False).eval()

    def before_training(self):
        if self.configs["made"] == "at launch" or (self.configs["made"] == "at first" and not self.num_iterations):
            self.teacher = self.new_teacher()

    def compute_loss(self, batch):
        return super().compute_loss(batch + (0 if self.teacher is None else self.teacher(batch)))

    def after_step(self):
        if self.configs["made"] == "in steps" and self.num_iterations % 4 == 2:
            self.teacher = self.new_teacher()
        if self.teacher is not None and self.configs["moves"]:
            for slow, fast in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
                slow.data.mul_(0.5).add_(fast.data, alpha=0.5)  # which torch does not count as a write


@pytest.mark.slow
@pytest.mark.parametrize("moves", [True, False])
@pytest.mark.parametrize("made", ["in the constructor", "at launch", "at first", "in steps"])
def test_a_teacher(tmp_path, made, moves):
    assert_resumes_exactly(tmp_path, WithTeacher, made=made, moves=moves, optim={"lr": 0.1})
    assert bool(saved_attributes(tmp_path / "broken")) == (moves or made != "in the constructor")


class Running(nn.Module):
    """Each of its attributes is read before it is written, in a way of its own."""

    def __init__(self):
        super().__init__()
        self.mean, self.previous, self.projection, self.calls = torch.zeros(6), None, None, 0
        self.register_buffer("table", torch.zeros(2), persistent=False)

    def forward(self, x):
        self.calls += 1
        if self.calls % 4 == 1:
            self.projection = torch.randn(6, 6)
        if self.previous is not None:
            x = x + self.previous
        self.remember(x)
        self.table = torch.cat([self.table, x.detach()[0, :1]])
        return (x - self.mean) @ self.projection + self.table.sum()

    def remember(self, x):
        self.mean, self.previous = 0.9 * self.mean + 0.1 * x.detach().mean(0), 0.1 * x.detach()


class Layered(Plain):
    def build_model(self):
        return nn.Sequential(Running(), super().build_model())


class Steering(Plain):
    """Changes what it calls, and what torch's own layers hold."""

    def __init__(self, configs):
        super().__init__(configs)
        self.criterion, self.loss_of, self.ticks, self.gain = nn.MSELoss(), self.soft, itertools.count(), counter()
        self.scale, self.warm = nn.Parameter(torch.ones(())), False
        self.own_optimizer = torch.optim.Adam([self.scale], 0.1)
        self.own_schedule = torch.optim.lr_scheduler.ExponentialLR(self.own_optimizer, 0.5)

    def before_training(self):
        self.warm, self.first_norm, self.history = True, self.model[0].weight.norm().item(), []

    def soft(self, outputs):
        return self.criterion(outputs, torch.ones_like(outputs))

    def hard(self, power, outputs):
        return self.soft(outputs) ** power

    def compute_loss(self, batch):
        extra = self.configs["weights"]["a"] + self.warm + self.first_norm + sum(self.history)
        return self.scale * self.loss_of(self.model(batch)) * extra

    def after_step(self):
        self.history.append(next(self.ticks) + self.gain())
        self.own_optimizer.step(), self.own_optimizer.zero_grad(), self.own_schedule.step()
        self.model[2].p *= 0.9
        self.configs["weights"]["a"] *= 2
        if self.num_iterations == 2:
            self.criterion, self.warm, self.model[2] = nn.HuberLoss(delta=0.1), False, nn.AlphaDropout(0.3)
        if self.num_iterations == 5:
            self.loss_of = functools.partial(self.hard, 2)


def counter():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


@pytest.mark.oldest
def test_state_in_layers(tmp_path):
    assert_resumes_exactly(tmp_path, Layered)


@pytest.mark.oldest
def test_state_in_functions_optimizers_and_the_config(tmp_path):
    for folder, pause in [("unbroken", None), *(("broken", pause) for pause in (1, 3, 6, None))]:
        train(tmp_path / folder, Steering, weights={"a": 1.0}, pause_at=pause)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_a_script_that_calls_train_again_keeps_its_state(tmp_path):
    class Stopping(Steering):
        def after_step(self):
            super().after_step()
            if self.num_iterations == self.configs.get("stop"):
                self.request_stop()

    train(tmp_path / "unbroken", Stopping, weights={"a": 1.0})
    train(tmp_path / "broken", Stopping, weights={"a": 1.0}, stop=3).train()
    files.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")


def test_an_object_of_a_library_that_learns(tmp_path):
    cluster = pytest.importorskip("sklearn.cluster")

    class Clustering(Plain):
        def __init__(self, configs):
            super().__init__(configs)
            self.means = cluster.MiniBatchKMeans(2, n_init=1, random_state=0)

        def after_step(self):
            self.means.partial_fit(self.model[0].weight.detach().numpy() + self.num_iterations)

    resumed, unbroken = assert_resumes_exactly(tmp_path, Clustering)
    assert (resumed.means.cluster_centers_ == unbroken.means.cluster_centers_).all()


class Edited(Plain):
    def __init__(self, configs):
        super().__init__(configs)
        self.weights, self.steps = {"fixed": configs["weight"], "falling": configs["weight"]}, 0

    def before_training(self):
        self.at_launch, self.table = self.configs["weight"], torch.full((1,), self.configs["weight"])

    def after_step(self):
        self.weights["falling"] /= 2


def test_what_never_changed_follows_an_edited_config(tmp_path):
    train(tmp_path, Edited, weight=1.0, pause_at=4)
    resumed = train(tmp_path, Edited, weight=3.0)
    assert (resumed.weights, resumed.at_launch, resumed.table) == ({"fixed": 3.0, "falling": 2.0**-10}, 3.0, 3.0)
    assert "self.weights['falling'] (8 B)" in files.log(tmp_path) and "self.steps" not in files.log(tmp_path)


def test_an_explicit_state_dict_wins_and_transient_opts_out(tmp_path):
    class Explicit(Plain):
        transient = ("dropped",)
        by_hand = unasked = dropped = 0

        def __init__(self, configs):
            super().__init__(configs)
            self.letters = iter("abcdefghij")

        def after_step(self):
            self.by_hand, self.unasked, self.dropped = self.by_hand + 1, self.unasked + 1, self.dropped + 1
            self.letter = next(self.letters)

        def state_dict(self):
            return {"count": self.by_hand % 100}

        def load_state_dict(self, state):
            self.by_hand, self.letters = 100 + state["count"], iter("abcdefghij"[state["count"] :])

    resumed, _ = assert_resumes_exactly(tmp_path, Explicit, pauses=[4])
    assert (resumed.by_hand, resumed.unasked, resumed.dropped, resumed.letter) == (110, 10, 6, "j")


class Remembering(nn.Linear):
    def forward(self, x):
        self.last_input = x.detach().repeat(1, 1000)
        return self.finish(super().forward(x))

    def finish(self, y):
        if self.training:
            self.last_output = y
        return y


class Caching(torch.utils.data.Dataset):
    def __init__(self):
        self.kept, self.slots, self.hits, self.store = {}, [None] * 32, 0, Store()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.hits += 1
        if index not in self.kept:
            self.kept[index] = self.slots[index] = self.store.fetch(index)
        return self.kept[index][:6].clone()


class Store:
    def __init__(self):
        self.rows = {}

    def fetch(self, index):
        rows = self.rows
        return rows.setdefault(index, torch.full((10_000,), index / 32))


@pytest.mark.oldest
def test_caches_activations_and_secrets_stay_out(tmp_path):
    class Lean(Plain):
        def build_model(self):
            self.features, model = {}, nn.Sequential(Remembering(6, 6), nn.utils.weight_norm(nn.Linear(6, 1)))
            model[0].register_forward_hook(self.keep)
            return model

        def keep(self, module, inputs, output):
            self.features["first"] = output.detach().repeat(1, 1000)

        def build_train_data(self):
            return Caching()

        def compute_loss(self, batch):
            self.last_batch = batch
            return super().compute_loss(batch)

        def after_step(self):
            self.log("hits", self.train_data.hits + len(self.train_data.kept) + self.features["first"].mean())
            self.api_token, self.steps = f"hunter{self.num_iterations}", self.num_iterations

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that weight_norm has a successor
        assert_resumes_exactly(tmp_path, Lean)
    assert saved_attributes(tmp_path / "broken") == {"self.steps"}
    assert b"hunter" not in files.checkpoints(tmp_path / "broken")[10].read_bytes()


def test_an_export_has_none_of_it_and_an_evaluation_has_all(tmp_path, project):
    class Scored(WithTeacher):
        def build_eval_data(self):
            return {"val": list(torch.randn(8, 6))}

    train(run := tmp_path / "run", Scored, made="at launch", moves=True)
    evaluating = Scored(
        {"out_dir": str(run), "trainer_mode": "eval", "train": {"batch_size": 8, "iters": 1}, "made": ""}
    )
    evaluating.load_ckpt(str(files.checkpoints(run)[10]), load_optimize=False)
    assert evaluating.evaluate()["val/loss"] == files.curve(run, "val/loss")[10]
    assert project.command("export", run, "--output", tmp_path / "out")[0] == 0
    assert torch.load(tmp_path / "out/model.pt").keys() == evaluating.model.state_dict().keys()


class Alternating(Plain):
    def __init__(self, configs):
        super().__init__(configs)
        self.extra = itertools.cycle(torch.utils.data.DataLoader(torch.randn(16, 6), 8))

    def compute_loss(self, batch):
        return super().compute_loss(batch + next(self.extra))


def test_an_iterator_stops_the_run_at_once(tmp_path):
    with pytest.raises(UsageError, match=r"cannot hold self.extra \(an iterator\).*transient"):
        train(tmp_path, Alternating)
    assert files.rows(tmp_path) == []
    train(tmp_path, Alternating, checkpoint=False)


def test_what_appears_later_stops_it_at_the_next_save_and_nothing_is_lost(tmp_path):
    class Late(Plain):
        squash = torch.tanh

        def compute_loss(self, batch):
            return super().compute_loss(self.squash(batch))

        def after_step(self):
            if self.num_iterations == 5:
                self.squash = lambda x: x.tanh()

    with pytest.raises(UsageError, match=r"cannot hold self.squash \(a lambda"):
        train(tmp_path, Late)
    assert list(files.checkpoints(tmp_path)) == [4, 8]
    with pytest.raises(RunFailure, match=r"deviation \(state\). The checkpoint could not hold self.squash"):
        train(tmp_path, Late)
    train(tmp_path, type("Late", (Late,), {"transient": ("squash",)}))
    assert files.summary(tmp_path)["status"] == "finished"


class Masking(Plain):
    def mask(self, gradient):
        return gradient * (torch.arange(6) < 3) if self.num_iterations >= 2 else gradient

    def after_step(self):
        if self.num_iterations == 2:
            self.model[0].weight.register_hook(self.mask)
            self.model[3].register_forward_hook(lambda module, inputs, output: [].append(output))


def test_a_hook_that_a_step_registers_stops_the_run_until_every_launch_does(tmp_path):
    with pytest.raises(UsageError, match=r"cannot hold \S*model.0.weight \(a new hook\), which"):
        train(tmp_path / "broken", Masking)

    class Mended(Masking):
        after_step = Plain.after_step

        def before_training(self):
            self.model[0].weight.register_hook(self.mask)

    for folder in ("broken", "unbroken"):
        train(tmp_path / folder, Mended)
    files.assert_same_state(tmp_path / "broken", tmp_path / "unbroken")


def test_a_scheduler_and_a_distribution_that_a_step_makes(tmp_path):
    class Late(Plain):
        mixing = None

        def compute_loss(self, batch):
            return super().compute_loss(batch * (self.mixing.sample() if self.mixing else 1))

        def after_step(self):
            self.mixing = torch.distributions.Beta(float(self.num_iterations), 1.0)
            if self.num_iterations == 2:
                self.annealing = torch.optim.swa_utils.SWALR(self.optimizer, swa_lr=0.1, anneal_epochs=6)
            elif self.num_iterations > 2:
                self.annealing.step()

    assert_resumes_exactly(tmp_path, Late)


def test_pandas_tables(tmp_path):
    pandas = pytest.importorskip("pandas")

    class Tabulating(Plain):
        def __init__(self, configs):
            super().__init__(configs)
            self.filled, self.grown = pandas.DataFrame(columns=["step", "note"]), pandas.DataFrame()

        def after_step(self):
            step = self.num_iterations
            self.filled.loc[len(self.filled)] = [step, f"step {step}"]
            row = {"step": step, "bias": self.model[3].bias.item(), "note": None if step % 2 else "even", "on": True}
            self.grown = pandas.concat([self.grown, pandas.DataFrame([row])])
            self.means = self.grown.groupby(["on", "step"]).bias.mean()

    resumed, unbroken = assert_resumes_exactly(tmp_path, Tabulating, pauses=(1, 3, 9))
    pandas.testing.assert_frame_equal(resumed.filled, unbroken.filled)
    pandas.testing.assert_frame_equal(resumed.grown, unbroken.grown)
    pandas.testing.assert_series_equal(train(tmp_path / "broken", Tabulating).means, unbroken.means)


@dataclasses.dataclass
class Tuned:
    weight: float
    steps: int = 0


def test_an_edit_reaches_a_value_that_lies_beside_state(tmp_path):
    class Mixed(Plain):
        def before_training(self):
            weight = self.configs["weight"]
            self.plain, self.own = {"weight": weight, "steps": 0}, Tuned(weight)
            self.recent = collections.deque(maxlen=int(weight))

        def after_step(self):
            self.plain["steps"] += 1
            self.own.steps += 1
            self.recent.append(self.num_iterations)

    train(tmp_path, Mixed, weight=2.0, pause_at=4)
    train(tmp_path, Mixed, weight=2.0, pause_at=8)
    edited = train(tmp_path, Mixed, weight=3.0)
    assert (edited.plain, edited.own) == ({"weight": 3.0, "steps": 10}, Tuned(3.0, 10))
    assert list(edited.recent) == [8, 9, 10]


def test_nothing_from_the_environment_leaks_under_any_name(tmp_path, monkeypatch):
    hidden = {"DB_PASS": "correcthorse", "LAB_X": "k3y-of-the-lab", "CHAT_WEBHOOK": "https://chat.test/T0/B0/xyz"}
    for name, text in hidden.items():
        monkeypatch.setenv(name, text)
    typed = "hf_" + "Ab1" * 10

    class Careless(Plain):
        token = "A"

        def before_training(self):
            self.login, self.env, self.hub = ("me", os.environ["DB_PASS"]), dict(os.environ), typed
            self.client = {"lab": os.environ["LAB_X"], "post": f"POST {os.environ['CHAT_WEBHOOK']}", "sent": 0}

        def after_step(self):
            self.client["sent"] += 1
            self.token = "B" if self.num_iterations == 2 else self.token

    resumed, unbroken = assert_resumes_exactly(tmp_path, Careless)
    assert (resumed.login, resumed.client, resumed.token) == (unbroken.login, unbroken.client, "B")
    stored = files.checkpoints(tmp_path / "broken")[10].read_bytes()
    assert [text for text in (*hidden.values(), typed) if text.encode() in stored] == []


def test_bitwise_refuses_a_loss_that_depends_on_the_micro_batch_before(tmp_path):
    class Metered(Plain):
        scale = 1.0

        def compute_loss(self, batch):
            loss = super().compute_loss(batch.mul_(2))
            self.scale = 0.9 * self.scale + 0.1 * loss.item()
            return loss / self.scale if self.configs["normalises"] else loss

    class Unmetered(Plain):
        def compute_loss(self, batch):
            return super().compute_loss(2 * batch)

    class BySample(Plain):
        def before_training(self):
            self.visits = torch.zeros(32)

        def compute_loss(self, batch):
            self.visits[self.batch_indices] += 1
            return super().compute_loss(batch * self.visits[self.batch_indices, None])

    steps = {"bitwise": True, "micro_batch_size": 4}
    with pytest.raises(UsageError, match=r"micro-batch before has left in an attribute \(scale\)"):
        train(tmp_path / "refused", Metered, train=steps, normalises=True)
    train(tmp_path / "by sample", BySample, train=steps)
    train(tmp_path / "metered", Metered, train=steps, normalises=False)
    train(tmp_path / "plain", Unmetered, train=steps)
    assert files.curve(tmp_path / "metered", "train/loss") == files.curve(tmp_path / "plain", "train/loss")


@pytest.mark.oldest
def test_a_time_limit_of_ones_own_starts_anew_with_each_launch(tmp_path):
    class Timed(Plain):
        def before_training(self):
            now = time.monotonic()
            self.deadline = now + 1000

    first, second = (train(tmp_path, Timed, pause_at=pause) for pause in (4, None))
    assert second.deadline > first.deadline


@pytest.mark.parametrize("name", ["os:system", "posix:system", "builtins:eval", "subprocess:Popen", "torch:load"])
def test_a_checkpoint_can_name_no_code_of_libraries(name):
    assert find_definition(name) is None


class Banked(Plain):
    """Each rank has the samples that it saw last."""

    def __init__(self, configs):
        super().__init__(configs)
        self.bank, self.lock = torch.zeros(6), threading.Lock()

    def compute_loss(self, batch):
        loss = super().compute_loss(batch * (1 + self.bank))
        self.bank = batch.mean(0)
        return loss


def test_state_that_differs_by_rank_comes_back_to_each(tmp_path):
    in_group(2, resume_banked, tmp_path)
    train_section = {"micro_batch_size": 4}
    in_group(2, pause_banked, tmp_path / "moved", train_section)
    with pytest.raises(RunFailure, match=r"deviation \(rank_state\). Each rank had its own self.bank"):
        train(tmp_path / "moved", Banked, train=train_section)


def resume_banked(folder):
    assert_resumes_exactly(folder, Banked)


def pause_banked(folder, train_section):
    train(folder, Banked, train=train_section, pause_at=4)
