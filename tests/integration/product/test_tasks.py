"""Every shipped task on its real data and library: a few steps on two processes, with a stop and a resume."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image

from framework.config.files import ConfigFile
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import files
from tests.support.groups import in_group
from tests.support.parts import data_set, hub_model, oldest_python
from tests.support.project import MAIN, ROOT, WITH_FORKED_RANKS, sets

# The shipped config, with a trainer that sends itself a signal.
STOPPABLE = """
import os, runpy, signal
from framework import register_task, task_to_trainer
from framework.tasks import built_in_trainer

runpy.run_path({shipped!r})

@register_task({task!r})
class Stoppable(task_to_trainer.get({task!r}) or built_in_trainer({task!r})):
    def after_step(self):
        if self.num_iterations == 1 and self.rank == 1 and os.environ.get("STOP"):
            os.kill(os.getpid(), signal.SIGTERM)

trainer_configs = {{"extends": {shipped!r}}}
"""
FEW_STEPS = {"train__iters": 4, "train__log_every": 1, "eval__every": None, "checkpoint__every": None}


def shipped(name):
    return ROOT / "output" / name / f"{name.rpartition('/')[2]}.py"


def use(project, name):
    task = name.partition("/")[0]
    project.write_config(STOPPABLE.format(shipped=str(shipped(name)), task=task), task=task)


def predict(project, *flags, python=sys.executable, split="val"):
    """Returns the rows, and the folder that their paths start from."""
    if python == sys.executable:
        status, _, error = project.call("--trainer_mode=predict", *flags)
        assert status == 0, error
    else:
        project.run("--trainer_mode=predict", *flags, before=[python, MAIN[1]])
    (file,) = project.folder.glob(f"predict/epc*/{split}.jsonl")
    return files.rows(file.parent, file.name), file.parent


def stop_and_resume(project, python=sys.executable, **changes):
    """Returns the latest metrics."""

    def run(*flags, status=0, env=None):
        if python == sys.executable:
            ended, _, error = project.call("--nproc=2", *flags, env=env, fork_ranks=True)
            assert ended == status, error
        else:
            project.run(*flags, status=status, env=env, before=[python, *WITH_FORKED_RANKS, "--nproc=2"])

    flags = sets(**FEW_STEPS | changes)
    run(*flags, "--out_dir=unbroken")
    run(*flags, status=143, env={"STOP": "yes"})
    assert files.summary(project.folder)["iter"] < files.summary(project.root / "unbroken")["iter"]
    run("--trainer_mode=train_resume", *sets(data__num_workers=1))
    files.assert_same_run(project.folder, project.root / "unbroken")
    return files.summary(project.folder)["last"]


def test_segmentation(project):
    use(project, "segmentation/membrane/unet")
    last = stop_and_resume(project, data__root=data_set("membrane"), data__evaluate__val__start=28)
    assert 0 < last["val/iou"] < last["val/dice"] == last["val/dice/membrane"]
    assert len(list(project.folder.glob("predictions/*/val/*.png"))) == 2
    (_, row), folder = predict(project)
    assert Image.open(folder / row["mask"]).histogram()[:2] == list(row["pixels"].values())


@pytest.mark.parametrize("config", ["gcn", "sage"])
def test_node_classification(project, config):
    pytest.importorskip("dgl")
    use(project, f"node_classification/cora/{config}")
    last = stop_and_resume(project, data__root=data_set("cora"))
    assert {"train/accuracy", "val/accuracy", "test/accuracy"} <= last.keys()
    assert "An epoch has 140 samples" in files.log(project.folder)
    rows, _ = predict(project, "--set=data.predict=all", split="all")
    assert [row["node"] for row in rows] == list(range(2708)) and len(rows[0]["probabilities"]) == 7


def test_node_classification_on_the_oldest_versions(project):
    use(project, "node_classification/cora/sage")
    assert "test/accuracy" in stop_and_resume(project, oldest_python(), data__root=data_set("cora"))


def sampled_neighbours(root, threads):
    from framework.tasks.node_classification import NodeClassificationTrainer  # needs DGL

    torch.set_num_threads(threads)
    seen = []

    class Watching(NodeClassificationTrainer):
        def compute_loss(self, batch):
            seen.append(batch["blocks"][0].srcdata["_ID"].tolist())
            return super().compute_loss(batch)

        def epoch_indices(self, epoch, key):
            return range(140)

    configs = ConfigFile.find(shipped("node_classification/cora/sage")).load()
    train = {"batch_size": 140, "iters": 2}
    Watching({**configs, "train": train, "eval": False, "data": {"root": data_set("cora")}, "out_dir": root}).train()
    return seen


def test_neighbour_sampling_is_keyed_by_the_step_and_not_by_the_threads(tmp_path):
    pytest.importorskip("dgl"), data_set("cora")
    (one,), (two,) = (in_group(1, sampled_neighbours, tmp_path, threads) for threads in (1, 2))
    assert one == two
    assert one[0] != one[1]  # the same nodes in both steps, and other neighbours


def test_language_model(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root / "cache"))
    use(project, "language_model/shakespeare/char")
    last = stop_and_resume(project, data__root=data_set("shakespeare"), data__evaluate__val__span=(0.999, 1))
    assert 1 < last["val/perplexity"] < 65
    rows, _ = predict(project, *sets(eval__generate={"max_new_tokens": 3}))
    assert sum(row["loss"] for row in rows) / len(rows) == pytest.approx(last["val/loss"], rel=1e-5)
    assert len(rows[0]["text"]) == 3


@pytest.mark.slow
@pytest.mark.first
@pytest.mark.usefixtures("forks_have_transformers")
def test_a_hugging_face_model(project):
    root = data_set("shakespeare")  # first, so that nothing is downloaded for a test that then skips
    hub_model("distilbert/distilgpt2")
    use(project, "language_model/shakespeare/distilgpt2")
    changes = {"data__evaluate__val__span": (0.999, 1), "data__train__span": (0, 0.01), "train__iters": 2}
    assert "val/perplexity" in stop_and_resume(project, data__root=root, **changes)
    assert {key.split(".")[2] for key in files.load(project.folder)["model"] if ".h." in key} == {"4", "5"}


@pytest.mark.slow
@pytest.mark.usefixtures("forks_have_transformers")
def test_a_hugging_face_model_trains_whole_and_sharded_with_the_same_losses(project):
    root = data_set("shakespeare")
    hub_model("distilbert/distilgpt2")
    use(project, "language_model/shakespeare/distilgpt2_sharded")
    changes = {"data__root": root, "data__evaluate__val__span": (0.9995, 1), "data__train__span": (0, 0.01)}
    flags = sets(**FEW_STEPS | changes | {"train__iters": 2, "checkpoint": False})
    for more in (["--nproc=2"], ["--out_dir=whole"]):
        status, _, error = project.call(*flags, *more, fork_ranks=True)
        assert status == 0, error
    assert "(81,912,576 trainable)" in files.log(project.folder) and "in 6 unit(s)" in files.log(project.folder)
    for row, expected in zip(files.rows(project.folder), files.rows(project.root / "whole"), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)


WITHOUT_SAMERUN = """
import sys
sys.modules["framework"] = sys.modules["samerun"] = None
import peft, torch, transformers
ids = transformers.AutoTokenizer.from_pretrained("adapter")("We met on 4 May 1999.", return_tensors="pt").input_ids
model = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", dtype=torch.float32)
with torch.no_grad():
    logits = model(ids).logits
    with model.disable_adapter():
        torch.save((ids, logits, model(ids).logits), "logits.pt")
