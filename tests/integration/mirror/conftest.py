import pytest

from framework.mirror import mirroring
from tests.support.project import PATIENCE


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/mirror"


@pytest.fixture(autouse=True)
def _waits_for_the_last_upload(monkeypatch):
    """A launch gives its last upload only a few seconds, which may be too few on a busy machine."""
    monkeypatch.setattr(mirroring, "_CLOSE_TIMEOUT", PATIENCE)
