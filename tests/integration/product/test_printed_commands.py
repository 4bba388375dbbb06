"""Each command that Samerun prints is run as printed, on the project of `samerun new`, and must do what it says."""

import json
import re
from pathlib import Path

import pytest
import torch

from framework.launching.scaffold import FIRST_CONFIG
from tests.support import files
from tests.support.starter import SIGTERM, Starter, command_in, commands_in, flags_after, shell_words
from tests.support.tracked import samerun

pytestmark = pytest.mark.slow

FOLDER = "Ann's $work (new)"  # a command must quote its paths
RUN = str(Path(FIRST_CONFIG).parent)
ACCURACY = "metric: {name: val/accuracy, goal: maximize}\n"


@pytest.fixture
def starter(tmp_path):
    with Starter(tmp_path / FOLDER) as project:
        yield project


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with Starter(tmp_path_factory.mktemp("unbroken")) as project:
        project.train()
        return project.folder


def test_new_and_its_readme(project):
    _, printed, _ = project.command("new", FOLDER)
    change_folder, train = printed.partition("To train:\n")[2].strip().splitlines()
    assert shell_words(change_folder) == ["cd", FOLDER]
    project.root /= FOLDER
    trainer = project.root / "trainers/spirals.py"
    trainer.write_text(trainer.read_text().replace("return len(self.arms)", "return 64"))  # one step is an epoch
    first, resume, evaluate = commands_in((project.root / "README.md").read_text())
    assert first == train.strip()
    for command, epochs in ((first, 20), (resume, 40)):
        job = project.fork(*shell_words(command)[1:], fork_ranks=True).ends_with(0)
        assert files.summary(project.root / RUN)["iter"] == epochs
    assert "Resuming from" in job.out + job.err
    job = project.fork(*shell_words(evaluate)[1:], fork_ranks=True).ends_with(0)
    assert "val/accuracy" in job.out + job.err


# Runs that have stopped.


def test_after_a_pause_and_a_signal(starter, unbroken):
    paused = starter.train("--pause_at", "5")
    starter.after(10, SIGTERM)
    stopped = starter.train(*flags_after("Go on with", paused), status=143)
    starter.train(*flags_after("Go on with", stopped))
    files.assert_same_state(starter.folder, unbroken)
    assert len(json.loads((starter.folder / "run.json").read_text())["launches"]) == 3


def test_after_the_folder_has_moved(starter, unbroken):
    starter.after(5, "os.rename('first', 'the second')")
    moved = starter.train("--out_dir", "first", "--set", "train.log_every=1", status=1)
    starter.train(*flags_after("Go on with", moved))
    files.assert_same_state(starter.root / "the second", unbroken)


def test_back_to_an_earlier_attempt(starter, unbroken):
    starter.train("--pause_at", "5")
    starter.after(1, "raise KeyError")
    command = command_in(starter.train("--trainer_mode", "train", status=1))
    assert command == command_in(starter.train("--trainer_mode", "train_resume", "--pause_at", "1"))
    assert "at iteration 5" in starter.paste(command)
    files.assert_same_state(starter.folder, unbroken)


def test_past_a_deviation(starter):
    starter.train("--pause_at", "5")
    starter.edit(starter.trainer, "torch.linspace(0.1,", "torch.linspace(0.25,")
    starter.paste(command_in(starter.train("--trainer_mode", "train_resume", status=1)))
    assert files.summary(starter.folder)["status"] == "finished" and files.deviations(starter.folder)


@pytest.mark.parametrize("flags", [[], ["--set", "checkpoint.every=2"]], ids=["no checkpoint", "a checkpoint"])
def test_after_a_divergence(starter, flags):
    starter.edit(starter.trainer, "self.noise = noise", "self.noise = noise\n        self.points[1000:1001] /= 0")
    logged = starter.train(*flags, status=1)
    assert bool(files.checkpoints(starter.folder)) == bool(flags)
    replayed = starter.paste(command_in(logged))
    [in_page] = starter.commands_in_report(RUN)
    assert in_page == command_in(starter.samerun("runs"))
    assert commands_in(starter.paste(in_page)) == commands_in(replayed)

    assert "To go on without sample 1000:" in replayed and len(commands_in(replayed)) == 2
    starter.train(*flags, *flags_after("skip such steps with", logged), "--out_dir", "skipping")
    assert files.summary(starter.root / "skipping")["status"] == "finished"
    for way_on in range(2):
        if way_on:
            starter.train("--trainer_mode", "train", *flags, status=1)
        starter.paste(commands_in(replayed)[way_on])
        assert files.summary(starter.folder)["status"] == "finished"
    files.assert_same_state(starter.folder, starter.root / "skipping")


