"""Teachers and references: where their weights come from, what a checkpoint keeps, and sharding them."""

import copy
import shutil

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from framework import Trainer, UsageError
from framework.errors import RunFailure
from framework.shards import is_sharded, local
from tests.support import files, steps
from tests.support.groups import in_group


class Distilling(Trainer):
    def compute_loss(self, batch):
        scores = self.model(batch[0])
        drifts = {name: mse_loss(scores, model(batch[0])) for name, model in self.auxiliary_models.items()}
        return {"fit": cross_entropy(scores, batch[1]), **drifts}


def build(folder, trainer=Distilling, models=None, **changes):
    entries = {"reference": {}} if models is None else models
    own = {"train__auxiliary_models": entries, "train__iters": 4, "trainer_mode": "train_resume"}
    return trainer(steps.config(folder, "plain", **own | changes))


def train(folder, *arguments, **changes):
    build(folder, *arguments, **changes).train()


def saved_weights(file, seed):
    torch.manual_seed(seed)
    torch.save(weights := steps.Blocks().state_dict(), file)
    return weights


class Copying(Distilling):
    def build_auxiliary_models(self):
        return {"reference": copy.deepcopy(self.model)}


@pytest.mark.parametrize(("trainer", "models"), [(Distilling, None), (Copying, {})], ids=["config", "method"])
def test_a_copy_has_the_pretrained_weights_in_every_launch_and_takes_no_room(tmp_path, trainer, models):
    weights = saved_weights(start := tmp_path / "start.pt", 1)
    for pause in (2, None):
        (made := build(tmp_path / "run", trainer, models, pretrained=str(start), pause_at=pause)).train()
        reference = made.auxiliary_models["reference"]
        files.assert_same_bits(reference.state_dict(), weights)
        assert not any(m.training for m in reference.modules()) and made.model.training
        assert not any(p.requires_grad for p in reference.parameters())
    saved = files.load(tmp_path / "run")["auxiliary_models"]["reference"]
    assert (saved["model"], saved["frozen"].keys()) == ({}, weights.keys())
    assert files.load(tmp_path / "run")["attributes"]["shared"] == {} and files.deviations(tmp_path / "run") == []


def test_a_copy_that_is_made_before_the_pretrained_weights_come_is_refused(tmp_path):
    class Early(Distilling):
        def build_model(self):
            self.same = model = super().build_model()
            self.other, self.reference = steps.Blocks(), copy.deepcopy(model)
            return model

    saved_weights(start := tmp_path / "start.pt", 1)
    with pytest.raises(UsageError, match=r"self\.reference has the weights that the model had before `pretrained`"):
        train(tmp_path / "run", Early, {}, pretrained=str(start))
    train(tmp_path / "run", Early, {})


def test_each_kind_of_entry(tmp_path):
    weights, file = saved_weights(tmp_path / "teacher.pt", 1), str(tmp_path / "teacher.pt")

    def like_timm(pretrained):
        return nn.Linear(8, 3, bias=pretrained)

    entries = {
        "same kind": {"pretrained": file},
        "named": {"name": steps.Blocks, "pretrained": {"path": file}},
        "values": {"name": like_timm, "pretrained": False},
        "dropped": None,
    }
    made = build(tmp_path / "run", models=entries)
    assert (
        list(made.auxiliary_models) == ["same kind", "named", "values"] and made.auxiliary_models["values"].bias is None
    )
    for name in ("same kind", "named"):
        files.assert_same_bits(made.auxiliary_models[name].state_dict(), weights)
    files.assert_same_bits(made.model.state_dict(), build(None, models={}).model.state_dict())
    made.train()


def test_a_further_entry_changes_no_other():
    alone, second = (build(None, models=dict.fromkeys(names, steps.Blocks)).auxiliary_models for names in ("a", "ba"))
    files.assert_same_bits(second["a"].state_dict(), alone["a"].state_dict())
    assert not torch.equal(second["a"].first.weight, second["b"].first.weight)


