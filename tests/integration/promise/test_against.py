"""`samerun verify --against`, on a project whose files are edited as a user would edit them."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import files
from tests.support.against import LATE_CHANGE, OLD_PROCESSOR, RENAMES, STAGES, train, verdicts, verify, write
from tests.support.project import MAIN, TOY, Project, environment, sets

pytestmark = pytest.mark.slow


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained with a --set value, a mirror and a tracker. Beside it is its record."""
    with Project(tmp_path_factory.mktemp("run")) as project:
        write(project)
        mirror = f"file://{project.root}/mirror"
        folder = train(project, *sets(smoothing=0.2, checkpoint__mirror=mirror, track=["tensorboard"]))
        verify(project, folder, "--save", "record.json")
    return folder


@pytest.fixture
def record(run):
    return run.parent / "record.json"


def test_the_same_code_gives_the_same_bits_and_changes_nothing(project, run):
    outside = f'"track": ["tensorboard"], "checkpoint": {{"mirror": "file://{run.parent}/mirror", '
    write(project, {'"checkpoint": {': outside})
    before = everything_in(run.parent)
    out = verify(project, run)
    assert verdicts(out) == ["same Iterations 1 to 20, from the start", "same Iterations 51 to 60"]
    assert "20 steps and the evaluation of a first batch: the same bit for bit" in out
    assert "10 steps and 2 evaluations: the same bit for bit" in out
    assert everything_in(run.parent) == before
    assert [path.name for path in project.folder.iterdir()] == ["run.py"]


@pytest.mark.parametrize(
    ("edit", "finding"),
    [
        ({"0.1 * torch.randn": "0.2 * torch.randn"}, "in iteration 1, the sample at dataset index"),
        ({'"warmup": 5': '"warmup": 6'}, "in iteration 1, the learning rate is"),
        ({"Dropout(0.2)": "Dropout(0.3)"}, "in iteration 1, the loss of the first micro-batch is"),
        ({"self.head(self.body(x))": "self.head(self.body(x).detach())"}, "in iteration 1, the gradient's norm is"),
        ({"(0.9, 0.999)": "(0.8, 0.999)"}, "in iteration 2, the distance that the weights have moved is"),
        ({"10.0)": "0.05)"}, "Likely cause: The update"),
        ({".softmax(1)": ".sigmoid()"}, "before any step, val/error is"),
        ({"BatchNorm1d(32)": "BatchNorm1d(32, momentum=0.11)"}, "in iteration 1, the distance that the buffers have"),
    ],
    ids=["samples", "rates", "loss", "gradient", "optimizer", "clipping", "evaluation", "buffers"],
)
def test_a_few_kilobytes_name_the_first_difference_even_up_to_rounding(project, record, edit, finding):
    write(project, edit)
    assert finding in verify(project, record, "--up_to_rounding", status=1)
    assert record.stat().st_size < 12_000


def test_a_late_change_shows_from_a_checkpoint_or_by_training_on(project, run, record):
    write(project, LATE_CHANGE)
    assert "in iteration 51, the loss" in verify(project, run, status=1)
    out = verify(project, record)
    assert verdicts(out)[:2] == ["same Iterations 1 to 20, from the start", "skipped Iterations 21 to 60"]
    assert "--steps 25 trains on to the next recorded evaluation" in out
    assert "differs  Iterations 1 to 60, from the start" in verify(project, record, "--steps=60", status=1)


def test_new_names_pass_and_hide_no_change(project, run):
    write(project, RENAMES)
    out = verify(project, run)
    assert verdicts(out) == ["same Iterations 1 to 20, from the start", "same Iterations 51 to 60", "same The config"]
    assert "smoothing -> softness" in out
    write(project, LATE_CHANGE, RENAMES)
    assert "in iteration 51, the loss" in verify(project, run, status=1)


def test_a_generator_with_a_new_name_draws_other_numbers_and_is_named(project):
    own = {"size):\n": "size):\n        self.dice = torch.Generator()\n", "randn(6)": "randn(6, generator=self.dice)"}
    write(project, own)
    stored = train(project, "--pause_at=2")
    write(project, own, {"dice": "coin"})
    assert "a new name gives other numbers. Gone: dataset.dice" in verify(project, stored, status=1)


