"""Real processes in a real gloo group, forked from a server that has paid for the imports once."""

import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

forkserver = multiprocessing.get_context("forkserver")
_FOR_SHARDING = ["framework.parallel.fsdp.parallelism", "framework.checkpoint.shard_files"]  # if torch can
_FOR_RUNS = ["torch._dynamo", "framework.launching.driver", "tests.support.toy", "pytest", *_FOR_SHARDING]
_FOR_HUGGING_FACE = ["transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto", "peft"]
forkserver.set_forkserver_preload([*_FOR_RUNS, "tests.support.frozen_heap"])

# Apart from the first, so that all other tests still show that a run needs none of these. It starts when first used.
server_with_transformers = multiprocessing.forkserver.ForkServer()
server_with_transformers.set_forkserver_preload([*_FOR_RUNS, *_FOR_HUGGING_FACE, "tests.support.frozen_heap"])


def in_group(size, function, *args, **kwargs):
    """Call an importable function on each of `size` ranks, as a script under a launcher. Returns their results."""
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [forkserver.Process(target=_rank, args=(r, size, scratch, function, args, kwargs)) for r in range(size)]
        try:
            for process in ranks:
                process.start()
            while running := [process.sentinel for process in ranks if process.is_alive()]:
                assert wait(running, timeout=300), "the ranks hang"
        finally:
            for process in ranks:
                process.kill()
        errors = [file.read_text() for file in sorted(Path(scratch).glob("error-*"))]
        assert not errors, "\n".join(errors)
        return [pickle.loads(Path(scratch, f"result-{rank}").read_bytes()) for rank in range(size)]


def _rank(rank, size, scratch, function, args, kwargs):
    from framework.distributed.group import leave
    from framework.distributed.launchers import STORE_FILE, Placement

    os.environ.update(Placement(rank, size, rank, size).as_environment(), **{STORE_FILE: f"{scratch}/store"})
    try:
        Path(scratch, f"result-{rank}").write_bytes(pickle.dumps(function(*args, **kwargs)))
        leave()
    except BaseException:
        Path(scratch, f"error-{rank}").write_text(traceback.format_exc())
    os._exit(0)