@pytest.mark.slow
def test_a_hugging_face_teacher_has_the_type_that_its_entry_asks_for(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)).save_pretrained(tmp_path)
    entry = {"name": "huggingface", "model": str(tmp_path)}
    built = build(None, models={"plain": entry, "half": entry | {"dtype": "bfloat16"}}).auxiliary_models
    assert (built["plain"].dtype, built["half"].dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("mode", ["train_resume", "eval"])
def test_a_launch_with_another_teacher_stops_until_that_is_accepted(tmp_path, mode):
    entries, run = {"teacher": {"pretrained": str(tmp_path / "teacher.pt")}}, tmp_path / "run"
    saved_weights(tmp_path / "teacher.pt", 1)
    train(run, models=entries, pause_at=2)
    saved_weights(tmp_path / "teacher.pt", 2)
    with pytest.raises(UsageError, match=r"'teacher' is not the one .* first\.weight"):
        build(run, models=entries, trainer_mode=mode).load_ckpt(files.checkpoints(run)[2])
    train(run, models=entries, accept_deviation=True)
    assert files.deviations(run) == [(2, "auxiliary_model")]


def test_only_a_prediction_goes_on_without_the_teachers_file(tmp_path):
    entries, run = {"teacher": {"pretrained": str(tmp_path / "teacher.pt")}}, tmp_path / "run"
    saved_weights(tmp_path / "teacher.pt", 1)
    train(run, models=entries, pause_at=2)
    (tmp_path / "teacher.pt").unlink()
    with pytest.raises(UsageError, match=r"auxiliary_models\.teacher\.pretrained: .* does not exist"):
        build(run, models=entries)
    (made := build(run, models=entries, trainer_mode="predict")).load_ckpt(files.checkpoints(run)[2])
    files.assert_same_bits(made.model.state_dict(), files.load(run)["model"])


def test_a_prediction_goes_on_without_a_copy_whose_pretrained_weights_are_gone(tmp_path):
    saved_weights(start := tmp_path / "start.pt", 1)
    train(run := tmp_path / "run", pretrained=str(start), pause_at=2)
    start.unlink()
    (made := build(run, pretrained=str(start), trainer_mode="predict")).load_ckpt(files.checkpoints(run)[2])
    files.assert_same_bits(made.model.state_dict(), files.load(run)["model"])
    assert not made.auxiliary_models


class Renewing(Distilling):
    """It also puts one layer of its reference into train mode, whose statistics then move."""

    def after_step(self):
        reference = self.auxiliary_models["reference"]
        if self.num_iterations == 1:
            reference.last.load_state_dict(self.model.last.state_dict())
            reference.blocks[0][1].train()


def test_what_has_changed_is_saved_and_comes_back_on_other_processes(tmp_path):
    train(tmp_path / "unbroken", Renewing)
    in_group(2, train, tmp_path / "broken", Renewing, pause_at=2, distributed__shard=True)
    in_group(3, train, tmp_path / "broken", Renewing)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    changed = files.load(tmp_path / "broken")["auxiliary_models"]["reference"]["model"]
    statistics = {f"blocks.0.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}
    assert changed.keys() == {"last.weight", "last.bias", *statistics}


def test_a_stored_run_with_auxiliary_models_goes_on(tmp_path, monkeypatch):
    """`Renewing`, paused after step 2. The fixture is never to be rewritten."""
    fixture = files.FIXTURES / "format_4_auxiliary"
    run = shutil.copytree(fixture / "stopped", tmp_path / "run")
    monkeypatch.chdir(fixture)
    train(run, Renewing, pretrained="start.pt")
    assert files.deviations(run) == []
    for row, expected in zip(files.rows(run), files.rows(fixture, "unbroken.jsonl"), strict=True):
        assert row == pytest.approx(expected, rel=1e-3)


class Perceptual(Trainer):
    def compute_loss(self, batch):
        return self.auxiliary_models["judge"](self.model(batch[0]).repeat(1, 3)[:, :8]).square().mean()


def shares_of_the_judge(folder, **changes):
    (made := build(folder, Perceptual, {"judge": {"name": steps.Blocks}}, **changes)).train()
    weights = [p for p in made.auxiliary_models["judge"].parameters() if p.ndim]
    return all(map(is_sharded, weights)), sum(local(p).numel() for p in weights) / sum(p.numel() for p in weights)


@pytest.mark.parametrize("changes", [{}, {"train__activation_checkpointing": True, "train__precision": "bf16"}])
def test_a_sharded_one_passes_gradients_on_with_the_same_bits(tmp_path, changes):
    assert shares_of_the_judge(tmp_path / "whole", **changes) == (False, 1)
    for is_split, share in in_group(3, shares_of_the_judge, tmp_path / "sharded", distributed__shard=True, **changes):
        assert is_split and share < 0.4
    files.assert_same_run(tmp_path / "sharded", tmp_path / "whole")
    assert "to auxiliary_models['judge'].blocks.1" in files.log(tmp_path / "sharded")


def test_one_is_compiled_with_the_model_and_evaluated_uncompiled(tmp_path):
    graphs = []
    backend = {"backend": lambda graph, _: graphs.append(torch.is_grad_enabled()) or graph}
    held_out = {"val": {"name": lambda: steps.samples("plain", 5)}}
    train(tmp_path, train__compile=backend, train__micro_batch_size=7, data__evaluate=held_out)
    assert graphs == [True, True]


def refusing(**methods):
    return type("Own", (Distilling,), methods)


@pytest.mark.parametrize(
    ("trainer", "models", "message"),
    [
        (refusing(build_auxiliary_models=lambda self: {"teacher": self.model}), {}, "shares layers with self.model"),
        (refusing(build_auxiliary_models=lambda self: {"a": nn.Sequential(self.model.first)}), {}, "shares layers"),
        (refusing(build_auxiliary_models=lambda self: nn.Linear(8, 3)), {}, "gave a Linear. Return a dict"),
        (refusing(build_auxiliary_models=lambda self: {"teacher": "gpt2"}), {}, "'teacher' is a str"),
        (Copying, {"teacher": {}}, "has teacher, which build_auxiliary_models leaves out"),
        (Copying, {"reference": {"pretrained": "a.pt"}}, "has reference, which build_auxiliary_models leaves out"),
        (Distilling, {"teacher": "output/big/run"}, 'is a path.*{"pretrained"'),
        (Distilling, {"teacher": {"width": 3}}, 'teacher has no "name"'),
        (refusing(after_step=lambda self: self.auxiliary_models["referense"]), None, "Did you mean 'reference'"),
        (refusing(after_step=lambda self: self.auxiliary_models.__setitem__("a", None)), None, "cannot be assigned"),
        (refusing(after_step=lambda self: self.auxiliary_models.update(reference=None)), None, "cannot be assigned"),
    ],
)
def test_mistakes_are_named(tmp_path, trainer, models, message):
    with pytest.raises(UsageError, match=message):
        train(tmp_path, trainer, models)


def test_a_teacher_that_is_not_finite_is_never_saved(tmp_path):
    def after_step(self):
        if self.num_iterations == 2:
            self.auxiliary_models["reference"].last.bias.fill_(torch.nan)

    with pytest.raises(RunFailure, match="not finite"):
        train(tmp_path, refusing(after_step=after_step))
    assert files.checkpoints(tmp_path) == {}
