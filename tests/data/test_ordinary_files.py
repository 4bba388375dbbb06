"""Files as people really save them give the same result as clean ones, or a message."""

import gzip
import io
import os
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torch import nn
from torch.nn import functional

from framework import UsageError
from framework.data.datasets import build_dataset
from framework.data.datasets.images import decode_image, readable_suffixes
from framework.data.datasets.voc import read_voc
from framework.tasks.classification import ClassificationTrainer
from tests.support import files
from tests.support.parts import oldest_python

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8))
SHAPE = np.zeros((30, 40), np.uint8)
SHAPE[7:17, 5:25] = 1
PINK = np.array([(0, 0, 0), (250, 50, 83)], np.uint8)[SHAPE]


def dataset(root, name, **options):
    return build_dataset({"name": name, **options}, "data.train", root)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def jpeg(**options):
    PHOTO.save(buffer := io.BytesIO(), "JPEG", **options)
    return buffer.getvalue()


JPEGS = [{}, {"progressive": True}, {"optimize": True, "subsampling": 0}, {"restart_marker_blocks": 1}]


@pytest.mark.parametrize("options", JPEGS, ids=str)
def test_a_jpeg_without_its_last_bytes_is_read(options):
    whole = np.asarray(Image.open(io.BytesIO(data := jpeg(**options))))
    for lost in (1, 2, 3, 10):
        read = np.asarray(decode_image(io.BytesIO(data[:-lost]), "It"))
        assert (read[:-17] == whole[:-17]).all()
        assert lost > 2 or (read == whole).all()
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("options", JPEGS, ids=str)
def test_a_jpeg_without_part_of_its_picture_is_refused(options):
    data = jpeg(**options)
    for length in (0, 100, len(data) // 2, len(data) * 9 // 10, data.rindex(b"\xff\xda")):  # the last lacks a scan
        with pytest.raises(UsageError, match=r"^a\.jpg in 0\.tar is not a readable image"):
            decode_image(io.BytesIO(data[:length]), "a.jpg in 0.tar")


def test_an_image_folder_reads_what_pillow_can_and_names_the_rest(tmp_path, caplog):
    caplog.set_level("INFO", "framework")
    names = ["1.png", "2.jpe", "3.avif" if ".avif" in readable_suffixes() else "3.pcx", "4.tga", "10.jpg"]
    for number, name in enumerate(names):
        save(tmp_path / "cat" / name, Image.new("RGB", (8, 8), (50 * number,) * 3))
    save(tmp_path / "loose.png", SHAPE)
    (tmp_path / "dog").mkdir()
    for name in ("dog/README", "cat/1.heic", "cat/Thumbs.db", "cat/.DS_Store", "labels.csv"):
        (tmp_path / name).write_text("other")
    save(tmp_path / "cat/5.png.bak", SHAPE, format="png")
    assert [round(image.mean().item() * 255 / 50) for image, _ in dataset(tmp_path, "image_folder")] == [0, 1, 2, 3, 4]
    passed_over, empty, loose = caplog.messages
    assert passed_over.endswith(": cat/1.heic, cat/5.png.bak, dog/README")
    assert empty.endswith("no images: dog")
    assert ": loose.png. " in loose


def greys(folder, **options):
    return [(round(x.mean().item() * 255), int(y)) for x, y in dataset(folder, "image_folder", **options)]


def test_images_behind_links_and_without_a_suffix_are_samples_once(tmp_path):
    for grey, name in enumerate(["pets/cat/1.png", "pets/cat/download", "pets/cat/v2/3.png", "elsewhere/4.png"]):
        save(tmp_path / name, Image.new("L", (2, 2), grey), format="png")
    (tmp_path / "pets/dog").mkdir()
    links = {"pets/dog/more": "elsewhere", "elsewhere/again": "elsewhere", "pets/cat/latest": "pets/cat/v2"}
    for link, target in (links | {"pets/cat/up": "pets"}).items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert greys(tmp_path / "pets") == [(0, 0), (1, 0), (2, 0), (3, 1)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("cat/2.HEIC", r"cannot read: cat/2\.HEIC\. Convert"),
        ("dog/all.zip", r"a class has no images, but has dog/all\.zip"),
        ("cat/more", "more is a link to .*unmounted, which does not exist"),
        ("owl", "owl is a link to .*unmounted, which does not exist"),
    ],
)
def test_samples_that_would_be_lost_from_an_image_folder_are_refused(tmp_path, name, words):
    save(tmp_path / "cat/1.png", SHAPE)
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_bytes(b"data") if file.suffix else file.symlink_to(tmp_path / "unmounted")
    with pytest.raises(UsageError, match=words):
        greys(tmp_path)


