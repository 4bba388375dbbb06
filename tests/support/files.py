"""Reading what a run wrote, with nothing from the framework."""

import json
import re
import warnings
from pathlib import Path

import torch

FIXTURES = Path(__file__).parents[1] / "fixtures"


def checkpoints(folder):
    """By iteration."""
    found = {
        int(re.search(r"iter\[(\d+)", file.parent.name)[1]): file for file in Path(folder).glob("epc*/ckpt.pth.tar")
    }
    return dict(sorted(found.items()))


def load(folder, iteration=None):
    files = checkpoints(folder)
    content = torch.load(file := files[iteration or max(files)], weights_only=True)
    return _with_shards(content, file) if "shards" in content else content


def _with_shards(content, file):
    """By torch's own loader, as the docs describe the format."""
    import torch.distributed.checkpoint as dcp

    record, tensors = content.pop("shards"), {}

    def fill(value, path):
        if path in record["keys"]:
            return tensors.setdefault(record["keys"][path], torch.empty_like(value, device="cpu"))
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                value[key] = fill(item, f"{path}[{key!r}]")
        return value

    fill(content, "")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is one process
        dcp.load(tensors, checkpoint_id=file.parent / record["folder"], no_dist=True)
    return content


def rows(folder, name="metrics.jsonl"):
    """Without timings."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = [json.loads(line, parse_constant=refuse) for line in (Path(folder) / name).read_text().splitlines()]
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in lines]


def curve(folder, name):
    return {row["iter"]: row[name] for row in rows(folder) if name in row}


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def deviations(folder):
    return [(deviation["iter"], deviation["kind"]) for deviation in summary(folder)["deviations"]]


def log(folder):
    return (Path(folder) / "train.txt").read_text()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_state(folder, reference):
    actual, expected = load(folder), load(reference)
    assert actual["num_iterations"] == expected["num_iterations"]
    assert_same_bits(actual["model"], expected["model"])
    assert_same_bits(actual.get("ema"), expected.get("ema"))
    several = "state" not in expected["optimizer"]
    for name, theirs in expected["optimizer"].items() if several else [(None, expected["optimizer"])]:
        ours = actual["optimizer"][name] if several else actual["optimizer"]
        assert_same_bits(ours["state"], theirs["state"])
        assert ours["param_groups"] == theirs["param_groups"]
    assert actual["scaler"] == expected["scaler"]


def assert_same_run(folder, reference):
    assert_same_state(folder, reference)
    assert rows(folder) == rows(reference)
    for key in ("status", "iter", "samples", "last", "best", "deviations"):
        assert summary(folder)[key] == summary(reference)[key]