def test_the_first_steps_come_back_from_a_mirror_and_move_with_their_attempt(project, run):
    shutil.copytree(run.parent / "mirror", project.root / "mirror")
    write(project)
    stored = train(
        project, "--trainer_mode=train_resume", *sets(smoothing=0.2, checkpoint__mirror=f"file://{project.root}/mirror")
    )
    train(project, "--trainer_mode=train", "--pause_at=1")
    assert files.rows(stored / "attempts/1", "first_steps.jsonl") == files.rows(run, "first_steps.jsonl")
    assert [row["iter"] for row in files.rows(stored, "first_steps.jsonl")] == [1, 1]


def test_steps_after_a_checkpoint_that_cannot_be_loaded_are_reached_from_the_start(project, run):
    write(project, {"        self.sharpness = 1.0": "        self.sharpness, self.unused = 1.0, nn.Linear(1, 1)"})
    assert verdicts(verify(project, run))[1] == "same Iterations 1 to 60, from the start"


def test_a_setting_that_no_compared_step_shows_is_a_difference(project, run):
    write(project, {'"ema": {}': '"ema": {"decay": 0.999}'})
    stored = train(project, "--pause_at=4")
    write(project, {'"ema": {}': '"ema": {"decay": 0.99}'})
    assert "differs  The config\n           First difference: ema.decay: 0.999 -> 0.99" in verify(
        project, stored, status=1
    )


def test_other_rounding_is_a_difference_only_where_the_same_bits_are_promised(project, run):
    write(project, {"loss * (1 + self.heat)": "loss / 3 * (3 + 3 * self.heat)"})
    assert "add --up_to_rounding" in verify(project, run, status=1)
    assert "up to rounding (--up_to_rounding was given)" in verify(project, run, "--up_to_rounding")


def test_only_an_upgrade_of_what_the_code_imports_excuses_rounding(project, record):
    write(project, {"loss * (1 + self.heat)": "loss / 3 * (3 + 3 * self.heat)"})
    verify(project, project.write("old.json", record.read_text().replace(" pip=", " pip=0.")), status=1)
    out = verify(project, project.write("old.json", record.read_text().replace(" numpy=", " numpy=0.")))
    assert "up to rounding (numpy changed)" in out


def test_a_run_that_diverged_counts_up_to_there_and_then_as_it_went_on(project):
    write(
        project, {"(1 + self.heat)": "(1 + self.heat) / (self.num_iterations < 29 or self.configs['smoothing'] == 0)"}
    )
    assert project.call("--out_dir=stored")[0] == 1
    assert verdicts(verify(project, "stored"))[1:] == ["same Iterations 26 to 29"]
    train(project, "--trainer_mode=train_resume", "--pause_at=29", *sets(smoothing=0, train__log_every=1))
    assert verdicts(verify(project, "stored"))[1:] == ["same Iterations 26 to 30", "same Iteration 30"]


def test_a_record_raises_no_false_alarm_on_another_processor_where_rounding_grows(project):
    write(project, {'"lr": 0.01': '"lr": 0.3'})
    verify(project, train(project), "--save=record.json")
    job = project.run(
        "--against=record.json", "--steps=60", before=[*MAIN[:1], "-m", "samerun", "verify"], env=OLD_PROCESSOR
    )
    assert "up to rounding (processor changed)" in job.out
    assert float(job.out.partition("The largest difference is ")[2].split()[0]) > 1e-4  # which no first step may have


@pytest.mark.parametrize("side", ["<", ">"])
def test_a_tie_that_rounding_decides_otherwise_is_no_difference(project, side):
    def with_jump(operator):
        jump = f"loss * (1 + self.heat) + (self.model.head.bias[0].item() {operator} self.model.tie)"
        return {
            "self.sharpness = 1.0": "self.sharpness, self.tie = 1.0, self.head.bias[0].item()",
            "loss * (1 + self.heat)": jump,
        }

    write(project, with_jump(side))
    stored = train(project, "--pause_at=1", "--set=checkpoint=false")
    write(project, with_jump(f"{side}="))
    verify(project, stored, "--up_to_rounding")


