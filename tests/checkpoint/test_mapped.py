"""Reading the weights alone."""

import zipfile
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

from framework.checkpoint.mapped import release
from framework.checkpoint.pretrained import load_pretrained
from framework.checkpoint.reading import load_weights, read_checkpoint
from framework.config.settings import PretrainedSettings
from tests.support import files

pytestmark = pytest.mark.oldest


def layers():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    model[7].weight = model[0].weight
    return model


@pytest.fixture
def saved(tmp_path):
    model = layers()
    content = {"model": model.state_dict(), "optimizer": [torch.ones(2**21)], "extra": [{"seen": torch.ones(2**16)}]}
    torch.save(content, file := tmp_path / "ckpt.pt")
    return model, file


def resident(file):
    return sum(mapping.rss for mapping in psutil.Process().memory_maps() if Path(mapping.path) == file)


def test_loaded_weights_leave_little_of_the_file_in_memory_and_can_be_read_again(saved):
    model, file = saved
    weights, other = read_checkpoint(file, with_optimizer=False)["model"], layers()
    load_weights(other, weights, file)
    after_loading = resident(file)
    files.assert_same_bits([other.state_dict(), weights], [model.state_dict()] * 2)
    assert resident(file) >= 7 * 2**20 > 2 * after_loading


def test_what_is_not_from_a_file_is_never_released():
    release(own := torch.ones(2**20))
    assert own.min() == 1


def test_a_hook_may_write_to_a_tied_weight(saved):
    model, file = saved
    other = layers()
    other[7]._register_load_state_dict_pre_hook(lambda state, *_: state["7.weight"].data.mul_(2))
    load_weights(other, read_checkpoint(file, with_optimizer=False)["model"], file)
    assert torch.equal(other[0].weight, 2 * model[0].weight)


def test_extra_state_that_a_model_keeps_outlives_the_pretrained_file(tmp_path):
    class Keeping(nn.Linear):
        kept = torch.ones(3)

        def get_extra_state(self):
            return self.kept

        def set_extra_state(self, state):
            self.kept = state

    torch.save(Keeping(2, 2).state_dict(), file := tmp_path / "weights.pt")
    load_pretrained(model := Keeping(2, 2), PretrainedSettings(path=file))
    file.write_bytes(bytes(file.stat().st_size))
    assert model.kept.tolist() == [1, 1, 1]


def test_a_trainers_own_state_outlives_the_file(saved):
    _, file = saved
    extra = read_checkpoint(file, with_optimizer=False)["extra"]
    file.write_bytes(bytes(file.stat().st_size))
    assert extra[0]["seen"].min() == 1


def test_an_archive_that_was_packed_again_with_compression(saved):
    model, file = saved
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(file.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            if not name.endswith(".format_version"):  # with which torch works out the places for itself
                new.writestr(name, old.read(name))
    weights = read_checkpoint(file.with_suffix(".zip"), with_optimizer=False)["model"]
    files.assert_same_bits(weights, model.state_dict())
