"""The fast paths give what the slow ones give, and a user can see where time goes. tools/benchmark has the timings."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate

from framework import Trainer, UsageError
from framework.data.datasets import build_dataset, hdf5
from framework.data.stacking import stacker
from framework.errors import RunFailure
from framework.tracking import usage
from tests.support import files, toy
from tests.support.groups import in_group
from tests.support.project import sets


class Images(Trainer):
    def build_model(self):
        layers = nn.Conv2d(2, 6, 3, bias=False), nn.BatchNorm2d(6), nn.Tanh(), nn.Conv2d(6, 3, 3), nn.Flatten()
        return nn.Sequential(*layers)

    def build_train_data(self):
        return TensorDataset(torch.randn(40, 2, 5, 5), torch.randint(3, (40,)))

    def build_eval_data(self):
        return {"val": TensorDataset(torch.randn(11, 2, 5, 5), torch.randint(3, (11,)))}

    def compute_loss(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])


@pytest.mark.parametrize("shape", [(), (3,), (4, 5), (6, 6, 3)])
@pytest.mark.parametrize("kind", ["npy", "hdf5", "hdf5 on disk"])
def test_a_whole_batch_equals_its_samples(tmp_path, monkeypatch, kind, shape):
    inputs, targets = np.random.default_rng(0).integers(256, size=(9, *shape), dtype=np.uint8), np.arange(9)[:, None]
    if kind == "npy":
        np.save(tmp_path / "x.npy", inputs), np.save(tmp_path / "y.npy", targets)
        entry = {"name": "npy", "inputs": "x.npy", "targets": "y.npy"}
    else:
        with h5py.File(tmp_path / "d.h5", "w") as file:
            file["inputs"], file["targets"] = inputs, targets
        monkeypatch.setattr(hdf5, "_READ_WHOLE_UP_TO", 0 if "disk" in kind else 2**20)
        entry = {"name": "hdf5", "path": "d.h5"}
    sliced = build_dataset({"name": "subset", "dataset": entry, "start": 2}, "data", tmp_path)
    dataset, indices = Subset(sliced, [5, 0, 3, 1]), np.array([2, 0, 2, 1])
    batch = stacker(dataset)(indices)
    files.assert_same_bits(batch, default_collate([dataset[index] for index in indices]))
    assert batch[1].tolist() == [5, 7, 5, 2]
    assert stacker(build_dataset(entry | {"transform": torch.neg}, "data", tmp_path)) is None


def test_a_file_that_is_no_array_is_named(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.zeros(3))
    with pytest.raises(UsageError, match=r"x.npz is not an array of numbers .* np.save"):
        build_dataset({"name": "npy", "inputs": "x.npz", "targets": "x.npz"}, "data", tmp_path)


def test_the_users_own_getitem_and_collate_are_never_passed_over(tmp_path):
    class Blank(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index] * 0, self.tensors[1][index]

    class ByDataset(Images):
        def build_train_data(self):
            return Blank(*super().build_train_data().tensors)

    class ByCollate(Images):
        def collate(self, samples):
            return super().collate([(image * 0, label) for image, label in samples])

    losses = []
    for trainer in (Images, ByDataset, ByCollate):
        toy.train(tmp_path / trainer.__name__, trainer, train__iters=2)
        losses.append(files.curve(tmp_path / trainer.__name__, "train/loss"))
    assert losses[0] != losses[1] == losses[2]


@pytest.mark.oldest
@pytest.mark.parametrize("optim", [{"name": "AdamW"}, {"name": "SGD", "momentum": 0.9, "weight_decay": 0.1}])
def test_a_fused_optimizer_takes_the_same_steps(tmp_path, optim):
    """With four samples a step, the rare branch gets its first gradient late."""
    for name, choice in (("default", {}), ("plain", {"fused": None})):
        assert toy.train(tmp_path / name, optim={"lr": 0.02, **optim, **choice}, train__batch_size=4, seed=1) == 0
    default, plain = files.load(tmp_path / "default"), files.load(tmp_path / "plain")
    assert bool(default["optimizer"]["param_groups"][0]["fused"]) == (torch.__version__ >= "2.4")
    assert not plain["optimizer"]["param_groups"][0]["fused"]
    torch.testing.assert_close(default["model"], plain["model"], atol=1e-4, rtol=1e-4)


def test_sparse_gradients_are_left_to_the_plain_optimizer(tmp_path):
    class Sparse(Trainer):
        def compute_loss(self, batch):
            return self.model(batch["index"]).square().mean()

    model = {"name": "Embedding", "num_embeddings": 60, "embedding_dim": 2, "sparse": True}
    assert toy.train(tmp_path, Sparse, model=model, optim={"name": "SGD", "lr": 0.1}) == 0


@pytest.mark.parametrize("change", [{"train__channels_last": True}, {"optim__foreach": True}])
def test_a_speed_option_can_change_on_a_resume(tmp_path, change):
    toy.train(tmp_path / "unbroken", Images)
    shutil.copytree(tmp_path / "unbroken", tmp_path / "changed")
    for iteration, file in files.checkpoints(tmp_path / "changed").items():
        if iteration > 4:
            shutil.rmtree(file.parent)
    assert toy.resume(tmp_path / "changed", Images, **change) == 0
    changed, unbroken = (files.load(tmp_path / name)["model"] for name in ("changed", "unbroken"))
    assert changed["3.weight"].is_contiguous() == ("optim__foreach" in change)
    torch.testing.assert_close(changed, unbroken, atol=1e-4, rtol=1e-3)
    assert "Replaying" not in files.log(tmp_path / "changed")


def train_compiled(folder):
    graphs = []

    def backend(graph, inputs):
        graphs.append([tuple(tensor.shape) for tensor in inputs if getattr(tensor, "ndim", 0) == 4])
        return graph

    toy.train(folder / "compiled", Images, train__compile={"backend": backend}, eval__batch_size=3)
    toy.train(folder / "eager", Images, eval__batch_size=3)
    return graphs


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.slow
def test_training_is_compiled_once_whatever_the_evaluations_shapes(tmp_path, processes):
    [shapes] = in_group(processes, train_compiled, tmp_path)[0]
    assert (24 // processes, 2, 5, 5) in shapes
    files.assert_same_run(tmp_path / "compiled", tmp_path / "eager")


class Greedy(toy.Toy):
    """Asks the real allocator for more than there is, when a batch is larger than its rank's `room`."""

    def compute_loss(self, batch):
        self.heat *= 0.99  # which a trial must not leave behind
        torch.empty(2**60 if len(batch["y"]) > self.configs["room"][self.rank] else 0)
        return super().compute_loss(batch)


