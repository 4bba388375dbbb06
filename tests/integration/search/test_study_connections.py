"""Searches on PostgreSQL whose connections drop, or go through PgBouncer."""

import sys
from contextlib import ExitStack

import pytest

from framework import UsageError
from framework.search.pbt.table import Table
from framework.search.storage import claims
from framework.search.storage.databases import Database
from framework.search.storage.folder import StudyFolder
from framework.search.storage.trial_store import TrialStore
from tests.support.project import have_ended, wait_for
from tests.support.servers import Link, pgbouncer, postgresql

psycopg, sqlalchemy = pytest.importorskip("psycopg"), pytest.importorskip("sqlalchemy")
pytest.importorskip("optuna")
pytestmark = pytest.mark.slow

# Each trial notes that it began, and waits while there is a file "hold".
STUDY = """
import os, pathlib, sys, time
from framework import Study
from framework.search.storage import claims

def perform(config):
    with open("begun", "a") as file:
        file.write(f"{config['x']} {os.getpid()}\\n")
    while pathlib.Path("hold").exists():
        time.sleep(0.02)
    return config["x"]

claims.PATIENCE = float(sys.argv[2])
study = Study(perform, {"x": [1, 2, 3]}, storage=sys.argv[1])
study.run()
print(list(study.outcomes["outcome"]))
"""


@pytest.fixture(scope="module")
def server():
    with postgresql() as url:
        yield url


@pytest.fixture
def url(server):
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return server


@pytest.fixture
def undo():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def command(tmp_path, undo):
    """Opens a study of one trial. Each command has a folder of its own, as if no file lock reached another."""

    def open_store(url, folder):
        store = TrialStore(Database.choose(url, tmp_path), "study", tmp_path / folder, "minimize", undo)
        with store.exclusively():
            store.add(0, lambda: {"x": 0})
        store.trials()
        return store

    return open_store


def on_machine(monkeypatch, name):
    monkeypatch.setattr(claims.socket, "gethostname", lambda: name)


