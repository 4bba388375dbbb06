"""How long `samerun runs` and `samerun report` take, from the command's start, on copies of a real run."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from framework.run_folder.curves import read_rows

_DIGITS = Path(__file__).parents[2] / "output/classification/digits/cnn/cnn.py"
_RUNS, _STEPS = 1000, 1_000_000


def _seconds(*words: object, rounds: int) -> float:
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "framework", *map(str, words)], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def tables_and_reports(rounds: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        run, many, page = (Path(scratch, name) for name in ("run", "many", "report.html"))
        _seconds("run", f"--config_file={_DIGITS}", f"--out_dir={run}", "--set=train.epochs=3", rounds=1)
        for number in range(_RUNS):
            shutil.copytree(run, many / str(number), ignore=shutil.ignore_patterns("epc*"))
        yield f"A table of {_RUNS:,} runs: {_seconds('runs', many, rounds=rounds):.2f} s"

        row = next(row for row in read_rows(run / "metrics.jsonl") if "train/loss" in row)
        with (run / "metrics.jsonl").open("w") as file:
            file.writelines(json.dumps(row | {"iter": n, "train/loss": 1 / n}) + "\n" for n in range(1, _STEPS + 1))
        seconds = _seconds("report", run, f"--output={page}", rounds=min(rounds, 3))
        yield f"A report of {_STEPS:,} logged steps: {seconds:.1f} s to write, {page.stat().st_size / 1e6:.1f} MB"
