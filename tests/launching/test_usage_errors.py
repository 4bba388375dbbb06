"""A mistake ends with status 2 and one message, and an earlier run's files stay as they are."""

import shutil

import pytest
import torch

from tests.support import files, toy
from tests.support.project import TOY, sets

EVAL = ("--trainer_mode", "eval")
RESUME = ("--trainer_mode", "train_resume")
MISTAKES = {
    "mode": (["--trainer_mode", "train_attempt"], "Did you mean 'train_attmpt'?"),
    "flag": (["--nprocs", 2], "Did you mean --nproc?"),
    "nproc": (["--nproc", 0], "--nproc should be from 1"),
    "set": (["--set", "optim.lr"], "key.path=value"),
    "set inside a number": (sets(seed__x=1), "seed is 3"),
    "key": (sets(train__batchsize=3), "Unknown config key train.batchsize. Did you mean 'batch_size'?"),
    "key in distributed": (sets(distributed__time_out=3), "Did you mean 'timeout'?"),
    "optimizer": (sets(optim__name="adamw"), "Did you mean 'AdamW'?"),
    "optimizer argument": (sets(optim__wieght_decay=0.1), "Did you mean 'weight_decay'?"),
    "optimizer value": (sets(optim__lr=-1), "Invalid learning rate"),
    "scheduler": (sets(optim__scheduler__name="StepLr"), "Did you mean 'StepLR'?"),
    "scheduler argument": (sets(optim__scheduler__name="StepLR"), "optim.scheduler.step_size is missing"),
    "scheduler value": (sets(optim__scheduler={"name": "StepLR", "step_size": None}), "optim.scheduler: torch refuses"),
    "scheduler's count": (sets(optim__scheduler={"name": "StepLR", "step_size": "3"}), 'iterations, or like "0.5ep"'),
    "milestone": (sets(optim__scheduler={"name": "MultiStepLR", "milestones": [0.5]}), "which no step reaches"),
    "huge batch": (["--set=train.batch_size=1e12"], "train.batch_size counts the samples of one step"),
    "countless micro-batches": (sets(train__batch_size=10**8, train__micro_batch_size=1), "1,000,000 micro-batches"),
    "huge time-out": (["--set=distributed.timeout=1e30"], "distributed.timeout should be less than"),
    "comma": (["--set=optim.lr=1e-3,"], "optim.lr should be a number, not the tuple (0.001,). Take away the comma"),
    "deep key": ([f"--set={'a.' * 1000}b=1"], "nested more than 100 deep"),
    "deep value": ([f"--set=a={'[' * 150}{']' * 150}"], "The config's a is nested more than 100 deep"),
    "lazy buffers": (sets(model={"name": "LazyBatchNorm1d", "affine": False}), "lazy layers with no shape yet"),
    "dotted path": (sets(model__name="tests.support.toy.Nett"), "Did you mean 'Net'?"),
    "module": (sets(model__name="my_lab.Net"), "no module 'my_lab'"),
    "type": (sets(train__batch_size="many"), "train.batch_size should be a positive integer"),
    "type of a number": (sets(train__iters="many"), "train.iters should be a valid integer, not 'many'"),
    "section type": (sets(train=5), "train should be a dict"),
    "range": (sets(train__iters=0), "train.iters should be greater than 0"),
    "choice": (sets(train__precision="bfloat16"), "Did you mean 'bf16'?"),
    "choice or nothing": (sets(eval__mode="maximum"), "Did you mean 'max'?"),
    "interval": (sets(eval__every="1 epoch"), "eval.every should be a positive number of iterations"),
    "no length": (sets(train__iters=None), "train.epochs, train.iters or train.tokens"),
    "timed patience": (sets(eval__every="5min", eval__patience=2), "eval.every cannot be a time"),
    "empty training set": (sets(data__train__size=0), "The training set is empty"),
    "empty stream": (sets(data__train={"name": "tests.support.toy.Stream", "size": 0}), "The training set is empty"),
    "a launcher's key": (sets(trainer_mode="train_resume"), "Use --trainer_mode"),
    "lazy model": (sets(model={"name": "LazyLinear", "out_features": 3}), "lazy layers"),
    "changing a finished run": ([*RESUME, *sets(optim__lr=5)], "has finished, so this cannot take effect: optim.lr"),
    "empty split": (sets(data__evaluate__val__size=0), "'val' is empty"),
    "monitor": (sets(eval__monitor="val/acuracy"), "nothing produces. Did you mean 'val/accuracy'?"),
    "no eval_path": (EVAL, "needs --eval_path"),
    "missing eval_path": ([*EVAL, "--eval_path", "gone"], "'gone' does not exist"),
    "blank eval_path": ([*EVAL, "--eval_path", ""], "'' does not exist"),
    "empty eval_path": ([*EVAL, "--eval_path", "output"], "holds no checkpoint"),
    "no checkpoint": ([*EVAL, "--eval_path", "output/toy/group/run/train.txt"], "not a file from torch.save"),
    "another model": ([*EVAL, "--eval_path", "output/toy/group/run", *sets(model__norm=False)], "another model"),
    "resuming another model": ([*RESUME, *sets(model__width=4)], "another model"),
    "out_dir": (["--out_dir", "output/toy/group/run/train.txt"], "Cannot write to"),
}


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    toy.train(folder)
    return folder