def ask(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(query).fetchone()[0]


def drop_connections(url):
    others = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    assert ask(url, f"SELECT count(pg_terminate_backend(pid, 60000)) {others}") > 0


def wait_for_no_locks(url):
    wait_for(lambda: not ask(url, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"), "the locks to end")


def begun(project):
    return [line.split() for line in (project.root / "begun").read_text().splitlines()]


def test_two_commands_outlast_dropped_connections_and_run_each_trial_once(project, url):
    hold, script = project.write("hold", ""), project.write("search.py", STUDY)
    with Link(url) as link:
        first = project.spawn([sys.executable, script, link.url, 600])
        wait_for(lambda: begun(project), "the first trial")
        link.cut()
        wait_for_no_locks(url)
        second = project.spawn([sys.executable, script, url, 600])
        wait_for(lambda: len(begun(project)) == 2, "the second command's trial")
        link.mend()
        drop_connections(url)
        hold.unlink()
        for job in (first, second):
            assert job.ends_with(0).out.endswith("[1, 2, 3]\n") and "Traceback" not in job.err
    assert "Lost the database" in first.out + first.err and [x for x, _ in begun(project)] == ["1", "2", "3"]


def test_a_command_that_cannot_get_back_ends_its_trials(project, url):
    project.write("hold", "")
    with Link(url) as link:
        job = project.spawn([sys.executable, project.write("search.py", STUDY), link.url, 0.5])
        wait_for(lambda: begun(project), "the first trial")
        family = job.descendants()
        link.cut()
        assert "RunFailure: The database failed" in job.ends_with(1).err
    wait_for(lambda: have_ended(family), "its trial to end")


def test_a_claim_from_another_machine_outlasts_its_lock_for_the_grace(url, command, monkeypatch):
    holder, rival = command(url, "a"), command(url, "b")
    on_machine(monkeypatch, "a")
    assert holder.claims.take(0)
    on_machine(monkeypatch, "b")
    drop_connections(url)
    assert not rival.claims.take(0)

    monkeypatch.setattr(claims, "GRACE", 0)
    on_machine(monkeypatch, "a")
    with holder.exclusively():  # it is back in time
        assert holder.claims.holds(0) and not rival.claims.take(0)
    on_machine(monkeypatch, "b")
    drop_connections(url)
    assert rival.claims.take(0)
    with holder.exclusively():  # it is too late
        assert not holder.claims.holds(0) and rival.claims.holds(0)

    monkeypatch.setattr(claims, "GRACE", 3600)
    rival.claims.release(0)
    on_machine(monkeypatch, "a")
    assert holder.claims.take(0)


def test_a_trial_is_added_once_though_the_planning_lock_is_lost(url, command):
    first, second = command(url, "a"), command(url, "b")

    def overtaken():
        drop_connections(url)
        with second.exclusively():
            second.add(1, lambda: {"x": 1})
        return {"x": 1}

    with first.exclusively():
        first.add(1, overtaken)
    assert [trial.values for trial in first.trials()] == [{"x": 0}, {"x": 1}]


@pytest.mark.parametrize("statement", ["INSERT INTO trials ", "UPDATE trials SET state", "SELECT trials."])
@pytest.mark.parametrize("committed", [False, True])
def test_a_drop_in_the_middle_of_a_transaction_changes_nothing(url, command, undo, statement, committed):
    store, dropped = command(url, "a"), []

    def drop(connection, cursor, text, *_):
        if text.startswith(statement) and not dropped:
            dropped.append(text)
            if committed:  # at its end, so that it takes effect and the answer is lost
                sqlalchemy.event.listen(connection, "commit", commit_and_drop, once=True)
            else:
                drop_connections(url)

    def commit_and_drop(connection):
        connection.connection.commit()
        drop_connections(url)
        connection.exec_driver_sql("SELECT 1")

    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", drop)
    undo.callback(sqlalchemy.event.remove, sqlalchemy.Engine, "before_cursor_execute", drop)
    with store.exclusively():
        store.add(1, lambda: {"x": 1})
    store.trials()
    store.end(1, "finished", 0.5, {})
    assert dropped and [(trial.state, trial.score) for trial in store.trials()] == [
        ("running", None),
        ("finished", 0.5),
    ]


def test_behind_pgbouncer_a_trial_has_one_holder(url, command, tmp_path, undo):
    with pgbouncer(url, "transaction") as pooled, ExitStack() as closing:
        holder, rival = command(pooled, "a"), command(pooled, "b")
        assert holder.claims.take(0)
        for _ in range(10):  # psycopg would prepare a statement at its sixth use
            assert not rival.claims.take(0) and len(holder.trials()) == len(rival.trials()) == 1
        assert not ask(url, "SELECT count(backend_xmin) FROM pg_stat_activity WHERE state = 'idle in transaction'")
        holder.claims.close()
        wait_for(lambda: rival.claims.take(0), "the claim to end with its connection")

        tables = [Table(Database.choose(pooled, tmp_path), "population", closing) for _ in range(2)]
        assert [table.unclaimed() for table in tables * 10] == [[]] * 20
    with pgbouncer(url, "statement") as pooled, pytest.raises(UsageError, match="statement pooling mode"):
        command(pooled, "c")


def test_the_password_goes_to_no_database_that_only_the_folder_names(url, tmp_path, monkeypatch):
    def count_trials(storage):
        with ExitStack() as undo:
            return len(StudyFolder(tmp_path).open_store(storage, "theirs", "minimize", undo).trials())

    assert count_trials(url) == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "of another user"))
    assert count_trials(None) == 0
    monkeypatch.setenv("PGPASSWORD", "made-up")
    with pytest.raises(UsageError, match="PGPASSWORD would be sent"):
        count_trials(None)
    assert count_trials(url) == count_trials(None) == 0