def test_auto_takes_what_fits_on_every_rank_and_leaves_no_trace(tmp_path):
    in_group(2, toy.train, tmp_path / "auto", Greedy, room=[12, 5], train__micro_batch_size="auto")
    in_group(2, toy.train, tmp_path / "set", Greedy, room=[12, 5], train__micro_batch_size=4, eval__batch_size=8)
    assert "Micro-batch size: 4, found by trial" in files.log(tmp_path / "auto")
    files.assert_same_run(tmp_path / "auto", tmp_path / "set")


def test_swa_waits_for_auto_to_find_the_size(tmp_path):
    swa = {"name": "swa", "start": 6, "every": 6, "batch_norm_steps": 1}
    assert toy.train(tmp_path, Greedy, room=[9], train__micro_batch_size="auto", train__callbacks=[swa]) == 0


@pytest.mark.slow
def test_auto_keeps_its_size_on_a_resume_while_that_fits(tmp_path):
    auto = {"train__micro_batch_size": "auto"}
    assert toy.train(tmp_path, Greedy, room=[9], events={2: "SIGTERM"}, **auto) == 143
    assert toy.resume(tmp_path, Greedy, room=[99], events={5: "SIGTERM"}, **auto) == 143
    assert files.load(tmp_path)["micro_batch_size"] == 8
    with pytest.raises(RunFailure, match=r"size of 8 does not fit .* train.bitwise needs it"):
        toy.resume(tmp_path, Greedy, room=[7], train__bitwise=True, **auto)
    assert toy.resume(tmp_path, Greedy, room=[7], **auto) == 0
    assert files.load(tmp_path)["micro_batch_size"] == 4 and "With 4, dropout masks" in files.log(tmp_path)


@pytest.mark.parametrize(
    ("size", "room", "message"),
    [(None, 5, 'with 24 samples .* train.micro_batch_size lower, or to "auto"'), ("auto", 0, "not even one sample")],
)
def test_running_out_of_memory_names_the_setting(tmp_path, size, room, message):
    with pytest.raises(RunFailure, match=message):
        toy.train(tmp_path, Greedy, room=[room], train__micro_batch_size=size)


def test_auto_reads_a_stream_without_moving_it(tmp_path):
    stream = {"data__train": {"name": toy.StatefulStream, "size": 50}, "room": [7]}
    toy.train(tmp_path / "auto", Greedy, train__micro_batch_size="auto", **stream)
    toy.train(tmp_path / "set", Greedy, train__micro_batch_size=6, **stream)
    files.assert_same_run(tmp_path / "auto", tmp_path / "set")


def ddp_bucket_size(folder):
    class Looking(toy.Toy):
        def compute_loss(self, batch):
            found.add(nn.parallel.DistributedDataParallel._get_active_ddp_module().bucket_bytes_cap)
            return super().compute_loss(batch)

    found = set()
    toy.train(folder, Looking, distributed__ddp={"bucket_cap_mb": 3})
    return found


def test_ddp_gets_its_arguments(tmp_path):
    assert in_group(2, ddp_bucket_size, tmp_path) == [{3 * 2**20}] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"distributed__ddp": {"bucket_cap": 3}}, "Did you mean 'bucket_cap_mb'"),
        ({"distributed__ddp": {"static_graph": True}}, "static_graph cannot be set: a resumed run"),
        ({"train__compile": "fastest"}, "train.compile should be true, false, .* reduce-overhead"),
        ({"train__compile": {"mod": "default"}}, "train.compile: torch refuses this"),
        ({"train__micro_batch_size": "Auto"}, 'a positive integer or "auto"'),
        ({"train__profile": [5, 2]}, "train.profile should be the first and the last iteration"),
    ],
)
def test_a_mistake_in_a_speed_option(tmp_path, change, message):
    with pytest.raises(UsageError, match=message):
        toy.train(tmp_path, **change)


def test_a_starved_run_says_so_once(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_STARVED_SECONDS", 0.01)
    toy.train(tmp_path, data__train__delay=0.005, train__iters=5, eval=False)
    assert files.log(tmp_path).count("raise data.num_workers from 0") == 1
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert 0 < row["time/data_wait"] <= 1 and row["time/peak_memory"] > 0.05 and row["time/samples_per_second"] > 0


def test_a_profile_holds_its_steps(project):
    status, _, error = project.call(*sets(train__profile=[3, 4], train__iters=6))
    assert status == 0, error
    [trace] = (project.folder / "profile").iterdir()
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert trace.name == "iter3-4_rank0.json" and names.count("Optimizer.step#AdamW.step") == 2
