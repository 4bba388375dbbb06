"""`samerun verify --against`, where the config has changed in a way that the compared steps do not show."""

import pytest

from tests.support.against import RENAMES, train, verify, write
from tests.support.project import Project, sets

pytestmark = pytest.mark.slow

IN_STEPS = '{"name": "MultiStepLR", "milestones": [3, 6]}'
LAST_STAGE = f'{{"iters": 12, "optim": {{"name": "SGD", "lr": 0.1, "scheduler": {IN_STEPS}}}}}'
IN_STAGES = {
    '"iters": 60': f'"stages": [{{"iters": 30}}, {{"epochs": 2, "optim": {{"freeze": "body"}}}}, {LAST_STAGE}]',
    "def build_optimizer": "def unused",
    "[Sharpening]": '[Sharpening, "skip_spikes"]',
    '{"error": 1': '{"loss": y * 1.0, "error": 1',
}


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """Of only two steps, which hardly any setting shows in."""
    with Project(tmp_path_factory.mktemp("run")) as project:
        write(project, IN_STAGES)
        verify(project, train(project, "--pause_at=2"), "--save=record.json")
    return project.root / "record.json"


@pytest.mark.parametrize(
    ("edits", "findings"),
    [
        (
            {'"ema": {}': '"ema": {"warmup": False}', '"cosine"}': '"cosine", "min_lr": 0.001}', "[3, 6]": "[3, 6, 9]"},
            ["ema.warmup: True -> False", "min_lr: 0.0 -> 0.001", "milestones: [3, 6] -> [3, 6, 9] in stage 2"],
        ),
        (
            {'{"name": "cosine"}': '"linear"', '"SGD"': '"RMSprop"', '"body"': '"head"', '"epochs": 2': '"iters": 13'},
            ["'cosine' -> 'linear'", "'SGD' -> 'RMSprop' in stage 2", "['body'] -> ['head']", "12 -> 13 in stage 1"],
        ),
        (
            {f", {LAST_STAGE}": "", '"ema": {},': "", ', "skip_spikes"': "", ', "scheduler": {"name": "cosine"}': ""},
            ["the number of stages: 3 -> 2", "True} -> None", "train.callbacks: ", "scheduler: 'cosine' -> None"],
        ),
        (
            {'"skip_spikes"': '{"name": "skip_spikes", "sigmas": 3}', '"eval": {': '"eval": {"monitor": "val/error", '},
            ["callbacks.1.sigmas: 10.0 -> 3", "eval.monitor: 'val/loss' -> 'val/error'"],
        ),
    ],
    ids=["added", "replaced", "gone", "callback and monitor"],
)
def test_any_change_to_a_setting_that_decides_the_run_is_a_difference(project, record, edits, findings):
    write(project, IN_STAGES, edits)
    out = verify(project, record, status=1).partition("differs  The config")[2]
    assert [finding for finding in findings if finding not in out] == []


def test_other_spellings_and_new_names_are_no_difference(project, record):
    spellings = {
        '"ema": {}': '"ema": {"decay": 0.999}',
        '{"name": "cosine"}': '"cosine", "name": "AdamW", "betas": (0.9, 0.999)',
        '"warmup": 5': '"warmup": "80sap"',
        '{"iters": 30}': '{"epochs": 5}',
        '"epochs": 2': '"iters": 12',
        "[3, 6]": '[3, "1ep"], "gamma": 0.1',
        '"skip_spikes"': '{"name": "skip_spikes", "window": 128}, "gradient_norms"',
        '"eval": {': '"eval": {"monitor": "val/loss", "mode": "min", ',
    }
    write(project, IN_STAGES, spellings, {'"body"': '["body.*"]'})
    assert "same     The config" in verify(project, record)
    write(project, IN_STAGES, RENAMES)
    assert "same     The config" in verify(project, record)


def test_a_record_holds_todays_file_against_the_edit_that_the_run_went_on_with(project):
    edit = {'"smoothing": 0.1': '"smoothing": 0.2', '"iters": 60': '"iters": 9'}
    write(project, {'"iters": 60': '"iters": 6'})
    train(project)
    write(project, edit)
    verify(project, train(project, "--trainer_mode=train_resume"), "--save=record.json")
    write(project, edit, {'"smoothing": 0.2': '"smoothing": 0.1', '"iters": 9': '"iters": 90'})
    out = verify(project, "record.json", status=1)
    assert "First difference: the length in iterations: 9 -> 90, smoothing: 0.2 -> 0.1." in out


def test_a_record_knows_the_set_values_of_launches_that_it_has_no_steps_of(project):
    write(project, {'"iters": 60': '"iters": 6'})
    train(project)
    stored = train(project, "--trainer_mode=train_resume", *sets(train__iters=9, optim__lr=0.003))
    assert "The config" not in verify(project, stored, "--save=record.json")


def test_a_slightly_other_rate_is_not_blamed_on_rounding(project):
    write(project, {'"iters": 60': '"iters": 600'})
    stored = train(project, "--pause_at=8")
    write(project, {'"iters": 60': '"iters": 6000'})
    out = verify(project, stored, status=1)
    assert "the learning rate is" in out and "--up_to_rounding" not in out
