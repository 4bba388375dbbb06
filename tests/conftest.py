import atexit
import os
import shutil
import signal
import tempfile
from contextlib import suppress

# Before torch is imported. The tests run on the CPU with one thread; those marked gpu hand these back to their runs.
os.environ.setdefault("SAMERUN_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
# What the tests' data sets cache goes into a folder of their own, and `datasets` reports to no server.
os.environ.setdefault("HF_HOME", f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/huggingface")  # the models stay
atexit.register(shutil.rmtree, cache := tempfile.mkdtemp(prefix="samerun-tests-"), ignore_errors=True)
os.environ.update(XDG_CACHE_HOME=cache, HF_DATASETS_CACHE=cache, HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or its import would ask a server for its latest version
# On some CPUs, importing bitsandbytes would ask the Hub for a kernel. It looks in this empty folder instead.
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={cache}"
os.environ["DGLBACKEND"] = "pytorch"  # or its first import writes a settings file, which another worker may read empty
for name in [name for name in os.environ if name.startswith(("SLURM_", "PET_", "SM_"))] + [
    "RANK",
    "WORLD_SIZE",
    "NO_COLOR",
]:
    os.environ.pop(name, None)

# Under nohup or in the background these are ignored, and so they would be by the jobs to which tests send them.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)

import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.support")

from framework.launching.worker import lasting_imports  # noqa: E402
from tests.support.groups import server_with_transformers  # noqa: E402
from tests.support.project import Project  # noqa: E402

with suppress(ModuleNotFoundError):  # the GPU tests do without it
    import hypothesis

    hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
    hypothesis.settings.load_profile("quick")


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as made:
        yield made


@pytest.fixture
def forks_have_transformers(monkeypatch):
    """Spares each process of `in_group` and `project.call` the import of transformers and peft."""
    connect = server_with_transformers.connect_to_new_process
    monkeypatch.setattr("multiprocessing.forkserver.connect_to_new_process", connect)


@pytest.fixture(autouse=True)
def _forks_have_what_the_module_imports(request):
    """A fork imports the test's module, to find the function that it is to call."""
    if "transformers" in vars(request.module):
        request.getfixturevalue("forks_have_transformers")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the longest tests, as CI does")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_imports():
        return (yield)


def pytest_ignore_collect(collection_path, config):
    """With `-m gpu`, the other files are not imported: a GPU machine may lack the packages that they need."""
    if config.getoption("markexpr") == "gpu" and collection_path.match("test_*.py"):
        return not any(mark in collection_path.read_text() for mark in ("ON_GPUS", "mark.gpu")) or None
    return None


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("first"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not (item.config.getoption("slow") or os.environ.get("CI") == "true"):
        pytest.skip("slow: CI runs it, and so does make test PYTEST_ARGS=--slow")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every part, so there a skip means that a test has stopped running."""
    report = yield
    if report.skipped and os.environ.get("CI") == "true" and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip in CI. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def _survives_a_closed_socket():
    """A command that a test calls in this process lets SIGPIPE end it, and a later test cuts its connections."""
    yield
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
