"""A project whose files the tests of `samerun verify --against` edit as a user would."""

import shutil

CODE = """
import torch
from torch import nn
from samerun import Callback, Trainer, register_task

class Blobs(torch.utils.data.Dataset):
    def __init__(self, size):
        self.points = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))
    def __len__(self):
        return len(self.points)
    def __getitem__(self, index):
        return self.points[index] + 0.1 * torch.randn(6), self.points[index, :3].argmax()

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2))
        self.head = nn.Linear(32, 3)
        self.sharpness = 1.0
    def forward(self, x):
        return self.head(self.body(x)) * self.sharpness

class Sharpening(Callback):
    calls = 0
    def after_step(self, trainer):
        self.calls += 1
        trainer.model.sharpness = 1 + self.calls / 100
    def state_dict(self):
        return {"calls": self.calls}
    def load_state_dict(self, state):
        self.calls = state["calls"]

@register_task("blobs")
class Sorter(Trainer):
    heat = 1.0
    def build_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), self.configs["optim"]["lr"], betas=(0.9, 0.999))
    def compute_loss(self, batch):
        x, y = batch
        loss = nn.functional.cross_entropy(self.model(x), y, label_smoothing=self.configs["smoothing"])
        return loss * (1 + self.heat)
    def before_update(self):
        nn.utils.clip_grad_value_(self.model.parameters(), 10.0)
    def after_step(self):
        self.heat *= 0.9
    def eval_step(self, batch):
        x, y = batch
        return {"error": 1 - self.model(x).softmax(1)[range(len(y)), y]}
"""
CONFIG = """
from trainers.sorting import Blobs, Network, Sharpening

trainer_configs = {
    "model": {"name": Network},
    "smoothing": 0.1,
    "notes": {"api_token": None},
    "data": {"train": {"name": Blobs, "size": 96}, "evaluate": {"val": {"name": Blobs, "size": 40}}},
    "optim": {"lr": 0.01, "warmup": 5, "scheduler": {"name": "cosine"}},
    "ema": {},
    "train": {"batch_size": 16, "iters": 60, "callbacks": [Sharpening]},
    "checkpoint": {"every": 25},
    "eval": {"every": 25},
}
"""
RENAMES = {
    **{"Blobs": "Clouds", "Network": "Perceptron", "Sorter": "Classifier", "Sharpening": "Annealing"},
    **{"body": "trunk", "head": "readout", "heat": "warmth", "sharpness": "gain", "calls": "count"},
    **{'"smoothing"': '"softness"', "sorting": "classifying"},
}
LATE_CHANGE = {"(1 + self.heat)": "(1 + self.heat + (self.num_iterations > 40))"}
STAGES = (
    '"stages": [{"iters": 25}, {"iters": 8, "smoothing": 0.0, "checkpoint": True}, {"iters": 30, "optim": {"lr": 0.1}}]'
)
# The kernels of a processor from 2008, which round otherwise.
OLD_PROCESSOR = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}


def write(project, *edits):
    """The project's files, with these replacements."""
    texts = {"trainers/__init__.py": "from . import sorting", "trainers/sorting.py": CODE, "config": CONFIG}
    for old, new in (pair for replacements in edits for pair in replacements.items()):
        assert any(old in text for text in texts.values()), old
        texts = {name.replace(old, new): text.replace(old, new) for name, text in texts.items()}
    shutil.rmtree(project.root / "trainers", ignore_errors=True)
    project.write_config(texts.pop("config"), task="blobs")
    for name, text in texts.items():
        project.write(name, text)


def train(project, *flags):
    status, _, err = project.call("--out_dir=stored", *flags, fork_ranks=True)
    assert status == 0, err
    return project.root / "stored"


def verify(project, against, *flags, status=0):
    job = project.fork("verify", "--config_file", project.config, "--against", against, *flags, fork_ranks=True)
    return job.ends_with(status).out + job.err


def verdicts(out):
    return [" ".join(line.split()).partition(", from epc")[0] for line in out.splitlines() if line[0] != " "]
