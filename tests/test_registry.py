"""A registered name beats a built-in one of its kind, and leaves those of other kinds alone. It has one meaning."""

import importlib
import sys

import numpy as np
import pytest
import torch
from torch import nn

from framework import UsageError, build, register, registry
from framework.config.files import ConfigFile
from framework.tasks.classification import ClassificationTrainer
from tests.support import files, toy


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_components", {})
    monkeypatch.setattr(registry, "_registrations", {})
    registry._say_built_in_is_used.cache_clear()


def cosine_loss(scores, targets):
    return 1 - torch.cosine_similarity(scores, nn.functional.one_hot(targets, 3).float()).mean()


class CosineLoss(nn.Module):
    def __init__(self, margin=0.0):
        super().__init__()

    def forward(self, scores, targets):
        return cosine_loss(scores, targets)


def classify(folder, criterion):
    configs = {
        "model": {"name": "Linear", "in_features": 2, "out_features": 3},
        "data": {"train": [(torch.ones(2) * n, n % 3) for n in range(8)]},
        "criterion": criterion,
        "optim": {"lr": 0.1, "scheduler": {"name": "cosine", "min_lr": 0.01}},
        "train": {"batch_size": 4, "iters": 4, "log_every": 1},
        "out_dir": folder,
    }
    ClassificationTrainer(configs).train()


@pytest.mark.parametrize("loss", [cosine_loss, CosineLoss])
def test_a_loss_named_cosine_leaves_the_scheduler_alone(tmp_path, loss):
    classify(tmp_path / "unnamed", loss)
    register("cosine")(loss)
    classify(tmp_path / "named", "cosine")
    assert files.rows(tmp_path / "named") == files.rows(tmp_path / "unnamed")
    assert "optim.scheduler uses the built-in 'cosine'" in files.log(tmp_path / "named")


def test_a_scheduler_named_cosine_beats_ours(tmp_path):
    register("cosine")(lambda opt, total_steps: torch.optim.lr_scheduler.LambdaLR(opt, lambda n: 0.5))
    toy.train(tmp_path, optim__warmup=None)
    assert set(files.curve(tmp_path, "train/lr").values()) == {0.01}


def test_a_scheduler_named_cosine_that_lacks_an_argument_is_not_passed_over(tmp_path):
    register("cosine")(lambda optimizer, cycles: None)
    with pytest.raises(UsageError, match=r"optim\.scheduler\.cycles is missing"):
        toy.train(tmp_path)


def test_a_model_beats_one_of_torch():
    register("Identity")(toy.Net)
    assert isinstance(build("Identity"), toy.Net)


def test_build_knows_the_datasets_and_the_root_of_the_data(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(16.0).reshape(8, 2))
    np.save(tmp_path / "y.npy", np.arange(8) % 3)
    entry = {"name": "npy", "inputs": "x.npy", "targets": "y.npy"}

    class Own(ClassificationTrainer):
        def build_eval_data(self):
            return {"val": build({"name": "subset", "dataset": entry, "start": 6})}

    data = {"root": tmp_path, "train": {"name": lambda inner: build(inner), "inner": entry}}
    trainer = Own({"model": nn.Linear(2, 3), "data": data, "train": {"batch_size": 4, "iters": 1}})
    assert trainer.train_data[1][0].tolist() == [2, 3]
    assert [inputs.tolist() for inputs, _ in trainer.eval_data["val"]] == [[12, 13], [14, 15]]
    assert len(build(entry | {"root": tmp_path})) == 8
    with pytest.raises(UsageError, match=r"x\.npy does not exist"):
        build(entry)
    with pytest.raises(UsageError, match="Did you mean 'table'"):
        build({"name": "tabel"})
    register("concat")(toy.Net)
    assert isinstance(build("concat"), toy.Net)


def defines(name, base="", options=""):
    return f"from framework import register\n@register('net'{options})\nclass {name}({base}): ...\n"


def meaning():
    return type(build("net")).__name__


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a module that can be imported, or with `output` a config."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source, output=False):
        file = tmp_path / (f"output/task/group/{name}/{name}.py" if output else f"{name}.py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
        importlib.invalidate_caches()
        return ConfigFile(file)

    yield write
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize(
    "second",
    [defines("Net") + "\n", defines("Wide"), "import first_nets\n" + defines("Wide", "first_nets.Net")],
    ids=["same class name", "another", "subclass"],
)
def test_two_modules_cannot_take_one_name(write, second):
    write("first_nets", defines("Net")), write("second_nets", second)
    first = importlib.import_module("first_nets")
    with pytest.raises(UsageError, match=r"'net' is registered twice: .*first_nets\.py, line \d.*second_nets\.py"):
        importlib.import_module("second_nets")
    assert isinstance(build("net"), first.Net)
    write("second_nets", defines("Wide", options=", replace=True"))
    importlib.import_module("second_nets")
    assert meaning() == "Wide"


@pytest.mark.parametrize("second", ["Net", "Wide"])
def test_one_file_cannot_give_a_name_twice(write, second):
    with pytest.raises(UsageError, match="registered twice"):
        write("both", defines("Net") + defines(second) + "trainer_configs = {}", output=True).load()


def test_two_trainers_of_a_package_cannot_take_one_task(write, monkeypatch):
    monkeypatch.setattr(registry, "task_to_trainer", {})
    write("both_tasks", (defines("Plain") + defines("Copied", "Plain")).replace("register", "register_task"))
    with pytest.raises(UsageError, match=r"Plain .* Copied .*@register_task\('net', replace=True\)"):
        importlib.import_module("both_tasks")


def test_running_the_same_code_again_is_no_conflict(write, caplog):
    write("nets", defines("Net"))
    module = importlib.import_module("nets")
    write("nets", "# edited\n" + defines("Net"))
    assert isinstance(importlib.reload(module) and build("net"), module.Net)
    exec(compile(defines("Net"), module.__file__, "exec"), script := {"__name__": "__main__"})  # also run as a script
    for cell in range(2):
        exec(compile(defines("Net"), f"<cell {cell}>", "exec"), script)
        assert isinstance(build("net"), script["Net"])
    for width in (1, 2):
        register("sized")(lambda width=width: width)
    assert (build("sized"), caplog.messages) == (2, [])
    exec(compile(defines("Renamed"), "<cell 2>", "exec"), script)
    assert (meaning(), caplog.messages) == (
        "Renamed",
        ["The name 'net' now stands for Renamed, and no longer for Net."],
    )


def test_a_config_beats_its_imports_and_its_base_however_often_it_is_loaded(write, caplog):
    write("early_nets", defines("Early")), write("late_nets", defines("Late"))
    base = write("base", "import early_nets\n" + defines("Base") + "trainer_configs = {}", output=True)
    own = write("own", defines("Own") + "trainer_configs = {'extends': '../base/base.py'}", output=True)
    for config, expected in [(own, "Own"), (own, "Own"), (base, "Base"), (own, "Own")]:
        config.load()
        assert meaning() == expected
    importlib.import_module("late_nets")
    assert (meaning(), caplog.messages) == ("Own", [])
