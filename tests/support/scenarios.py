"""Ways to interrupt the toy run that several test files use."""

import json
from collections import defaultdict

from tests.support import toy
from tests.support.groups import in_group


def stop_often(folder, **changes):
    toy.train(folder / "unbroken", **changes)
    statuses = [
        toy.resume(folder / "broken", events={step: "SIGUSR1"}, data__num_workers=workers, **changes)
        for step, workers in ((1, 0), (4, 2), ("eval 9", 1), (None, 3))
    ]
    assert statuses == [138, 138, 138, 0]


def move_between(counts, folder, **changes):
    """One run that is stopped and comes back on each count in turn."""
    for leg, processes in enumerate(counts):
        events = {3 * leg + 1: "SIGTERM"} if leg + 1 < len(counts) else {}
        assert set(in_group(processes, toy.resume, folder, events=events, **changes)) == {143 if events else 0}


def samples_by_step(file):
    steps = defaultdict(list)
    for row in map(json.loads, file.read_text().splitlines()):
        steps[row["iter"]] += zip(row["index"], row["x"], strict=True)
    return {step: sorted(samples) for step, samples in steps.items()}