# Winners.


def test_the_best_of_leased_run(starter, unbroken):
    starter.train("--out_dir", "my runs/good")
    starter.train("--out_dir", "my runs/bad", "--set", "optim.lr=0")
    [command] = starter.commands_in_report("my runs")
    starter.paste(command)
    files.assert_same_state(starter.root / "my runs/good-again", unbroken)


@pytest.fixture
def search(starter, capsys, monkeypatch):
    """In this process, so that all searches share one import of torch for their trials."""
    pytest.importorskip("optuna")
    monkeypatch.chdir(starter.root)
    flags = ["--config_file", FIRST_CONFIG, "--study_file", "my sweep.yaml"]
    return lambda command, *more, **status: samerun(capsys, command, *flags, *more, **status)


def test_a_studys_dry_run_and_its_winner(starter, search, unbroken):
    starter.write("my sweep.yaml", ACCURACY + "method: grid\nparameters: {optim.lr: {values: [1e-6, 0.01]}}")
    by_hand = commands_in(search("study", "--dry_run"))
    printed, study = search("study"), starter.folder / "studies/my sweep"
    [in_page] = starter.commands_in_report(study)
    assert in_page == command_in(starter.samerun("runs", study))
    for command in (in_page, command_in(printed)):
        assert "Finished at" in starter.paste(command)
        files.assert_same_state(study / "best", unbroken)

    assert len(by_hand) == 2
    for number, command in enumerate(by_hand):
        starter.paste(command)
        words = shell_words(command)
        files.assert_same_state(words[words.index("--out_dir") + 1], study / f"trial-{number}")


def test_the_table_of_a_study_with_folds(starter, search):
    starter.write("my sweep.yaml", ACCURACY + "method: grid\nparameters: {optim.lr: {values: [0.01]}}")
    starter.edit(starter.config, '"log_every": 100', '"log_every": 100, "folds": {"count": 2}')
    starter.edit(starter.config, '"size": 500', '"size": 1536')
    table = starter.paste(command_in(search("study")))
    scores = [files.summary(trial)["last"]["val/accuracy"] for trial in starter.folder.glob("studies/*/trial-*")]
    shown = [float(number) for number in re.findall(r"(0\.\d+) ±", table)]
    assert len(scores) == 2 and pytest.approx(sum(scores) / 2, abs=0.006) in shown


def test_a_population_that_failed_and_its_winner(starter, search):
    rules = "population: 2\ninterval: 12\nparameters: {optim.lr: {min: 0.001, max: 0.05}}"
    starter.write("my sweep.yaml", ACCURACY + rules)
    starter.edit(starter.trainer, "event.unlink()", "pass")
    starter.after(13, "raise KeyError")
    failed = search("pbt", status=1)
    (starter.root / "after 13").unlink()
    assert "The winner is" in search("pbt", *flags_after("go on with", failed))
    [population] = starter.folder.glob("populations/pop-*")
    [in_page] = starter.commands_in_report(population)
    assert in_page == command_in(starter.samerun("runs", population))
    assert "the winner's weights, bit for bit" in starter.paste(in_page)


def test_a_population_on_one_fold(starter, search):
    starter.write(
        "my sweep.yaml", ACCURACY + "population: 2\ninterval: 24\nparameters: {optim.lr: {min: 0.01, max: 0.1}}"
    )
    starter.edit(starter.config, '"log_every": 100', '"log_every": 100, "folds": {"count": 2}')
    starter.edit(starter.config, '"size": 500', '"size": 1536')
    assert "The winner is" in search("pbt", *flags_after("name it with", search("pbt", status=2)))


