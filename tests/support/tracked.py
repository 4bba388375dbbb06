"""Reading back what TensorBoard and W&B stored, and running the command line in this process."""

import json
import struct
import zlib
from collections import defaultdict

from framework.cli.main import main


def samerun(capsys, *arguments, status=0):
    """Returns stdout, or stderr if it is meant to fail."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == status
    return capsys.readouterr()[bool(status)]


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "tensorboard"), size_guidance={"scalars": 0, "images": 0}).Reload()


def wandb_records(file):
    """Block by block, with each chunk's checksum, unlike the product's reader."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, parts = file.read_bytes(), []
    for start in range(0, len(data), 32768):
        block = data[start + 7 * (start == 0) : start + 32768]
        while len(block) >= 7:
            checksum, length, kind = struct.unpack("<IHB", block[:7])
            if zlib.crc32(block[6 : 7 + length]) != checksum:
                return
            parts.append(block[7 : 7 + length])
            block = block[7 + length :]
            if kind in (1, 4):
                yield Record.FromString(b"".join(parts))
                parts = []


def wandb_offline(folder):
    """The ids, the config, the history rows and the summary of all offline files, oldest first."""
    found = defaultdict(list)
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        for record in wandb_records(file):
            found[record.WhichOneof("record_type")].append(record)

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    return {
        "runs": [record.run for record in found["run"]],
        "config": values(found["run"][-1].run.config.update),
        "history": [values(record.history.item) for record in found["history"]],
        "summary": values(item for record in found["summary"] for item in record.summary.update),
    }
