"""Which runs `samerun runs --group` takes for seeds of one method, from their folders."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.stored_runs import CONFIG, store
from tests.support.tracked import samerun

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODELS = "import torch\n\ndef net():\n    return 1\n"


def counts(capsys, *arguments):
    rows = json.loads(samerun(capsys, "runs", *arguments, "--group", "--json"))
    return {row["name"]: row["count"] for row in rows}


@pytest.mark.parametrize(
    ("name", "config", "models", "expected"),
    [
        ("net", f"# a comment\n{CONFIG}", MODELS, {"net": 2}),
        ("net", f'"""A docstring."""\n{CONFIG}'.replace("'seed': 0", '"seed": 1'), MODELS, {"net": 2}),
        ("net", CONFIG, f"import math\n{MODELS}\ndef unused():\n    return 2\n", {"net": 2}),
        ("copy", CONFIG, MODELS, {"copy, net": 2}),
        ("wide", CONFIG.replace("(1, 1)", "(1, 9)"), MODELS, {"net": 1, "wide": 1}),
        ("net", CONFIG.replace("(1, 1)", "(1, 9)"), MODELS, {"code=version 1": 1, "code=version 2": 1}),
        ("net", CONFIG, MODELS.replace("1", "2"), {"code=version 1": 1, "code=version 2": 1}),
        ("net", CONFIG, f"{MODELS}torch.set_default_dtype(torch.half)\n", {"code=version 1": 1, "code=version 2": 1}),
    ],
)
def test_only_an_edit_that_can_matter_makes_another_method(tmp_path, capsys, name, config, models, expected):
    store(tmp_path / "a", 0.5, sources={"config": CONFIG, "models.py": MODELS})
    store(tmp_path / "b", 0.6, name, seed=1, sources={"config": config, "models.py": models})
    assert counts(capsys, tmp_path) == expected
    assert list(counts(capsys, tmp_path, "--pool=code").values()) == [2]


def test_the_edited_file_is_named(tmp_path, capsys):
    for seed in range(2):
        store(tmp_path / str(seed), 0.5, seed=seed, sources={"models.py": MODELS.replace("1", str(seed))})
    assert "other code in models.py" in samerun(capsys, "runs", tmp_path, "--group")


def test_two_scripts_are_two_methods_and_a_further_import_is_none(tmp_path, capsys):
    store(tmp_path / "a", 0.5, sources={"one.py": MODELS})
    store(tmp_path / "b", 0.5, seed=1, sources={"one.py": MODELS, "plots.py": CONFIG})
    assert list(counts(capsys, tmp_path).values()) == [2]
    store(tmp_path / "c", 0.5, seed=2, sources={"other.py": MODELS.replace("1", "2")})
    assert list(counts(capsys, tmp_path).values()) == [2, 1]


def test_without_a_record_of_the_code_the_configs_name_decides(tmp_path, capsys):
    for seed, name in enumerate(["old", "old", "ours"]):
        store(tmp_path / str(seed), 0.5, name, seed)
        shutil.rmtree(tmp_path / f"{seed}/code")
    assert counts(capsys, tmp_path) == {"old": 2, "ours": 1}


@pytest.mark.parametrize("fixture", ["format_1", "format_2"])
def test_seeds_of_an_earlier_release(tmp_path, capsys, fixture):
    for seed in range(2):
        folder = shutil.copytree(FIXTURES / fixture / "stopped", tmp_path / str(seed))
        for name, old, new in [
            ("summary.json", "stopped", "finished"),
            ("config_train.yaml", "seed: 3", f"seed: {seed}"),
        ]:
            (folder / name).write_text((folder / name).read_text().replace(old, new))
    assert list(counts(capsys, tmp_path).values()) == [2]


@pytest.mark.parametrize("key", ["root", "path"])
def test_built_in_data_is_known_by_its_content(tmp_path, capsys, key):
    for seed, (place, digest) in enumerate([("/a", "same"), ("/copy", "same"), ("/b", "other"), ("/b", None)]):
        data = {"root": place} if key == "root" else {"train": {"path": place}}
        summary = {"data_digests": {"train": digest}} if digest else {}
        store(tmp_path / str(seed), 0.5, seed=seed, data=data, summary=summary)
    name = {"root": "data.root", "path": "data.train.path"}[key]
    assert counts(capsys, tmp_path) == {f"{name}=/a": 2, f"{name}=/b": 2}


def test_data_that_has_changed_in_place(tmp_path, capsys):
    for seed in range(2):
        store(tmp_path / str(seed), 0.5, seed=seed, summary={"data_digests": {"train": str(seed)}})
    assert counts(capsys, tmp_path) == {"data=version 1": 1, "data=version 2": 1}


def test_other_data_is_known_by_the_files_under_its_root_while_they_are_as_then(tmp_path, capsys):
    for seed, (root, labels) in enumerate({"clean": "0101", "copy": "0101", "flipped": "0111"}.items()):
        (tmp_path / root).mkdir()
        (tmp_path / root / "labels.txt").write_text(labels)
        store(tmp_path / f"runs/{seed}", 0.5, seed=seed, data={"root": str(tmp_path / root)})
    assert list(counts(capsys, tmp_path).values()) == [2, 1]
    (tmp_path / "flipped/labels.txt").write_text("0101")
    os.utime(tmp_path / "flipped/labels.txt", (2**32, 2**32))
    assert list(counts(capsys, tmp_path).values()) == [2, 1]
    shutil.rmtree(tmp_path / "copy")
    assert list(counts(capsys, tmp_path).values()) == [1, 1, 1]
    assert list(counts(capsys, tmp_path, "--pool=data.root").values()) == [3]


def test_group_by_pools_no_other_key_unasked(tmp_path, capsys):
    for seed, (width, lr) in enumerate([(1, 0.1), (1, 0.10001), (2, 0.1)]):
        store(tmp_path / str(seed), 0.5, seed=seed, model={"width": width}, optim={"lr": lr})
    error = samerun(capsys, "runs", tmp_path, "--group-by=model.width", status=2)
    assert "'model.width=1' would mix runs that differ in optim.lr," in error and "Add --group-by optim.lr" in error
    assert "model.width=1, optim.lr=0.10001" in counts(
        capsys, tmp_path, "--group-by=model.width", "--group-by=optim.lr"
    )
    assert counts(capsys, tmp_path, "--group-by=model.width", "--pool=optim") == {
        "model.width=1": 2,
        "model.width=2": 1,
    }


def test_group_by_pools_no_other_code(tmp_path, capsys):
    for seed in range(2):
        store(tmp_path / str(seed), 0.5, seed=seed, sources={"models.py": MODELS.replace("1", str(seed))})
    assert "differ in their code," in samerun(capsys, "runs", tmp_path, "--group-by=config", status=2)


def test_a_users_own_keys_keep_their_names(tmp_path, capsys):
    for number in range(2):
        store(tmp_path / str(number), 0.5, at=number, baseline=number)
    rows = json.loads(samerun(capsys, "runs", tmp_path, "--filter=at=1", "--group-by=baseline", "--json"))
    assert [(row["at"], row["config.baseline"]) for row in rows] == [("best", 1)]