def test_a_folder_that_may_not_be_listed_is_refused(tmp_path, monkeypatch):
    save(tmp_path / "cat/1.png", SHAPE)
    save(tmp_path / "cat/private/2.png", SHAPE)
    scandir = os.scandir

    def guarded(folder):  # root, as in CI, may list anything
        if str(folder).endswith("private"):
            raise PermissionError
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(UsageError, match=r"no permission to list .*private"):
        greys(tmp_path)


def test_many_images_beside_the_class_folders_are_refused_until_the_classes_are_listed(tmp_path):
    for name in ["cat/1.png", *(f"{number}.png" for number in range(10))]:
        save(tmp_path / name, Image.new("L", (2, 2), 7))
    with pytest.raises(UsageError, match="has 10 images that are in no class's folder"):
        greys(tmp_path)
    assert greys(tmp_path, classes=["cat"]) == [(7, 0)]


def test_avif_with_a_pillow_that_lacks_it(tmp_path, monkeypatch):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/1.avif").write_bytes(b"\0\0\0\x1cftypavif" + bytes(20))
    Image.init()
    monkeypatch.delitem(Image.OPEN, "AVIF", raising=False)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "AVIF"])
    with pytest.raises(UsageError, match=r"1\.avif is an AVIF image.*pip install"):
        dataset(tmp_path, "image_folder")
    with pytest.raises(UsageError, match=r"It is an AVIF image.*pip install"):
        decode_image(tmp_path / "cat/1.avif", "It")


def mask_of(root, mask, name="a.png", **options):
    save(root / "images/a.png", PINK)
    save(root / "masks" / name, mask)
    return dataset(root, "mask_folder", **options)[0][1].numpy()


def with_alpha(colours):
    return np.dstack([colours, 255 * SHAPE])


@pytest.mark.parametrize(
    ("mask", "name", "options"),
    [
        (PINK, "a.png", {"values": {(0, 0, 0): 0, (250, 50, 83): 1}}),
        (with_alpha(PINK), "a.png", {"values": {"(0, 0, 0)": 0, "#FA3253": 1}}),
        (Image.fromarray(PINK).quantize(2), "a.png", {"values": {(0, 0, 0): 0, (250, 50, 83): 1}}),
        (PINK, "a.jpg", {"values": {(0, 0, 0): 0, (250, 50, 83): 1}}),
        (255 * SHAPE, "a.jpg", {"values": {0: 0, 255: 1}}),
        (np.dstack([255 * SHAPE] * 3), "a.jpeg", {"values": {"0": 0, "255": 1}}),
        (SHAPE.astype(bool), "a.png", {"values": {0: 0, 255: 1}}),
        (with_alpha(0 * PINK), "a.png", {"values": {0: 0, 255: 1}, "alpha": True}),
        (with_alpha(SHAPE), "a.png", {}),
        (np.dstack([SHAPE, np.roll(SHAPE, 3)]), "a.png", {"alpha": False}),
        *[(SHAPE, name, {}) for name in ("a_mask.png", "a-GT.tif", "mask_a.png", "a.png.png")],
        (SHAPE, "a_1stHO.png", {"mask_suffix": "_1stHO"}),
    ],
)
def test_masks_as_tools_export_them(tmp_path, mask, name, options):
    np.testing.assert_array_equal(mask_of(tmp_path, mask, name, **options), SHAPE)


