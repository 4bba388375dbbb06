"""dpo and grpo: the reference, the rewards, and what else a run of them does."""

import asyncio
import json
import math

import pytest
import torch

from framework import UsageError
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files, huggingface, post_training
from tests.support.huggingface import says
from tests.support.post_training import PAIRS, ROWS, brevity, build, digits, texts
from trainers.transformer import Transformer

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

LORA, IDS = {"r": 2, "lora_dropout": 0.5}, torch.arange(3, 19)[None]
BOTH = pytest.mark.parametrize("task", ["dpo", "grpo"])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return huggingface.saved_model(tmp_path_factory.mktemp("model"))


def trained(task, model, folder, **changes):
    (trainer := build(task, model, folder, **changes)).train()
    return trainer


def log_probs(trainer, of_reference=False):
    with torch.no_grad(), trainer.without_dropout():
        return (trainer.reference_log_probs if of_reference else trainer.log_probs)(IDS[:, :-1], IDS[:, 1:])


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    """A finished LoRA run."""
    folder, chat = tmp_path_factory.mktemp("tuned"), {"name": "chat", "path": str(huggingface.DATES / "val.jsonl")}
    configs = post_training.config("dpo", llama, folder, LORA, data={"train": chat}, eval={})
    LanguageModelTrainer({key: value for key, value in configs.items() if key != "dpo"}).train()
    return str(folder)


@pytest.mark.parametrize(
    ("lora", "changes", "is_copied"),
    [
        (None, {}, True),
        (LORA, {}, False),
        (LORA | {"use_dora": True, "modules_to_save": ["norm"]}, {}, False),
        (LORA, {"optim__freeze": ["*lora_A*"]}, False),
        (LORA | {"init_lora_weights": "pissa"}, {}, True),
        (LORA | {"init_lora_weights": False}, {}, True),
        (LORA, {"pretrained": None}, True),
    ],
    ids=str,
)
def test_the_reference_stays_the_model_that_the_run_started_as(tmp_path, llama, tuned, lora, changes, is_copied):
    changes = {"pretrained": tuned} if "pretrained" in changes else changes
    trainer = build("dpo", llama, tmp_path, lora=lora, **changes)
    first, frozen = log_probs(trainer), {n: p.clone() for n, p in trainer.model.named_parameters() if "lora_A" in n}
    trainer.train()
    torch.testing.assert_close(log_probs(trainer, of_reference=True), first, rtol=0, atol=1e-6)
    assert (log_probs(trainer) - first).abs().max() > 1e-4 and bool(trainer.auxiliary_models) == is_copied
    assert files.curve(tmp_path, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-6)  # with no dropout either
    if "optim__freeze" in changes:
        assert all(trainer.model.get_parameter(n).equal(p) for n, p in frozen.items())
        assert not any(trainer.model.get_parameter(name).requires_grad for name in frozen)


def test_a_step_does_not_call_eval_which_would_swap_kernels(tmp_path, llama, monkeypatch):
    trainer, modes = build("dpo", llama, tmp_path, eval={}, data__evaluate=None), []
    switch = transformers.PreTrainedModel.train
    monkeypatch.setattr(
        transformers.PreTrainedModel, "train", lambda m, mode=True: modes.append(mode) or switch(m, mode)
    )
    trainer.train()
    assert modes and all(modes) and all(module.training for module in trainer.model.modules())


def test_weights_that_are_unfrozen_beneath_the_adapter_stop_the_run(tmp_path, llama):
    trainer = build("dpo", llama, tmp_path, lora=LORA)
    trainer.model.model.model.norm.requires_grad_()
    with pytest.raises(UsageError, match=r"unfrozen .*norm"):
        log_probs(trainer, of_reference=True)


