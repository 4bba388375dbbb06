import functools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

from framework.config.files import ConfigFile
from framework.config.identity import params_hash
from framework.config.inheritance import extend
from framework.config.intervals import Interval
from framework.config.overrides import apply_overrides, parse_override
from framework.config.plain import for_the_record, to_plain, to_yaml
from framework.config.validation import parse_settings
from tests.support import files, toy
from tests.support.project import Project


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-4", 1e-4), ("12", 12), ("[1, 'a']", [1, "a"]), ("{'name': 'x'}", {"name": "x"}), ("'12'", "12")],
        *[("true", True), ("False", False), ("null", None), ("None", None)],
        *[("0.5ep", "0.5ep"), ("~/a b=c", "~/a b=c"), ("007", "007"), ("", ""), ("print(1)", "print(1)")],
    ],
)
def test_set_values(text, value):
    assert repr(parse_override(f"a.b={text}")) == repr(("a.b", value))


def test_setting_one_use_of_a_shared_dict_leaves_the_other():
    shared = {"size": 1, "steps": [{"p": 1}, {"p": 2}]}
    result = apply_overrides({"a": shared, "b": shared}, ["a.size=2", "a.steps.1.p=3", "c.d=4"])
    assert result == {"a": {"size": 2, "steps": [{"p": 1}, {"p": 3}]}, "b": shared, "c": {"d": 4}}
    assert shared == {"size": 1, "steps": [{"p": 1}, {"p": 2}]}


@pytest.mark.parametrize(
    ("every", "steps"),
    [
        (4, [4, 8]),
        (4.0, [4, 8]),
        ([2, 9], [2, 9]),
        ("1ep", [3, 5, 8, 10]),
        ("1.2 ep", [3, 6, 9]),
        ("45sap", [5, 9]),
        ("1h", []),
    ],
)
def test_intervals(every, steps):
    assert [n for n in range(1, 11) if Interval.parse(every).is_due(n, 10 * n, 10, epoch_length=25)] == steps


@pytest.mark.parametrize("every", [0, -1, 0.5, True, "0ep", "ep", "5", [0], ["1ep"], float("nan")])
def test_what_is_no_interval(every):
    with pytest.raises(ValueError, match="should be"):
        Interval.parse(every)


def test_a_timed_interval_comes_round(tmp_path):
    toy.train(tmp_path, nap=0.01, eval=False, checkpoint__every="0.001s", train__log_every="1h", train__iters=3)
    assert (list(files.checkpoints(tmp_path)), len(files.rows(tmp_path))) == ([1, 2, 3], 1)


def test_a_batch_size_and_a_length_are_enough():
    settings = parse_settings({"train": {"batch_size": np.int64(8), "iters": 1e5}})
    assert (settings.train.batch_size.sizes[0], settings.train.iters, settings.optim.name) == (8, 100_000, "AdamW")


def test_any_config_becomes_safe_yaml():
    config = {
        "a": (Path("x"), {3, 1}, np.float32(0.5), torch.ones(2)),
        5: [torch.nn.ReLU, object(), functools.partial(max, key=len)],
    }
    assert yaml.safe_load(to_yaml(to_plain(config))) == {
        "a": ["x", [1, 3], 0.5, [1.0, 1.0]],
        5: ["torch.nn.modules.activation.ReLU", "<object object>", {"name": "builtins.max", "key": "builtins.len"}],
    }


def test_the_hash_follows_what_changes_the_result():
    def digest(**changes):
        return params_hash(to_plain(toy.config(**changes)))

    assert digest() == digest(seed=9, out_dir="elsewhere", data__num_workers=4, train__log_every=7)
    assert digest() != digest(optim__lr=1)


@pytest.mark.parametrize("data", [b"\xef\xbb\xbf%b\r\n", b"# coding: utf-8\n%b"])
def test_a_config_saved_on_windows_loads(project, data):
    project.config.write_bytes(data % 'trainer_configs = {"name": "café"}'.encode())
    assert ConfigFile.find(project.config).load() == {"name": "café"}


def test_output_may_be_a_link_to_another_disk(project):
    (project.root / "output").rename(project.root / "scratch")
    (project.root / "output").symlink_to("scratch")
    assert ConfigFile.find(project.config).project == project.root


