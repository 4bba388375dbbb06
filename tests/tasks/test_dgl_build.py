"""A build of DGL that cannot use the run's device."""

import pytest
import torch

from framework import UsageError, device

dgl = pytest.importorskip("dgl")


def test_pypis_dgl_is_refused_on_a_gpu_before_anything_is_built(monkeypatch):
    from framework.tasks import node_classification

    if "device_api.cuda" in dgl.list_global_func_names():
        pytest.skip("this DGL has CUDA")
    with pytest.raises(dgl.DGLError, match="Device API cuda is not enabled"):  # what the first step would meet
        dgl.ndarray.empty((1,), ctx=dgl.ndarray.gpu(0))
    monkeypatch.setattr(device, "current", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(device, "generator", lambda _: torch.Generator())
    with pytest.raises(UsageError, match=r"CPU only.*--device cpu"):
        node_classification.NodeClassificationTrainer(
            {"graph": {"source": None}, "train": {"batch_size": 1, "iters": 1, "cudnn_benchmark": False}}
        )
