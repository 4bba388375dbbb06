"""Folders that look like those of finished runs, for tables that need many scores and no training."""

import hashlib
import json

import yaml

CONFIG = "from torch import nn\n\ndef build():\n    return nn.Linear(1, 1)\n\ntrainer_configs = {'seed': 0}\n"


def store(folder, score, name="net", seed=0, fold=None, folds=3, best=None, sources=None, summary=(), **config):
    """`score` is the last val/accuracy. `sources` are by file name, where "config" stands for the run's own."""
    path = f"output/task/group/{name}/{name}.py"
    sources = {path if file == "config" else file: text for file, text in (sources or {"config": CONFIG}).items()}
    for file, text in sources.items():
        (folder / "code/1" / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / "code/1" / file).write_text(text)
    digests = {file: hashlib.sha256(text.encode()).hexdigest()[:12] for file, text in sources.items()}
    results = {
        "status": "finished",
        "iter": 4,
        "params_hash": hashlib.sha256(repr(config).encode()).hexdigest()[:12],
        "monitor": "val/accuracy",
        "mode": "max",
        "last": {"val/accuracy": score, "val/loss": score and 1 - score, "val/accuracy_gap": score, "train/loss": 0.5},
        "best": {"iter": 2, "metrics": {"val/accuracy": score if best is None else best}},
    }
    if fold is not None:
        results |= {"fold": fold, "folds": folds}
    contents = {
        "summary.json": results | dict(summary),
        "run.json": {"format": 2, "config": ["task", "group", name], "launches": [{"iter": 0, "code": "1"}]},
        "code/samerun-code.json": {"format": 1, "versions": [{"folder": "1", "iter": 0, "files": digests}]},
    }
    for file, content in contents.items():
        (folder / file).write_text(json.dumps(content))
    (folder / "config_train.yaml").write_text(yaml.safe_dump({"seed": seed, **config}))
