"""The losses and the updates of dpo and grpo, against TRL's on the same tiny models."""

import pytest
import torch

from framework.tasks.dpo import DPOTrainer
from framework.tasks.grpo import GRPOTrainer
from tests.support import files, post_training
from tests.support.huggingface import says, write_rows
from tests.support.post_training import ROWS, brevity, digits
from tests.tasks.test_architectures import save_tiny

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

RATE, STEPS = 0.05, 3
LORA = {"r": 2, "target_modules": "all-linear"}
FORMS = {
    "conversations": lambda row: {
        "prompt": [says("user", row["prompt"])],
        **{side: [says("assistant", row[side])] for side in ("chosen", "rejected")},
    },
    "whole conversations": lambda row: {
        side: [says("user", row["prompt"]), says("assistant", row[side])] for side in ("chosen", "rejected")
    },
    "texts": lambda row: {"prompt": row["prompt"], **{side: f" {row[side]}" for side in ("chosen", "rejected")}},
    "whole texts": lambda row: {side: f"{row['prompt']} {row[side]}" for side in ("chosen", "rejected")},
}


@pytest.fixture(scope="module")
def trl():
    return pytest.importorskip("trl")


def tiny(folder, name):
    save_tiny(folder / name, name)
    config = transformers.AutoConfig.from_pretrained(folder / name)
    if getattr(config, "output_router_logits", False):
        config.update({"output_router_logits": False, "router_aux_loss_coef": 0.0})
        config.save_pretrained(folder / name)
    return str(folder / name)


def ours(kind, task, model, folder, data, steps=STEPS, **changes):
    """Every step has all the rows, so their order does not matter."""
    changes = {"data": {"train": data}, "eval": {}, "optim": {"name": "SGD", "lr": RATE}, **changes}
    configs = post_training.config(task, model, folder / "run", **changes)
    configs["train"] |= {"iters": steps, "micro_batch_size": 2} | changes.get("train", {})
    return kind(configs)


def theirs(trainer_class, config_class, our_trainer, model, folder, rows, arguments, **more):
    """It starts from our first weights, which with LoRA are random."""
    import datasets
    import peft

    options = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    options |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    options |= {"logging_steps": 1, "max_steps": STEPS, "gradient_checkpointing": False}
    has_lora = hasattr(our_trainer.model, "peft_config")
    trainer = trainer_class(
        model,
        args=config_class(folder / "trl", model_init_kwargs={"dtype": torch.float32}, **options | arguments),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **LORA) if has_lora else None,
        **more,
    )
    trainer.model.load_state_dict(our_trainer.model.state_dict())
    return trainer


def history(trainer, name):
    return [row[name] for row in trainer.state.log_history if "loss" in row]


def curve(folder, name):
    return list(files.curve(folder / "run", f"train/{name}").values())


def assert_same_update(our_trainer, their_trainer, first):
    moved, expected = (
        torch.cat([(weight - first[name]).flatten() for name, weight in trainer.model.state_dict().items()])
        for trainer in (our_trainer, their_trainer)
    )
    assert expected.norm() > 1e-3 and (moved - expected).norm() < 1e-3 * expected.norm()


def weights(trainer):
    return {name: weight.clone() for name, weight in trainer.model.state_dict().items()}


@pytest.mark.parametrize(
    ("name", "form", "lora", "options", "arguments"),
    [
        *(("llama", form, None, {}, {}) for form in FORMS),
        ("qwen3", "conversations", LORA, {"beta": 0.5}, {"beta": 0.5}),
        ("gemma2", "whole texts", None, {"loss": "ipo", "beta": 2.0}, {"loss_type": ["ipo"], "beta": 2.0}),
        ("granite", "texts", LORA, {"loss": "ipo"}, {"loss_type": ["ipo"]}),
        (
            "gpt2",
            "conversations",
            None,
            {"sft_weight": 0.3},
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]},
        ),
        ("mixtral", "conversations", None, {}, {}),
        # TRL's "sigmoid" has no smoothing. With one pair in a batch, its "aot" is the smoothed sigmoid loss.
        (
            "opt",
            "conversations",
            None,
            {"label_smoothing": 0.2},
            {
                "loss_type": ["aot"],
                "label_smoothing": 0.2,
                "per_device_train_batch_size": 1,
                "gradient_accumulation_steps": 5,
            },
        ),
    ],
)
def test_dpo(trl, tmp_path, name, form, lora, options, arguments):
    model, rows = tiny(tmp_path, name), list(map(FORMS[form], ROWS[:5]))
    data = {"name": "preferences", "path": write_rows(tmp_path / "rows.jsonl", rows)}
    data |= {"template": False} if form == "texts" else {}
    mine = ours(DPOTrainer, "dpo", model, tmp_path, data, lora=lora, dpo=options, language_model={"chunk_size": 64})
    arguments = {"per_device_train_batch_size": 5, **arguments}
    other, first = theirs(trl.DPOTrainer, trl.DPOConfig, mine, model, tmp_path, rows, arguments), weights(mine)
    mine.train(), other.train()
    names = {"loss": "loss", "margin": "rewards/margins", "log_prob/chosen": "logps/chosen"}
    for own, of_trl in (names | {"reward/rejected": "rewards/rejected"}).items():
        assert curve(tmp_path, own) == pytest.approx(history(other, of_trl), rel=1e-3, abs=1e-4), own
    assert curve(tmp_path, "accuracy")[1:] == pytest.approx(history(other, "rewards/accuracies")[1:])
    assert_same_update(mine, other, first)


