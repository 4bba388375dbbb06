"""Tar shards and rows of text, as people's tools write them."""

import io
import json
import tarfile

import numpy as np


def write_tar(path, members, **options):
    with tarfile.open(path, **{"mode": "w"} | options) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def write_numbers(folder, sizes=(24, 24, 24, 24)):
    """The numbers from 0 as "cls", in `<n>.tar` and `<n>.jsonl` of these sizes, and in `all.json`."""
    edges = np.cumsum([0, *sizes]).tolist()
    for shard in range(len(sizes)):
        numbers = range(edges[shard], edges[shard + 1])
        write_tar(folder / f"{shard}.tar", {f"{number}.cls": b"%d" % number for number in numbers})
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps({"cls": number}) + "\n" for number in numbers))
    (folder / "all.json").write_text("".join(json.dumps({"cls": number}) + "\n" for number in range(edges[-1])))
    return folder
