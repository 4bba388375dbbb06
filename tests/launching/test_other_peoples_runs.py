"""Opening a run never runs code that it names. The "code" here only makes an empty folder."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from framework.launching.trust import check_stored_overrides, note_given_overrides
from framework.seeding import OwnGenerators
from framework.state.objects.decoding import Decoder, NotThere
from samerun import UsageError
from tests.support.project import TOY, Project

MARKS = "import os\nos.makedirs('MARK', exist_ok=True)\n"
CONFIG = {"model": {"name": "huggingface", "model": "org/base"}, "criterion": "their_run.code.loss"}

HARMLESS = [
    "optim.lr=0.1",
    "optim.name=SGD",
    "optim.name=torch.optim.SGD",
    "optim.scheduler={'name': 'torch.optim.lr_scheduler.StepLR', 'step_size': 3}",
    "optim.freeze=['train.layers', 'encoder.*']",
    "optim.groups=[{'match': 'train.bias', 'weight_decay': 0}]",
    "criterion=torch.nn.functional.mse_loss",
    "criterion=their_run.code.loss",  # as the config has it
    "model.name=tests.support.toy.Net",
    "model.model=meta-llama/Llama-3.1-8B",
    "model.dtype=torch.bfloat16",
    "model.attn_implementation=sdpa",
    "model.trust_remote_code=false",
    "data.root=/datasets",
    "data.train={'name': 'table', 'path': 'train.csv', 'split': 'train.clean.100'}",
    "data.evaluate.test.path=test.csv",
    "source=test.other",
    "source=their_run.csv",
    "source=json.lines",
    "eval.monitor=val/accuracy",
    "checkpoint={'keep': 2, 'every': '0.5ep', 'mirror': None}",
    "track=['tensorboard', {'name': 'wandb', 'project': 'toy'}]",
    "pretrained=weights.pt",
    "note=Second try. Lower rate.",
    "version=1.2.3",
]
RISKY = [
    "data.evaluate.val={'name': 'os.mkdir', 'path': 'MARK'}",
    "data.evaluate.val=their_run.code.anything",
    "data.evaluate.path=their_run.code.anything",
    "data.evaluate={'a.path': 'their_run.code.anything'}",
    "data.train.name=train.csv",
    "data.train.transform=[{'name': 'builtins.exec'}]",
    "train.callbacks=('pathlib.Path.home',)",
    "optim.name=torch.load",
    "optim.name=torch.optim.optimizer.torch.load",
    "model=tests.support.project.wait_for",
    "anything=antigravity.fly",
    "anything=test.support.os_helper.rmtree",
    "model.trust_remote_code=True",
    "model={'name': 'huggingface', 'model': 'their/model', 'trust_remote_code': 1}",
    "model.attn_implementation=their/kernel",
    "model.weights_only=False",
    "model={'MODEL.WEIGHTS': 'their_run/weights.pkl'}",
    "eval.generate.custom_generate=their/repository",
    "checkpoint.mirror=file:///theirs",
    "checkpoint={'mirror': 'file:///theirs'}",
    "track=[{'name': 'tensorboard', 'log_dir': '/theirs'}]",
    "track.0.entity=them",
    "track=[{'name': 'mlflow', 'tracking_uri': 'file:///theirs'}]",
    "output_dir=/theirs",
    "train.stages.1.model.config_file=their_run/model.py",
    "train.stages=[{'iters': 1, 'model.trust_remote_code': True}]",
]


@pytest.fixture
def check(tmp_path, monkeypatch):
    """In a project with a script and somebody's folder, for a user who has never given any value."""
    import tests.support.toy  # noqa: F401

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "their_run").mkdir()
    for name in ("train.py", "their_run/code.py"):
        (tmp_path / name).write_text(MARKS)
    yield lambda text, *given, config=CONFIG: check_stored_overrides([text], given, "The run", tmp_path, config)
    assert not (tmp_path / "MARK").exists() and "antigravity" not in sys.modules


@pytest.mark.parametrize("text", HARMLESS)
def test_a_harmless_value_needs_no_trust(check, text):
    check(text)


@pytest.mark.parametrize("text", RISKY)
def test_a_risky_value_is_used_only_by_one_who_has_given_it(check, text):
    with pytest.raises(UsageError, match="add them to the command"):
        check(text)
    check(text, f"{text.partition('=')[0]}=None")
    note_given_overrides([text])
    check(text)


def test_a_config_that_trusts_one_models_code_does_not_trust_anothers(check):
    config = {"model": CONFIG["model"] | {"trust_remote_code": True}}
    check("model.model=org/base", config=config)
    with pytest.raises(UsageError, match="trust_remote_code"):
        check("model.model=their/model", config=config)