def test_each_stretch_has_the_settings_and_the_micro_batches_of_its_launch(project):
    write(project)
    train(
        project,
        "--nproc=2",
        "--pause_at=10",
        *sets(smoothing=0.3, notes__api_token="hunter2-secret"),
    )
    write(project, {'"iters": 60': '"iters": 70'})
    stored = train(project, "--trainer_mode=train_resume", "--nproc=2", *sets(smoothing=0.0))
    out = verify(project, stored)
    assert verdicts(out) == ["same Iterations 1 to 10, from the start", "same Iterations 51 to 70"]
    assert out.count("bit for bit") == 2
    assert verdicts(verify(project, stored, "--nproc=1", "--save=record.json"))[1:] == verdicts(out)[:1]
    assert "hunter2" not in (project.root / "record.json").read_text()


def test_the_first_evaluation_has_the_runs_batches_on_fewer_processes_and_with_another_batch_size(project):
    write(project)
    stored, flags = train(project, "--nproc=2", "--pause_at=2"), ["--nproc=1", *sets(eval__batch_size=5)]
    assert "and the evaluation of a first batch" in verify(project, stored, *flags, "--save=record.json")
    write(project, {".softmax(1)": ".sigmoid()"})
    assert "before any step, val/error is" in verify(project, "record.json", *flags, status=1)


def test_a_record_whose_evaluation_cannot_be_compared_is_not_passed(project, record):
    write(project, {".softmax(1)": ".sigmoid()"})
    content = json.loads(record.read_text())
    del content["first_batches"]["1"]["eval_batch_size"]
    out = verify(project, project.write("record.json", json.dumps(content)), *sets(eval__batch_size=5), status=125)
    assert "No evaluation could be compared" in out and "--steps 25 trains on" in out


def test_a_sharded_run_passes_on_any_number_of_processes_with_new_names(project):
    write(project, {"nn.BatchNorm1d": "nn.LayerNorm"})
    stored = train(project, "--nproc=2", *sets(distributed__shard=True, train__iters=30))
    assert verify(project, stored, "--steps=4").count("bit for bit") == 2
    write(project, {"nn.BatchNorm1d": "nn.LayerNorm"}, RENAMES)
    assert verdicts(verify(project, stored, "--steps=4", "--nproc=1"))[1] == "same Iterations 26 to 29"


def test_a_model_in_double_precision_has_the_same_bits(project):
    write(
        project,
        {"self.sharpness = 1.0": "self.sharpness, _ = 1.0, self.double()", "self.body(x)": "self.body(x.double())"},
    )
    assert "Compared 3 steps, 1 evaluation and" in verify(project, train(project, "--set=train.iters=3"))


def test_a_fork_is_compared_with_its_parents_settings_and_then_its_own(project):
    write(project)
    parent = train(project, "--pause_at=25", *sets(smoothing=0.2))
    status, _, err = project.command("fork", parent, "--at=25", "--out_dir=fork", *sets(smoothing=0.0), fork_ranks=True)
    assert status == 0, err
    out = verify(project, "fork")
    assert verdicts(out) == ["same Iterations 1 to 20, from the start", "same Iterations 51 to 60"]
    assert out.count("bit for bit") == 2