@pytest.fixture
def refuses(project, earlier_run):
    def check(flags, cause, env=None):
        shutil.copytree(earlier_run, project.folder, dirs_exist_ok=True)
        before = files.contents(project.folder)
        status, _, error = project.call(*flags, env=env)
        assert cause in error
        assert (status, len(error.splitlines())) == (2, 1), error
        assert files.contents(project.folder) == before

    return check


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_flags_or_the_config(refuses, mistake):
    refuses(*MISTAKES[mistake])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("trainer_config = {}", "defines no trainer_configs. Rename 'trainer_config'"),
        ("trainer_configs = {},", "is a tuple"),
        ("trainer_configs = {}", "Unknown task 'toy'"),
        ("trainer_configs = {'extends': '../gone/gone.py'}", "gone.py, which is not a file"),
        ("trainer_configs = {'extends': 'run.py'}", "leads back to it"),
        (TOY + "del trainer_configs['train']", "train is missing"),
    ],
)
def test_a_mistake_in_the_config_file(project, refuses, source, cause):
    project.write_config(source)
    refuses([], cause)


def test_a_misspelt_task(project, refuses):
    project.write_config(TOY, task="clasification")
    refuses([], "Did you mean 'classification'?")


@pytest.mark.parametrize("path", ["run.py", "output/toy/run/run.py", "output/toy/group/run/other.py"])
def test_a_path_of_another_form(project, refuses, path):
    project.config = project.write(path, TOY)
    refuses([], "not of the form output/<task>/<group>/<name>/<name>.py")


def test_a_missing_config(project, refuses):
    project.config = project.config.with_name("rnu.py")
    refuses([], "There is no config file")


@pytest.mark.parametrize(
    ("visible", "flags", "cause"),
    [
        ("0,1,0", [], "duplicate: GPU 0"),
        ("0", ["--nproc", 2], "more processes than the 1 GPU(s)"),
        ("0;1", [], "has the entry '0;1'"),
        ("98,99", [], "need 2 GPU(s) (CUDA_VISIBLE_DEVICES=98,99)"),
        ("", ["--device", "cuda"], "pass --device cpu"),
    ],
)
@pytest.mark.slow
def test_a_mistake_in_the_devices(refuses, visible, flags, cause):
    refuses(flags, cause, env={"CUDA_VISIBLE_DEVICES": visible})


@pytest.mark.slow
def test_several_ranks_give_one_message(refuses):
    refuses(["--nproc", 3, *sets(eval__monitor="val/nothing")], "nothing produces")


def test_bare_weights_are_not_a_checkpoint(project, refuses):
    torch.save(toy.Net().state_dict(), project.root / "weights.pt")
    refuses([*EVAL, "--eval_path", "weights.pt"], 'the weights under "model"')


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def broken(:", "SyntaxError"),
        ("trainer_configs['model'] = lambda: torch.nn.Linear('a', 1)\nimport torch", "TypeError"),
        ("Toy.eval_step = lambda self, batch: batch['label']", "KeyError: 'label'"),
    ],
)
def test_the_users_own_exception_shows_their_traceback(project, earlier_run, source, shown):
    project.write_config(TOY + source)
    shutil.copytree(earlier_run, project.folder, dirs_exist_ok=True)
    before = files.contents(project.folder)
    status, _, error = project.call()
    assert (status, shown in error, f'"{project.config}", line 7' in error) == (1, True, True), error
    assert files.contents(project.folder) == before


def test_a_key_that_is_nearly_ours_is_refused(project):
    status, _, error = project.call(*sets(data__num_worker=2, sed=1, my_own_key=1))
    assert status == 2 and "sed: " in error and "my_own_key: " in error
    assert "Did you mean data.num_workers?" in error
