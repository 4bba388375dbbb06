"""The chunked loss, the z-loss and the losses by source, on a device."""

import pytest
import torch

from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files
from tests.support.gpus import ON_GPUS
from tests.tasks.test_chunked_loss import IDS, IN_CHUNKS, config


class NeverWaiting(LanguageModelTrainer):
    def after_step(self):
        torch.get_device_module().set_sync_debug_mode("error" if 3 <= self.num_iterations < 8 else "default")


def steps_without_waiting(folder, precision):
    configs = config(folder, IN_CHUNKS["soft-capped"](), z_loss=0.1)
    configs["data"]["train"] = {"name": "concat", "datasets": [IDS.tolist()] * 2, "names": ["web", "code"]}
    configs["train"] |= {"iters": 10, "log_every": 10, "precision": precision}
    NeverWaiting(configs | {"eval": False, "checkpoint": {"every": 10}, "optim": {"name": "AdamW"}}).train()


@ON_GPUS
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_step_waits_for_the_gpu(tmp_path, gpus, precision):
    gpus.call(1, steps_without_waiting, tmp_path, precision)
    assert "in chunks" in files.log(tmp_path) and any("train/loss/" in key for key in files.rows(tmp_path)[-1])
