"""The terminal, a search's files and the page name the same winner."""

import json
import os
import re
import runpy
import shlex
import shutil

import pytest

from framework import Study
from tests.support import files, toy
from tests.support.project import TOY
from tests.support.searches import LOSS, Search
from tests.support.tracked import samerun

pytestmark = pytest.mark.slow

# val/score is what the config's "scores" has for its seed.
SCORED = (
    TOY
    + """
@register_task("toy")
class Scored(Toy):
    def derive_metrics(self, metrics):
        return {"score": self.configs["scores"][self.configs["seed"] % len(self.configs["scores"])]}

trainer_configs = config(scores=[1.0], note="a", seed=0, train__iters=6)
"""
)
SCORE = "metric: {name: val/score, goal: maximize}\n"
NASTY = "=<b>%{x}</script>" + " and a long tail" * 4


@pytest.fixture
def study(project, capsys, monkeypatch):
    project.write_config(SCORED)
    monkeypatch.chdir(project.root)
    return Search(project, capsys)


def winner_in_best_py(study):
    best = runpy.run_path(study.folder / "best/best.py")
    return int(re.match(r"Trial (\d+)", best["__doc__"])[1]), best["trainer_configs"]


def assert_one_story(study, page, printed, number):
    trial, config = winner_in_best_py(study)
    assert trial == number and f"(trial {number}," in printed
    assert printed.partition("\ntrial ")[2].splitlines()[1].split()[0] == str(number)
    listed = samerun(study.capsys, "runs", study.folder)
    assert listed.splitlines()[1].startswith(f"trial-{number} ") and f"trial {number} wins" in listed
    assert page.texts(".winner .name") == [f"trial {number}"] and page.column("run")[0] == f"trial-{number}"
    assert f"optim.lr={config['optim.lr']}" in page.texts(".winner .settings li")
    [by_trial] = [title for title in page.texts("figcaption span") if title.endswith("by trial")]
    [star] = [trace for trace in page.chart(by_trial) if trace.get("marker", {}).get("symbol") == "star"]
    thick = max(page.chart("Parallel coordinates"), key=lambda trace: trace["line"]["width"])
    assert star["x"] == [number] and star["marker"]["color"] == thick["line"]["color"] == page.colour(f"trial-{number}")


def test_a_tie_goes_to_the_first_trial_and_its_command_trains_it(study, report, project):
    printed = study.write(f"{SCORE}method: grid\nparameters: {{optim.lr: {{values: [0.03, 0.05, 0.08]}}}}").run()
    page = report(study.folder)
    assert_one_story(study, page, printed, 0)
    assert "It ties with trial 1, trial 2" in page.find(".winner").text
    project.config.write_text(project.config.read_text() + 'trainer_configs["seed"] = 9\n')
    assert project.command(*shlex.split(page.find(".winner code").text)[1:])[0] == 0
    files.assert_same_state(study.folder / "best", study.folder / "trial-0")


def test_with_repeats_the_best_mean_wins_and_not_the_best_single_score(study, report):
    scores = {0.01: [0.9, 0.1], 0.02: [0.5, 0.7], 0.03: [0.7, 0.5]}
    settings = [{"optim.lr": lr, "scores": by_seed} for lr, by_seed in scores.items()]
    printed = study.write(f"{SCORE}repeats: 2\nexperiments: {settings}").run("--workers=2")
    for _ in range(2):
        page = report(study.folder)
        assert_one_story(study, page, printed, 3)
        assert page.texts(".winner .score") == ["val/score 0.6, the mean of 2 seeds"]
        assert page.column("mean of seeds") == ["0.6"] * 4 + ["0.5"] * 2
        assert page.chart("val/score by trial")[0]["y"] == [0.5, 0.6, 0.6]
        record = json.loads((study.folder / "study.json").read_text())
        for part in (record, *record["trials"]):  # as the first release wrote it
            part.pop("repeats", None), part.pop("setting", None)
        (study.folder / "study.json").write_text(json.dumps(record))


def test_settings_that_differ_in_a_secret_are_not_taken_for_seeds_of_one(study, capsys):
    study.write(f"{SCORE}repeats: 2\nmethod: grid\nparameters: {{api_key: {{values: [a, b]}}}}").run("--set=api_key=c")
    assert "the mean of 2 seeds" in samerun(capsys, "runs", study.folder)


def test_the_runs_of_a_study_with_no_metric_are_ranked_like_any_others(tmp_path, capsys):
    def train(config):
        return toy.train(os.environ["SAMERUN_TRIAL_DIR"], optim__lr=config["lr"])

    Study(train, {"lr": [1e-5, 0.05]}, folder=tmp_path).run()
    assert samerun(capsys, "runs", tmp_path).splitlines()[1].startswith("trial-1")


def test_a_search_on_the_training_loss_is_ranked_by_it(study, report):
    experiments = "[{optim.lr: 0.0001, scores: [0.9]}, {optim.lr: 0.1, scores: [0.1]}]"
    study.write(f"metric: {{name: train/loss, goal: minimize}}\nexperiments: {experiments}")
    printed = study.run("--set=eval.monitor=val/score", "--set=eval.mode=max")
    page = report(study.folder)
    assert_one_story(study, page, printed, 1)
    assert page.column("train/loss (best)") == [f"{float(loss):.4g}" for loss in study.column("train/loss")[::-1]]


def test_pruned_and_failed_trials_say_so(study, report, capsys):
    experiments = "[{}, {optim.lr: 1e-7, train.iters: 1000000}, {model.width: -1}, {optim.lr: 1e37}]"
    study.write(f"{LOSS}early_terminate: {{type: hyperband, min_iter: 2}}\nexperiments: {experiments}").run()
    page = report(study.folder)
    assert page.column("status") == ["finished", "pruned", "failed", "failed"]
    causes = dict(zip(page.texts(".failure b"), page.texts(".failure .cause"), strict=True))
    assert "negative dimension" in causes["trial-2"] and "not finite" in causes["trial-3"]
    listed = samerun(capsys, "runs", study.folder)
    assert all(f"{name}: {cause}" in listed for name, cause in causes.items())

    page = report(study.folder, "--filter=status=pruned")
    assert page.texts(".winner .name") == ["trial 0"] and not page.texts(".failure")
    assert {trace.get("meta") for trace in page.chart("val/loss by trial")} == {None, "trial-1"}


def test_importances_say_what_they_rest_on_and_long_labels_are_whole(study, report):
    grid = f"{{optim.lr: {{values: [1e-4, 0.05]}}, note: {{values: ['{NASTY}', b, c, d]}}}}"
    study.write(f"{LOSS}method: grid\nparameters: {grid}").run("--workers=2")
    assert study.column("note")[0] == f"'{NASTY}"
    page = report(study.folder)
    [bars] = page.chart("Parameter importances")
    assert bars["y"][0] == "optim.lr" and bars["x"][0] > 0.6
    assert re.search("variation in score between 8 settings", page.figure("Parameter importances").text)
    assert len(page.chart("Parallel coordinates")) == 8 and NASTY in page.column("note")
    assert NASTY.replace(" ", "") in [label.replace(" ", "") for label in page.texts(".wide .annotation-text")]
    assert not any(page.each("#runs td", "e.scrollWidth > e.clientWidth"))
    page.toggle("trial-5")
    assert len(page.chart("Parallel coordinates")) == 7 and len(page.chart("val/loss by trial")) == 1 + 7


@pytest.mark.parametrize("metric", [SCORE, LOSS.replace("minimize", "maximize")], ids=["tie", "no tie"])
def test_a_populations_winner_is_the_one_in_its_schedule(study, report, project, capsys, metric):
    population = Search(project, capsys, "pbt")
    rules = "population: 3\ninterval: 2\nparameters: {optim.lr: {min: 0.001, max: 0.5}}\n"
    printed = population.write(
        f"{metric}{rules}initial: [{{optim.lr: 0.1}}, {{optim.lr: 0.05}}, {{optim.lr: 0.001}}]"
    ).run()
    best = json.loads((population.folder / "best_schedule.json").read_text())
    history = json.loads((population.folder / "history.json").read_text())
    assert history.pop("goal") == "maximize" and f"The winner is member {best['member']}" in printed
    for _ in range(2):
        page, run = report(population.folder), f"member-{best['member']}"
        assert page.texts(".winner .name") == [f"member {best['member']}"] and page.column("run")[0] == run
        assert page.column(f"{best['metric']} (last)")[0] == f"{best['score']:.4g}"
        (population.folder / "history.json").write_text(json.dumps(history))  # as the first release wrote it
    assert samerun(capsys, "runs", population.folder).splitlines()[1].startswith(run)
    line = page.chart("Schedule of optim.lr")[-1]
    assert line["y"] == [turn["values"]["optim.lr"] for turn in best["schedule"]]
    assert (line["line"]["shape"], line["line"]["color"]) == ("hvh", page.colour(run))
    assert page.chart("Family tree")[-1]["y"] == [turn["member"] for turn in best["schedule"]]
    assert [tick.text for tick in page.figure("Family tree").find_elements("css selector", ".ytick")] == ["0", "1", "2"]
    shutil.copytree(population.folder, copy := project.root / "a copy", symlinks=True)
    assert f"member {best['member']} wins" in samerun(capsys, "runs", copy)
    assert "bit for bit" in samerun(capsys, *shlex.split(page.find(".winner code").text)[1:])


def test_of_leased_run_the_best_is_named_with_a_command_that_leaves_it_alone(study, report, project):
    for lr in (0.0001, 0.05):
        assert project.call(f"--set=optim.lr={lr}", "--set=api_key=hunter2", f"--out_dir=runs/lr {lr}")[0] == 0
    toy.train(project.root / "runs/script", optim__lr=1e-5)
    page = report("runs")
    project.config.write_text(project.config.read_text() + 'trainer_configs["seed"] = 9\n')
    assert page.texts(".winner .name") == ["lr 0.05"] and "hunter2" not in page.browser.page_source
    assert project.command(*shlex.split(page.find(".winner code").text)[1:])[0] == 0
    files.assert_same_state(project.root / "runs/lr 0.05-again", project.root / "runs/lr 0.05")
