import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from framework import UsageError
from framework.data.datasets import build_dataset
from framework.tasks.segmentation import SegmentationTrainer
from tests.support import files

MASKS = np.random.default_rng(0).integers(0, 3, (4, 3, 16, 24), dtype=np.uint8)  # clips, frames, height, width
IMAGES = 100 * MASKS


@pytest.fixture
def folders(tmp_path):
    """Frames 8, 9 and 10, which sort otherwise as text. The masks are grey, with a palette, or grey saved as colour."""
    for clip, frame in np.ndindex(4, 3):
        for kind, array, mode in (("images", IMAGES, "L"), ("masks", MASKS, ("L", "P", "RGB", "LA")[clip])):
            (tmp_path / kind / str(clip)).mkdir(parents=True, exist_ok=True)
            suffix = "png" if kind == "masks" else "tif"
            Image.fromarray(array[clip, frame]).convert(mode).save(tmp_path / kind / f"{clip}/{frame + 8}.{suffix}")
    return tmp_path


def dataset(root, name, **options):
    return build_dataset({"name": name, **options}, "data.train", root)


def hdf5(root, images=IMAGES, masks=MASKS, **options):
    with h5py.File(root / "set.h5", "w") as file:
        file.update(images=images, masks=masks)
    return dataset(root, "mask_hdf5", path="set.h5", **options)


def assert_pair(pair, images, masks):
    torch.testing.assert_close(pair, (torch.from_numpy(images)[None] / 255, torch.from_numpy(masks).long()))


def test_folders_of_images_and_of_clips(folders):
    frames, clips = (dataset(folders, "mask_folder", channels=1, clips=clips) for clips in (False, True))
    assert (len(frames), len(clips)) == (12, 4)
    for clip in range(4):
        assert_pair(clips[clip], IMAGES[clip], MASKS[clip])
        assert_pair(frames[3 * clip + 2], IMAGES[clip, 2], MASKS[clip, 2])


@pytest.mark.parametrize("images", [IMAGES, IMAGES[:, None], IMAGES[..., None]])
def test_hdf5_clips_with_the_channels_anywhere(tmp_path, images):
    assert_pair(hdf5(tmp_path, images, 7 * MASKS[..., None], values={0: 0, 7: 1, 14: 2})[1], IMAGES[1], MASKS[1])


def test_augmentation_moves_the_image_and_the_mask_together(tmp_path):
    steps = [{"name": "random_crop", "size": [2, 8, 8]}, {"name": "random_flip", "vertical": True}, "random_rotate90"]
    clips = hdf5(tmp_path, transform=steps)
    torch.manual_seed(0)
    pairs = [clips[0] for _ in range(20)]
    for image, mask in pairs:
        torch.testing.assert_close(image, 100 * mask[None] / 255)
    assert len({mask.numpy().tobytes() for _, mask in pairs}) == 20
    assert pairs[0][1].shape == (2, 8, 8)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "masks/1/9.png").unlink(), r"Sample 4, .*images/1/9\.tif, has no masks"),
        (
            lambda root: Image.new("L", (5, 5)).save(root / "masks/1/9.png"),
            r"Sample 4, .*masks/1/9\.png, is a mask of \(5, 5\)",
        ),
        (
            lambda root: (root / "images/1/9.tif").write_text("no"),
            r"Sample 4, .*images/1/9\.tif, is not a readable image",
        ),
        (
            lambda root: Image.new("RGB", (24, 16), "red").save(root / "masks/1/9.png"),
            r"Sample 4, .*9\.png, is a mask in colour",
        ),
        (
            lambda root: Image.new("L", (24, 16), 9).save(root / "masks/1/9.png"),
            r"Sample 4, .*9\.png, has mask values .*: 9",
        ),
    ],
    ids=["missing", "size", "unreadable", "colour", "value"],
)
def test_a_bad_file_is_named_with_its_sample(folders, spoil, message):
    spoil(folders)
    with pytest.raises(UsageError, match=message):
        dataset(folders, "mask_folder", values={0: 0, 1: 1, 2: 2})[4]


def test_hdf5_mistakes(tmp_path):
    with pytest.raises(UsageError, match=r"Sample 0 of 'images' in .*set\.h5 is of another size than its mask"):
        hdf5(tmp_path, masks=MASKS[..., :20])
    with pytest.raises(UsageError, match=r"set\.h5 has no array 'mask'\. Did you mean 'masks'"):
        dataset(tmp_path, "mask_hdf5", path="set.h5", masks="mask")


def train(folder, data, **segmentation):
    configs = {
        "out_dir": folder,
        "model": {"name": "Conv3d", "in_channels": 1, "out_channels": 4, "kernel_size": 3, "padding": 1},
        "segmentation": {"classes": ["none", "one", "two", "absent"], **segmentation},
        "data": {"train": data, "evaluate": {"val": data}},
        "optim": {"name": "SGD", "lr": 0.0},
        "train": {"batch_size": 4, "micro_batch_size": 3, "iters": 1},
    }
    trainer = SegmentationTrainer(configs)
    trainer.model.bias.data = torch.tensor([0, 0, 0, -99.0])
    trainer.train()
    return trainer.model(torch.stack([data[n][0] for n in range(4)])).detach()


def test_losses_scores_and_pictures_of_clips(tmp_path):
    stored = MASKS.copy()
    stored[0, :, :9] = 255
    options = {"losses": {"cross_entropy": 2.0, "dice_loss": 0.5}, "ignore_index": 255, "pictures": 2}
    scores, masks = train(tmp_path, hdf5(tmp_path, masks=stored), **options), torch.from_numpy(stored).long()
    last = files.summary(tmp_path)["last"]

    cross_entropy = nn.functional.cross_entropy(scores, masks, ignore_index=255).item()
    assert [last["train/cross_entropy"], last["val/cross_entropy"]] == pytest.approx([2 * cross_entropy] * 2, rel=1e-5)
    assert last["train/loss"] == pytest.approx(last["train/cross_entropy"] + last["train/dice_loss"])
    predicted, true = scores.argmax(1)[masks != 255], masks[masks != 255]
    dice = [
        (2 * ((predicted == n) & (true == n)).sum() / ((predicted == n).sum() + (true == n).sum())).item()
        for n in (1, 2)
    ]
    assert [last["val/dice/one"], last["val/dice/two"], last["val/dice"]] == pytest.approx([*dice, np.mean(dice)])
    assert last["val/iou"] == pytest.approx(np.mean([score / (2 - score) for score in dice]))
    assert last["val/dice/absent"] is None

    pictures = sorted((tmp_path / "predictions" / files.checkpoints(tmp_path)[1].parent.name / "val").iterdir())
    assert [picture.name for picture in pictures] == ["0.png", "1.png"]
    truth = np.asarray(Image.open(pictures[1]))[4:52:3, 84:156:3]  # the first row's second tile, enlarged 3 times
    assert ((truth.sum(2) == 0) == (MASKS[1, 0] == 0)).all()


def test_a_mask_value_that_is_no_class(tmp_path):
    stored = MASKS.copy()
    stored[2, 0, 0, 0] = 255
    with pytest.raises(UsageError, match="mask of sample 2 has the value 255"):
        train(tmp_path, hdf5(tmp_path, masks=stored))
