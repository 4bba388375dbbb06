import subprocess

import pytest

from tests.support.parts import oldest_python
from tests.support.project import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("check", ["max_batches", "fingerprints"])
def test_with_detectron2(tmp_path, check):
    command = [oldest_python(), "-m", "tests.tasks.detection_checks", check, tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
