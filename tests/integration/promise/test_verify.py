import sys

import pytest

from tests.support import files
from tests.support.project import TOY

VERIFY = [sys.executable, "-m", "samerun", "verify", "--steps", 4]

COUNTS_ITS_READS = """
from tests.support.toy import Points
class Drifting(Points):
    count = 0
    def __getitem__(self, index):
        sample, self.count = super().__getitem__(index), self.count + 1
        return sample | {"x": sample["x"] + self.count / 1000}
trainer_configs["data"]["train"]["name"] = Drifting
"""
RANK_DEPENDENT = """
loss = Toy.compute_loss
Toy.compute_loss = lambda self, batch: loss(self, batch)["fit"] * (1 + self.rank)
"""
FLAW_IN_LAST_STAGE = """
del trainer_configs["train"]["iters"]
trainer_configs["train"]["stages"] = [
    {"iters": 1000},
    {"epochs": 50, "optim": {"name": "SGD"}, "train": {"batch_size": 12, "callbacks": []}, "eval": {"every": 100}},
    {"iters": 1000, "checkpoint": False, "eval": True},
]
loss = Toy.compute_loss
Toy.compute_loss = lambda self, batch: loss(self, batch)["fit"] * (1 + self.rank * (self.stage == 2))
"""
# Truncated backpropagation through time: each row of the batch carries its state on, in the rank that has the row.
HIDDEN_STATE = """
import torch
@register_task("toy")
class Recurrent(Toy):
    def __init__(self, configs):
        super().__init__(configs)
        self.hidden = {}
    def compute_loss(self, batch):
        row = self._run.state.current.batch.number
        self.hidden[row] = 0.5 * self.hidden.get(row, 0) + batch["x"]
        return super().compute_loss(batch | {"x": self.hidden[row]})
    def state_dict(self):
        return super().state_dict() | {"hidden": self.hidden}
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.hidden = state["hidden"]
"""


@pytest.mark.slow
def test_sound_code_passes_and_its_folder_is_not_touched(project):
    job = project.run(before=VERIFY)
    assert [line.split()[0] for line in job.out.splitlines()] == ["same"] * 5
    assert list(files.contents(project.folder)) == ["run.py"]


@pytest.mark.parametrize(
    ("flaw", "findings"),
    [
        (
            COUNTS_ITS_READS,
            ["differs  Stopped", "the sample at dataset index", "iteration 2", "changes as it is read"],
        ),
        (
            "Toy.state_dict = lambda self: {}",
            ["differs  Stopped", "loss of micro-batch 0 size", "isn't checkpointed", "self.heat"],
        ),
        (RANK_DEPENDENT, ["differs  On 1 and 2 processes", "loss of micro-batch 1", "depends on the rank"]),
        (HIDDEN_STATE, ["same     On 1 and 2", "differs  Stopped on 2 processes and resumed on 1", "hidden state"]),
    ],
    ids=["counts its reads", "unsaved state", "rank", "hidden state"],
)
@pytest.mark.slow
def test_a_flaw_is_found_with_its_likely_cause(project, flaw, findings):
    project.write_config(TOY + flaw)
    job = project.fork("verify", "--steps=4", "--config_file", project.config, fork_ranks=True).ends_with(1)
    assert [finding for finding in findings if finding not in job.out] == [], job.out


@pytest.mark.slow
def test_the_short_runs_pass_through_every_stage(project):
    project.write_config(TOY + FLAW_IN_LAST_STAGE)
    job = project.fork("verify", "--steps=4", "--config_file", project.config, fork_ranks=True).ends_with(1)
    assert [line.split()[0] for line in job.out.splitlines()][:4] == ["same"] * 3 + ["differs"]
    assert "loss of micro-batch 1, in iteration 5" in job.out
