"""The time of a step of DPO and of GRPO against TRL's, with the same model, batch and lengths."""

import functools
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from framework.tasks.dpo import DPOTrainer
from framework.tasks.grpo import GRPOTrainer
from tools.benchmark.rounds import in_processes, in_turns, ratio

_VOCABULARY, _WIDTH, _LAYERS = 32_768, 256, 4
_PROMPT, _ANSWER, _GENERATIONS = 48, 32, 8
_STEPS = 4  # the first is not timed
_LR, _CLIP, _LORA = 1e-5, 1.0, {"r": 8, "target_modules": "all-linear"}
_MOST_ROUNDS = 5


class _Case(NamedTuple):
    task: str
    samples: int  # pairs or prompts in a step
    micro_batches: int = 1
    has_lora: bool = False
    beta: float = 0.1


_CASES = {
    "DPO": _Case("dpo", 4),
    "DPO with LoRA": _Case("dpo", 4, has_lora=True),
    "GRPO": _Case("grpo", 2, beta=0.0),
    "GRPO with LoRA and a KL term": _Case("grpo", 2, has_lora=True),
    "GRPO in four micro-batches": _Case("grpo", 4, micro_batches=4, beta=0.0),
}


def _saved_model() -> str:
    """A Llama with random weights, which all but never ends an answer, and a tokenizer with a token for each word."""
    import tokenizers
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": _WIDTH, "intermediate_size": 3 * _WIDTH, "num_hidden_layers": _LAYERS}
    sizes |= {"num_attention_heads": 4, "vocab_size": _VOCABULARY, "pad_token_id": 0, "eos_token_id": 1}
    config, folder = transformers.AutoConfig.for_model("llama", **sizes), tempfile.mkdtemp(dir=".")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)  # type: ignore[no-untyped-call]
    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, _VOCABULARY))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")  # type: ignore[no-untyped-call]
    tokenizer.save_pretrained(folder)
    return folder


def _rows(case: _Case) -> list[dict[str, str]]:
    draw = random.Random(0)

    def text(length: int) -> str:
        return "".join(f" w{draw.randrange(2, _VOCABULARY)}" for _ in range(length))

    sides = ("chosen", "rejected") if case.task == "dpo" else ()
    return [{"prompt": text(_PROMPT), **{side: text(_ANSWER) for side in sides}} for _ in range(case.samples * _STEPS)]


def _characters(completions: list[str], **_: Any) -> list[float | None]:
    return list(map(len, completions))


def _samerun(model: str, case: _Case, ends: list[float]) -> None:
    def after_step(_: Any) -> None:
        ends.append(time.perf_counter())

    sampling = {"rewards": _characters, "generations": _GENERATIONS, "max_new_tokens": _ANSWER}
    configs = {
        "out_dir": tempfile.mkdtemp(dir="."),
        "model": {"name": "huggingface", "model": model, "lora": case.has_lora and _LORA},
        "data": {"train": _rows(case)},
        case.task: {"beta": case.beta, **(sampling if case.task == "grpo" else {})},
        "optim": {"name": "AdamW", "lr": _LR, "weight_decay": 0.0, "fused": True, "clip_grad_norm": _CLIP},
        "train": {"batch_size": case.samples, "micro_batch_size": case.samples // case.micro_batches, "iters": _STEPS},
        "checkpoint": {"enabled": False},
    }
    type("Timed", (DPOTrainer if case.task == "dpo" else GRPOTrainer,), {"after_step": after_step})(configs).train()


def _trl(model: str, case: _Case, ends: list[float]) -> None:
    """Without its gradient checkpointing, which is on by default and would slow it down."""
    import datasets
    import peft
    import transformers
    import trl

    class Timed(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    options: dict[str, Any] = {"optim": "adamw_torch_fused", "learning_rate": _LR, "max_grad_norm": _CLIP}
    options |= {"lr_scheduler_type": "constant", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_steps": _STEPS, "beta": case.beta}
    options |= {"gradient_accumulation_steps": case.micro_batches, "model_init_kwargs": {"dtype": torch.float32}}
    shared: dict[str, Any] = {"train_dataset": datasets.Dataset.from_list(_rows(case)), "callbacks": [Timed()]}
    shared["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM", **_LORA) if case.has_lora else None  # type: ignore[arg-type]
    size = case.samples // case.micro_batches
    if case.task == "dpo":
        trl.DPOTrainer(model, args=trl.DPOConfig("run", per_device_train_batch_size=size, **options), **shared).train()
        return
    options |= {"num_generations": _GENERATIONS, "max_completion_length": _ANSWER}
    arguments = trl.GRPOConfig("run", per_device_train_batch_size=size * _GENERATIONS, **options)
    trl.GRPOTrainer(model, _characters, arguments, **shared).train()


def _seconds(way: Any, model: str, case: _Case) -> float:
    way(model, case, ends := list[float]())
    return statistics.median(b - a for a, b in itertools.pairwise(ends))


def seconds_in_turns(case: _Case, rounds: int) -> list[list[float]]:
    """In one process, so that both have the settings that Samerun gives to the allocator."""
    model, ways = _saved_model(), {"Samerun": _samerun, "TRL": _trl}
    results = in_turns({name: functools.partial(_seconds, way, model, case) for name, way in ways.items()}, rounds)
    return [results[name] for name in ways]


def steps(rounds: int) -> Iterator[str]:
    for name, case in _CASES.items():
        ours, theirs = in_processes(1, seconds_in_turns, case, min(rounds, _MOST_ROUNDS))
        yield f"A step of {name}, over TRL's {statistics.median(theirs):.2f} s: {ratio(ours, theirs)}"
