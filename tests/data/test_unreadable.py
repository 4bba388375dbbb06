"""Samples that cannot be read: finding them before a run, and replacing them in one."""

import pytest
import torch

from framework import UsageError
from framework.errors import RunFailure
from tests.data import test_token_budgets as budgets
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.project import MAIN, TOY
from tests.support.scenarios import samples_by_step


class Rotten(toy.Points):
    def __getitem__(self, index):
        if index in (5, 17, 40):
            raise OSError("bad sector")
        return super().__getitem__(index)


ROTTEN = {"data__train": {"name": Rotten, "size": 60}, "train__bitwise": True, "train__micro_batch_size": 6}


def test_each_is_replaced_the_same_way_after_any_stop_and_named_once(tmp_path):
    changes = ROTTEN | {"train__max_unreadable": 3}
    toy.train(tmp_path / "unbroken", seen=str(tmp_path / "seen"), **changes)
    toy.train(tmp_path / "moved", events={6: "crash"}, **changes)
    in_group(2, toy.resume, tmp_path / "moved", data__num_workers=1, **changes)
    files.assert_same_run(tmp_path / "moved", tmp_path / "unbroken")
    assert {len(step) for step in samples_by_step(tmp_path / "seen").values()} == {24}
    assert files.load(tmp_path / "moved")["data"]["unreadable"] == [5, 17, 40]
    assert files.log(tmp_path / "unbroken").count("Sample 17 of Rotten failed to load: OSError('bad sector')") == 1


def test_past_the_limit_the_run_ends_and_an_evaluation_replaces_none(tmp_path):
    with pytest.raises(
        RunFailure, match=r"3 training samples cannot be read, and train.max_unreadable is 2: 5, 17, 40"
    ):
        toy.train(tmp_path, train__max_unreadable=2, **ROTTEN)
    with pytest.raises(RuntimeError, match="Sample 5 of Rotten"):
        toy.train(tmp_path, train__max_unreadable=9, data__evaluate__val__name=Rotten)


class RottenTexts(budgets.Texts):
    def __getitem__(self, index):
        if index % 6 == 0:
            raise UsageError("Torn.")
        return super().__getitem__(index)


def test_under_a_budget_the_stand_in_fits_into_the_step(tmp_path):
    budgets.train(tmp_path, data__train=RottenTexts(budgets.LENGTHS), train__max_unreadable=9)  # which asserts that
    assert torch.load(files.checkpoints(tmp_path).popitem()[1])["data"]["unreadable"] == list(range(0, 50, 6))


@pytest.mark.slow
def test_the_command_lists_them_all(project):
    project.write_config(TOY + f"from {__name__} import Rotten\ntrainer_configs['data']['train']['name'] = Rotten")
    command = [MAIN[0], "-m", "samerun", "check", "--config_file", project.config]
    lines = project.spawn([*command, "--set=data.evaluate.val.poison=3"]).ends_with(1).out.splitlines()
    assert [line.split()[2] for line in lines] == ["5", "17", "40", "60", "3", "25"]
    assert lines[4:] == [
        "val: Sample 3 has a value that is not finite.",
        "val: read 25 samples, of which 1 have a fault.",
    ]
    assert [path.name for path in project.folder.iterdir()] == ["run.py"]