def test_a_config_extends_another(project):
    base = {
        "a": {"name": "x", "p": 1},
        "b": {"name": "x", "p": 1, "q": 2},
        "train": {"epochs": 1, "batch_size": {0: 1, 5: 2}},
    }
    project.write("output/toy/group/base.py", f"trainer_configs = {base}")
    project.write("output/toy/group/middle/middle.py", "trainer_configs = {'extends': '../base.py', 'b': {'p': 3}}")
    changes = {"extends": "../middle/middle.py", "a": {"name": "y"}, "train": {"iters": 4, "batch_size": {0: 8}}}
    project.write_config(f"trainer_configs = {changes}")
    expected = {"a": {"name": "y"}, "b": {"name": "x", "p": 3, "q": 2}, "train": {"iters": 4, "batch_size": {0: 8}}}
    assert ConfigFile.find(project.config).load() == expected


def test_extending_knows_the_defaults_and_the_shorthand():
    base = {"optim": {"betas": (0.5, 0.9)}, "pretrained": "a.pt"}
    changes = {"optim": {"name": "SGD"}, "pretrained": {"strict": False}}
    assert extend(base, changes) == {"optim": {"name": "SGD"}, "pretrained": {"path": "a.pt", "strict": False}}


def test_the_hash_can_be_told_what_to_count():
    def digest(**changes):
        return params_hash(to_plain(toy.config(**changes)))

    assert digest(mine=[{"a": 1, "b": 1e3}]) == digest(mine=[{"b": 1000, "a": 1}]) != digest()
    assert digest(mine={"a": 1}, params_hash={"ignore": "mine"}) == digest()
    assert digest(seed=1, params_hash={"include": "seed"}) != digest(seed=2, params_hash={"include": "seed"})
    only = {"params_hash": {"ignore": "*", "include": ["optim.lr"]}}
    assert digest(train__iters=1, **only) == digest(**only) != digest(optim__lr=1, **only)


def test_the_hash_tells_apart_an_empty_section_objects_and_closures():
    class Noise:
        def __init__(self, strength):
            self.strength = strength

    def times(factor):
        return lambda x: x * factor

    def digests():
        values = [None, {}, Noise(0.1), Noise(0.9), times(2), times(3)]
        return [params_hash(to_plain(config)) for config in ({}, *({"ema": value} for value in values))]

    assert digests() == digests() and len(set(digests())) == 7


@pytest.mark.parametrize(
    ("value", "recorded"),
    [
        (SimpleNamespace(api_key="a b", repo="x"), "namespace(api_key='***', repo='x')"),
        ("https://hub/x?token=a&page=2", "https://hub/x?token=***&page=2"),
        ("https://a@hub/x", "https://***@hub/x"),
        pytest.param("part=1/" * 99, "part=1/" * 99, id="a long path"),
        ("host=db password=a", "host=db password=***"),
        ("redis://me:a/b@c@db", "redis://me:***@db"),
        ("http://hub:80/model@main", "http://hub:80/model@main"),
        ("Options(token=None, new_token='<cat>')", "Options(token=None, new_token='<cat>')"),
    ],
)
def test_secrets_inside_a_text(value, recorded):
    assert for_the_record({"hub": value, "new_token": "[CAT]"}) == {"hub": recorded, "new_token": "[CAT]"}


def test_the_hash_is_the_same_wherever_the_project_lies(tmp_path):
    def digest(root):
        with Project(root) as project:
            project.write_config("trainer_configs = {'vocabulary': __file__ + '.txt'}")
            return params_hash(to_plain(ConfigFile.find(project.config).load()))

    assert digest(tmp_path / "here") == digest(tmp_path / "there")


def test_secrets_are_masked_and_their_lookalikes_are_not():
    secrets = {"HF_TOKEN": "a", "apiKey": "a", "db-password": 1234, "credentials": {"user": "a"}}
    others = {"max_tokens": 5, "tokenizer": "gpt2", "pad_token": "<pad>", "cls_token": True, "key": "model"}
    config = {"hub": [secrets | others], "url": "postgresql://me:a@db/runs"}
    assert for_the_record(config) == {
        "hub": [dict.fromkeys(secrets, "***") | others],
        "url": "postgresql://me:***@db/runs",
    }
