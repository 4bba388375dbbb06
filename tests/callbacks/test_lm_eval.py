"""The callback `lm_eval`, against the harness itself on the exported model. All its tasks are local files."""

import socket

import pytest
import yaml

from framework.config.risks import risk_of
from framework.errors import UsageError
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files, huggingface
from tests.support.groups import in_group
from tests.support.project import sets
from trainers.transformer import Transformer

transformers = pytest.importorskip("transformers")
pytest.importorskip("lm_eval")

ROWS = [
    {"q": f"{n} May {1990 + 7 * n}" + " x" * n, "a": ["1", f"{n}-05", "-", "May"], "right": n % 4} for n in range(23)
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "a",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "word": {"output_type": "loglikelihood", "doc_to_target": "{{a[1]}}", "metric_list": [{"metric": "perplexity"}]},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q", "num_fewshot": 0},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{q}} {{a[1]}}",
        "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 5, "min_new_tokens": 4},
        "filter_list": [{"name": "first", "filter": [{"function": "take_first"}]}],
        "metric_list": [{"metric": "letters", "aggregation": "mean", "higher_is_better": True}],
    },
}


@pytest.fixture(autouse=True)
def _no_network(monkeypatch):
    asked = []
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: asked.append(host) or [])
    yield
    assert not asked


def task_file(folder, name, **changes):
    data = {"data_files": {"test": huggingface.write_rows(folder / "rows.jsonl", ROWS)}}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "q"}
    text = yaml.safe_dump(task | {"fewshot_split": "test"} | TASKS[name] | changes)
    if name == "writing":  # a score that any other text would change
        (folder / "score.py").write_text("def of(row, texts):\n    return {'letters': sum(map(ord, texts[0]))}\n")
        text += "process_results: !function score.of\n"
    (folder / f"{name}.yaml").write_text(text)
    return str(folder / f"{name}.yaml")


def config(folder, **callback):
    texts = huggingface.write_rows(folder / "a.jsonl", [{"text": f"{row['q']} {row['a'][1]}"} for row in ROWS])
    text = {"name": "documents", "path": texts, "length": 16, "held_out": 0.3}
    callback = {"name": "lm_eval", "batch_size": 2, "num_fewshot": 1} | callback
    callback.setdefault("tasks", [task_file(folder, name) for name in TASKS])
    return {
        "model": {"name": "huggingface", "model": huggingface.saved_model(folder), "attention_dropout": 0.1},
        "data": {"train": text, "evaluate": {"val": text}},
        "optim": {"name": "AdamW", "lr": 0.05},
        "ema": {"decay": 0.5},
        "train": {"batch_size": 4, "micro_batch_size": 2, "iters": 8, "bitwise": True, "callbacks": [callback]},
        "eval": {"every": 4},
    }


def train(configs, folder):
    LanguageModelTrainer(configs | {"out_dir": folder}).train()


def scores(row):
    return {name: value for name, value in row.items() if name.startswith("lm_eval/")}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm_eval")
    train(configs := config(folder), folder / "run")
    return configs, folder / "run"


@pytest.mark.slow
def test_the_scores_are_those_of_the_harness_on_the_exported_model(project):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    configs = config(project.root)
    configs["eval"]["monitor"] = "lm_eval/word/perplexity"
    project.write_config(f"trainer_configs = {configs!r}", task="language_model")
    status, out, err = project.call()
    assert status == 0 and "requests" not in out + err, out + err
    best = files.summary(project.folder)["best"]
    assert best["metrics"]["lm_eval/word/perplexity"] == min(
        files.curve(project.folder, configs["eval"]["monitor"]).values()
    )
    exported = project.root / "exported"
    assert project.command("export", project.folder, "--format", "huggingface", "--output", exported)[0] == 0
    theirs = simple_evaluate(
        HFLM(str(exported), device="cpu"),
        tasks=configs["train"]["callbacks"][0]["tasks"],
        task_manager=TaskManager(include_defaults=False),
        num_fewshot=1,
        bootstrap_iters=0,
    )["results"]
    expected = {
        "lm_eval/choice/acc": theirs["choice"]["acc,none"],
        "lm_eval/choice/acc_norm": theirs["choice"]["acc_norm,none"],
        "lm_eval/word/perplexity": theirs["word"]["perplexity,none"],
        "lm_eval/writing/letters/first": theirs["writing"]["letters,first"],
    }
    for name in ("word_perplexity", "byte_perplexity", "bits_per_byte"):
        expected[f"lm_eval/rolling/{name}"] = theirs["rolling"][f"{name},none"]
    assert scores(best["metrics"]) == pytest.approx(expected, rel=1e-4) and all(expected.values())
    assert project.call("--trainer_mode", "eval", "--eval_path", project.folder)[0] == 0
    assert scores(files.rows(project.folder, "eval.jsonl")[-1]) == scores(files.rows(project.folder)[-1])
    status, out, err = project.call("--trainer_mode=train_resume", *sets(train__iters=12, train__callbacks__0__limit=3))
    assert status == 0 and "the search for the best evaluation starts again" in out, out + err