"""


@pytest.mark.slow
@pytest.mark.usefixtures("forks_have_transformers")
def test_a_chat_model_is_tuned_with_lora_across_a_stop_and_opens_in_peft_alone(project):
    pytest.importorskip("peft"), hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    use(project, name := "language_model/dates/smollm2_lora")
    flags = sets(**FEW_STEPS, eval__max_batches=1, eval__batch_size=1, train__batch_size=2, train__micro_batch_size=1)
    assert project.call("--nproc=2", *flags, env={"STOP": "yes"}, fork_ranks=True)[0] == 143
    assert project.call("--trainer_mode=train_resume", "--set=train.iters=5")[0] == 0
    assert project.command("export", project.folder, "--format=huggingface", "--output=adapter")[0] == 0
    project.spawn([sys.executable, "-c", WITHOUT_SAMERUN]).ends_with(0)
    ids, logits, untuned = torch.load(project.root / "logits.pt")
    trainer = LanguageModelTrainer(ConfigFile.find(shipped(name)).load() | {"out_dir": project.root / "opened"})
    trainer.load_ckpt(str(files.checkpoints(project.folder)[5]), load_schedule=False, load_optimize=False)
    torch.testing.assert_close(logits, trainer.model.eval()(ids).logits)
    assert (logits - untuned).abs().max() > 0.1


@pytest.mark.slow
@pytest.mark.usefixtures("forks_have_transformers")
@pytest.mark.parametrize(("task", "metric"), [("dpo", "val/margin"), ("grpo", "train/reward/similar")])
def test_post_training(project, task, metric):
    pytest.importorskip("peft"), hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    use(project, f"{task}/dates/smollm2")
    small = {"eval__max_batches": 1, "eval__batch_size": 1, "train__batch_size": 1, "train__micro_batch_size": 1}
    status, _, error = project.call(*sets(**FEW_STEPS | small, model__num_hidden_layers=2))
    assert status == 0, error
    assert files.summary(project.folder)["last"][metric] != 0


def test_gan(project):
    use(project, "gan/digits/dcgan")
    assert {"train/generator", "train/discriminator"} <= stop_and_resume(project, train__micro_batch_size=16).keys()
    (picture,) = project.folder.glob("predictions/*/val/samples.png")
    assert Image.open(picture).size == (448, 448)
    rows, folder = predict(project)
    assert len(rows) == 300 and 0 < rows[7]["fake_score"] < 1 and Image.open(folder / rows[7]["sample"]).size == (8, 8)


@pytest.fixture
def cells(project):
    """Seven of BCCD's images, as VOC and as COCO with an octagon for each mask."""
    source, root, classes = data_set("bccd"), project.root / "cells", ["RBC", "WBC", "Platelets"]
    names = [f"BloodImage_{number:05}" for number in (0, 1, 2, 3, 4, 5, 338)]  # the last has a box with no area
    for split in ("train", "val"):
        project.write(f"cells/ImageSets/Main/{split}.txt", "\n".join(names))
    for part in ("Annotations", "JPEGImages"):
        (root / part).symlink_to(f"{source}/{part}")
    images, annotations = [], []
    for number, name in enumerate(names[:-1]):
        images.append({"id": 10 + number, "file_name": f"{name}.jpg", "height": 480, "width": 640})
        for cell in ElementTree.parse(root / f"Annotations/{name}.xml").iter("object"):
            left, top, right, bottom = (int(edge.text) for edge in cell.find("bndbox"))
            width, height = right - left, bottom - top
            corners = [(1, 0), (3, 0), (4, 1), (4, 3), (3, 4), (1, 4), (0, 3), (0, 1)]
            outline = [value for x, y in corners for value in (left + x * width / 4, top + y * height / 4)]
            shape = {
                "bbox": [left, top, width, height],
                "segmentation": [outline],
                "area": width * height,
                "iscrowd": 0,
            }
            category = 5 + classes.index(cell.findtext("name"))
            annotations.append({"id": len(annotations) + 1, "image_id": 10 + number, "category_id": category, **shape})
    categories = [{"id": 5 + number, "name": name} for number, name in enumerate(classes)]
    project.write(
        "cells/coco.json",
        json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories}),
    )
    return str(root)


