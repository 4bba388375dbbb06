"""`samerun` and `framework` give the same objects, and every import that a release has shown still works."""

import importlib.util
import pkgutil
import subprocess
import sys

import pytest

import framework
import samerun
from tests.support.project import ROOT

RELEASED = [
    *("Study", "Tracker", "Trainer", "UsageError", "build", "read_curves", "read_runs"),
    *("register", "register_task", "task_to_trainer"),
    "cli.main.main",
    "data.datasets.TokenWindows",
    "data.datasets.idx.idx_dataset",
    "tasks.classification.ClassificationTrainer",
    "tasks.gan.GANTrainer",
    "tasks.language_model.LanguageModelTrainer",
    "tasks.language_model.load_tokenizer",
    "tasks.segmentation.SegmentationTrainer",
]


def resolve(package, path):
    module, _, name = f"{package}.{path}".rpartition(".")
    return pkgutil.resolve_name(f"{module}:{name}")


@pytest.mark.parametrize("path", sorted({*RELEASED, *framework.__all__}))
def test_both_packages_give_one_object(path):
    assert resolve("samerun", path) is resolve("framework", path)


@pytest.mark.oldest  # which has detectron2
@pytest.mark.parametrize(
    ("path", "library"),
    [
        ("tasks.node_classification.NodeClassificationTrainer", "dgl"),
        ("tasks.detection.DetectionTrainer", "detectron2"),
    ],
)
def test_the_tasks_that_need_a_library(path, library):
    if importlib.util.find_spec(library):
        assert resolve("samerun", path) is resolve("framework", path)
    else:
        with pytest.raises(samerun.UsageError, match=f"(?i){library}"):
            resolve("samerun", path)


def test_importing_it_costs_no_torch():
    code = "import sys, samerun; samerun.register_task; print(samerun.__version__, 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed.split() == [framework.__version__, "False"]


def test_the_inside_is_not_public():
    with pytest.raises(ImportError):
        from samerun import engine  # noqa: F401
