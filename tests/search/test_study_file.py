"""Reading study files, and what their distributions give."""

import math
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework import UsageError
from framework.config.overrides import with_values
from framework.search.algorithms.planning import Grid
from framework.search.pbt.file import read_pbt_file
from framework.search.space.distributions import Choice, Number
from framework.search.specs.study_file import read_study_file

stats = pytest.importorskip("scipy.stats")

WANDB = """\
program: train.py
project: cells
entity: lab
command: ["${env}", python, "${program}", "${args}"]
method: grid
metric: {name: val/loss, goal: minimize, target: 1e-3}
parameters:
  optim:
    parameters:
      lr: {values: [1e-4, 1.5E-3, .01]}
  train.batch_size: {min: 2, max: 3}
  tag: {value: 2024-01-05}
  model.norm: {values: [None, true, "1e-4"]}
"""


def read(tmp_path, content):
    file = tmp_path / "sweep.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_study_file(file)


def parameter(tmp_path, entry):
    return read(tmp_path, f"method: random\nparameters:\n  x: {entry}").parameters["x"]


def test_a_file_written_for_wandb(tmp_path):
    file = read(tmp_path, WANDB)
    points = list(Grid(file.parameters).walk())
    assert len(points) == 18 and file.metric.target == 0.001
    assert points[0] == {"optim.lr": 0.0001, "train.batch_size": 2, "tag": "2024-01-05", "model.norm": None}
    assert points[-1] == {"optim.lr": 0.01, "train.batch_size": 3, "tag": "2024-01-05", "model.norm": "1e-4"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    assert read(tmp_path, f"# é\n{WANDB}".replace("\n", "\r\n").encode(encoding)) == read(tmp_path, WANDB)


# W&B's definition of each, as a function of what it says is uniform or normal.
@pytest.mark.parametrize(
    ("entry", "undo", "reference"),
    [
        ("{min: -1.0, max: 3}", float, stats.uniform(-1, 4)),
        ("{distribution: log_uniform, min: -9, max: -2}", math.log, stats.uniform(-9, 7)),
        ("{distribution: log_uniform_values, min: 1e-4, max: 1e-1}", math.log10, stats.uniform(-4, 3)),
        ("{distribution: inv_log_uniform, min: 2, max: 5}", lambda x: math.log(1 / x), stats.uniform(2, 3)),
        (
            "{distribution: inv_log_uniform_values, min: 0.01, max: 10}",
            lambda x: math.log10(1 / x),
            stats.uniform(-1, 3),
        ),
        ("{distribution: normal, mu: 3, sigma: 2}", float, stats.norm(3, 2)),
        ("{distribution: log_normal, mu: -1}", math.log, stats.norm(-1, 1)),
        ("{distribution: beta, a: 2, b: 5}", float, stats.beta(2, 5)),
    ],
)
def test_continuous_distributions(tmp_path, entry, undo, reference):
    distribution = parameter(tmp_path, entry)
    for quantile in (0.03, 0.4, 0.9):
        assert undo(value := distribution.at(quantile)) == pytest.approx(
            reference.ppf(1 - quantile if "inv" in entry else quantile)
        )
        assert distribution.place(value) == pytest.approx(quantile)


@pytest.mark.parametrize(
    ("entry", "shares"),
    [
        ("{min: 1, max: 4}", dict.fromkeys((1, 2, 3, 4), 0.25)),
        ("{values: [a, b, c], probabilities: [0.7, 0, 0.3]}", {"a": 0.7, "c": 0.3}),
        ("{distribution: constant, value: 7}", {7: 1}),
        ("{distribution: q_uniform, min: 0.1, max: 0.3, q: 0.1}", {0.1: 0.25, 0.2: 0.5, 0.3: 0.25}),
        ("{distribution: q_log_uniform_values, min: 1, max: 16, q: 8}", {8: 0.896, 16: 0.104}),
        ("{distribution: q_log_uniform, min: 0, max: 1.1}", {1: 0.369, 2: 0.464, 3: 0.167}),
        ("{distribution: q_normal, sigma: 0.4}", {-1: 0.106, 0: 0.789, 1: 0.106}),
        ("{distribution: q_log_normal, sigma: 0.2}", {1: 0.979, 2: 0.021}),
        ("{distribution: q_beta, q: 0.5}", {0.0: 0.25, 0.5: 0.5, 1.0: 0.25}),
    ],
)
def test_discrete_distributions(tmp_path, entry, shares):
    distribution = parameter(tmp_path, entry)
    drawn = [distribution.at((n + 0.5) / 1000) for n in range(1000)]
    assert {value: drawn.count(value) / 1000 for value in set(drawn)} == pytest.approx(shares, abs=0.002)
    assert {type(value) for value in drawn} == {type(value) for value in shares}


@given(st.integers(1, 50), st.integers(8, 500), st.sampled_from([None, 1, 8, 0.25]), st.booleans(), st.randoms())
def test_no_draw_or_nudge_leaves_the_bounds(low, width, step, log, generator):
    number = Number(low, low + width, log, step)
    value = number.at(generator.choice([0, 1, generator.random()]))
    for _ in range(20):
        assert low <= value <= low + width and not (step and value % step)
        value = number.nudge(value, generator.choice([0.8, 1.2]))


def test_a_nudge_moves_small_integers_and_choices():
    assert [Number(0, 9, step=1).nudge(value, 1.2) for value in (0, 1, 5, 9)] == [1, 2, 6, 9]
    assert [Number(-9, 9, step=1).nudge(value, 0.8) for value in (-2, 1, 5)] == [-1, 0, 4]
    assert [Choice(["a", "b", "c"]).nudge("b", factor) for factor in (0.8, 1, 1.2)] == ["a", "b", "c"]


GRID = "method: grid\nparameters:\n  "
RANDOM = "method: random\nparameters:\n  "
BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (RANDOM + "x: {distribution: loguniform, min: 1, max: 2}", "Did you mean 'log_uniform'?"),
        (RANDOM + "x: {min: 2, max: 1}", "min (2) above its max (1)"),
        (RANDOM + "x: {min: 1}", "needs a number for max"),
        (RANDOM + "x:\n    min: 0,001\n    max: 1", "line 4 has 0,001"),
        (RANDOM + "x: {min: 0,001, max: 1}", "line 3 has 0,001"),
        (GRID + "x: {value: 1,500}", "has 1,500"),
        (GRID + "x:\n    values:\n    - 500\n    - 10 000", "line 6 has 10 000"),
        (GRID + "x: {values: [(64,64), (128, 128)]}", "between round brackets"),
        (GRID + "x: {values: [1,000]}", "no thousands separator"),
        (GRID + "x: {values: [1,000,2,500]}", "no thousands separator"),
        (GRID + "x: {values: [500, 1,500]}", "has 1,500"),
        (GRID + "x: {values: [0,5, 1,25]}", "has 0,5"),
        ("experiments: [{x: [1,000, 2,500]}]", "has 1,000"),
        ("```yaml\n" + GRID + "x: {value: 1}\n```", "Take out the lines with ```"),
        ("method:\u00a0grid\nparameters: {x: {value: 1}}", "no-break spaces"),
        (GRID + "x: {values: [1,\u00a02]}", "line 3 has a no-break space"),
        (RANDOM + "x: {distribution: log_uniform_values, min: 0, max: 1}", "Make it positive"),
        (RANDOM + "x: {distribution: log_uniform, min: 32, max: 1024}", "use log_uniform_values"),
        (RANDOM + "x: {distribution: q_uniform, min: 1, max: 3, q: 8}", "no multiple of q"),
        (RANDOM + "x: {min: 0.0, max: 1.0, q: 0.1}", "and no q"),
        (RANDOM + "x: {values: [1, 2], probabilities: [1, 1]}", "add up to 1"),
        (RANDOM + "x: {min: 0, max: .inf}", "finite numbers"),
        (GRID + "x: {min: 0.0, max: 1.0}", "continuous range"),
        (GRID + "x: {min: 1, max: 1001}\n  y: {min: 1, max: 1000}", "1,001,000 points"),
        (GRID + "x: [1, 2]", "{values: [1, 2]}"),
        (GRID + "x: {vaules: [1]}", "Did you mean 'values'?"),
        (GRID + "optim:\n    lr: {value: 1}", "write optim.lr"),
        (GRID + "x: {values: [0,1, 0,01]}", "decimals with a point"),
        (GRID + "x: {values: []}", "values as a list"),
        (GRID + "x: {value: 1}\n  x: {value: 2}", "line 4 repeats the key 'x'"),
        (GRID + "a.b: {value: 1}\n  a: {parameters: {b: {value: 2}}}", "a.b is given twice"),
        ("method: grid\nparamters: {x: {value: 1}}", "Did you mean 'parameters'?"),
        (GRID + "x: {value: 1}\nearly_terminte: {type: hyperband, min_iter: 1}", "Did you mean 'early_terminate'?"),
        (GRID + "x: {value: 1}\nearly_terminate: {type: hyperband, min_iter: 1, eat: 2}", "Did you mean 'eta'?"),
        (GRID + "x: {value: 1}\nmetric: {name: a, gaol: maximize}", "Did you mean 'goal'?"),
        (GRID + "x: {value: 1}\nmetric: {name: a, mode: max}", "'goal: maximize'"),
        (GRID + "x: {value: 1}\nmetric: {name: a}\ngoal: maximize", "Move it under metric"),
        (GRID + "x: {value: 1}\nmetric: {name: a, run_cap: 3}", "Move it to the top level"),
        (GRID + "x: {value: 1}\ny: {values: [1, 2]}", "indent it under parameters"),
        (GRID + "out_dir: {value: x}", "the launcher gives it"),
        (GRID + "seed: {values: [1, 2]}\nrepeats: 2", "repeats sets the seed"),
        (GRID + "x: {value: 1}\nrunCap: 3", "Did you mean 'run_cap'?"),
        (GRID + "x: {value: 1}\nmetric: {name: a, goal: max}", "Did you mean 'maximize'?|Choose from: maximize"),
        (GRID + "x: {value: 1}\nearly_terminate: {type: hyperband, min_iter: 1}", "needs a metric"),
        (GRID + "x: {value: 1}\nearly_terminate: {type: hyperband, max_iter: 9}", "max_iter and s"),
        ("method: bayes\nparameters: {x: {value: 1}}", "bayes needs a metric"),
        ("parameters: {x: {value: 1}}", "method is missing"),
        ("experiments: [{a: {b: 1}}, {a.b: 1.0}]", "experiment 2 is the same"),
        ("method: grid\nparameters:\n\tx: {value: 1}", "Indent with spaces"),
        ("# é\n".encode("latin-1") + WANDB.encode(), "Save it as UTF-8"),
        ("a: !!python/object/apply:os.getcwd []", "is not YAML"),
        ("a: &a [*a]", "holds itself"),
        pytest.param(BOMB, "stands for more", id="aliases"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="large"),
        ("", "has no keys"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, words):
    with pytest.raises(UsageError) as refusal:
        read(tmp_path, content)
    assert "sweep.yaml: " in str(refusal.value) and any(part in str(refusal.value) for part in words.split("|"))


def test_keys_that_wandb_warns_of_change_nothing(tmp_path, caplog):
    plain = WANDB + "early_terminate: {type: hyperband, min_iter: 2}\n"
    extra = plain.replace("min_iter: 2", "min_iter: 2, grace: 1").replace("target:", "unit: nats, target:")
    assert read(tmp_path, extra + "count: 4\nprogam: a.py\nrun_cap: 9") == read(tmp_path, plain + "run_cap: 9")
    assert [record.args[0] for record in caplog.records] == ["count", "progam", "metric.unit", "early_terminate.grace"]
    assert "use run_cap or --count" in caplog.text


def test_a_count_of_trials_is_the_cap(tmp_path):
    assert read(tmp_path, WANDB + "count: 4").run_cap == 4


def test_a_population_passes_over_unknown_keys_but_not_those_of_a_study(tmp_path):
    file, text = tmp_path / "pbt.yaml", "metric: {name: a}\npopulation: 2\ninterval: 1\nparameters: {x: {value: 1}}\n"
    file.write_text(text + "count: 3")
    assert list(read_pbt_file(file).content) == ["metric", "population", "interval", "parameters"]
    for line, words in (("run_cap: 3", "key run_cap"), ("fracton: 0.5", "Did you mean 'fraction'")):
        file.write_text(text + line)
        with pytest.raises(UsageError, match=words):
            read_pbt_file(file)


@pytest.mark.parametrize("order", [1, -1])
def test_a_dotted_key_goes_into_its_group(tmp_path, order):
    lines = ["model: {values: [Small, {name: Big, drop: 0, depth: 9}]}", "model.drop: {value: 0.5}"]
    points = Grid(read(tmp_path, GRID + "\n  ".join(lines[::order])).parameters).walk()
    models = [with_values({"model": {"name": "Old", "width": 3}}, point.items())["model"] for point in points]
    assert models == [{"name": "Small", "drop": 0.5}, {"name": "Big", "drop": 0.5, "depth": 9}]
    [values] = read(
        tmp_path, "experiments:\n- " + "\n  ".join(["model: Small", "model.drop: 0.5"][::order])
    ).experiments
    assert with_values({}, values.items()) == {"model": models[0]}


def test_a_key_may_be_both_nested_and_dotted_if_they_agree(tmp_path):
    file = read(tmp_path, GRID + "a.b: {value: 1}\n  a: {parameters: {b: {value: 1}, c: {value: 2}}}")
    assert list(Grid(file.parameters).walk()) == [{"a.b": 1, "a.c": 2}]


def test_a_huge_grid_is_fine_with_a_cap_and_is_never_listed(tmp_path):
    file = read(tmp_path, GRID + "".join(f"{key}: {{min: 1, max: 1000000}}\n  " for key in "abcd") + "\nrun_cap: 5")
    walk = Grid(file.parameters).walk(random.Random(0))
    assert statistics.fmean(next(walk)["a"] for _ in range(400)) == pytest.approx(500_000, rel=0.1)


def test_bounds_that_are_plainly_values_are_refused(tmp_path):
    with pytest.raises(UsageError, match=r"from 1\.0001 to 1\.1052.*use log_uniform_values"):
        parameter(tmp_path, "{distribution: log_uniform, min: 1e-4, max: 0.1}")


@pytest.mark.parametrize("kind", ["log_uniform", "q_log_uniform"])
@pytest.mark.parametrize(("low", "high"), [(1e-5, 1e-2), (0.2, 0.9), (0, 0.1), (1e-3, 10), (1, 100), (16, 256)])
def test_other_bounds_that_read_as_values_are_refused(tmp_path, kind, low, high):
    with pytest.raises(UsageError, match=f"use {kind}_values"):
        parameter(tmp_path, f"{{distribution: {kind}, min: {low}, max: {high}}}")


def test_a_population_that_has_begun_keeps_such_bounds(tmp_path):
    entry = "{distribution: log_uniform, min: 1e-5, max: 1e-2}"
    (file := tmp_path / "pbt.yaml").write_text(
        f"metric: {{name: a}}\npopulation: 2\ninterval: 1\nparameters:\n  x: {entry}"
    )
    with pytest.raises(UsageError, match="use log_uniform_values"):
        read_pbt_file(file)
    assert read_pbt_file(file, has_begun=True).parameters["x"].high == math.exp(0.01)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("[008, 010, 012, -07]", [8, 10, 12, -7]),
        ("[008,010]", [8, 10]),
        ("[1:1, 1:3, 1:30.5, 2024-01-05, =]", ["1:1", "1:3", "1:30.5", "2024-01-05", "="]),
        ("[64,128,256]", [64, 128, 256]),
        ("[16,32,\n    64,128]", [16, 32, 64, 128]),
        ("[0,0.1,0.05]", [0, 0.1, 0.05]),
        ("[[3,3], [64,128], [1,0]]", [[3, 3], [64, 128], [1, 0]]),
        ("[1_000, 0x10, -.5, 2e3, 1.5e-3, 2.]", [1000, 16, -0.5, 2000.0, 0.0015, 2.0]),
        ("[yes, no, null]", [True, False, None]),
        ("[no, fp16, off, false]", ["no", "fp16", "off", False]),
        ("['1,000', '010', v1.10]", ["1,000", "010", "v1.10"]),
    ],
)
def test_values_are_what_their_writer_sees(tmp_path, written, meant):
    assert repr(parameter(tmp_path, f"{{values: {written}}}").values) == repr(meant)


def test_the_method_and_the_goal_may_have_capitals(tmp_path):
    assert read(tmp_path, WANDB.replace("grid", "GRID").replace("minimize", "Minimize")) == read(tmp_path, WANDB)