COCO = {"name": "coco", "annotations": "coco.json", "images": "JPEGImages"}
RETINANET = {"model__MODEL__RETINANET__SCORE_THRESH_TEST": 0.0}
MASK_RCNN = {
    "model__config_file": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
    "model__MODEL__ANCHOR_GENERATOR__SIZES": [[14], [20], [28], [40], [56]],
    "model__MODEL__RPN": {"POST_NMS_TOPK_TRAIN": 50, "POST_NMS_TOPK_TEST": 50},
    "model__MODEL__ROI_HEADS": {"BATCH_SIZE_PER_IMAGE": 32, "SCORE_THRESH_TEST": 0.0},
    "model__MODEL__ROI_BOX_HEAD": {"FC_DIM": 32},
    "model__MODEL__ROI_MASK_HEAD": {"NUM_CONV": 1, "CONV_DIM": 8},
    "data__train": [COCO, {"name": "subset", "dataset": COCO, "stop": 2}],
    "data__evaluate__val": COCO,
}


@pytest.mark.parametrize("model", [RETINANET, MASK_RCNN], ids=["RetinaNet on VOC", "Mask R-CNN on COCO"])
@pytest.mark.slow
def test_detection_resumes_and_scores_as_detectron2_does(project, cells, model):
    python = oldest_python()
    use(project, "detection/bccd/retinanet")
    small = {"model__INPUT": {"MIN_SIZE_TRAIN": (96,), "MIN_SIZE_TEST": 96}, "optim__warmup": None, "train__iters": 12}
    changes = {"data__root": cells, "data__evaluate__test": None, **small, **model}
    on_two = {name: value for name, value in stop_and_resume(project, python, **changes).items() if "val/" in name}

    checkpoint = files.checkpoints(project.folder)[12]
    project.run("--trainer_mode=eval", "--eval_path", checkpoint, before=[python, MAIN[1]])
    overrides = [flag.removeprefix("--set=") for flag in sets(**changes)]
    reference = [python, "-m", "tests.support.detection", "own_evaluation", project.config, checkpoint, *overrides]
    project.spawn(reference).ends_with(0)
    own = json.loads((project.root / "own.json").read_text())
    assert own["val/bbox/AP50"] > 0
    assert ("val/segm/AP" in own) == (model is MASK_RCNN)
    assert on_two == own
    assert files.rows(project.folder, "eval.jsonl")[0].items() >= own.items()

    (project.root / "new").mkdir()
    shutil.copy(f"{cells}/JPEGImages/BloodImage_00007.jpg", project.root / "new")
    flags = sets(data__root=str(project.root), data__predict={"name": "images", "path": "new"})
    (row,), folder = predict(project, *flags, "--checkpoint=last", python=python, split="predict")
    assert {found["class"] for found in row["objects"]} <= {"RBC", "WBC", "Platelets"} and "00007" in row["file"]
    assert 96 < max(found["box"][2] for found in row["objects"]) <= 640
    assert model is RETINANET or Image.open(folder / row["objects"][0]["mask"]).size == (640, 480)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__evaluate": {"val": COCO | {"images": "."}}}, "Sample 0, {}/BloodImage_00000.jpg, is missing"),
        ({"data__evaluate__val__classes": ["WBC", "RBC", "Platelets"]}, "differ in their order"),
        ({"model__MODEL__MASK_ON": True}, "data.train has none"),
    ],
)
def test_detection_mistakes(project, cells, changes, message):
    use(project, "detection/bccd/retinanet")
    flags = sets(data__root=cells, data__evaluate__test=None, **changes)
    assert message.format(cells) in project.run(*flags, before=[oldest_python(), MAIN[1]], status=2).err


@pytest.mark.parametrize(
    ("config", "missing", "command"),
    [
        ("detection/bccd/retinanet", "detectron2", "conda install -c conda-forge detectron2"),
        ("node_classification/cora/gcn", "dgl", "pip install dgl"),
        ("gan/digits/dcgan", "h5py", "pip install h5py"),
    ],
)
def test_a_missing_package_gets_its_install_command(project, config, missing, command):
    task = config.partition("/")[0]
    source = f"import sys\nsys.modules[{missing!r}] = None\ntrainer_configs = {{'extends': {str(shipped(config))!r}}}"
    project.write_config(source, task=task)
    status, _, error = project.call()
    assert (status, command in error) == (2, True), error
