"""Parameter groups, pretrained weights, frozen parts and the moving average."""

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from framework import UsageError
from framework.checkpoint.frozen import FrozenWeights
from framework.distributed.context import ProcessContext
from tests.support import files, toy


def options_by_name(trainer, option):
    groups = trainer.optimizer.param_groups
    by_parameter = {parameter: group[option] for group in groups for parameter in group["params"]}
    return {
        name: by_parameter[parameter] for name, parameter in trainer.model.named_parameters() if "never" not in name
    }


def test_a_parameter_gets_the_options_of_every_rule_that_matches():
    rules = [
        {"match": "body", "lr_scale": 0.1},
        {"match": ["*.bias", "*Norm*"], "weight_decay": 0},
        {"match": "rare.w*", "lr": 1},
    ]
    trainer = toy.Toy(toy.config(optim={"lr": 0.5, "weight_decay": 0.3, "groups": rules}))
    rates, decays = options_by_name(trainer, "lr"), options_by_name(trainer, "weight_decay")
    assert {name: (rates[name], decays[name]) for name in rates} == {
        "body.0.weight": (0.05, 0.3),
        "body.1.weight": (0.05, 0),
        "body.1.bias": (0.05, 0),
        "head.weight": (0.5, 0.3),
        "head.bias": (0.5, 0),
        "rare.weight": (1, 0.3),
        "rare.bias": (0.5, 0),
    }


def test_groups_follow_the_schedule_and_a_changed_rate(tmp_path):
    changes = {"optim__groups": [{"match": "body", "lr_scale": 0.25}]}
    toy.train(tmp_path, **changes, events={5: "SIGTERM"})
    toy.resume(tmp_path, **changes, optim__lr=0.1)
    rates = files.curve(tmp_path, "train/lr")
    assert files.curve(tmp_path, "train/lr/1") == pytest.approx({n: rate / 4 for n, rate in rates.items()})
    assert rates[6] > 0.05


