"""Runs that were paused after step 6 of 10. The fixtures are never to be rewritten."""

import shutil

import pytest

from samerun import UsageError
from tests.support import files, natural, stored


def test_attributes_of_format_4_come_back(tmp_path):
    fixture = files.FIXTURES / "format_4"
    shutil.copytree(fixture / "stopped", tmp_path, dirs_exist_ok=True)
    assert files.load(tmp_path)["format"] == 4
    natural.train(tmp_path, stored.Keeper, **stored.KEEPER)
    assert "Resume check passed" in files.log(tmp_path) and "Data check passed" in files.log(tmp_path)
    assert files.deviations(tmp_path) == []
    for row, expected in zip(files.rows(tmp_path), files.rows(fixture, "unbroken.jsonl"), strict=True):
        assert row == pytest.approx(expected, rel=1e-3)


def test_a_run_in_its_second_stage_goes_on_into_the_third(tmp_path):
    fixture = files.FIXTURES / "format_4_stages"
    shutil.copytree(fixture / "stopped", tmp_path, dirs_exist_ok=True)
    natural.train(tmp_path, stored.Staged, **stored.STAGED)
    assert "Resume check passed" in files.log(tmp_path) and files.deviations(tmp_path) == []
    for row, expected in zip(files.rows(tmp_path), files.rows(fixture, "unbroken.jsonl"), strict=True):
        assert row == pytest.approx(expected, rel=1e-3)


def test_an_upgrade_stops_no_run_that_the_last_release_let_pass(tmp_path):
    with pytest.raises(UsageError):
        natural.train(tmp_path / "new", stored.Careless, **stored.CARELESS)

    fixture, folder = files.FIXTURES / "format_2_careless", tmp_path / "old"
    shutil.copytree(fixture / "stopped", folder)
    natural.train(folder, stored.Careless, pause_at=8, **stored.CARELESS)
    natural.train(folder, stored.Careless, **stored.CARELESS)
    assert files.deviations(folder) == [(6, "code"), (6, "code"), (7, "samples")]
    rates = [(row["iter"], row["train/lr"]) for row in files.rows(fixture, "unbroken.jsonl")]
    assert [(row["iter"], row["train/lr"]) for row in files.rows(folder)] == rates
