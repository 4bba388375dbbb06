"""Code is part of the run: `code/`, what a resume says of it, a study's marks, and `--snapshot`."""

import ast

import pytest
import torch

from framework.config.secrets import masked_source
from tests.support import files
from tests.support.project import TOY

RESUME = ("--trainer_mode", "train_resume")
SCALED = """
from lab.scale import SCALE
loss = Toy.compute_loss
Toy.compute_loss = lambda self, batch: loss(self, batch)["fit"] * SCALE
"""


def test_each_launchs_source_is_kept_and_a_resume_names_what_changed(project):
    project.write_config(TOY + SCALED)
    project.write("lab/scale.py", "SCALE = 1\nAPI_KEY = 'hunter2'\n")
    project.write("lab/unused.py", "")
    for flags in (["--pause_at", 2], [*RESUME, "--pause_at", 4]):
        assert project.call(*flags)[::2] == (0, "")
    project.write("lab/scale.py", "SCALE = 20\n")
    status, _, error = project.call(*RESUME, "--accept_deviation")
    assert status == 0 and "Code that has changed since the checkpoint: lab/scale.py\n" in error
    assert "These have changed too: lab/scale.py." in files.summary(project.folder)["deviations"][0]["message"]
    kept = {name: text.decode() for name, text in files.contents(project.folder / "code").items()}
    assert {name: kept[name] for name in kept if "lab/" in name} == {
        "1/lab/scale.py": "SCALE = 1\nAPI_KEY = '***'\n",
        "2/lab/scale.py": "SCALE = 20\n",
    }
    assert kept["1/output/toy/group/run/run.py"] == project.config.read_text()
    assert f"torch=={torch.__version__.partition('+')[0]}" in kept["1/packages.txt"]
    assert "1/external/tests/support/toy.py" in kept

    assert project.call()[0] == 0
    assert [path.name for path in sorted(project.folder.glob("attempts/1/code/?"))] == ["1", "2"]


def test_the_users_own_code_folder_is_left_alone(project):
    mine = project.write(project.folder / "code/1/notes.txt", "mine")
    for _ in range(2):
        assert project.call()[0] == 0
    assert files.contents(project.folder / "code") == {"1/notes.txt": b"mine"} and mine.exists()
    assert (project.folder / "code-samerun/1/packages.txt").exists()
    assert (project.folder / "attempts/1/code-samerun").exists()


@pytest.mark.parametrize(
    "source",
    [
        'api_key = "hunter2"',
        "HF_TOKEN: str = 'hunter2'",
        'config = {"lr": 1, "password": "hunter2"}',
        'os.environ["WANDB_API_KEY"] = "hunter2"',
        'os.environ.setdefault("AWS_SECRET_ACCESS_KEY", "hunter2")',
        'connect(user="me", password="hunter2")',
        'wandb.login(key="hunter2")',
        'url = "postgresql://me:hunter2@host/db"',
        'dsn = "host=db password=hunter2"',
        'secret = (\n    """hunter2\nmore"""\n)',
        "x = 1  # password=hunter2",
        f'push(model, "hf_{"A" * 24}hunter2")',
    ],
)
def test_a_secret_in_source_is_masked_and_the_source_still_parses(source):
    assert "hunter2" not in masked_source(source)
    ast.parse(masked_source(source))


@pytest.mark.parametrize(
    "source",
    [
        'eos_token = "</s>"',
        'token = "[CLS]"',
        "connect(password=password)",
        'batch.get("key", "x")',
        'if token == "a": ...',
        'api_key = ""',
    ],
)
def test_other_source_stays_as_it_is(source):
    assert masked_source(source) == source
