import pytest

from framework.data.datasets import build_dataset


@pytest.fixture
def table(tmp_path):
    """Writes the content under that name, if there is any, and builds the dataset."""
    pytest.importorskip("pyarrow")

    def read(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return build_dataset({"name": "table", "path": name, **options}, "data.train", tmp_path)

    return read


@pytest.fixture
def small_chunks(table, monkeypatch, tmp_path):
    """A few rows then take the paths of a large file."""
    from framework.data.datasets import json_rows
    from framework.data.datasets.tables import chunks

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(chunks, "MOST_CHARACTERS", 200)
    monkeypatch.setattr(json_rows, "_BLOCK", 7)