def test_each_stage_is_compared(project):
    write(project, {'"iters": 60': STAGES})
    stored = train(project)
    write(project, {'"iters": 60': STAGES}, RENAMES)
    spans = ["1 to 10, from the start", "26 to 35", "34 to 43", "61 to 63"]
    out = verify(project, stored, "--steps=10")
    assert verdicts(out)[:4] == [f"same Iterations {span}" for span in spans]
    assert out.count("bit for bit") == 4

    write(project, {'"iters": 60': STAGES, "(1 + self.heat)": "(1 + self.heat + (self.stage == 2))"})
    assert "skipped  The first steps of stage 2" in verify(project, stored, "--save=record.json")
    assert "in iteration 34, the loss" in verify(project, "record.json", "--steps=34", status=1)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("format_1/stopped", []),
        ("format_2/stopped", []),
        ("format_3/stopped", sets(train__bitwise=True, train__micro_batch_size=6, distributed__shard=True)),
    ],
)
def test_runs_of_earlier_releases_are_compared(project, name, flags):
    assert verdicts(verify(project, files.FIXTURES / name, *flags))[0] == "same Iterations 1 to 6, from the start"
    project.write_config(TOY + "Toy.heat = 2.0")
    assert "in iteration 1, the loss is" in verify(project, files.FIXTURES / name, *flags, status=1)


def test_a_saved_record_of_format_1_still_opens(project):
    record = files.FIXTURES / "record_format_1/toy.json"
    assert "Compared 12 steps, 4 evaluations and" in verify(project, record)
    assert "in iteration 1, the distance" in verify(project, record, *sets(optim__eps=1e-3), status=1)


def test_what_cannot_be_compared_is_neither_good_nor_bad(project, run, record):
    write(project, {"x, y = batch\n        loss": "x, y, z = batch\n        loss"})
    assert "not enough values to unpack" in verify(project, run, status=125)
    write(project, {"import torch\n": "import torch, absent\n"})
    assert "No module named 'absent'" in verify(project, run, status=125)

    write(project, {"Dropout(0.2)": "Dropout(0.3)"})
    of_gpu = project.write(
        "gpu.json", record.read_text().replace('"conditions": {"device": "', '"conditions": {"device": "a GPU, not ')
    )
    assert "draw other numbers" in verify(project, of_gpu, status=125)
    write(project, {"Dropout(0.2)": "Identity()"})
    verify(project, of_gpu, status=1)


def test_a_run_or_a_record_that_is_of_no_use_ends_a_bisection(project, record):
    write(project)
    content = json.loads(record.read_text())
    for text, cause in [
        (json.dumps(content | {"steps": {}}), "nothing to compare"),
        (json.dumps(content | {"launches": []}), "is damaged"),
        (json.dumps(content | {"samerun_record": 2}), "newer Samerun"),
        (record.read_text()[:100], "is not a record"),
    ]:
        assert cause in verify(project, project.write("record.json", text), status=128)
    assert "does not exist" in verify(project, "absent", status=128)
    assert "not a run's folder" in verify(project, "trainers", status=128)
    assert "would overwrite" in verify(project, record, "--save", project.config, status=128)


def test_git_bisect_finds_a_planted_change_and_passes_over_new_names(project, run):
    def git(*words):
        settings = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1", "LC_ALL": "C"}
        command = ["git", "-c", "user.name=Ada", "-c", "user.email=ada@example.com", *map(str, words)]
        done = subprocess.run(command, cwd=project.root, env=environment(**settings), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    planted = {"(0.9, 0.999)": "(0.9, 0.99)"}
    history = {
        "Begin": [],
        "Rename": [RENAMES],
        "Plant": [planted, RENAMES],
        "Break": [planted, RENAMES, {"import torch\n": "import torch, absent\n"}],
        "Repair": [planted, RENAMES, {"import torch\n": "import torch  # again\n"}],
        "Go on": [planted, RENAMES],
    }
    git("init")
    project.write(".gitignore", "__pycache__")
    for subject, edits in history.items():
        write(project, *edits)
        git("add", "--all")
        git("commit", "--message", subject)
    git("bisect", "start", "HEAD", "HEAD~5")
    samerun = [sys.executable, "-m", "tests.support.forked_commands"]
    git("bisect", "run", *samerun, "verify", "--config_file", project.config, "--against", run)
    notes = [line.split() for line in git("bisect", "log").splitlines() if line.startswith("#")]
    assert (notes[-1][1:4], notes[-1][-1]) == (["first", "bad", "commit:"], "Plant")
    assert ("good:", "Rename") in [(note[1], note[-1]) for note in notes]
