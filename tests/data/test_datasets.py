import gzip
import struct
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from framework import UsageError
from framework.data.datasets import build_dataset

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 6, 7, 3), dtype=np.uint8)
EXPECTED = torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255


def dataset(root, name, **options):
    return build_dataset({"name": name, **options}, "data.train", root)


def hdf5(root, options=None, **arrays):
    with h5py.File(root / "set.h5", "w") as file:
        file.update(arrays)
    return dataset(root, "hdf5", path="set.h5", **options or {})


@pytest.mark.parametrize("inputs", [PIXELS, PIXELS.transpose(0, 3, 1, 2), EXPECTED.numpy().astype(">f8")])
@pytest.mark.parametrize("targets", [np.arange(5, dtype=np.uint8), np.arange(5, dtype=">i4")[:, None]])
def test_hdf5_as_people_store_it(tmp_path, inputs, targets):
    torch.testing.assert_close(hdf5(tmp_path, inputs=inputs, targets=targets)[3], (EXPECTED[3], torch.tensor(3)))


def test_a_large_hdf5_file_is_read_by_row_and_in_workers(tmp_path):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        inputs = file.create_dataset("inputs", (100_000, 1000), "f4", chunks=(1, 1000), compression="gzip")
        inputs[:64] = np.arange(64)[:, None].repeat(1000, 1)
        file["targets"] = np.arange(100_000)
    tracemalloc.start()
    rows = dataset(tmp_path, "subset", dataset={"name": "hdf5", "path": "set.h5"}, stop=64)
    assert rows[5][0][0] == 5  # which opens the file before the fork
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # a tenth of the array
    read = [(x.mean().item(), y.item()) for x, y in DataLoader(rows, num_workers=2, multiprocessing_context="fork")]
    assert read == [(n, n) for n in range(64)]


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({}, {"inputs": "input"}, r"set\.h5 has no array 'input'\. Did you mean 'inputs'"),
        ({"targets": np.arange(4)}, {}, "has 5 rows, but 'targets' has 4"),
        ({"inputs": np.array([b"cat"] * 5)}, {}, "Store numbers"),
        ({"inputs": PIXELS[:, :3, :3]}, {}, "channels could come first or last"),
    ],
)
def test_hdf5_mistakes(tmp_path, arrays, options, message):
    with pytest.raises(UsageError, match=message):
        hdf5(tmp_path, options, **{"inputs": PIXELS, "targets": np.arange(5)} | arrays)


def idx(array):
    return struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


def test_idx_plain_gzipped_and_cut_short(tmp_path):
    (tmp_path / "images.gz").write_bytes(gzip.compress(idx(PIXELS[..., 0])))
    (tmp_path / "labels").write_bytes(idx(np.arange(5, dtype=np.uint8)))
    doubled = dataset(tmp_path, "idx", inputs="images.gz", targets="labels", transform=[lambda x: 2 * x])
    torch.testing.assert_close(doubled[4], (2 * EXPECTED[4, :1], torch.tensor(4)))
    for name in ("labels", "images.gz"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-1])
        with pytest.raises(UsageError, match=f"{name} is not a whole IDX file"):
            dataset(tmp_path, "idx", inputs="images.gz", targets="labels")


def test_an_image_folder_as_people_keep_it(tmp_path):
    for name in ("b dog/deeper", "a.cat", ".ipynb_checkpoints", "__MACOSX"):
        (tmp_path / name).mkdir(parents=True)
    for litter in ("a.cat/._1.png", "a.cat/Thumbs.db", "labels.csv"):
        (tmp_path / litter).write_text("litter")
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.cat/1.PNG")
    Image.fromarray(PIXELS[1]).convert("RGBA").save(tmp_path / "a.cat/2.png")
    exif = Image.Exif()
    exif[0x0112] = 3  # the camera was upside down
    Image.fromarray(PIXELS[2, ::-1, ::-1]).save(tmp_path / "b dog/3.png", exif=exif)
    Image.fromarray(PIXELS[3, ..., 0].astype(np.uint16) * 257).save(tmp_path / "b dog/deeper/4.png")

    images = dataset(tmp_path, "image_folder")
    assert images.classes == ["a.cat", "b dog"]
    expected = [*EXPECTED[:3], EXPECTED[3, :1].repeat(3, 1, 1)]
    torch.testing.assert_close(list(images), list(zip(expected, torch.tensor([0, 0, 1, 1]), strict=True)))
    assert {x.shape for x, _ in dataset(tmp_path, "image_folder", size=[4, 9], channels=1)} == {(1, 4, 9)}

    (tmp_path / "b dog/3.png").write_bytes((tmp_path / "a.cat/1.PNG").read_bytes()[:90])
    with pytest.raises(UsageError, match=r"Sample 2, .*b dog/3\.png, is not a readable image"):
        images[2]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("hdf5", {"path": "gone.h5"}, r"gone\.h5 does not exist.*data\.root"),
        ("image_folder", {}, "is empty"),
        ("subset", {"dataset": [1, 2], "stop": 5}, r"data\.train\.stop should be an integer within the 2 samples"),
    ],
)
def test_data_that_is_not_there(tmp_path, name, options, message):
    with pytest.raises(UsageError, match=message):
        dataset(tmp_path, name, **options)


def test_float_tiffs_keep_their_values_and_stacks_are_refused(tmp_path):
    (tmp_path / "cells").mkdir()
    page = Image.fromarray(EXPECTED[0, 0].numpy())
    page.save(tmp_path / "cells/1.tif")
    page.save(tmp_path / "cells/2.tif", save_all=True, append_images=[page])
    images = dataset(tmp_path, "image_folder", channels=1)
    torch.testing.assert_close(images[0][0], EXPECTED[0, :1])
    with pytest.raises(UsageError, match=r"Sample 1, .*2\.tif, is a stack of 2 pages"):
        images[1]
