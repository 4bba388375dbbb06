"""What fingerprinting a dataset's files costs the first time, and after that. The files are in the page cache."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from framework.data.datasets import build_dataset
from framework.data.datasets.file_fingerprints import fingerprint_files
from framework.distributed.context import ProcessContext

_MEGABYTES, _IMAGES = 1000, 100_000


def _measure(entry: dict[str, Any], folder: Path, rounds: int) -> str:
    dataset, alone = build_dataset(entry, "data.train", folder), ProcessContext(torch.device("cpu"))
    first, again = list[float](), list[float]()
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
            for times in (first, again):
                began = time.perf_counter()
                fingerprint = fingerprint_files(dataset, alone)
                times.append(time.perf_counter() - began)
    size = len(json.dumps(fingerprint)) / 1000
    return f"{statistics.median(first):.2f} s, then {statistics.median(again):.3f} s. {size:.1f} KB in a checkpoint"


def of_files(rounds: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (folder / "ids.bin").open("wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(_MEGABYTES))
        tokens = {"name": "tokens", "path": "ids.bin", "context": 1024}
        yield f"Fingerprinting a file of {_MEGABYTES:,} MB: {_measure(tokens, folder, rounds)}"

        for number in range(_IMAGES):
            (of_class := folder / "images" / f"n{number % 100:08}").mkdir(parents=True, exist_ok=True)
            (of_class / f"{of_class.name}_{number}.JPEG").write_bytes(os.urandom(1000))  # they are never decoded
        images = {"name": "image_folder", "path": "images"}
        yield f"Fingerprinting {_IMAGES:,} files of 1 KB: {_measure(images, folder, min(rounds, 3))}"
