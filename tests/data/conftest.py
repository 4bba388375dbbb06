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
