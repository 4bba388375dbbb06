"""`samerun runs` over seeds and folds: its figures, and how each format prints them."""

import csv
import io
import json
import random
import shutil
import subprocess
from itertools import product

import pytest

import framework
from tests.support.stored_runs import store
from tests.support.tracked import samerun

NASTY = ["[a]_b & 50% #1 $x^2$ {~}", "*c* | <b>`d`</b> \\input{e} --f _g_ &amp;", '(λ=1) "é"\n=1']


def rows(capsys, *arguments):
    return {row["name"]: row for row in json.loads(samerun(capsys, "runs", *arguments, "--group", "--json"))}


def fill(root, folds=(None,), seeds=range(3)):
    draw = random.Random(0)
    for (name, width), seed, fold in product({"old": 1, "new": 2}.items(), seeds, folds):
        score = 0.5 + 0.2 * width + draw.random() / 20 - (fold or 0) / 10
        store(root / f"{name}-{seed}-{fold}", score, name, seed, fold, best=score + 0.01, width=width)


def edit(folder, **changes):
    file = folder / "summary.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_seeds_give_pandas_figures_and_scipys_paired_interval(tmp_path, capsys):
    stats, _ = pytest.importorskip("scipy.stats"), pytest.importorskip("pandas")
    fill(tmp_path, seeds=range(5))
    scores = framework.read_runs(tmp_path).pivot(index="seed", columns="width", values="val/accuracy")
    new = rows(capsys, tmp_path, "--baseline=old")["new"]
    low, high = stats.ttest_rel(scores[2], scores[1]).confidence_interval()
    expected = [scores[2].mean(), scores[2].std(), 5, (scores[2] - scores[1]).mean(), low, high]
    kinds = ("", " std", " count", " difference", " low", " high")
    assert [new[f"val/accuracy{kind}"] for kind in kinds] == pytest.approx(expected)


def test_folds_give_the_corrected_interval(tmp_path, capsys):
    stats, _ = pytest.importorskip("scipy.stats"), pytest.importorskip("pandas")
    fill(tmp_path, folds=range(3))
    scores = framework.read_runs(tmp_path).pivot(index=["seed", "fold"], columns="width", values="val/accuracy")
    gains = scores[2] - scores[1]
    of_folds, of_seeds = gains.groupby("fold").mean().var() * (1 / 3 + 1 / 2), gains.groupby("seed").mean().var() / 3
    freedom = (of_folds + of_seeds) ** 2 / (of_folds**2 / 2 + of_seeds**2 / 2)
    low, high = stats.t.interval(0.95, freedom, gains.mean(), (of_folds + of_seeds) ** 0.5)
    line = f"new & 9 & \\textbf{{{scores[2].mean():.3f} $\\pm$ {scores[2].std():.3f}}} & "
    line += f"{gains.mean():+.3f} [{low:+.3f}, {high:+.3f}] \\\\"
    assert line in samerun(capsys, "runs", tmp_path, "--baseline=old", "--digits=3", "--latex").splitlines()


@pytest.mark.parametrize(
    ("fold", "flags", "at"),
    [(None, [], "best"), (None, ["--at=last"], "last"), (0, [], "last"), (0, ["--at=best"], "best")],
)
def test_every_format_says_which_evaluation_it_has(tmp_path, capsys, fold, flags, at):
    store(tmp_path, 0.25, fold=fold, best=0.75)
    score = {"best": "0.75", "last": "0.25"}[at]
    for form in ([], ["--group"], ["--markdown"], ["--latex"]):
        text = samerun(capsys, "runs", tmp_path, *flags, *form)
        assert f"val/accuracy ({at})" in text and score in text
    for form in ([], ["--group"]):
        (row,) = csv.DictReader(io.StringIO(samerun(capsys, "runs", tmp_path, *flags, *form, "--csv")))
        assert (row["at"], row["val/accuracy"]) == (at, score)
    pytest.importorskip("pandas")
    frame = framework.read_runs(tmp_path, at=at if flags else None)
    assert frame.loc[0, ["at", "val/accuracy"]].tolist() == [at, float(score)]


def test_a_run_with_no_best_is_not_said_to_have_one(tmp_path, capsys):
    store(tmp_path / "a", 0.5, summary={"best": None})
    assert "val/accuracy (last)" in samerun(capsys, "runs", tmp_path, "--at=best")
    store(tmp_path / "b", 0.5, width=2)
    assert "val/accuracy (best or last)" in samerun(capsys, "runs", tmp_path)


