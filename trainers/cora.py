"""The Cora citation graph, from the files of github.com/kimiyoung/planetoid, with their 140/500/1000 split."""

import collections
import pickle
from pathlib import Path
from typing import Any

import dgl
import numpy as np
import scipy.sparse
import torch

from samerun import UsageError


class _DataOnly(pickle.Unpickler):
    """The files are pickles. This one makes the few kinds of object that they hold, and refuses any other."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "_reconstruct": np.empty(0).__reduce__()[0],
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "csr_matrix": scipy.sparse.csr_matrix,
            "defaultdict": collections.defaultdict,
            "list": list,
        }
        if name not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return allowed[name]


def _read(root: Path, part: str) -> Any:
    file = root / f"ind.cora.{part}"
    try:
        if part == "test.index":
            return np.loadtxt(file, dtype=np.int64)
        with file.open("rb") as opened:
            return _DataOnly(opened, encoding="latin1").load()
    except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
        raise UsageError(
            f"Cannot read {file} ({error}). Get the data folder of github.com/kimiyoung/planetoid, and pass "
            "--set data.root=FOLDER."
        ) from None


def cora(root: str | Path = ".") -> Any:
    """With a self-loop at each node, and each node's features scaled to add up to 1."""
    parts = ("allx", "ally", "tx", "ty", "y", "graph", "test.index")
    known_x, known_y, test_x, test_y, train_y, citations, test_nodes = (
        _read(Path(root).expanduser(), p) for p in parts
    )
    nodes = np.concatenate([np.arange(len(known_y)), test_nodes])  # the node that each stored row belongs to
    rows = np.argsort(nodes)
    features = torch.from_numpy(scipy.sparse.vstack([known_x, test_x]).toarray()[rows]).float()
    edges = [(node, other) for node, others in citations.items() for other in (*others, node)]
    graph = dgl.to_bidirected(dgl.graph(tuple(torch.tensor(edges).T.contiguous()), num_nodes=len(nodes)))
    graph.ndata["feat"] = features / features.sum(1, keepdim=True).clamp(min=1)
    graph.ndata["label"] = torch.from_numpy(np.concatenate([known_y, test_y])[rows].argmax(1))
    splits = {"train": np.arange(len(train_y)), "val": len(train_y) + np.arange(500), "test": test_nodes}
    for split, members in splits.items():
        graph.ndata[f"{split}_mask"] = torch.from_numpy(np.isin(np.arange(len(nodes)), members))
    return graph
