"""Any optimizer goes through a change of stage that changes nothing as if there were none."""

import pytest
import torch

from tests.optim.test_every_optimizer import NAMES, SAMPLES, STEPS, Fit
from tests.support import files

OTHERS = ["Prodigy", "DAdaptAdam", "ScheduleFreeAdamW", "SOAP", "Lion", "Shampoo", "Ranger"]


class Wrapping(Fit):
    def build_optimizer(self):
        return pytest.importorskip("pytorch_optimizer").Lookahead(torch.optim.Adam(self.model.parameters()), k=2)


def train(folder, optim, length, trainer=Fit):
    kind = {"Muon": "matrices", "SparseAdam": "sparse"}.get(optim["name"], "ordinary")
    made = trainer({"network": kind, "optim": optim, "train": {"batch_size": SAMPLES, **length}, "out_dir": folder})
    made.train()
    return files.load(folder)["model"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, *(f"pytorch_optimizer.{name}" for name in OTHERS), "wrapped"])
def test_its_state_is_carried_whole(tmp_path, name):
    if name not in NAMES:
        pytest.importorskip("pytorch_optimizer")
    optim, trainer = ({"name": "Adam"}, Wrapping) if name == "wrapped" else ({"name": name}, Fit)
    in_stages = train(tmp_path / "stages", optim, {"stages": [{"iters": 3}, {"iters": STEPS - 3}]}, trainer)
    files.assert_same_bits(in_stages, train(tmp_path / "plain", optim, {"iters": STEPS}, trainer))


def test_after_a_schedule_free_optimizer_another_goes_on_from_the_weights_that_it_evaluates(tmp_path):
    pytest.importorskip("pytorch_optimizer")
    stages = [{"iters": 3}, {"iters": 1, "optim": {"name": "SGD", "lr": 0}}]
    last = train(tmp_path, {"name": "pytorch_optimizer.ScheduleFreeAdamW", "lr": 0.1}, {"stages": stages})
    files.assert_same_bits(last, files.load(tmp_path, 3)["model"])


def test_one_optimizer_becomes_several(tmp_path):
    parts = {"0": {}, "1": {}, "3": {"name": "SGD", "lr": 0.1}}
    train(tmp_path, {"name": "Adam"}, {"stages": [{"iters": 3}, {"iters": 2, "optim": {"parts": parts}}]})
    saved = files.load(tmp_path)["optimizer"]
    assert [int(state["step"]) for name in "01" for state in saved[name]["state"].values()] == [5, 5, 5]
    assert not saved["3"]["state"]
