"""A real run with made-up secrets, and then a search of all that it has written."""

import re
import stat

import pytest

from tests.support import files

CONFIG = """
import logging
import os

from samerun import register_task
from tests.support.toy import Toy, config

OPENAI_KEY = "FAKE_in_source"
AUTH = ("me", "FAKE_login")


@register_task("toy")
class Talkative(Toy):
    def after_step(self):
        super().after_step()
        self.last_login = f"me/{self.configs['db_pass']}/{self.num_iterations}"
        logging.info("Logged in with %s", self.configs["db_pass"])
        print("Logged in with", os.environ["PGPASSWORD"], self.configs["sources"], self.configs["pool_token"])
        if self.num_iterations == int(os.environ.get("CRASH_AT", 0)):
            raise ConnectionError(f"{self.configs['db_pass']} is refused, and so is {os.environ['PGPASSWORD']}")


trainer_configs = config() | {
    "db_pass": os.environ["FIRST"],
    "pool_token": "cls",
    "track": ["tensorboard"],
    "sources": {
        "storage_options": {"key": "FAKE_id_of_key", "secret": "FAKE_s3_secret"},
        "signed": "https://127.0.0.1/d.tar?sv=1&sig=FAKE_signature",
        "azure": "AccountName=a;AccountKey=FAKE_account;",
        "command": f"fetch -p {os.environ['PGPASSWORD']}",
    },
}
"""


def test_no_secret_is_written_and_a_new_one_is_no_change(project):
    pytest.importorskip("tensorboard")
    project.write_config(CONFIG)
    run, shown = project.root / "run", []

    def samerun(*words, status=0, **env):
        result, *texts = project.command(*words, env={"FIRST": "FAKE_first", "PGPASSWORD": "FAKE_pg_pass"} | env)
        assert result == status, texts
        shown.extend(texts)

    launch = ["run", "--config_file", project.config, "--out_dir=run", "--set=api_key=FAKE_given"]
    launch.append(f"--set=checkpoint.mirror=file://{project.root}/mirror")
    samerun(*launch, status=1, CRASH_AT="6")
    samerun(*launch, FIRST="FAKE_rotated", PGPASSWORD="FAKE_pg_rotated")
    samerun("report", run, "--output=out/report.html")
    samerun("runs", run, "--json=out/runs.json")
    samerun("export", run, "--output=out/export")

    log = files.log(run)
    assert "ConnectionError: *** is refused, and so is ***" in log and "pool_token: cls" in log
    assert "Resume check passed" in log and "Changed since" not in log
    written = {name: data for name, data in files.contents(project.root).items() if not name.startswith("output/")}
    assert {name.partition("/")[0] for name in written} == {"run", "mirror", "out"}
    leaks = {name: set(re.findall(rb"FAKE_\w+", data)) for name, data in written.items() if b"FAKE_" in data}
    assert leaks == {"run/run.json": {b"FAKE_given"}} and "FAKE_" not in "".join(shown)
    assert stat.S_IMODE((run / "run.json").stat().st_mode) == 0o600
