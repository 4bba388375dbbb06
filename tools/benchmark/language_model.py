"""A small Llama with a large vocabulary: the memory of a step, and its time against the Hugging Face Trainer's."""

import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from framework.tasks.language_model import LanguageModelTrainer
from tools.benchmark.rounds import in_processes, in_turns, ratio

_LENGTH, _LR, _CLIP = 512, 1e-3, 1.0


class _Size(NamedTuple):
    vocabulary: int
    width: int
    layers: int
    rows: int
    steps: int  # the first is not timed


_FOR_MEMORY = _Size(65_536, 128, 2, 8, 2)
_FOR_TIME = (_Size(256, 128, 2, 2, 8), _Size(65_536, 128, 2, 2, 3), _Size(32_768, 512, 2, 1, 3))
_MOST_ROUNDS = 3  # a round takes a quarter of a minute


def _model_and_samples(size: _Size) -> tuple[Any, list[dict[str, torch.Tensor]]]:
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": size.width, "intermediate_size": 3 * size.width, "num_hidden_layers": size.layers}
    sizes["num_attention_heads"] = 4
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=size.vocabulary, tie_word_embeddings=True, use_cache=False, **sizes
    )
    rows = torch.randint(size.vocabulary, (size.rows * size.steps, _LENGTH))
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    return model, [{"input_ids": ids, "labels": ids} for ids in rows]


def _bytes(name: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(name)).split()[1])


def _samerun(model: Any, samples: list[Any], size: _Size, ends: list[float]) -> None:
    class Timed(LanguageModelTrainer):
        def after_step(self) -> None:
            ends.append(time.perf_counter())

    configs = {
        "out_dir": tempfile.mkdtemp(dir="."),
        "model": model,
        "data": {"train": samples},
        "optim": {"name": "AdamW", "lr": _LR, "weight_decay": 0.0, "fused": True, "clip_grad_norm": _CLIP},
        "train": {"batch_size": size.rows, "iters": size.steps},
        "checkpoint": {"enabled": False},
    }
    Timed(configs).train()


def _hugging_face(model: Any, samples: list[Any], size: _Size, ends: list[float]) -> None:
    import transformers

    class Timed(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    options: dict[str, Any] = {"optim": "adamw_torch_fused", "learning_rate": _LR, "max_grad_norm": _CLIP}
    options |= {"lr_scheduler_type": "constant", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    options |= {"per_device_train_batch_size": size.rows, "max_steps": size.steps, "logging_nan_inf_filter": False}
    arguments = transformers.TrainingArguments("run", use_cpu=True, **options)
    transformers.Trainer(model, arguments, train_dataset=samples, callbacks=[Timed()]).train()


_WAYS: dict[str, Any] = {
    "Samerun": _samerun,
    "the Hugging Face Trainer": _hugging_face,
}


def measure(way: str, size: _Size) -> tuple[float, int]:
    """The seconds of a step, and the most bytes that training added to the process with its model."""
    model, samples = _model_and_samples(size)
    before, ends = _bytes("VmRSS"), list[float]()
    _WAYS[way](model, samples, size, ends)
    return statistics.median(b - a for a, b in itertools.pairwise(ends)), _bytes("VmHWM") - before


def seconds_in_turns(size: _Size, rounds: int) -> list[list[float]]:
    """In one process, so that both have the settings that Samerun gives to the allocator."""
    results = in_turns({way: functools.partial(measure, way, size) for way in _WAYS}, rounds)
    return [[seconds for seconds, _ in results[way]] for way in _WAYS]


def memory_and_step(rounds: int) -> Iterator[str]:
    """Memory hardly varies, so it has one round. It includes the gradients and AdamW's state."""
    tokens = _FOR_MEMORY.rows * _LENGTH
    logits = tokens * _FOR_MEMORY.vocabulary * 4
    shares = ", ".join(f"{way} {in_processes(1, measure, way, _FOR_MEMORY)[1] / logits:.2f}" for way in _WAYS)
    yield f"Memory of a step of {tokens:,} tokens, over one copy of its logits ({logits / 2**30:.0f} GiB): {shares}"
    for size in _FOR_TIME:
        ours, theirs = in_processes(1, seconds_in_turns, size, min(rounds, _MOST_ROUNDS))
        yield (
            f"A step of {size.rows * _LENGTH:,} tokens with a vocabulary of {size.vocabulary:,} and a width of "
            f"{size.width}, over the Hugging Face Trainer's {statistics.median(theirs):.3f} s: {ratio(ours, theirs)}"
        )
