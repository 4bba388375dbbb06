"""The report's pictures, in a real browser."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from framework.tasks.segmentation import SegmentationTrainer
from tests.support import toy
from tests.support.project import wait_for

pytestmark = pytest.mark.slow


def test_a_segmentation_is_labelled_and_can_be_enlarged_and_stepped_through(tmp_path, report):
    from selenium.webdriver import Keys

    images = torch.rand(8, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(images, (images[:, 0] > 0.5).long())
    configs = {
        "model": {"name": "Conv2d", "in_channels": 1, "out_channels": 2, "kernel_size": 1},
        "segmentation": {"classes": ["背景", "<b>cell"], "pictures": 2},
        "data": {"train": data, "evaluate": {"val": data}},
        "optim": {"name": "AdamW", "lr": 0.1},
        "train": {"batch_size": 4, "iters": 6},
        "eval": {"every": 2, "monitor": "val/loss", "mode": "max"},
        "out_dir": str(tmp_path / "run"),
    }
    SegmentationTrainer(configs).train()
    page = report(tmp_path / "run")
    assert page.texts("h2")[:3] == ["Runs", "Main curves", "Pictures"]
    assert page.texts(".panels span") == ["image", "truth", "prediction"] * 2
    classes = dict(page.each(".classes li", "[e.textContent, e.querySelector('rect').getAttribute('fill')]"))
    truth = np.asarray(Image.open(next(tmp_path.glob("run/predictions/*/val/0.png"))))[4:-4, 60:108]
    assert list(classes) == ["背景", "<b>cell"]
    assert set(classes.values()) == {"#" + bytes(pixel).hex() for pixel in truth.reshape(-1, 3)}

    assert page.texts(".gallery output") == ["evaluation at iteration 2, the best"]
    page.slide(".gallery input", 2)
    assert page.each(".frame", "e.dataset.iter") == ["6"]
    page.find(".frame:not([hidden]) [data-name='val/1'] img").click()
    wait_for(lambda: page.each("dialog img", "e.width")[0] > 2 * page.each(".frame img", "e.width")[0], "the picture")
    page.browser.switch_to.active_element.send_keys(Keys.ARROW_LEFT)
    assert page.texts("dialog b") == ["run, evaluation at iteration 4"]
    assert page.each("dialog img", "e.src") == page.each(".frame img", "e.src")[1:]

    page.find("dialog img").click()  # which takes the focus, and is replaced at the next step
    page.press(Keys.ARROW_LEFT, Keys.ARROW_RIGHT, Keys.ARROW_RIGHT)
    assert page.texts("dialog b") == ["run, evaluation at iteration 6"]
    assert page.each("dialog [data-key]:disabled", "e.textContent") == ["→", "↓"]
    page.press(Keys.ARROW_UP, Keys.ARROW_LEFT)
    assert page.texts("dialog b, dialog figcaption") == ["run, evaluation at iteration 4", "val/0"]
    assert page.each("dialog img", "e.src") == page.each(".frame img", "e.src")[:1]


def test_large_pictures_are_shrunk_and_no_picture_vanishes_without_a_word(tmp_path, report):
    class Painting(toy.Toy):
        def eval_step(self, batch):
            noise = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8)
            Image.fromarray(noise).save(self.eval_dir / "large.png", compress_level=0)
            (self.eval_dir / "torn.png").write_bytes(b"\x89PNG")
            return super().eval_step(batch)

        def after_step(self):
            self.log_image("weights", self.model.head.weight)

    toy.train(tmp_path / "run", Painting, train__iters=30, eval__every=30, eval__batch_size=25)
    page = report(tmp_path / "run")
    large, torn, weights = page.texts(".frame figcaption")
    assert "shrunk from 1500 by 1500 pixels" in large and "torn.png cannot be shown" in torn
    assert weights == "train/weights" and page.texts(".gallery p")[0].startswith("These are 24 of 30 iterations")
    page.run("document.querySelector('.gallery').scrollIntoView()")
    wait_for(lambda: page.each(".frame img", "e.naturalWidth")[0] > 500, "the picture")
    assert page.each(".frame img", "e.src.length")[0] < 1.4 * 2**20