@pytest.mark.parametrize(
    ("task", "changes", "cause"),
    [
        ("dpo", {"dpo": {"loss": "ipo", "label_smoothing": 0.1}}, "label_smoothing is for"),
        ("dpo", {"language_model": {"z_loss": 0.1}}, "z-loss"),
        ("dpo", {"data__train": {"name": "chat", "path": str(huggingface.DATES / "val.jsonl")}}, '"chosen" and'),
        ("grpo", {"grpo": {}}, "grpo.rewards is missing"),
        ("grpo", {"grpo__rewards": []}, "is empty"),
        ("grpo", {"grpo__generations": 1}, "greater than 1"),
        ("grpo", {"grpo__reward_weights": [1.0]}, "for each of digits, brevity"),
        ("grpo", {"grpo__reward_weights": {"digit": 1.0}}, "for each of digits, brevity"),
        ("grpo", {"train__auxiliary_models": {"reference": {}}}, "while beta is 0"),
        ("grpo", {"data__train": {"name": "preferences", "path": str(PAIRS)}}, 'the name "prompts"'),
        ("grpo", {"grpo__rewards": "someone/reward-model"}, "is a model"),
        ("grpo", {"grpo__rewards": lambda log_metric: log_metric("reward", 1)}, "logs itself"),
        ("grpo", {"num_generations": 4}, "Did you mean grpo.generations"),
        ("dpo", {"beta": 0.5}, "Did you mean dpo.beta"),
        ("grpo", {"data__train": ["a text"] * 5}, "Make it a dict"),
    ],
)
def test_mistakes_in_the_config(tmp_path, llama, task, changes, cause):
    with pytest.raises((UsageError, RuntimeError), match=cause):
        trained(task, llama, tmp_path, **changes)


def test_answers_that_could_outgrow_a_table_of_positions_are_refused_at_once(tmp_path):
    model = {"name": "huggingface", "architecture": "gpt2", "tokenizer": "bytes", "n_positions": 160}
    model |= {"n_embd": 8, "n_layer": 1, "n_head": 1}
    rows = {"name": "prompts", "path": huggingface.write_rows(tmp_path / "a.jsonl", [{"prompt": "a" * 100}])}
    configs = post_training.config("grpo", "", tmp_path / "run", grpo__max_new_tokens=100) | {"model": model}
    with pytest.raises(UsageError, match=r"no room for grpo\.max_new_tokens"):
        post_training.GRPO(configs | {"data": {"train": rows}})


def test_transformers_own_checkpointing_would_do_nothing_and_is_refused(tmp_path, llama):
    class Checkpointed(post_training.DPO):
        def build_model(self):
            (model := super().build_model()).gradient_checkpointing_enable()
            return model

    with pytest.raises(UsageError, match=r"train\.activation_checkpointing"):
        Checkpointed(post_training.config("dpo", llama, tmp_path))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@BOTH
def test_rows_of_any_dataset_train_as_the_file_does(tmp_path, llama, task):
    trained(task, llama, tmp_path / "file")
    trained(task, llama, tmp_path / "list", data={"train": ROWS, "evaluate": {"val": ROWS[:5]}})
    files.assert_same_state(tmp_path / "list", tmp_path / "file")
    assert files.curve(tmp_path / "list", "val/loss") == files.curve(tmp_path / "file", "val/loss")
    trained(task, llama, tmp_path / "stream", data={"train": Stream(), "evaluate": {"val": ROWS[:5]}})
    assert len(files.curve(tmp_path / "stream", "train/loss")) == 4


@BOTH
def test_how_a_step_is_cut_changes_only_the_rounding(tmp_path, llama, task):
    changes = {"dpo": {"dpo__sft_weight": 0.5}, "grpo": {"grpo__scale_rewards": "batch", "grpo__updates": 2}}[task]
    changes |= {"optim": {"name": "SGD", "lr": 0.1}}
    trained(task, llama, tmp_path / "whole", **changes)
    trained(task, llama, tmp_path / "cut", train__micro_batch_size=2, eval__batch_size=3, **changes)
    for whole, cut in zip(files.rows(tmp_path / "whole"), files.rows(tmp_path / "cut"), strict=True):
        assert cut == pytest.approx(whole, rel=1e-3, abs=1e-5)