@pytest.mark.parametrize(
    ("mask", "name", "values", "message"),
    [
        (PINK, "a.png", None, r'in colour: \(0, 0, 0\), \(250, 50, 83\)\. .*"values"'),
        (PINK, "a.png", {(0, 0, 0): 0, (255, 0, 0): 1}, r"does not list: \(250, 50, 83\)"),
        (PINK, "a.png", {0: 0, (250, 50, 83): 1}, "both numbers and colours"),
        (with_alpha(0 * PINK), "a.png", None, "alpha channel"),
        (with_alpha(255 + 0 * SHAPE), "a.png", {0: 0, 255: 1}, "alpha channel"),
        (255 * SHAPE + 100 * np.roll(SHAPE, 12, 0), "a.jpg", {0: 0, 255: 1}, "does not list: .*100"),
        (4 * SHAPE, "a.jpg", {0: 0, 255: 1}, "does not list"),
        (9 * SHAPE, "a.jpg", {0: 0, 9: 1}, "too close together"),
        (SHAPE, "a_2.png", None, "has no masks.*mask_suffix"),
    ],
)
def test_masks_that_are_ambiguous(tmp_path, mask, name, values, message):
    with pytest.raises(UsageError, match=message):
        mask_of(tmp_path, mask, name, values=values)


def test_a_mask_of_the_same_name_comes_first_and_two_others_are_refused(tmp_path):
    for name in ("a_mask.png", "a_gt.png", "a.tga"):
        save(tmp_path / "masks" / name, 0 * SHAPE)
    np.testing.assert_array_equal(mask_of(tmp_path, SHAPE), SHAPE)
    for name in ("a.png", "a.tga"):
        (tmp_path / "masks" / name).unlink()
    with pytest.raises(UsageError, match="has 2 masks"):
        dataset(tmp_path, "mask_folder")


def test_masks_beside_their_images(tmp_path):
    save(tmp_path / "a.tif", PINK)
    save(tmp_path / "a_mask.tif", SHAPE)
    pairs = dataset(tmp_path, "mask_folder", images=".", masks=".")
    assert (len(pairs), pairs[0][1].tolist()) == (1, SHAPE.tolist())


def test_colour_masks_in_hdf5(tmp_path):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.update(images=PINK[None], masks=PINK[None])
    pairs = dataset(tmp_path, "mask_hdf5", path="set.h5", values={(0, 0, 0): 0, (250, 50, 83): 1})
    assert (pairs[0][0].shape, pairs[0][1].tolist()) == ((3, 30, 40), SHAPE.tolist())


def voc(root, listing):
    box = "<object><name>cat</name><bndbox><xmin>5</xmin><ymin>7</ymin><xmax>24</xmax><ymax>16</ymax></bndbox></object>"
    size = "<size><width>{}</width><height>{}</height></size>".format
    for part in ("Annotations", "ImageSets/Main"):
        (root / part).mkdir(parents=True)
    (root / "ImageSets/Main/train.txt").write_text(listing)
    for name, given in {"b": size(40, 30), "c 1": size(0, 0), "d": "<filename>b.png</filename>"}.items():
        (root / f"Annotations/{name}.xml").write_text(f"<annotation>{given}{box}</annotation>")
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    save(root / "JPEGImages/b.png", PINK)
    save(root / "JPEGImages/c 1.JPG", PINK)
    save(root / "JPEGImages/d.jpeg", np.rot90(PINK), exif=exif)
    return root


