"""Compiling the back end, once for each version of its source and of torch."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[3]
CACHE = ROOT / ".accelerator_cache"
SOURCES = Path(__file__).parent / "csrc"


class BuildError(Exception):
    pass


@functools.cache
def library():
    """The shared library. Its folder also holds the entry point through which torch loads it."""
    version = importlib.metadata.version("torch")
    source = b"".join(file.read_bytes() for file in [Path(__file__), *sorted(SOURCES.iterdir())])
    file = CACHE / f"{version}-{hashlib.sha256(source).hexdigest()[:16]}" / "libsim.so"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # waits for another process that is building it
            if not file.exists():
                _write_entry_point(file.parent)
                _compile(file.with_suffix(".draft"), version).rename(file)
    return file


def _write_entry_point(folder):
    metadata = folder / "simulated_accelerator-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: simulated-accelerator\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[torch.backends]\nsim = {__package__}:install\n")


def _compile(output, version):
    if shutil.which("g++") is None:
        raise BuildError("The simulated accelerator needs g++, which is not on the PATH.")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    # As one translation unit and unoptimised, because nearly all of the time goes into torch's headers.
    unit = "".join(f'#include "{file}"\n' for file in sorted(SOURCES.glob("*.cpp")))
    command = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", "-x", "c++", "-", "-o", output, "-isystem"]
    command += [torch / "include", "-L", torch / "lib", "-lc10", "-ltorch_cpu", "-Wl,--no-undefined"]
    compiler = subprocess.run(command, input=unit, capture_output=True, text=True, check=False)
    if compiler.returncode:
        errors = [line for line in compiler.stderr.splitlines() if "error" in line or "undefined" in line]
        raise BuildError("\n".join([f"The simulated accelerator does not build against torch {version}:", *errors[:5]]))
    return output