class Recording(GRPOTrainer):
    def generate(self, prompts, seeds):
        answers = super().generate(prompts, seeds)
        for prompt, answer in zip(prompts, answers, strict=True):
            RECORDED.setdefault((self.num_iterations, *prompt), []).append(answer)
        return answers


RECORDED = {}


def only_for_some(completions, chosen, **_):
    return [
        None if date < "1990" else float(len(str(answer)) % 3) for answer, date in zip(completions, chosen, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "lora", "options", "arguments"),
    [
        ("llama", None, {}, {}),
        ("qwen3", LORA, {"beta": 0.5, "temperature": 0.7}, {"beta": 0.5, "temperature": 0.7}),
        (
            "gemma2",
            None,
            {"updates": 3, "epsilon": 0.01, "epsilon_high": 0.02, "beta": 0.1},
            {"num_iterations": 3, "epsilon": 0.01, "epsilon_high": 0.02, "beta": 0.1, "max_steps": 3 * STEPS},
        ),
        (
            "gpt_neox",  # not GPT-2, whose positions TRL shifts by its padding in front
            None,
            {"cut_off": "mask", "scale_rewards": "none"},
            {"mask_truncated_completions": True, "scale_rewards": "none"},
        ),
        ("mixtral", None, *[{"scale_rewards": "batch", "reward_weights": [2.0, 0.5, 1.0]}] * 2),
    ],
)
def test_grpo_given_the_same_answers(trl, tmp_path, name, lora, options, arguments):
    model, rewards = tiny(tmp_path, name), [digits, brevity, only_for_some]
    settings = transformers.GenerationConfig(
        eos_token_id=list(range(1, 40)), pad_token_id=0
    )  # so that some answers end
    settings.save_pretrained(model)
    rows = [{"prompt": [says("user", row["prompt"])], "chosen": row["chosen"]} for row in ROWS[:5]]
    data = {"name": "prompts", "path": write_rows(tmp_path / "rows.jsonl", rows)}
    options = {"rewards": rewards, "generations": 3, "max_new_tokens": 8, **options}
    mine = ours(Recording, "grpo", model, tmp_path, data, lora=lora, grpo=options, language_model={"chunk_size": 64})
    updates = options.get("updates", 1)

    class Given(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            _, *rest = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            return [RECORDED[(self.state.global_step // updates, *prompt)].pop() for prompt in prompt_ids], *rest

    arguments = {"per_device_train_batch_size": 15, "num_generations": 3, "max_completion_length": 8, **arguments}
    other = theirs(Given, trl.GRPOConfig, mine, model, tmp_path, rows, arguments, reward_funcs=rewards)
    first = weights(mine)
    RECORDED.clear()
    mine.train(), other.train()

    def by_iteration(name):
        return torch.tensor(history(other, name), dtype=torch.float64).view(STEPS, updates).mean(1).tolist()

    names = {"loss": "loss", "clipped": "clip_ratio/region_mean"} | ({"kl": "kl"} if "beta" in options else {})
    for own, of_trl in names.items() if updates == 1 else [("loss", "loss"), ("kl", "kl")]:
        assert curve(tmp_path, own) == pytest.approx(by_iteration(of_trl), rel=1e-3, abs=1e-4), own
    names = {"reward": "reward", "length": "completions/mean_length", "cut_off": "completions/clipped_ratio"}
    for own, of_trl in (names | {"reward/only_for_some": "rewards/only_for_some/mean"}).items():
        logged = [row[of_trl] for row in other.state.log_history if of_trl in row]
        assert curve(tmp_path, own) == pytest.approx(logged, rel=1e-5, abs=1e-6), own
    assert 0 < sum(curve(tmp_path, "cut_off")) < STEPS and (min(curve(tmp_path, "clipped")) > 0) == (updates > 1)
    assert_same_update(mine, other, first)