def test_it_changes_no_bit_of_the_run(tmp_path, reference):
    configs, folder = reference
    train(configs | {"train": configs["train"] | {"callbacks": []}}, tmp_path)
    files.assert_same_state(tmp_path, folder)
    rows = files.rows(folder)
    assert files.rows(tmp_path) == [{name: row[name] for name in row.keys() - scores(row)} for row in rows]
    assert [row["iter"] for row in rows if scores(row)] == [4, 8]


@pytest.mark.parametrize(("processes", "shard"), [(3, False), (2, True)])
@pytest.mark.slow
def test_the_scores_are_the_same_on_other_processes(tmp_path, reference, processes, shard):
    configs, folder = reference
    in_group(processes, train, configs | {"distributed": {"shard": shard}}, tmp_path)
    assert list(map(scores, files.rows(tmp_path))) == list(map(scores, files.rows(folder)))


def test_a_group_from_a_folder_with_a_chat_template(tmp_path, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    options = {"tasks": ["both"], "apply_chat_template": True, "limit": 0.5, "num_fewshot": 2}
    configs = config(tmp_path, **options, include_path=tmp_path)
    group = {"group": "both", "task": ["choice", "word"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    task_file(tmp_path, "word", metric_list=[{"metric": "perplexity"}, {"metric": "acc"}])
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)  # whose listing takes seconds
    monkeypatch.setattr("framework.huggingface.harness._manager", lambda path, _: {str(tmp_path): manager}[path])
    train(configs | {"optim": {"name": "SGD", "lr": 0}}, tmp_path / "run")
    theirs = simple_evaluate(
        HFLM(configs["model"]["model"], device="cpu"), task_manager=manager, bootstrap_iters=0, **options
    )
    ours = files.rows(tmp_path / "run")[-1]
    for task, metric in (("both", "acc"), ("word", "perplexity")):
        assert ours[f"lm_eval/{task}/{metric}"] == pytest.approx(theirs["results"][task][f"{metric},none"], rel=1e-4)


def test_a_model_of_your_own_in_stages(tmp_path):
    configs = config(tmp_path, tasks=task_file(tmp_path, "word"), max_length=16)
    tokenizer = configs["model"]["model"]
    configs["model"] = {"name": Transformer, "vocabulary": 300, "context": 16, "layers": 1, "heads": 2, "width": 8}
    configs["data"]["train"] |= {"tokenizer": tokenizer, "separate": False}
    train(configs, tmp_path / "whole")
    del configs["train"]["iters"]
    configs["train"]["stages"] = [{"iters": 4}, {"iters": 4}]
    train(configs, tmp_path / "staged")
    curve = files.curve(tmp_path / "staged", "lm_eval/word/perplexity")
    assert curve == files.curve(tmp_path / "whole", "lm_eval/word/perplexity") and curve[8] != curve[4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": ["helaswag"]}, "no task 'helaswag'. Did you mean 'hellaswag'"),
        ({"tasks": ["missing.yaml"]}, "missing.yaml does not exist"),
        ({"tasks": []}, '"tasks" should be'),
        ({"of_task": {"test_split": "dev"}}, "cannot load .*choice.yaml"),
        ({"of_task": {"unsafe_code": True}}, "runs code that the model writes"),
        ({"eval": {"monitor": "lm_eval/choice/ac", "mode": "max"}}, "Did you mean 'lm_eval/choice/acc'"),
        ({"data": {"evaluate": {}}}, "this run has none"),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(tmp_path, changes, message):
    configs = config(tmp_path)
    tasks = changes.get("tasks", [task_file(tmp_path, "choice", **changes.get("of_task", {}))])
    configs["train"]["callbacks"][0]["tasks"] = tasks
    for section in ("eval", "data"):
        configs[section] |= changes.get(section, {})
    with pytest.raises(UsageError, match=message):
        train(configs, tmp_path / "run")
    assert not list(tmp_path.glob("run/metrics.jsonl"))


@pytest.mark.parametrize(
    ("key", "value", "is_risky"),
    [
        ("train.callbacks.0.tasks", ["hellaswag", "tasks/mine.yaml"], True),
        ("train.stages.1.train.callbacks.0.tasks.2", "mine.YML", True),
        ("train.callbacks", [{"name": "lm_eval", "tasks": "mine", "include_path": "tasks"}], True),
        ("train.callbacks", [{"name": "lm_eval", "tasks": ["hellaswag"], "limit": 10}], False),
    ],
)
def test_a_task_file_in_a_remembered_value_counts_as_code(tmp_path, key, value, is_risky):
    assert bool(risk_of(key, value, tmp_path, {}, [])) == is_risky
