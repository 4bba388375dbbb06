import pytest
import torch
from torch import nn

from framework import UsageError
from tests.support import files, toy

GROUPS = [{"match": "*.bias", "lr_scale": 0.01}]


def rates(folder, scheduler, **changes):
    optim = {"name": "SGD", "lr": 0.1, "warmup": 4, "scheduler": scheduler, "groups": GROUPS}
    length = {} if "train__stages" in changes else {"train__iters": 24}
    toy.train(folder, optim=optim, eval=False, checkpoint__every=None, **length | changes)
    return list(files.curve(folder, "train/lr").values())


def rates_of_transformers(name, **options):
    optimization = pytest.importorskip("transformers.optimization")
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.1)
    scheduler = getattr(optimization, name)(optimizer, num_warmup_steps=4, num_training_steps=24, **options)
    found = []
    for _ in range(24):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize(
    ("scheduler", "theirs", "options"),
    [
        ("linear", "get_linear_schedule_with_warmup", {}),
        ({"name": "linear", "min_lr": 0.02}, "get_polynomial_decay_schedule_with_warmup", {"lr_end": 0.02}),
        ("wsd", "get_wsd_schedule", {"num_decay_steps": 2, "decay_type": "linear"}),
        ({"name": "wsd", "decay": 1.0}, "get_linear_schedule_with_warmup", {}),
        ({"name": "wsd", "decay": 7, "shape": "cosine"}, "get_wsd_schedule", {"num_decay_steps": 7}),
        (
            {"name": "wsd", "decay": "2ep", "shape": "1-sqrt", "min_lr": 0.01},
            "get_wsd_schedule",
            {"num_decay_steps": 5, "decay_type": "1-sqrt", "min_lr_ratio": 0.1},
        ),
    ],
)
def test_after_the_warm_up_the_rates_are_those_of_transformers(tmp_path, scheduler, theirs, options):
    expected = rates_of_transformers(theirs, **options)[4:]
    assert rates(tmp_path, scheduler)[4:] == pytest.approx(expected)
    assert list(files.curve(tmp_path, "train/lr/1").values())[4:] == pytest.approx([rate / 100 for rate in expected])


def test_a_decay_in_samples_counts_the_batches_at_the_end(tmp_path):
    growing = {"train__batch_size": {0: 6, 60: 24}}
    expected = rates(tmp_path / "steps", {"name": "wsd", "decay": 5}, **growing)
    assert rates(tmp_path / "samples", {"name": "wsd", "decay": "2ep"}, **growing) == expected


def test_a_stage_that_falls_in_a_line_is_the_decay_of_wsd(tmp_path):
    stages = [{"iters": 19}, {"iters": 5, "optim": {"warmup": None, "scheduler": "linear"}}]
    expected = rates(tmp_path / "wsd", {"name": "wsd", "decay": 5})
    assert rates(tmp_path / "stages", None, train__stages=stages) == expected


def test_a_run_made_longer_before_its_decay_is_the_longer_run(tmp_path):
    common = {"optim__scheduler": {"name": "wsd", "decay": 4}}
    toy.train(tmp_path / "long", **common, train__iters=16)
    toy.train(tmp_path / "extended", **common, events={6: "SIGTERM"})
    toy.resume(tmp_path / "extended", **common, train__iters=16)
    files.assert_same_state(tmp_path / "extended", tmp_path / "long")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decay": 21}, "takes 21 iterations, and there are only 20"),
        ({"decay": 1}, "write 1.0"),
        ({"decay": 0}, "should be a share"),
        ({"decay": 2.5}, "should be a share"),
        ({"decay": "10%"}, "should be a share"),
        ({"shape": "sqrt"}, "1-sqrt"),
        ({"min_lr": "1e-5"}, "min_lr should be a number"),
    ],
)
def test_a_wsd_that_cannot_work_is_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        rates(tmp_path, {"name": "wsd", **options})
