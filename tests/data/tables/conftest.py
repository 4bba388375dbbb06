import pytest


@pytest.fixture
def small_chunks(table, monkeypatch, tmp_path):
    """A few rows then take the paths of a large file."""
    from framework.data.datasets import json_rows
    from framework.data.datasets.tables import chunks

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(chunks, "MOST_CHARACTERS", 200)
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