@pytest.mark.parametrize(
    "encoded",
    [
        {"kind": "dtype", "arguments": ["torch.load"]},
        {"kind": "method", "of": {"kind": "PurePath", "arguments": ["MARK"]}, "name": "mkdir"},
        {"kind": "method", "of": {"kind": "same", "as": "function"}, "name": "__globals__"},
        {"kind": "method", "of": {"kind": "same", "as": "encoder"}, "name": "__class__"},
        {
            "kind": "partial",
            "parts": {
                "kind": "list",
                "items": [
                    {"kind": "method", "of": {"kind": "same", "as": "encoder"}, "name": "encode"},
                    {"kind": "tuple", "items": ["chosen"]},
                    {"kind": "dict", "items": []},
                ],
            },
        },
    ],
)
def test_saved_attributes_cannot_reach_a_librarys_code(encoded):
    decoder = Decoder({"function": lambda: None, "encoder": json.JSONEncoder()}, torch.device("cpu"), OwnGenerators())
    with pytest.raises((NotThere, KeyError), match=r"torch\.load|a checkpoint may"):
        decoder.decode(encoded, "trainer.value")


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """A paused run and its mirror, from a user with another cache, whose --set value names their own code."""
    with Project(tmp_path_factory.mktemp("sender")) as project:
        project.write("their_code.py", MARKS + "from tests.support.toy import Points\n")
        flags = ["--set=data.train.name=their_code.Points", "--set=optim.lr=0.03", "--pause_at=3"]
        flags += [f"--set=checkpoint.mirror=file://{project.root}/mirror", "--out_dir=run"]
        status, _, errors = project.call(*flags, env={"XDG_CACHE_HOME": str(project.root / "cache")})
        assert (project.root / "MARK").exists(), (status, errors)
        yield project


@pytest.fixture
def received(project, sent):
    shutil.copytree(sent.root / "run", project.root / "theirs")
    shutil.copy(sent.root / "their_code.py", project.root)
    return project


@pytest.mark.parametrize(
    "flags",
    [
        ["--trainer_mode=eval", "--eval_path=theirs"],
        pytest.param(["--trainer_mode=predict", "--eval_path=theirs"], marks=pytest.mark.slow),
        pytest.param(["--resume_from=theirs"], marks=pytest.mark.slow),
        pytest.param(["--resume_from={mirror}"], marks=pytest.mark.slow),
        pytest.param(["--trainer_mode=train_resume", "--set=checkpoint.mirror={mirror}"], marks=pytest.mark.slow),
        ["--trainer_mode=train_resume", "--out_dir=theirs"],
    ],
)
def test_no_launch_runs_what_their_run_names(received, sent, flags):
    shutil.copytree(sent.root / "mirror", received.root / "mirror")
    status, _, errors = received.call(*(flag.format(mirror=f"file://{received.root}/mirror") for flag in flags))
    assert status == 2 and "--set data.train.name=their_code.Points" in errors and "optim.lr" not in errors
    assert not (received.root / "MARK").exists()


def test_export_and_replay_import_only_a_config_that_the_user_has_named(received):
    received.write("theirs/output/toy/g/n/n.py", MARKS + TOY)
    record = received.root / "theirs/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"config_file": "output/toy/g/n/n.py"}))
    for words in (["export", "theirs", "--output=out", "--format=huggingface"], ["replay", "theirs", "--iter=2"]):
        status, _, errors = received.command(*words)
        assert status == 2 and f"--config_file {Path('theirs/output/toy/g/n/n.py')}" in errors.replace(
            f"{received.root}/", ""
        )
        status, _, errors = received.command(*words, "--config_file", received.config)
        assert status == 2 and "--set data.train.name=their_code.Points" in errors
    assert not (received.root / "MARK").exists()


def test_ones_own_run_remembers_such_values(sent, tmp_path):
    """On the same machine with no --set, and on a fresh one with the same --set."""
    shutil.copytree(sent.root / "run", tmp_path / "run")
    for cache, flags in ((sent.root / "cache", []), (tmp_path / "cache", ["--set=data.train.name=their_code.Points"])):
        flags += ["--trainer_mode=eval", "--eval_path", tmp_path / "run", "--out_dir", tmp_path / "scores"]
        status, _, errors = sent.call(*flags, env={"XDG_CACHE_HOME": str(cache)})
        config = (tmp_path / "scores/config_eval.yaml").read_text()
        assert status == 0 and "their_code.Points" in config and "lr: 0.03" in config, errors
