"""`log_image`, from every place and in every form."""

import numpy as np
import pytest
import torch
from PIL import Image

from samerun import UsageError
from tests.support import toy
from tests.support.groups import in_group


class Painter(toy.Toy):
    def before_training(self):
        self.log_image("start", torch.rand(8, 8))

    def compute_loss(self, batch):
        if self.num_iterations == 1:
            self.log_image("inputs", batch["x"])
        return super().compute_loss(batch)

    def eval_step(self, batch):
        self.log_image(f"../{self.split} inputs", batch["x"])
        return super().eval_step(batch)

    def after_step(self):
        if self.is_due(3):
            self.log_image("weights", self.model.head.weight)

    def after_evaluation(self, metrics):
        self.log_image("after", torch.rand(8, 8))

    def after_training(self):
        self.log_image("end", torch.rand(8, 8))


def pictures(folder):
    return {str(file.relative_to(folder / "predictions")): file.read_bytes() for file in folder.rglob("*.png")}


def test_pictures_lie_by_step_and_are_the_same_on_any_process_count(tmp_path):
    changes = {"train__bitwise": True, "train__micro_batch_size": 6, "train__iters": 3}
    toy.train(tmp_path / "one", Painter, **changes)
    assert sorted(pictures(tmp_path / "one")) == [
        "epc[1]_iter[3]_sap[72]/val/_val inputs.png",
        "train/epc[0]_iter[0]_sap[0]/start.png",
        "train/epc[0]_iter[2]_sap[48]/inputs.png",
        *(f"train/epc[1]_iter[3]_sap[72]/{name}.png" for name in ("after", "end", "weights")),
    ]
    in_group(2, toy.train, tmp_path / "two", Painter, **changes)
    assert pictures(tmp_path / "two") == pictures(tmp_path / "one")


def logged(folder, image):
    trainer = type("Logging", (toy.Toy,), {"after_step": lambda self: self.log_image("it", image)})
    toy.train(folder, trainer, train__iters=1, eval=False)
    (file,) = folder.rglob("it.png")
    return Image.open(file).convert("RGB")


RED = np.full((60, 50, 3), (255, 0, 0), np.uint8)


@pytest.mark.parametrize(
    "image",
    [RED, RED / 255, torch.tensor(RED).movedim(2, 0), torch.tensor(RED)[None].bfloat16(), Image.fromarray(RED)],
    ids=["array", "floats", "channels first", "a batch out of range", "PIL"],
)
def test_each_form(tmp_path, image):
    assert logged(tmp_path, image).getpixel((25, 30)) == (255, 0, 0)


@pytest.mark.parametrize("image", ["picture.png", torch.ones(5), torch.ones(7, 8, 9)])
def test_what_is_no_picture_is_refused(tmp_path, image):
    with pytest.raises(UsageError, match="log_image cannot draw"):
        logged(tmp_path, image)
