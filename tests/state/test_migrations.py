"""Every stored format is brought up to today's, so that no other code has to know it."""

import pytest
import torch

from framework.state.migrations import migrate
from tests.support import files, toy

STORED = sorted(files.FIXTURES.glob("format_*/*/epc*/ckpt.pth.tar"))
OPTIONAL = {"ema", "ema_state", "arithmetic", "evaluation_weights"}


@pytest.fixture(scope="module")
def todays(tmp_path_factory):
    toy.train(folder := tmp_path_factory.mktemp("run"), train__iters=1)
    return files.load(folder)


@pytest.mark.parametrize("file", STORED, ids=lambda file: "/".join(file.parts[-4:-2]))
def test_a_stored_checkpoint_gets_every_key_of_a_new_one(file, todays):
    migrated = migrate(torch.load(file, weights_only=True))
    assert todays.keys() - migrated.keys() <= OPTIONAL
    for key in ("books", "selection", "flags", "attributes"):
        assert migrated[key].keys() == todays[key].keys()


def test_a_new_one_stays_as_it_is(todays):
    migrated = migrate(todays)
    assert migrated.pop("changes") == [] and migrated.keys() == todays.keys()
    assert all(migrated[key] is value or migrated[key] == value for key, value in todays.items())


def test_a_hand_written_launchers_own_keys_are_not_taken_for_ours():
    migrated = migrate({"model": {}, "num_iterations": 3, "config": "theirs", "data": 1, "extra": 2, "frozen": True})
    assert (migrated["config"], migrated["data"], migrated["extra"], migrated.get("frozen")) == (None, None, [], None)


def test_a_remembered_setting_that_is_gone_is_forgotten(todays):
    config = todays["config"] | {"train": {"bitwise": True, "bitwise_arithmetic": 2}}
    migrated = migrate(todays | {"config": config, "overrides": ["train.bitwise_arithmetic=2", "optim.lr=1"]})
    assert (migrated["config"]["train"], migrated["overrides"]) == ({"bitwise": True}, ["optim.lr=1"])