def bold_rows(capsys, *arguments):
    lines = samerun(capsys, "runs", *arguments, "--markdown").splitlines()
    return [line.split()[1] for line in lines if "**" in line]


@pytest.mark.parametrize(
    ("metric", "bold"),
    [("val/accuracy", ["new"]), ("val/loss", ["new"]), ("val/accuracy_gap", []), ("val/accuracy_gap:min", ["old"])],
)
def test_the_best_is_bold_only_if_the_direction_is_known(tmp_path, capsys, metric, bold):
    fill(tmp_path)
    assert bold_rows(capsys, tmp_path, "--at=last", f"--metric={metric}") == bold


def test_the_runs_own_mode_counts_more_than_a_name(tmp_path, capsys):
    fill(tmp_path)
    for folder in tmp_path.iterdir():
        edit(folder, mode="min")
    assert bold_rows(capsys, tmp_path) == ["old"]


def test_means_that_print_alike_are_both_bold_and_other_test_data_has_its_own_best(tmp_path, capsys):
    for name, score, data in [("a", 0.901, "x"), ("b", 0.899, "x"), ("c", 0.8, "x"), ("d", 0.5, "y"), ("e", 0.4, "y")]:
        store(tmp_path / name, score, name, kind=name, summary={"data_digests": {"val": data}})
    assert bold_rows(capsys, tmp_path, "--digits=2") == ["a", "b", "d"]


def test_rows_that_were_scored_on_other_folds_or_fewer_samples_do_not_compete(tmp_path, capsys):
    for name, score, cut in [("a", 0.7, "by patient"), ("b", 0.6, "by patient"), ("leaky", 0.9, "by visit")]:
        store(tmp_path / name, score, name, kind=name, summary={"data_digests": {"folds": cut}})
    store(tmp_path / "few", 1.0, "few", eval={"max_batches": 1}, summary={"data_digests": {"folds": "by patient"}})
    assert bold_rows(capsys, tmp_path) == ["a"]


@pytest.mark.parametrize("status", ["stopped", "failed", "pruned", "running"])
def test_an_unfinished_run_is_left_out_and_every_format_says_so(tmp_path, capsys, status):
    for seed, score in enumerate([0.8, 0.9, 0.1]):
        store(tmp_path / f"new{seed}", score, "new", seed, width=2)
        store(tmp_path / f"old{seed}", [0.5, 0.7, 0.9][seed], "old", seed)
    edit(tmp_path / "new2", status=status)
    new, gap = rows(capsys, tmp_path, "--baseline=old")["new"], f"1 {status.replace('running', 'dead')} run(s)"
    assert [new["val/accuracy"], new["val/accuracy difference"]] == pytest.approx([0.85, 0.25])
    assert (new["count"], new["val/accuracy pairs"], new["lacks"]) == (2, 2, gap)
    for form in ("--group", "--markdown", "--latex", "--csv"):
        assert gap in samerun(capsys, "runs", tmp_path, "--group", form)
    assert "2$^\\dagger$" in samerun(capsys, "runs", tmp_path, "--latex") and not bold_rows(capsys, tmp_path)

    store(tmp_path / "again", 0.7, "new", 2, width=2)
    assert rows(capsys, tmp_path)["new"]["lacks"] is None and bold_rows(capsys, tmp_path) == ["new"]


def test_a_score_that_is_not_finite_is_marked(tmp_path, capsys):
    fill(tmp_path)
    edit(tmp_path / "new-0-None", best={"metrics": {"val/accuracy": None}})
    text = samerun(capsys, "runs", tmp_path, "--markdown")
    assert "(n=2)†" in text and "no finite val/accuracy" in text and "**" not in text


def test_a_seed_that_was_run_twice_counts_once(tmp_path, capsys):
    for name, seed, score in [("a", 0, 0.1), ("b", 0, 0.3), ("c", 1, 0.8)]:
        store(tmp_path / name, score, seed=seed)
    row = rows(capsys, tmp_path)["net"]
    assert (row["count"], row["val/accuracy"]) == (2, pytest.approx(0.5))
    assert "count once, by their mean: a, b." in samerun(capsys, "runs", tmp_path, "--group")


