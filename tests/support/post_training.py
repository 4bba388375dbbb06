"""Tiny runs of dpo and grpo."""

import json

from framework.tasks.dpo import DPOTrainer
from framework.tasks.grpo import GRPOTrainer
from tests.support import toy
from tests.support.huggingface import DATES

PAIRS = DATES / "pairs_val.jsonl"
ROWS = [json.loads(line) for line in PAIRS.read_text().splitlines()]


def digits(completions, **_):
    texts = (answer if isinstance(answer, str) else answer[0]["content"] for answer in completions)
    return [sum(map(str.isdigit, text)) / 4 for text in texts]


def brevity(completion_ids, chosen, **_):
    return [-abs(len(ids) - len(date)) / 10 + ids[0] / 300 for ids, date in zip(completion_ids, chosen, strict=True)]


class Eventful:
    happen = toy.Toy.happen

    def after_step(self):
        self.happen(self.num_iterations)


class DPO(Eventful, DPOTrainer):
    pass


class GRPO(Eventful, GRPOTrainer):
    pass


def config(task, model, out_dir=None, lora=None, **changes):
    data = {"name": "preferences" if task == "dpo" else "prompts", "path": str(PAIRS)}
    own = {
        "model": {"name": "huggingface", "model": str(model), **({"lora": lora} if lora else {})},
        "data": {"train": data, "evaluate": {"val": {"name": "subset", "dataset": data, "stop": 5}}},
        "optim": {"name": "AdamW", "lr": 3e-3, "clip_grad_norm": 1.0},
        "train": {"batch_size": 5, "iters": 4, "log_every": 1},
        "checkpoint": {"every": 2},
        "eval": {"every": 2, "batch_size": 2},
        task: {} if task == "dpo" else {"rewards": [digits, brevity], "generations": 3, "max_new_tokens": 6},
    }
    return toy.config(out_dir, **own | changes)


def build(task, model, out_dir, **changes):
    return {"dpo": DPO, "grpo": GRPO}[task](config(task, model, out_dir, **changes))


def train(task, model, out_dir, **changes):
    """Or resume, if there is a checkpoint. Returns the exit status."""
    try:
        build(task, model, out_dir, trainer_mode="train_resume", **changes).train()
    except SystemExit as stop:
        return stop.code
    return 0


def texts(folder):
    """The tables of answers, by iteration."""
    lines = (folder / "predictions/train/answers.text.jsonl").read_text().splitlines()
    return {row["iter"]: row["rows"] for row in map(json.loads, lines)}
