import sys

import pytest

from tests.support import files
from tests.support.project import TOY

VERIFY = [sys.executable, "-m", "framework", "verify", "--steps", 4]

PRIVATE_GENERATOR = """
import numpy as np
from tests.support.toy import Points
class Noisy(Points):
    def __init__(self, size):
        super().__init__(size)
        self.rng = np.random.default_rng(0)
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] + self.rng.random()}
trainer_configs["data"]["train"]["name"] = Noisy
"""
RANK_DEPENDENT = """
loss = Toy.compute_loss
Toy.compute_loss = lambda self, batch: loss(self, batch)["fit"] * (1 + self.rank)
"""


def test_sound_code_passes_and_its_folder_is_not_touched(project):
    job = project.run(before=VERIFY)
    assert [line.split()[0] for line in job.out.splitlines()] == ["same"] * 4
    assert list(files.contents(project.folder)) == ["run.py"]


@pytest.mark.parametrize(
    ("flaw", "findings"),
    [
        (
            PRIVATE_GENERATOR,
            ["differs  Stopped", "the sample at dataset index", "iteration 2", "private generator", "dataset.rng"],
        ),
        (
            "Toy.state_dict = lambda self: {}",
            ["differs  Stopped", "loss of micro-batch 0 size", "isn't checkpointed", "self.heat"],
        ),
        (RANK_DEPENDENT, ["differs  On 1 and 2 processes", "loss of micro-batch 1", "depends on the rank"]),
    ],
    ids=["private generator", "unsaved state", "rank"],
)
@pytest.mark.slow
def test_a_flaw_is_found_with_its_likely_cause(project, flaw, findings):
    project.write_config(TOY + flaw)
    job = project.run(before=VERIFY, status=1)
    assert [finding for finding in findings if finding not in job.out] == [], job.out
