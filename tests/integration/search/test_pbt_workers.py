"""Workers that join, stall and die, on SQLite and on PostgreSQL."""

import json
import signal
import sys
import threading
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import torch

from framework.search.pbt.evolution import Outcome, Turn
from framework.search.pbt.table import NAME, Table
from framework.search.storage.databases import Database
from tests.support import files
from tests.support.project import have_ended, wait_for
from tests.support.searches import HELD, LOSS, Search
from tests.support.servers import postgresql, storage  # noqa: F401

FILE = (
    LOSS
    + """
population: 4
interval: 4
fraction: 0.5
parameters:
  optim.lr: {distribution: log_uniform_values, min: 0.001, max: 0.3}
  model.dropout: {min: 0.0, max: 0.5}
"""
)
# The command line, in a process that kills itself within its first exploit step: with the new round's rows written and
# not committed, or committed and nothing else done.
DIES_EXPLOITING = f"""
import os, sys, sqlalchemy
from framework.cli.main import main

@sqlalchemy.event.listens_for(sqlalchemy.Engine, "before_cursor_execute")
def die(connection, cursor, statement, parameters, *_):
    if statement.startswith("INSERT INTO {NAME}"):
        if sys.argv[1] == "uncommitted":
            cursor.execute("BEGIN")
        try:
            cursor.execute(statement, parameters)
        finally:
            os.kill(os.getpid(), 9)

sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def pbt(project, capsys):
    project.write_config(HELD)
    return Search(project, capsys, "pbt").write(FILE)


def assert_same_as_one_undisturbed_worker(pbt):
    pbt.run()
    calm = pbt.folder.with_name("pop-002")
    for name in ("best_schedule.json", "history.json"):
        assert json.loads((pbt.folder / name).read_text()) == json.loads((calm / name).read_text())
    files.assert_same_bits(*(torch.load(folder / "best_weights.pt") for folder in (pbt.folder, calm)))
    assert len(list(pbt.folder.glob(".round-*"))) == 4


@pytest.mark.slow
def test_kills_during_training_and_the_exploit_step_change_nothing(pbt, project, storage):  # noqa: F811
    hold, flags = project.write("hold 4", ""), ["--claim_seconds=3", *storage]
    first = pbt.start(*flags)
    wait_for(pbt.held, "the first worker to train")
    doomed = [
        pbt.start("-p", "-1", *flags, before=[sys.executable, "-c", DIES_EXPLOITING, moment])
        for moment in ("uncommitted", "committed")
    ]
    wait_for(lambda: len(pbt.held()) == 3, "three workers to train")
    first.process.kill()
    hold.unlink()
    for worker in doomed:
        worker.ends_with(-9)

    last = [pbt.start("-p", "1", "--workers=2", *flags)]
    last.append(pbt.run("-p", "1", *flags))
    assert "The winner is" in last[0].ends_with(0).out
    assert (last[0].out + last[1]).count("Round 1 has ended") == 1
    assert_same_as_one_undisturbed_worker(pbt)


@pytest.mark.slow
def test_ctrl_c_gives_a_member_back_and_a_sleeper_cannot_overwrite_its_result(pbt, project):
    hold = project.write("hold 6", "")
    leaver = pbt.start("--claim_seconds=600")
    wait_for(pbt.held, "the second round")
    leaver.process.send_signal(signal.SIGINT)
    wait_for(lambda: "Stopping" in leaver.read()[0], "it to notice")
    hold.unlink()
    leaver.ends_with(130)

    hold = project.write("hold 10", "")
    sleeper = pbt.start("-p", "1", "--claim_seconds=1")
    wait_for(lambda: [folder for folder in pbt.held() if "round-2" in folder.name], "the third round")
    family = sleeper.descendants()
    for process in (*family, sleeper.process):
        process.send_signal(signal.SIGSTOP)
    hold.unlink()
    pbt.run("-p", "1")
    for process in (*family, sleeper.process):
        process.send_signal(signal.SIGCONT)
    assert "claim lapsed" in sleeper.ends_with(0).err
    wait_for(lambda: have_ended(family), "its processes to end")
    assert_same_as_one_undisturbed_worker(pbt)


def test_the_pg_variables_choose_postgresql(pbt, monkeypatch):
    with postgresql() as url:
        for name, value in {
            "HOST": "127.0.0.1",
            "PORT": urlsplit(url).port,
            "USER": "lab",
            "DATABASE": "postgres",
        }.items():
            monkeypatch.setenv(f"PG{name}", str(value))
        pbt.run("--set=train.iters=2")
        assert not (pbt.folder / "population.db").exists()
        monkeypatch.setenv("PGDATABASE", "template1")
        assert "does not know population 1" in pbt.run("-p", "1", status=2)


def test_a_later_claim_fences_an_earlier_one(tmp_path, storage):  # noqa: F811
    with ExitStack() as undo:
        table = Table(Database.choose(storage[1] if storage else None, tmp_path / "db"), "id", undo)
        assert [table.add_round([Turn(0, 0, None, {"x": x})]) for x in (1, 2)] == [True, False]
        [free] = table.unclaimed()
        early = table.claim(free, -1)
        late = table.claim(early, 600)
        assert table.claim(free, 600) is None and table.claim(late, 600) is None and not table.unclaimed()
        assert not table.renew(early, 600) and not table.finish(early, Outcome(1, 1, 1, False))
        assert table.finish(late, Outcome(2, 1, 1, False))
        assert [(turn.values, turn.score) for turn in table.turns()] == [({"x": 1}, 2)]


def test_a_real_deadlock_is_retried(tmp_path):
    psycopg = pytest.importorskip("psycopg")
    with postgresql() as url, ExitStack() as undo, psycopg.connect(url) as rival:
        insert = f"INSERT INTO {NAME} VALUES ('id', 0, %s, NULL, '{{}}', 0, 0, NULL)"
        rival.execute("SET deadlock_timeout = '1h'")  # so that ours is the one to lose
        table, added = Table(Database.choose(url, tmp_path), "id", undo), []
        rival.execute(insert, [1])
        adding = threading.Thread(target=lambda: added.append(table.add_round([Turn(0, n, None, {}) for n in (0, 1)])))
        adding.start()
        wait_for(lambda: rival.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone(), "ours to wait")
        rival.execute(insert, [0])  # returns once ours has been thrown out
        rival.rollback()
        adding.join()
        assert added == [True]