def test_frozen_parts_stand_still_and_can_thaw_on_a_resume(tmp_path):
    built = toy.Toy(toy.config()).model.state_dict()
    toy.train(tmp_path, optim__freeze="body", events={5: "SIGTERM"})
    saved = files.load(tmp_path)["model"]
    assert {name.split(".")[0] for name in built if not torch.equal(saved[name], built[name])} == {"head", "rare"}
    toy.resume(tmp_path)
    assert not torch.equal(files.load(tmp_path)["model"]["body.0.weight"], built["body.0.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optim__freeze": ["bdy"]}, "no parameter matches 'bdy'. Did you mean 'body'"),
        ({"optim__groups": [{"match": "body", "wieght_decay": 0}]}, "Did you mean 'weight_decay'"),
        ({"optim__groups": [{"lr": 1}]}, "optim.groups.0.match is missing"),
        ({"optim__parts": {"head": {}}}, "No optimizer of optim.parts has body.0.weight"),
        ({"ema": {"decay": 1}}, "ema.decay should be less than 1"),
        ({"ema": {"dekay": 0.9}}, "Did you mean 'decay'"),
        ({"pretrained": "gone.pt"}, "pretrained.path gone.pt does not exist"),
    ],
)
def test_mistakes(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        toy.train(tmp_path, **changes)


@pytest.mark.parametrize("kind", ["run", "ema", "bare", "wrapped", "safetensors"])
def test_starting_from_other_weights_takes_the_weights_alone(tmp_path, kind):
    toy.train(tmp_path / "other", seed=9, ema={"decay": 0.9})
    weights, pretrained = (
        files.load(tmp_path / "other")["ema" if kind == "ema" else "model"],
        tmp_path / f"weights.{kind}",
    )
    if kind in ("run", "ema"):
        pretrained = {"path": tmp_path / "other", "key": "ema" if kind == "ema" else None}
    elif kind == "safetensors":
        save_file(dict(weights), pretrained)
    else:
        torch.save(
            weights if kind == "bare" else {"state_dict": {f"module.{k}": v for k, v in weights.items()}}, pretrained
        )
    trainer = toy.Toy(toy.config(tmp_path / "new", pretrained=pretrained))
    files.assert_same_bits(trainer.model.state_dict(), weights)
    assert (trainer.num_iterations, trainer.heat, bool(trainer.optimizer.state)) == (0, 1, False)


def test_keys_that_do_not_match_are_refused_or_reported(tmp_path):
    other = toy.Net().state_dict() | {"head.weight": torch.zeros(9, 16), "tail.bias": torch.zeros(1)}
    del other["rare.bias"]
    torch.save(other, tmp_path / "other.pt")
    report = (
        "it lacks rare.bias; the model has no tail.bias; shapes differ for head.weight ((9, 16) there, (3, 16) here)"
    )
    with pytest.raises(UsageError) as caught:
        toy.Toy(toy.config(pretrained=tmp_path / "other.pt"))
    assert report in str(caught.value)

    toy.train(tmp_path, pretrained={"path": tmp_path / "other.pt", "strict": False}, optim__freeze="body")
    assert report in files.log(tmp_path)
    assert torch.equal(files.load(tmp_path)["model"]["body.0.weight"], other["body.0.weight"])


def test_a_part_of_the_file_goes_into_a_part_of_the_model(tmp_path):
    torch.save({"encoder.weight": torch.ones(3, 16), "encoder.bias": torch.ones(3), "x": torch.ones(1)}, tmp_path / "w")
    assert (
        toy.Toy(toy.config(pretrained={"path": tmp_path / "w", "take": "encoder", "into": "head"})).model.head.bias[0]
        == 1
    )
    with pytest.raises(UsageError, match='set "take" or "into"'):  # even when not strict, nothing at all must not pass
        toy.Toy(toy.config(pretrained={"path": tmp_path / "w", "strict": False}))
    with pytest.raises(UsageError, match=r"no weights under 'net'\. Its names start with: encoder, x"):
        toy.Toy(toy.config(pretrained={"path": tmp_path / "w", "take": "net"}))


def tied():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_that_safetensors_stored_once_load_strictly(tmp_path):
    save_model(source := tied(), tmp_path / "tied.safetensors")
    trainer = toy.Toy(toy.config(model=tied, pretrained=tmp_path / "tied.safetensors"))
    files.assert_same_bits(trainer.model.state_dict(), source.state_dict())


def test_a_resume_does_not_need_the_pretrained_file(tmp_path):
    torch.save(toy.Net().state_dict(), start := tmp_path / "start.pt")
    toy.train(tmp_path / "unbroken", pretrained=start)
    toy.train(tmp_path / "moved", pretrained=start, events={5: "SIGTERM"})
    start.unlink()
    toy.resume(tmp_path / "moved", pretrained=start)
    files.assert_same_run(tmp_path / "moved", tmp_path / "unbroken")


class Drifting(toy.Toy):
    def after_step(self):
        self.model.never.bias.data.mul_(0.5)  # as a teacher follows its student
        super().after_step()


@pytest.mark.oldest
def test_frozen_weights_can_stay_out_of_checkpoints(tmp_path):
    torch.save(toy.Net().state_dict(), start := tmp_path / "start.pt")
    changes = {"pretrained": start, "optim__freeze": ["body", "never"], "checkpoint__save_frozen": False, "ema": {}}
    toy.train(tmp_path / "unbroken", Drifting, **changes)
    toy.train(tmp_path / "broken", Drifting, **changes, events={5: "SIGTERM"})
    toy.resume(tmp_path / "broken", Drifting, **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    saved = files.load(tmp_path / "broken")
    assert saved["frozen"].keys() == {"body.0.weight", "body.1.weight", "body.1.bias", "never.weight"}
    assert not saved["frozen"].keys() & {*saved["model"], *saved["ema"]}

    torch.save(torch.load(start) | {"body.0.weight": torch.ones(16, 6)}, start)
    with pytest.raises(UsageError, match=r"frozen weights, and this model's differ from them: body\.0\.weight"):
        toy.resume(tmp_path / "broken", Drifting, **changes)


@pytest.mark.oldest
def test_the_average_is_saved_and_evaluated_and_leaves_training_alone(tmp_path):
    changes = {"ema": {"decay": 0.7, "warmup": False}, "checkpoint__every": 1}
    toy.train(tmp_path / "plain")
    toy.train(tmp_path / "run", **changes, events={6: "SIGTERM"})
    toy.resume(tmp_path / "run", **changes)
    files.assert_same_bits(files.load(tmp_path / "run")["model"], files.load(tmp_path / "plain")["model"])

    reference, model = None, toy.Net()
    for iteration in range(1, 13):
        model.load_state_dict(files.load(tmp_path / "run", iteration)["model"])
        reference = reference or torch.optim.swa_utils.AveragedModel(
            model, avg_fn=lambda old, new, _: 0.7 * old + 0.3 * new
        )
        reference.update_parameters(model)
    torch.testing.assert_close(files.load(tmp_path / "run")["ema"], reference.module.state_dict())

    def score(**more):
        trainer = toy.Toy(toy.config(tmp_path / "scores", **more))
        trainer.load_ckpt(str(files.checkpoints(tmp_path / "run")[12]), "pretrained" not in more, True, False, False)
        return trainer.evaluate()["val/loss"]

    averaged, raw = (files.curve(tmp_path / name, "val/loss")[12] for name in ("run", "plain"))
    assert score(ema={}) == score(pretrained={"path": tmp_path / "run", "key": "ema"}) == averaged != raw
    assert score(ema={"evaluate": False}) == raw


def test_groups_may_be_reordered_on_a_resume_but_not_regrouped(tmp_path):
    rules = [{"match": "head", "lr": 0.1}, {"match": "rare", "lr": 0.001}]
    toy.train(tmp_path / "unbroken", optim__groups=rules)
    toy.train(tmp_path / "broken", optim__groups=rules, events={5: "SIGTERM"})
    with pytest.raises(UsageError, match="groups hold other parameters"):
        toy.resume(tmp_path / "broken", optim__groups=[rules[0], {"match": "never"}])
    toy.resume(tmp_path / "broken", optim__groups=rules[::-1])
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_a_cosines_floor_scales_with_the_group(tmp_path):
    toy.train(tmp_path / "plain", optim__scheduler__min_lr=0.002)
    toy.train(tmp_path, optim__scheduler__min_lr=0.002, optim__groups=[{"match": "body", "lr_scale": 0.01}])
    rates = files.curve(tmp_path / "plain", "train/lr")
    assert files.curve(tmp_path, "train/lr") == pytest.approx(rates)
    assert files.curve(tmp_path, "train/lr/1") == pytest.approx({n: rate / 100 for n, rate in rates.items()})


def test_a_frozen_weight_whose_values_swap_places_has_changed():
    model = nn.Linear(2, 1).requires_grad_(False)
    frozen = FrozenWeights(model, ProcessContext(torch.device("cpu")))
    model.weight.copy_(model.weight.flip(1))
    assert list(frozen.split(model.state_dict())) == ["bias"]


def test_a_small_checkpoint_as_a_start_needs_the_same_frozen_weights(tmp_path):
    toy.train(tmp_path, optim__freeze="body", checkpoint__save_frozen=False)
    assert torch.equal(
        toy.Toy(toy.config(pretrained=tmp_path)).model.head.bias, files.load(tmp_path)["model"]["head.bias"]
    )
    with pytest.raises(UsageError, match="saved without its frozen weights"):
        toy.Toy(toy.config(seed=4, pretrained={"path": tmp_path, "strict": False}))


def test_a_file_from_before_batchnorm_counted_loads_strictly(tmp_path):
    weights = {name: value for name, value in toy.Net().state_dict().items() if "tracked" not in name}
    torch.save(weights, tmp_path / "old.pt")
    assert torch.equal(toy.Toy(toy.config(pretrained=tmp_path / "old.pt")).model.head.bias, weights["head.bias"])


def test_a_part_that_the_user_has_put_into_eval_mode_stays_so(tmp_path):
    trainer = toy.Toy(toy.config(tmp_path, train__iters=1))
    trainer.model.body.eval()
    trainer.train()
    assert not trainer.model.body.training and trainer.model.body[1].num_batches_tracked == 0
