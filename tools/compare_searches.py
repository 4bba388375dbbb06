"""Prints the figures of docs/guides/studies.md and pbt.md, from the shipped study files, in a scratch project."""

import argparse
import csv
import json
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

from samerun.cli.main import main as samerun

ROOT = Path(__file__).parents[1]


def search(command: str, config: Path, name: str, seed: int) -> Path:
    """Returns its folder."""
    file = shutil.copy(config.with_name(f"{name}.yaml"), config.with_name(f"{name}-{seed}.yaml"))
    flags = [f"--config_file={config}", f"--study_file={file}", f"--set=seed={seed}", "--workers=2", "--device=cpu"]
    with config.with_name("log.txt").open("a") as log, redirect_stdout(log):
        if status := samerun([command, *flags]):
            raise SystemExit(status)
    return max(config.parent.glob(f"studies/{name}-{seed}" if command == "study" else "populations/*"))


def best_trial(study: Path) -> tuple[float, float, int]:
    """Its val and test accuracy, and the steps of all trials."""
    rows = list(csv.DictReader((study / "results.csv").read_text().splitlines()))
    best = max((row for row in rows if row["state"] == "finished"), key=lambda row: float(row["val/accuracy"]))
    return float(best["val/accuracy"]), float(best["test/accuracy"]), sum(int(row["iter"]) for row in rows)


def winner(population: Path) -> tuple[float, float, int]:
    member = json.loads((population / "best_schedule.json").read_text())["member"]
    summary = json.loads((population / f"member-{member}/summary.json").read_text())
    steps = summary["iter"] * len(list(population.glob("member-*")))
    return summary["last"]["val/accuracy"], summary["last"]["test/accuracy"], steps


def compare(kind: str, project: Path, seed: int) -> list[float]:
    if kind == "pruning":
        config = project / "output/classification/digits/cnn/cnn.py"
        return [
            *best_trial(search("study", config, "full", seed)),
            *best_trial(search("study", config, "pruned", seed)),
        ]
    config = project / "output/classification/fashion_mnist/mlp/mlp.py"
    return [*best_trial(search("study", config, "random", seed)), *winner(search("pbt", config, "pbt", seed))]


def table(kind: str, project: Path, seeds: int) -> Iterator[str]:
    def line(label: object, values: list[float]) -> str:
        return f"| {label} | " + " | ".join(f"{v:.4f}" if v <= 1 else f"{v:,.0f}" for v in values) + " |"

    names = ("Full", "Pruned") if kind == "pruning" else ("Random", "PBT")
    yield "| Seed | " + " | ".join(f"{name}: val | test | steps" for name in names) + " |\n" + "| --- " * 7 + "|"
    rows = []
    for seed in range(seeds):
        rows.append(compare(kind, project, seed))
        yield line(seed, rows[-1])
    yield line("Mean", [statistics.fmean(column) for column in zip(*rows, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("pruning", "pbt"))
    parser.add_argument("--seeds", type=int, default=5)
    options, project = parser.parse_args(), Path(tempfile.mkdtemp(prefix="samerun-searches-"))
    (project / "trainers").symlink_to(ROOT / "trainers")
    for file in [*ROOT.glob("output/classification/*/*/*.py"), *ROOT.glob("output/classification/*/*/*.yaml")]:
        (copy := project / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    for line in table(options.kind, project, options.seeds):
        print(line, flush=True)
    print(f"\nThe runs are in {project}")


if __name__ == "__main__":
    main()