@pytest.mark.parametrize("listing", ["b\nc 1\nd", "b  1\nc 1 -1\nd\t0", "b.png\nJPEGImages/c 1.JPG\nC:\\voc\\d.jpeg"])
def test_voc_with_any_suffix_size_and_list(tmp_path, listing):
    records = read_voc(voc(tmp_path, listing), "train", ["cat"])
    assert [Path(record["file_name"]).name for record in records] == ["b.png", "c 1.JPG", "d.jpeg"]
    for record in records:
        assert (record["width"], record["height"]) == (40, 30)
        assert record["annotations"] == [{"category_id": 0, "bbox": [4, 6, 24, 16]}]


def test_voc_with_two_images_of_a_name_or_none(tmp_path):
    save(voc(tmp_path, "b\nd") / "JPEGImages/b.bmp", PINK)
    with pytest.raises(UsageError, match=r"Sample 0 .*could be any of .*b\.bmp, .*b\.png"):
        read_voc(tmp_path, "train", ["cat"])
    for name in ("b.bmp", "d.jpeg"):
        (tmp_path / "JPEGImages" / name).unlink()
    with pytest.raises(UsageError, match=r"Sample 1 .*no size, and its image is missing"):
        read_voc(tmp_path, "train", ["cat"])


def test_detection_files(tmp_path):
    command = [oldest_python(), "-m", "tests.support.detection_files", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


CLASSES = np.array([0, 1, 0, 2])
INPUTS = np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32)
TEXT = np.array([b"cat", b"dog", b"cat ", b"owl"])


def entry(root, targets, name="set", **options):
    with h5py.File(root / f"{name}.h5", "w") as file:
        file.update(inputs=INPUTS, targets=targets)
    return {"name": "hdf5", "path": root / f"{name}.h5", **options}


def classifier(root, train, val=None, **configs):
    common = {
        "out_dir": root / "run",
        "model": {"name": "Linear", "in_features": 5, "out_features": 3},
        "data": {"train": train, "evaluate": {"val": val or train}},
        "optim": {"name": "SGD", "lr": 0.0},
        "train": {"batch_size": 4, "micro_batch_size": 3, "iters": 1},
    }
    return ClassificationTrainer(common | configs)


def assert_loss(trainer, root, loss):
    trainer.train()
    last, expected = files.summary(root / "run")["last"], loss(trainer.model(torch.from_numpy(INPUTS))).item()
    assert [last["train/loss"], last["val/loss"]] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("targets", "options", "weight"),
    [
        (TEXT, {}, None),
        (CLASSES[:, None].astype(float), {}, None),
        (CLASSES.astype(float), {}, [1.0, 5.0, 2.0]),
        (np.eye(3, dtype=np.uint8)[CLASSES], {}, None),
        (np.eye(3, dtype=bool)[CLASSES], {"classes": ["cat", "dog", "owl"]}, [1.0, 5.0, 2.0]),
    ],
)
def test_classes_from_text_floats_and_one_hot_rows(tmp_path, targets, options, weight):
    criterion = {"name": "CrossEntropyLoss", "weight": weight}
    trainer = classifier(tmp_path, entry(tmp_path, targets, **options), criterion=criterion)
    weights = weight and torch.tensor(weight)
    assert_loss(trainer, tmp_path, lambda out: functional.cross_entropy(out, torch.from_numpy(CLASSES), weights))


@pytest.mark.parametrize("targets", [np.eye(3)[CLASSES], 0.7 * np.eye(3)[CLASSES] + 0.1], ids=["one-hot", "soft"])
def test_float_rows_stay_probabilities(tmp_path, targets):
    weight = torch.tensor([1.0, 5.0, 2.0])  # with which torch's mean differs from that over class numbers
    trainer = classifier(tmp_path, entry(tmp_path, targets), criterion=nn.CrossEntropyLoss(weight))
    assert_loss(trainer, tmp_path, lambda out: functional.cross_entropy(out, torch.tensor(targets).float(), weight))


