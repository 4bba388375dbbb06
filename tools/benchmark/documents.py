"""The dataset `documents`: tokenizing beside the tokenizer alone, its memory, and a start from the cache."""

import functools
import json
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from framework.data.datasets.documents import Documents
from framework.huggingface.loading import load_tokenizer
from framework.tasks.language_model import LanguageModelTrainer
from tools.benchmark.rounds import in_processes, in_turns, ratio
from trainers.transformer import Transformer

_MEGABYTES, _VOCABULARY = 5, 8000


def _texts(megabytes: int) -> Iterator[str]:
    """Made-up words, as unevenly frequent as real ones, in documents of about 2 KB."""
    random, size = np.random.default_rng(0), 0
    words = ["".join(map(chr, random.integers(97, 123, random.integers(2, 10)))) for _ in range(50_000)]
    while size < megabytes * 10**6:
        ranks = random.zipf(1.15, random.integers(20, 600)) % len(words)
        yield (text := " ".join(words[rank] for rank in ranks.tolist()))
        size += len(text)


def _prepare(folder: Path) -> None:
    import tokenizers
    import transformers

    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(_texts(1), _VOCABULARY, special_tokens=["<eos>"], show_progress=False)
    core.save(str(folder / "core.json"))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "core.json"), eos_token="<eos>")  # type: ignore[no-untyped-call]
    wrapped.save_pretrained(folder / "tokenizer")
    for name, megabytes in (("small", _MEGABYTES), ("large", 10 * _MEGABYTES)):
        with (folder / f"{name}.jsonl").open("w") as rows, (folder / f"{name}.txt").open("w") as whole:
            for text in _texts(megabytes):
                rows.write(json.dumps({"text": text}) + "\n")
                whole.write(text + "\n")


def _by_the_tokenizer(folder: Path) -> tuple[float, float]:
    """The texts are in memory already, and nothing is written."""
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    backend, texts = load_tokenizer(str(folder / "tokenizer")).backend_tokenizer, list(_texts(_MEGABYTES))
    began, cpu = time.perf_counter(), time.process_time()
    for start in range(0, len(texts), 1000):
        _ = [encoding.ids for encoding in backend.encode_batch_fast(texts[start : start + 1000])]
    return time.perf_counter() - began, time.process_time() - cpu


def _by_documents(folder: Path, name: str, cache: Path | None = None) -> tuple[float, float, float]:
    os.environ.update(TOKENIZERS_PARALLELISM="false", XDG_CACHE_HOME=str(cache or Path.cwd()))
    tokenizer = load_tokenizer(str(folder / "tokenizer"))
    began, cpu, before = time.perf_counter(), time.process_time(), _peak_memory()
    Documents(folder / name, 128, tokenizer=tokenizer, held_out=0.01 if name.endswith(".jsonl") else 0)
    return time.perf_counter() - began, time.process_time() - cpu, _peak_memory() - before


def _peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


class _OneStep(LanguageModelTrainer):
    def after_step(self) -> None:
        raise SystemExit


def _first_step(folder: Path, name: str) -> float:
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    data: dict[str, Any] = {"name": "documents", "path": folder / name, "length": 128, "held_out": 0.01}
    data |= {"separate": False, "tokenizer": load_tokenizer(str(folder / "tokenizer"))}
    model = {"name": Transformer, "vocabulary": _VOCABULARY, "context": 128, "layers": 1, "heads": 2, "width": 32}
    configs = {"model": model, "data": {"train": data, "evaluate": {"val": data}}, "out_dir": "run"}
    began = time.perf_counter()
    with suppress(SystemExit):
        _OneStep(configs | {"train": {"batch_size": 4, "iters": 1000}}).train()
    return time.perf_counter() - began


def tokenizing(rounds: int) -> Iterator[str]:
    rounds = min(rounds, 3)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        in_processes(1, _prepare, folder)
        measures = {
            "theirs": functools.partial(in_processes, 1, _by_the_tokenizer, folder),
            "ours": functools.partial(in_processes, 1, _by_documents, folder, "small.jsonl"),
        }
        theirs, ours = (list(zip(*found, strict=True)) for found in in_turns(measures, rounds).values())
        yield (
            f"Tokenizing {_MEGABYTES} MB of JSONL, over the {median(theirs[0]):.2f} s of the tokenizer's own batch "
            f"encoding: {ratio(ours[0], theirs[0])}. In CPU time: {ratio(ours[1], theirs[1])}"
        )
        for kind, suffix in (("JSONL", "jsonl"), ("one text file", "txt")):
            small, large = (
                in_processes(1, _by_documents, folder, f"{size}.{suffix}", folder / "cache")[2]
                for size in ("small", "large")
            )
            yield f"Memory to tokenize {_MEGABYTES} MB of {kind}, and ten times that: {small:.0f} and {large:.0f} MB"
        starts = {n: functools.partial(in_processes, 1, _first_step, folder, f"{n}.jsonl") for n in ("small", "large")}
        small, large = in_turns(starts, rounds).values()
        yield f"First step from the cache with ten times the corpus, over {median(small):.2f} s: {ratio(large, small)}"
