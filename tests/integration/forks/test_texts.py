"""What `log_text` wrote, in the commands that train a run's steps again."""

import pytest

from tests.support import files
from tests.support.project import TOY
from tests.support.texts import texts

pytestmark = pytest.mark.slow


def test_a_fork_between_logged_steps_has_its_parents_texts_and_a_replay_leaves_none(lab):
    lab.project.write_config(TOY + "from tests.support.texts import Talking\nregister_task('toy')(Talking)")
    lab.train("parent", "--set=train.log_every=2")
    parent, before = lab.root / "parent", files.contents(lab.root / "parent")
    lab.samerun("replay", "parent", "--iter=6")
    assert {file.relative_to(lab.root).parts[0] for file in lab.root.rglob("*.text.jsonl")} == {"parent"}
    lab.fork("parent", 7, "fork")
    assert texts(lab.root / "fork") == texts(parent) and files.contents(parent) == before
    assert [iteration for iteration, _ in texts(parent)["train/answers"]] == [2, 4, 6, 8, 10, 12]
