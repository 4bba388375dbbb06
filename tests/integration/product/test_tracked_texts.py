"""Trackers get what `log_text` was given, once, and as text."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from framework import Tracker
from tests.support import files, toy, tracked
from tests.support.project import TOY, sets
from tests.support.texts import SHOWN, Hostile, texts

ODD = [{"<b>answer": SHOWN, "reward": "nan"}, {"<b>answer": "fine", "reward": 0.5}]


def test_a_users_tracker_gets_each_text_once_across_stops(tmp_path):
    class Reading(Tracker):
        def log_texts(self, iteration, texts):
            got.extend((name, iteration, rows) for name, rows in texts.items())

    got = []
    for events, status in (({"eval 6": "SIGTERM"}, 143), ({11: "crash"}, 1), ({}, 0)):
        assert toy.resume(tmp_path, Hostile, events=events, track=Reading, train__log_every=2) == status
    by_name = {name: [(iteration, rows) for other, iteration, rows in got if other == name] for name, _, _ in got}
    assert by_name == {
        "train/answers": [line for line in texts(tmp_path)["train/answers"] if line[0] != 5],
        "train/odd 答": [(6, ODD), (10, ODD)],  # iteration 5 has no row in metrics.jsonl
        "val/answers": [(n, [{"text": f"at {n}"}]) for n in (3, 6, 9, 12)],
    }


@pytest.mark.parametrize("base", [Tracker, object])
def test_a_tracker_that_knows_nothing_of_texts_goes_on(tmp_path, base):
    class Older(base):
        start = finish = lambda self, _: None

        def log(self, iteration, values, images):
            got.append((iteration, images))

    got = []
    toy.train(tmp_path, Hostile, track=Older)
    assert got == [(n, {}) for n in range(1, 13)] and "The tracker" not in files.log(tmp_path)


@pytest.mark.slow
def test_tensorboard_shows_a_table_of_plain_text(tmp_path):
    plugin_util = pytest.importorskip("tensorboard.plugin_util")
    toy.train(tmp_path, Hostile, track="tensorboard")
    events = tracked.tensorboard_events(tmp_path).Tensors("train/odd 答/text_summary")
    assert [event.step for event in events] == [5, 10]
    shown = plugin_util.markdown_to_safe_html(events[0].tensor_proto.string_val[0])
    table = ElementTree.fromstring(shown.replace("<br>", "\n").replace("&nbsp;", " "))
    assert {element.tag for element in table.iter()} <= {"table", "tbody", "tr", "th", "td"}
    assert list(table.itertext()) == ["<b>answer", "reward", SHOWN, "nan", "fine", "0.5"]


@pytest.mark.slow
def test_wandb_gets_tables_in_the_rows_of_the_numbers(project):
    pytest.importorskip("wandb")
    project.write_config(TOY + "from tests.support.texts import Hostile\nregister_task('toy')(Hostile)")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env |= {name: str(project.root) for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}
    project.run(*sets(track="wandb", train__iters=6), env=env)
    history = tracked.wandb_offline(project.folder)["history"]
    assert {row["_step"]: row["train/loss"] for row in history} == files.curve(project.folder, "train/loss")
    (row,) = (row for row in history if "train/odd 答.path" in row)
    (file,) = project.folder.glob(f"wandb/offline-run-*/files/{row['train/odd 答.path']}")
    assert row["_step"] == 5
    assert json.loads(file.read_bytes()) == {"columns": list(ODD[0]), "data": [list(row.values()) for row in ODD]}


def test_stored_texts_of_format_1_can_be_sent(tmp_path):
    """The fixture is never to be rewritten."""

    class Reading(Tracker):
        def log_texts(self, iteration, texts):
            got[iteration] = texts

    got, changes = {}, {"train__iters": 5, "eval__every": 5, "train__log_every": 2}
    toy.train(tmp_path, **changes)
    shutil.copytree(files.FIXTURES / "text_format_1", tmp_path, dirs_exist_ok=True)
    toy.resume(tmp_path, track=Reading, **changes)
    assert {iteration: texts["train/answers"][0]["step"] for iteration, texts in got.items()} == {2: 2, 4: 4, 5: 5}
    assert (got[5]["train/odd 答"], got[5]["val/answers"]) == (ODD, [{"text": "at 5"}])