def test_a_hard_fold_that_lacks_a_seed_does_not_raise_the_mean(tmp_path, capsys):
    for (name, gain), seed, fold in product({"old": 0, "new": 0.1}.items(), range(2), range(3)):
        store(tmp_path / f"{name}{seed}{fold}", [0.8, 0.8, 0.2][fold] + gain, name, seed, fold, gain=gain)
    shutil.rmtree(tmp_path / "new12")
    new = rows(capsys, tmp_path, "--baseline=old")["new"]
    assert [new["val/accuracy"], new["val/accuracy difference"]] == pytest.approx([0.7, 0.1])
    assert new["lacks"] == "fold 2 of seed 1"
    assert not any(row["lacks"] for row in rows(capsys, tmp_path, "--group-by=gain", "--group-by=fold").values())


@pytest.mark.parametrize(
    ("other", "note"),
    [
        ({"seed": 7, "fold": 0}, "no finished runs with the same seed"),
        ({"fold": 0, "folds": 5}, "other folds"),
        ({"fold": 0, "summary": {"data_digests": {"folds": "by ward"}}}, "other folds"),
    ],
)
def test_runs_that_cannot_be_paired_get_no_difference(tmp_path, capsys, other, note):
    store(tmp_path / "old", 0.5, "old", fold=0, summary={"data_digests": {"folds": "by patient"}})
    store(tmp_path / "new", 0.7, "new", width=2, **other)
    assert "val/accuracy difference" not in rows(capsys, tmp_path, "--baseline=old")["new"]
    assert note in samerun(capsys, "runs", tmp_path, "--baseline=old")


def test_a_baseline_for_each_dataset(tmp_path, capsys):
    for (dataset, level), (method, gain) in product({"a": 0.2, "b": 0.6}.items(), {"sgd": 1, "ours": 1.5}.items()):
        store(tmp_path / f"{dataset}{method}", level * gain, dataset=dataset, method=method)
    found = rows(capsys, tmp_path, "--baseline=method=sgd")
    gains = [found[f"dataset={dataset}, method=ours"]["val/accuracy difference"] for dataset in "ab"]
    assert gains == pytest.approx([0.1, 0.3])
    assert bold_rows(capsys, tmp_path, "--baseline=sgd") == ["b", "a"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--baseline=odl"], "names no rows. Give one of these: 'new', 'old'"),
        (["--group-by=widht"], "Did you mean 'width'"),
        (["--pool=widht"], "Did you mean 'width'"),
        (["--metric=val/acuracy"], "Did you mean 'val/accuracy'"),
        (["--metric=train/loss"], "add --at last"),
        (["--latex", "--csv"], "both write to standard output"),
        (["--filter=seed=9", "--latex"], "needs finished runs"),
    ],
)
def test_a_mistake(tmp_path, capsys, flags, message):
    fill(tmp_path)
    assert message in samerun(capsys, "runs", tmp_path, *flags, status=2)


@pytest.fixture
def nasty(tmp_path):
    for number, text in enumerate(NASTY):
        store(tmp_path / f"runs/{number}", -number / 10, **{"a_key%": text})
    store(tmp_path / "runs/stopped", 0.5, seed=1, summary={"status": "stopped"}, **{"a_key%": NASTY[2]})
    return tmp_path / "runs"


def test_users_text_stays_text_in_markdown(nasty, capsys):
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable("table")
    tokens = [token.children for token in parser.parse(samerun(capsys, "runs", nasty, "--markdown")) if token.children]
    cells = ["".join(part.content for part in parts) for parts in tokens[:12:3]]
    assert cells == ["a_key%", *(text.replace("\n", "\\n") for text in NASTY)]
    assert {part.type for parts in tokens for part in parts} == {"text", "strong_open", "strong_close"}


def test_users_text_stays_text_in_latex(nasty, capsys):
    lines = samerun(capsys, "runs", nasty, "--latex").splitlines()
    assert [line.split(" & ")[0] for line in lines if line.count(" & ") == 2] == [
        r"a\_key\%",
        r"{[}a{]}\_b \& 50\% \#1 \$x\textasciicircum{}2\$ \{\textasciitilde{}\}",
        r"{*}c{*} \textbar{} \textless{}b\textgreater{}\textasciigrave{}d\textasciigrave{}\textless{}/b\textgreater{} "
        r"\textbackslash{}input\{e\} -{}-f \_g\_ \&amp;",
        r"{}($\lambda$=1) \texttt{\char34}é\texttt{\char34}\textbackslash{}n=1",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(nasty, capsys, tmp_path):
    samerun(capsys, "runs", nasty, f"--baseline={NASTY[0]}", "--latex", tmp_path / "table.tex")
    paper = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(paper)
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout
