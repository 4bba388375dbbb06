"""A study trains the stages that its trials share once, and each trial is still the run that its config gives."""

from collections import Counter

import pytest

from tests.support import files, staged
from tests.support.project import wait_for
from tests.support.searches import HELD, LOSS, Search

STAGES = [{"iters": 4}, {"iters": 3, "optim": {"lr": 0.01}}, {"iters": 2, "optim": {"scheduler": "linear"}}]
# Each step that is really taken leaves a line in steps.txt.
COUNTING = f"""
from tests.support import staged

@register_task("toy")
class Counting(Held):
    def after_step(self):
        with open(pathlib.Path(__file__).with_name("steps.txt"), "a") as file:
            print(self.stage, file=file)
        super().after_step()

trainer_configs = staged.config(stages={STAGES}, checkpoint__keep=1)
"""
TREE = """
method: grid
parameters:
  optim.weight_decay: {values: [0.0, 0.1]}
  train.stages.1.optim.lr: {values: [0.01, 0.03]}
  train.stages.2.iters: {values: [1, 2]}
"""


@pytest.fixture
def study(project, capsys):
    project.write_config(HELD + COUNTING)
    return Search(project, capsys)


def steps_by_stage(study):
    return dict(Counter(map(int, (study.project.folder / "steps.txt").read_text().split())))


def assert_equals_lone_run(study, number, stages, **changes):
    staged.train(alone := study.project.root / f"alone-{number}", stages, checkpoint__keep=1, **changes)
    files.assert_same_run(study.folder / f"trial-{number}", alone)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_tree_of_trials(study, workers):
    out = study.write(LOSS + TREE).run("--dry_run")
    assert "trained once: 32 iterations in place of 68, which is the cost of 3.76 runs" in str(out)
    study.run(f"--workers={workers}")
    assert study.column("state") == ["finished"] * 8
    assert steps_by_stage(study) == {0: 2 * 4, 1: 4 * 3, 2: 4 * (1 + 2)}
    for number in range(8):
        stages = [
            STAGES[0],
            {"iters": 3, "optim": {"lr": [0.01, 0.03][number // 2 % 2]}},
            STAGES[2] | {"iters": 1 + number % 2},
        ]
        assert_equals_lone_run(study, number, stages, optim__weight_decay=[0.0, 0.1][number // 4])


def test_a_trial_takes_over_no_value_of_the_one_that_it_forks_from(study):
    study.write(LOSS + "experiments:\n- {train.stages.2.optim.lr: 0.5}\n- {train.stages.2.iters: 3}")
    study.run("--count=1")
    hold = study.project.write("hold 8", "")
    command = study.start()
    wait_for(study.held, "the second trial")
    command.end()
    hold.unlink()
    study.run()
    assert steps_by_stage(study)[0] == 4
    assert_equals_lone_run(study, 1, [*STAGES[:2], STAGES[2] | {"iters": 3}])


def test_when_the_first_trial_fails_the_next_trains_the_shared_stages(study):
    study.write(LOSS + "method: grid\nparameters: {train.stages.2.optim.freeze: {values: [absent, body, head]}}")
    study.run("--workers=2")
    assert study.column("state") == ["failed", "finished", "finished"]
    assert steps_by_stage(study) == {0: 4, 1: 3, 2: 4}


def test_trials_are_ranked_by_the_stages_in_which_they_differ(study):
    study.write(LOSS + "method: grid\nparameters: {train.stages.2.optim.lr: {values: [30.0, 3.0]}}").run()
    for number, score in enumerate(map(float, study.column("val/loss"))):
        curve = files.curve(study.folder / f"trial-{number}", "val/loss")
        assert score == pytest.approx(curve[9]) and score > curve[7]
    assert "Trial 1," in (study.folder / "best/best.py").read_text()


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("train.stages.1.optim.lrr", "Did you mean optim.lr"),
        ("train.stages.5.optim.lr", "train.stages.5"),
        ("train.iters", "set train.stages.2.iters"),
    ],
)
def test_keys_that_fit_no_stage_are_refused_before_any_trial(study, key, words):
    assert words in str(study.write(LOSS + f"method: grid\nparameters: {{{key}: {{values: [1, 2]}}}}").run(status=2))
    assert not study.folder.exists()
