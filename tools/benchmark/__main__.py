"""Prints the figures of docs/speed.md. A ratio is the median over the rounds, with its quartiles. Lower is faster."""

import argparse
import platform
from importlib.metadata import version

import torch

from framework.launching.devices import available_cores
from tools.benchmark import (
    data,
    documents,
    fingerprints,
    language_model,
    large_start,
    link,
    model_check,
    post_training,
    predictions,
    reading,
    resume_check,
    rounds,
    saving,
    searches,
    sharding,
    starts,
    steps,
    tensors,
)
from tools.benchmark.inference_memory import inference_memory
from tools.benchmark.overhead import overhead

_ON_THE_CPU = {
    "parts": overhead,
    "bitwise": steps.bitwise,
    "check": resume_check.overhead,
    "start": starts.start_up,
    "save": saving.saving,
    "memory": inference_memory,
    "shard": sharding.memory_and_step,
    "build": large_start.memory_to_start,
    "link": link.step_times,
    "copies": link.gradient_copies,
    "bytes": link.bytes_on_each_link,
    "model": model_check.check,
    "predicted": predictions.predictions,
    "resume": starts.resuming,
    "tensors": tensors.many_tensors,
    "large": starts.large_datasets,
    "tar": data.tar_shards,
    "fingerprints": fingerprints.of_files,
    "documents": documents.tokenizing,
    "tokens": data.token_budgets,
    "loss": language_model.memory_and_step,
    "post": post_training.steps,
    "search": searches.overheads,
    "reading": reading.tables_and_reports,
}
_EXACTNESS = "exactness"  # what train.deterministic and train.bitwise cost on a GPU
_WORKLOADS = {
    "cpu": [*(name for name in steps.WORKLOADS if name.startswith("mlp")), "narrow transformer", "cnn"],
    "cuda": ["resnet50", "gpt2"],
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    parser.add_argument("--device", choices=_WORKLOADS, default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*steps.WORKLOADS, *_ON_THE_CPU, _EXACTNESS],
        help=f"default: all for the device. Beside {_EXACTNESS}, a workload's name only narrows that down",
    )
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu != torch.cuda.is_available():
        parser.error("torch sees no GPU" if on_gpu else "pass --device cuda, or hide the GPUs: CUDA_VISIBLE_DEVICES=")
    only_exactness = _EXACTNESS in (options.only or ())
    if only_exactness and not on_gpu:
        parser.error(f"--only {_EXACTNESS} needs --device cuda. On the CPU, there is --only bitwise")
    chosen = options.only or _WORKLOADS[options.device] + ([] if on_gpu else list(_ON_THE_CPU))
    rounds.preload("lightning", "accelerate", "ignite.engine", "tools.benchmark.__main__")

    gpus = f", {torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if on_gpu else ""
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "accelerate", "pytorch-ignite"))
    print(f"{available_cores()} {platform.machine()} cores{gpus}. Python {platform.python_version()}, {packages}.\n")
    names = [name for name in chosen if name in steps.WORKLOADS]
    if names and not only_exactness:
        counts = sorted({1, torch.cuda.device_count() if on_gpu else 2})
        for line in steps.step_table(names, counts, options.device, options.rounds):
            print(line, flush=True)
    if on_gpu and (names or only_exactness):
        for line in steps.exactness_on_gpu(names or _WORKLOADS["cuda"], options.rounds):
            print(f"\n{line}", flush=True)
    for name in chosen:
        for line in _ON_THE_CPU[name](options.rounds) if name in _ON_THE_CPU else ():
            print(f"\n{line}", flush=True)


if __name__ == "__main__":
    main()
