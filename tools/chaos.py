"""Kills a run again and again, and checks that it ends with the weights of one that was left alone.

    python tools/chaos.py --kills 100 --seed 0
    python tools/chaos.py --kills 30 --model transformer

Each launch gets other process and worker counts, and the transformer is sharded in two launches out of three. The
choices come from the seed; the exact instruction at which a kill lands does not.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from framework.checkpoint.reading import read_checkpoint

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = ("train.bitwise=true", "train.log_every=1", "eval.every=7", "checkpoint.every=3")
STEPS_PER_KILL = 12
MOMENTS = ("step", "step", "step", "save", "save", "start-up")
BLOWS = (
    *[(signal.SIGKILL, "the group"), (signal.SIGKILL, "the launcher"), (signal.SIGKILL, "a rank")] * 2,
    *[(signal.SIGTERM, "the group"), (signal.SIGINT, "the group"), (signal.SIGUSR1, "a rank")],
)


class Subject(NamedTuple):
    config: str
    settings: tuple[str, ...]
    may_shard: bool


def subject_for(model: str, iterations: int, scratch: Path) -> Subject:
    length = f"train.iters={iterations}"
    if model == "cnn":  # with BatchNorm, dropout and augmentation
        return Subject("output/classification/digits/cnn/cnn.py", (length, "train.micro_batch_size=10"), False)
    (scratch / "input.txt").write_bytes((ROOT / "README.md").read_bytes())  # any text will do
    small = ("model.layers=2", "model.width=36", "model.dropout=0.1", "train.batch_size=10", "train.micro_batch_size=2")
    others = (f"data.root={scratch}", "eval.batch_size=4", "optim.warmup=10", "optim.clip_grad_norm=0.25")
    return Subject("output/language_model/shakespeare/char/char.py", (length, *small, *others), True)  # tied weights


def launch(subject: Subject, folder: Path, processes: int, workers: int, shard: bool) -> subprocess.Popen[bytes]:
    settings = (*SETTINGS, *subject.settings, f"data.num_workers={workers}", f"distributed.shard={shard}")
    command = [sys.executable, str(ROOT / "tools/main.py"), f"--config_file={ROOT / subject.config}"]
    command.append(f"--out_dir={folder}")
    command += [
        "--trainer_mode=train_resume",
        "--device=cpu",
        f"--nproc={processes}",
        *(f"--set={s}" for s in settings),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True)


def finish(job: subprocess.Popen[bytes], allowed: set[int]) -> None:
    output, _ = job.communicate(timeout=600)  # returns once every rank and worker has let go of the pipe
    if job.returncode not in allowed:
        sys.exit(f"{output.decode()}\nA launch ended with status {job.returncode}, not one of {sorted(allowed)}.")


def read(file: Path) -> Any:
    with suppress(FileNotFoundError):
        return json.loads(file.read_text())
    return {}


def wait_for(job: subprocess.Popen[bytes], condition: Callable[[], object]) -> None:
    while job.poll() is None and not condition():
        time.sleep(0.0005)


def kill_once(subject: Subject, folder: Path, target: int, dice: random.Random) -> str:
    """Launch, and strike at about iteration `target`. Returns what the blow hit."""
    processes, workers, moment = dice.randint(1, 4), dice.randint(0, 2), dice.choice(MOMENTS)
    (number, victim), delay = dice.choice(BLOWS), dice.random()
    earlier_pid, draft = read(folder / "run.json").get("pid"), folder / ".saving"
    shard = subject.may_shard and dice.random() < 2 / 3
    job = launch(subject, folder, processes, workers, shard)
    wait_for(job, lambda: read(folder / "run.json").get("pid") != earlier_pid)  # it has begun to write to the folder
    if moment != "start-up":
        time.sleep(0.05)
        wait_for(job, lambda: read(folder / "summary.json").get("iter", 0) >= target)
    if moment == "save":
        wait_for(job, draft.exists)
    else:
        time.sleep(delay * 0.03)
    if job.poll() is not None:
        finish(job, {0})
        sys.exit("The run finished before all its kills. Raise STEPS_PER_KILL.")
    ranks = [rank.pid for rank in psutil.Process(job.pid).children()] if processes > 1 else [job.pid]
    os.kill({"the group": -job.pid, "the launcher": job.pid, "a rank": dice.choice(ranks)}[victim], number)
    finish(job, {1, -number} if number == signal.SIGKILL else {128 + number})
    shape = f"{processes} {'sharded ' * shard}process(es) x {workers} worker(s)"
    print(f"{number.name} to {victim} of {shape}, during {moment}", flush=True)
    return "SIGKILL that left a half-written save" if moment == "save" and draft.exists() else number.name


def outcome(folder: Path, iterations: int) -> tuple[dict[str, torch.Tensor], list[dict[str, Any]]]:
    (file,) = [path for path in folder.glob("epc*/ckpt.pth.tar") if f"iter[{iterations}]" in path.parent.name]
    saved = read_checkpoint(file)
    moments = {
        f"{index}.{key}": value for index, state in saved["optimizer"]["state"].items() for key, value in state.items()
    }
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return saved["model"] | moments, [{key: row[key] for key in row if not key.startswith("time/")} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=("cnn", "transformer"), default="cnn")
    arguments = parser.parse_args()
    dice, iterations = random.Random(arguments.seed), STEPS_PER_KILL * arguments.kills + 60
    with tempfile.TemporaryDirectory(prefix="samerun-chaos-") as scratch:
        calm, stormy = Path(scratch, "calm"), Path(scratch, "stormy")
        subject = subject_for(arguments.model, iterations, Path(scratch))
        finish(launch(subject, calm, 1, 0, shard=False), {0})
        targets = [STEPS_PER_KILL * kill + dice.randint(1, STEPS_PER_KILL) for kill in range(arguments.kills)]
        blows = Counter(kill_once(subject, stormy, target, dice) for target in targets)
        finish(launch(subject, stormy, 2, 1, subject.may_shard), {0})
        (expected, expected_rows), (tensors, rows) = outcome(calm, iterations), outcome(stormy, iterations)
        deviations, log = read(stormy / "summary.json")["deviations"], (stormy / "train.txt").read_text()
    print(f"{arguments.kills} kills in {iterations} iterations: {dict(blows)}")
    if differing := [name for name in expected if expected[name].numpy().tobytes() != tensors[name].numpy().tobytes()]:
        sys.exit(f"These differ from the unbroken run's: {', '.join(differing)}")
    if rows != expected_rows:
        sys.exit("metrics.jsonl differs from the unbroken run's.")
    if deviations:
        sys.exit(f"The run is the same, but has recorded deviations: {deviations}")
    print(f"No deviation. Resume checks: {dict(Counter(re.findall('Resume check (passed|not made|left open)', log)))}")
    print(f"All {len(tensors)} tensors and {len(rows)} rows of metrics equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