# Forks and reproductions.


@pytest.mark.parametrize("words", [["fork", RUN, "--at", "12"], ["reproduce", RUN]], ids=["fork", "reproduce"])
def test_a_repeat_that_has_stopped(starter, unbroken, words):
    starter.train("--pause_at", "10")
    starter.train("--trainer_mode", "train_resume")
    for checkpoint in files.checkpoints(starter.folder).values():
        if words[0] == "fork":
            checkpoint.unlink()  # so that it must catch up
    starter.after(3, SIGTERM)
    command = command_in(starter.samerun(*words, "--out_dir", "my copy", status=143))
    assert command == command_in(starter.train("--out_dir", "my copy", status=2))
    assert command == command_in(starter.samerun("fork", RUN, "--at", "1", "--out_dir", "my copy", status=2))
    starter.paste(command)
    files.assert_same_state(starter.root / "my copy", unbroken)


def test_a_fork_that_its_own_code_has_paused(starter, unbroken):
    starter.train()
    starter.after(3, "self.request_stop()")
    starter.paste(command_in(starter.samerun("fork", RUN, "--at", "12", "--out_dir", "my fork", status=1)))
    files.assert_same_state(starter.root / "my fork", unbroken)


@pytest.mark.parametrize(("cause", "status"), [("RATE", 2), ("SCALE", 1), ("no record", 2)])
def test_a_fork_that_may_differ_from_its_parent(starter, cause, status):
    starter.edit(starter.config, '"lr": 1e-2', '"lr": float(__import__("os").environ.get("RATE", 1e-2))')
    scaled = 'self.model(points) * float(__import__("os").environ.get("SCALE", 1)), arms)'
    starter.edit(starter.trainer, "self.model(points), arms)", scaled)
    starter.train()
    if cause == "no record":
        for name in ("first_steps.jsonl", "metrics.jsonl"):
            (starter.folder / name).unlink()
    env = {cause: "0.5"}
    refused = starter.samerun("fork", RUN, "--at", "12", "--out_dir", "my fork", status=status, **env)
    starter.paste(command_in(refused), **env)
    assert files.summary(starter.root / "my fork")["status"] == "finished"
    assert "deviation" in (starter.root / "my fork/run.json").read_text() or files.deviations(starter.root / "my fork")


# Flags that an error asks for.


def test_trusting_another_persons_run(starter, tmp_path):
    starter.train("--pause_at", "5", "--set", "notes={'made by': 'os.getcwd'}")
    other_user = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    words = ["replay", RUN, "--iter", "3"]
    words += flags_after("around it, add", starter.samerun(*words, status=2, **other_user))
    words += flags_after("for these keys:", starter.samerun(*words, status=2, **other_user))
    assert "To go on without this step" in starter.samerun(*words, **other_user)


def test_the_flags_that_an_export_asks_for(starter):
    starter.train("--pause_at", "12")
    export = ["export", RUN, "--output", "my weights"]
    starter.samerun(*export)
    [weights] = (starter.root / "my weights").glob("*.pt")
    export += flags_after("or pass", starter.samerun(*export, status=2))
    refused = starter.samerun(*export, "--checkpoint", "7", status=2)
    listed = ["--checkpoint", re.search(r"one of: (.*)\.", refused)[1]]
    for flags in (flags_after("Give", refused), listed):
        weights.write_text("older")
        starter.samerun(*export, *flags)
        files.assert_same_bits(torch.load(weights), files.load(starter.folder)["model"])


def test_the_flags_that_a_launch_asks_for(starter):
    example = flags_after("For example:", starter.train("--set", "optim.lr", status=2))
    starter.train(*example, "--pause_at", "5")
    assert files.load(starter.folder)["optimizer"]["param_groups"][0]["initial_lr"] == 3e-4
    going_on = starter.train(*example, "--pause_at", "7")
    starter.train(*flags_after("To start afresh, give", going_on), "--pause_at", "2")
    assert files.summary(starter.folder)["iter"] == 2