@pytest.mark.parametrize(
    ("targets", "weight", "message"),
    [
        (CLASSES + 0.5, None, r"\.5 is not a class number"),
        (np.ones((4, 3), int), None, "not one-hot.*BCEWithLogitsLoss"),
        (np.eye(3, dtype=int)[CLASSES], [1.0, 5.0, 2.0], 'are one-hot. Add "classes"'),
    ],
)
def test_targets_that_are_no_classes(tmp_path, targets, weight, message):
    with pytest.raises(UsageError, match=message):
        classifier(tmp_path, entry(tmp_path, targets), criterion={"name": "CrossEntropyLoss", "weight": weight}).train()


@pytest.mark.parametrize(
    ("targets", "options", "expected"),
    [
        (CLASSES[:, None].astype(float), {}, [[0.0], [1.0], [0.0], [2.0]]),
        (np.array(["é", "b", "é", "a"], h5py.string_dtype()), {}, [2, 1, 2, 0]),
        (TEXT[:, None], {"classes": ["owl", "hen", "dog", "cat"]}, [3, 2, 3, 0]),
        (np.array([b"10", b"2", b"0", b"2"]), {}, [10, 2, 0, 2]),
        (np.array([b"0.5", b"2", b"0", b"2"]), {}, [0.5, 2.0, 0.0, 2.0]),
        (np.array([-1.0, 1, 1, -1]), {"classes": [-1, 1]}, [0, 1, 1, 0]),
    ],
)
def test_the_targets_of_a_dataset(tmp_path, targets, options, expected):
    samples = dataset(tmp_path, **entry(tmp_path, targets, **options))
    torch.testing.assert_close(torch.stack([samples[index][1] for index in range(4)]), torch.tensor(expected))


def test_text_labels_in_npy(tmp_path):
    np.save(tmp_path / "x.npy", INPUTS)
    np.save(tmp_path / "y.npy", TEXT.astype(str))
    assert dataset(tmp_path, "npy", inputs="x.npy", targets="y.npy").targets.tolist() == [0, 1, 0, 2]
    with pytest.raises(UsageError, match=r"Sample 3 of y\.npy has the label 'owl'.*Did you mean 'Owl'"):
        dataset(tmp_path, "npy", inputs="x.npy", targets="y.npy", classes=["cat", "dog", "Owl"])


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_split_that_lacks_a_text_label_is_not_numbered_otherwise(tmp_path, mode):
    train, val = entry(tmp_path, TEXT), entry(tmp_path, TEXT[[0, 0, 3, 3]], "val")
    with pytest.raises(UsageError, match=r"differ in \['dog'\].*\"classes\""):
        classifier(tmp_path, train, val, trainer_mode=mode)
    trainer = classifier(tmp_path, train, val | {"classes": ["cat", "dog", "owl"]}, trainer_mode=mode)
    assert trainer.eval_data["val"].targets.tolist() == [0, 0, 2, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *[("Être, ou ne pas être\r\n".encode(code), "is text") for code in ("utf-8-sig", "cp1252", "utf-16")],
        (b"12 4051 7\n", "is text"),
        (b"ACGT" * 20, "is text"),
        (gzip.compress(b"To be", mtime=0), "is a gzip archive"),
    ],
)
def test_a_file_that_holds_no_token_ids(tmp_path, content, message):
    (tmp_path / "input.txt").write_bytes(content)
    with pytest.raises(UsageError, match=rf"input\.txt {message}.*tofile"):
        dataset(tmp_path, "tokens", path="input.txt", context=4)
    assert dataset(tmp_path, "tokens", path="input.txt", context=4, dtype="uint8")[0].tolist() == list(content[:5])


def test_ids_that_are_letters_are_no_text(tmp_path):
    np.array(list(b"To be"), np.uint16).tofile(tmp_path / "ids.txt")
    assert dataset(tmp_path, "tokens", path="ids.txt", context=4)[0].tolist() == list(b"To be")
