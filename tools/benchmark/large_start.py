"""The memory that each rank needs to start a sharded Hugging Face model."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from framework.huggingface.loading import load_model
from framework.tasks.language_model import LanguageModelTrainer
from tools.benchmark.rounds import in_processes

_PROCESSES = 4
_SIZES = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "num_hidden_layers": 24}
_NEW: dict[str, Any] = {"name": "huggingface", "architecture": "llama", "vocab_size": 4096, **_SIZES}


class _OwnBuild(LanguageModelTrainer):
    """Rank 0 builds all of a model that comes from the user's own method."""

    def build_model(self) -> nn.Module:
        return super().build_model()


def _memory(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _save(folder: str) -> int:
    """In bfloat16 and several files, as large models are published. Returns its size in float32."""
    model: Any = load_model(auto_class="AutoModelForCausalLM", **{k: v for k, v in _NEW.items() if k != "name"})
    size = sum(parameter.nbytes for parameter in model.parameters())
    model.bfloat16().save_pretrained(folder, max_shard_size="100MB")
    return size


def _growth(task: type[LanguageModelTrainer], changes: dict[str, Any]) -> list[int]:
    """Of each rank's peak while the trainer is built. A tiny model goes first, so that imports do not count."""
    configs = {"data": {"train": [[1, 2]] * _PROCESSES}, "train": {"batch_size": _PROCESSES, "iters": 1}}
    configs |= {"distributed": {"shard": True}, "out_dir": "run"}
    task(configs | {"model": _NEW | {"hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 2}})
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = _memory("VmRSS")
    task(configs | changes)
    growths: list[Any] = [None] * _PROCESSES
    dist.all_gather_object(growths, _memory("VmHWM") - before)
    return growths


def memory_to_start(rounds: int) -> Iterator[str]:
    """Once, for it hardly varies."""
    with tempfile.TemporaryDirectory() as folder:
        size = in_processes(1, _save, folder)
        starts = {
            "random weights": {"model": _NEW},
            "a model's files": {"model": {"name": "huggingface", "model": folder}},
            "`pretrained`": {"model": _NEW, "pretrained": f"{folder}/model.safetensors.index.json"},
        }
        yield f"Peak memory to start {size / 2**20:.0f} MiB on {_PROCESSES} processes, over its size, by rank."
        for name, changes in starts.items():
            growths = (in_processes(_PROCESSES, _growth, task, changes) for task in (LanguageModelTrainer, _OwnBuild))
            built_in, own = (", ".join(f"{growth / size:.2f}" for growth in by_rank) for by_rank in growths)
            yield f"From {name}: {built_in}. With a build_model of one's own: {own}"