def test_a_model_of_ones_own_learns_from_a_reward(tmp_path):
    def many_digits(completions):
        return [sum(map(str.isdigit, text)) for text in completions]

    rows = {"name": "prompts", "path": str(PAIRS), "tokenizer": "bytes", "template": False}
    rows["path"] = huggingface.write_rows(tmp_path / "rows.jsonl", [{"prompt": word} for word in ("a", "bb", "ccc")])
    configs = post_training.config("grpo", "", tmp_path, data={"train": rows, "evaluate": {"val": rows}})
    configs["model"] = {"name": Transformer, "vocabulary": 260, "context": 16, "width": 16, "layers": 1, "heads": 2}
    configs["grpo"] |= {"rewards": many_digits, "generations": 8, "max_new_tokens": 4}
    configs["train"]["iters"], configs["optim"]["lr"], configs["eval"]["every"] = 30, 0.02, 10
    post_training.GRPO(configs).train()
    rewards = files.curve(tmp_path, "val/reward")
    assert files.curve(tmp_path, "train/reward")[1] < 0.5 and rewards[30] > 3
    assert files.summary(tmp_path)["best"]["metrics"]["val/reward"] == max(rewards.values())


def test_a_reward_is_called_as_trl_calls_it(tmp_path, llama):
    calls = []

    def watched(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        calls.append((prompts, json.loads(json.dumps(completions)), columns, trainer_state.global_step))
        log_metric("seven", 7)
        log_extra("tokens", list(map(len, completion_ids)))
        completions.clear()  # which no other function may notice
        return torch.arange(len(prompts))

    async def slow(completions, bonus):
        await asyncio.sleep(0)
        return [bonus] * len(completions)

    asked = [says("user", "Well?")]
    rewards = {"watched": watched, "slow": {"name": slow, "bonus": 4}}
    options = {"rewards": rewards, "reward_weights": {"slow": 0.5}, "generations": 3, "max_new_tokens": 4}
    trained("grpo", llama, tmp_path, data={"train": [{"prompt": asked, "gold": 1}]}, grpo=options, eval={})
    prompts, completions, columns, step = calls[-1]
    assert (prompts, columns, step) == ([asked] * 3, {"gold": [1] * 3}, 3)
    shown, row = texts(tmp_path)[4], files.rows(tmp_path)[-1]
    assert [row[f"train/{name}"] for name in ("reward", "reward/watched", "reward/slow", "seven")] == [3, 1, 4, 7]
    assert [(r["prompt"], r["reward"], r["watched"]) for r in shown[:2]] == [
        ("user: Well?", 2, 0),
        ("user: Well?", 3, 1),
    ]
    assert [[says("assistant", r["answer"])] for r in shown[9:]] == calls[-2][1] and shown[0]["tokens"] in "1234"
    assert completions != calls[-2][1]  # the one prompt comes five times in the step, with other answers each time


@pytest.mark.parametrize(
    ("result", "kind", "cause"),
    [
        (lambda: 1 / 0, RuntimeError, "failed on .*ZeroDivisionError"),
        (lambda: [0, math.nan, 1], UsageError, "gave nan for the answer"),
        (lambda: torch.tensor([0, 1, math.inf]), UsageError, "gave inf for the answer"),
        (lambda: ["1", 0, 0], UsageError, "gave '1' for the answer"),
        (lambda: 1.0, UsageError, "gave 1.0 for the 3 answers"),
        (lambda: [1.0], UsageError, r"gave \[1.0\] for the 3 answers"),
        (lambda: [1.0, None, None], UsageError, "gave None for the answer"),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_reward_that_fails_stops_the_run_and_names_the_row(tmp_path, llama, result, kind, cause, is_async):
    def picky(chosen, **_):
        return result() if chosen[0] == ROWS[6]["chosen"] else [0, 1, 2]

    async def later(**arguments):
        return picky(**arguments)

    with pytest.raises(kind, match=cause) as raised:
        trained("grpo", llama, tmp_path, grpo__rewards=later if is_async else picky, train__batch_size=100)
    assert "pairs_val.jsonl:7 (sample 6 of the training set)" in str(raised.value)


@pytest.mark.parametrize(
    "changes", [{"grpo__rewards": lambda prompts: [0.1] * 3}, {"grpo__rewards": lambda prompts: [None] * 3}]
)
def test_answers_that_tie_teach_nothing(tmp_path, llama, changes):
    trained("grpo", llama, tmp_path, **changes)
    assert set(files.curve(tmp_path, "train/grad_norm").values()) == {0}
    assert set(files.curve(tmp_path, "train/tied").values()) == {1}


def test_a_reward_gets_the_values_of_a_table_and_none_for_a_column_of_another_file(tmp_path, llama):
    pytest.importorskip("pyarrow")
    (tmp_path / "rows.csv").write_text("prompt,answer,price\n12,19,0.1\n")
    other = huggingface.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": 3, "price": 2.5, "code": "x"}])
    parts, seen = [{"name": "table", "path": str(tmp_path / "rows.csv")}, {"name": "prompts", "path": other}], set()

    def watched(prompts, answer, price, code):
        seen.add(repr((prompts[0], answer[0], price[0], code[0])))
        return [0, 1, 2]

    trained(
        "grpo", llama, tmp_path, data={"train": {"name": "concat", "datasets": parts}}, eval={}, grpo__rewards=watched
    )
    assert seen == {"('12', 19, 0.1, None)", "('a', 3, 2.5, 'x')"}


class Curriculum:
    def __init__(self):
        self.calls, self.weight = 0, torch.rand(()).item()

    def __call__(self, completion_ids):
        self.calls += 1
        return [self.weight * (ids[0] % (2 + self.calls // 8)) for ids in completion_ids]


def test_a_reward_class_is_built_under_the_seed_and_keeps_its_state_across_a_stop(tmp_path, llama):
    for folder, changes in (("unbroken", {}), ("broken", {"events": {1: "SIGTERM"}}), ("broken", {})):
        post_training.train("grpo", llama, tmp_path / folder, grpo__rewards=Curriculum, **changes)
    files.assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("stop", [{"pause_at": 2}, {"events": {3: "SIGTERM"}, "eval__every": 1}])
def test_the_best_checkpoint_is_sought_anew_when_the_reward_changes(tmp_path, llama, stop):
    rewards = {"brevity": brevity, "penalty": lambda prompts: [-100] * len(prompts)}
    post_training.train("grpo", llama, tmp_path, grpo__rewards=rewards, grpo__reward_weights={"penalty": 0.0}, **stop)
    post_training.train("grpo", llama, tmp_path, grpo__rewards=rewards)
    assert files.summary(tmp_path)["best"]["metrics"]["val/reward"] < -90


def test_a_model_that_reads_its_padding_gets_one_prompt_at_a_time(tmp_path, llama):
    model = {
        "name": "huggingface",
        "architecture": "rwkv",
        "tokenizer": llama,
        "hidden_size": 16,
        "num_hidden_layers": 2,
    }
    trainer = post_training.GRPO(post_training.config("grpo", "", tmp_path) | {"model": model})
    with torch.no_grad():
        for weight in trainer.model.parameters():
            weight.normal_()
    prompts = [[5, 6, 7, 8, 9], [10, 11], [12, 13]]
    alone = [trainer.generate([ids], [seed])[0] for seed, ids in enumerate(prompts)]
    assert trainer.generate(prompts, [0, 1, 2]) == alone and build("grpo", llama, tmp_path)._may_pad


def test_a_run_whose_answers_are_all_masked_is_stopped(tmp_path, llama):
    class Endless(post_training.GRPO):
        def generate(self, prompts, seeds):
            return [[5 + seed % 200] * 6 for seed in seeds]

    trainer = Endless(post_training.config("grpo", llama, tmp_path, grpo__cut_off="mask", grpo__beta=0.1))
    first = log_probs(trainer)
    with pytest.raises(UsageError, match="masks every answer"):
        trainer.train()
    assert log_probs(trainer).equal(first) and set(files.curve(tmp_path, "train/cut_off").values()) == {1}


@BOTH
@pytest.mark.parametrize(
    "changes",
    [{"train__precision": "bf16"}, {"train__precision": "fp16"}, {"train__activation_checkpointing": True}],
    ids=str,
)
def test_lora_with_other_arithmetic_makes_about_the_same_update(tmp_path, llama, task, changes):
    shared = {"lora": LORA, "optim": {"name": "SGD", "lr": 0.1}, "train__iters": 1, "eval": {}, f"{task}__beta": 0.1}
    shared |= {"language_model": {"chunk_size": 64}}
    runs = (trained(task, llama, tmp_path / str(n), **shared, **more) for n, more in enumerate(({}, changes)))
    plain, other = (torch.cat([p.flatten() for n, p in run.model.named_parameters() if "lora_B" in n]) for run in runs)
    assert 0 < (plain - other).norm() + 1e-12 < 0.05 * plain.norm()


@pytest.mark.slow
@BOTH
def test_a_compiled_model_still_turns_its_adapter_off_for_the_reference(tmp_path, llama, task):
    torch.compiler.reset()
    shared = {"lora": LORA, "optim": {"name": "SGD", "lr": 1.0}, f"{task}__beta": 0.5}
    trained(task, llama, tmp_path / "plain", **shared)
    trained(task, llama, tmp_path / "compiled", train__compile={"backend": "eager"}, **shared)
    plain, compiled = (
        files.curve(tmp_path / name, {"dpo": "train/margin", "grpo": "train/kl"}[task])
        for name in ("plain", "compiled")
    )
    assert plain[4] != 0 and compiled == pytest.approx(plain, rel=1e-3)


def test_stages_keep_the_first_reference_and_may_bring_one_in(tmp_path, llama):
    stages = [{"iters": 2}, {"iters": 2, "grpo": {"beta": 0.1, "rewards": [digits]}}]
    trainer = build("grpo", llama, tmp_path, train={"batch_size": 3, "log_every": 1, "stages": stages})
    first = log_probs(trainer)
    trainer.train()
    assert log_probs(trainer, of_reference=True).equal(first) and not log_probs(trainer).equal(first)
    assert files.curve(tmp_path, "train/kl")[3] > 0 and list(files.curve(tmp_path, "train/reward/brevity")) == [1, 2]


def predicted(trainer):
    return [json.loads(line) for line in trainer.write_predictions()["val"].read_text().splitlines()]


def test_dpo_predicts_what_it_evaluates_and_answers_bare_prompts(tmp_path, llama):
    trainer = trained("dpo", llama, tmp_path / "a", eval__generate={"max_new_tokens": 3})
    rows, metrics = predicted(trainer), files.rows(tmp_path / "a")[-1]
    for name in ("margin", "accuracy", "log_prob/chosen"):
        assert sum(row[name] for row in rows) / 5 == pytest.approx(metrics[f"val/{name}"], rel=1e-4)
    for name in ("chat", "prompts"):
        file = huggingface.write_rows(
            tmp_path / "new.jsonl", [{k: row[k] for k in ("system", "prompt")} for row in ROWS[:5]]
        )
        changes = {"data__predict": {"val": {"name": name, "path": file}}, "eval__generate": {"max_new_tokens": 3}}
        other = build("dpo", llama, tmp_path / name, **changes)
        other.model.load_state_dict(trainer.model.state_dict())
        assert [row["text"] for row in predicted(other)] == [row["text"] for row in rows]


def test_grpo_predicts_the_greedy_answer_with_its_rewards(tmp_path, llama):
    trainer = trained("grpo", llama, tmp_path)
    for row, sample in zip(predicted(trainer), trainer.eval_data["val"], strict=True):
        ids = trainer.model.generate(torch.tensor([sample["prompt_ids"]]), max_new_tokens=6, do_sample=False)
        answer = ids[0, len(sample["prompt_ids"]) :].tolist()
        assert row["text"] == trainer.tokenizer.decode(answer, skip_special_tokens=True)
        assert row["reward"] == pytest.approx(digits([row["text"]])[0] + brevity([answer], [sample["chosen"]])[0])


@BOTH
@pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])
def test_the_export_is_the_trained_model(llama, exported, task, lora):
    train, export, out = exported
    configs = post_training.config(task, llama, lora=lora, **{f"{task}__beta": 0.1})
    configs[task] |= {"rewards": ["tests.support.post_training.brevity"]} if task == "grpo" else {}
    model = train(task, configs).model.eval()
    assert export()[0] == 0
    opener = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    torch.testing.assert_close(opener.from_pretrained(out)(IDS).logits, model(IDS).logits)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == huggingface.CHATML
