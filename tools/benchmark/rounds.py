"""Running each measurement in fresh processes, in turns, and summing up the ratios."""

import multiprocessing
import os
import pickle
import socket
import statistics
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

from framework.launching.devices import share_of_cores

T = TypeVar("T")

_FORKS = multiprocessing.get_context("forkserver")


def preload(*modules: str) -> None:
    """Import these once for all the processes to come."""
    _FORKS.set_forkserver_preload(["torch._dynamo", "framework.trainer", *modules])


def in_processes(count: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` on each rank, with torchrun's variables, in a scratch folder. Returns rank 0's result."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        ranks = [
            _FORKS.Process(target=_rank, args=(r, count, port, scratch, function, arguments)) for r in range(count)
        ]
        for process in ranks:
            process.start()
        while (alive := [p.sentinel for p in ranks if p.is_alive()]) and not any(p.exitcode for p in ranks):
            wait(alive)
        if any(process.exitcode for process in ranks):
            for process in ranks:
                process.kill()
            raise RuntimeError(f"A measurement failed:\n{Path(scratch, 'output').read_text()[-4000:]}")
        return pickle.loads(Path(scratch, "result").read_bytes())


def _rank(rank: int, count: int, port: int, scratch: str, function: Callable[..., Any], arguments: Any) -> None:
    import torch

    os.chdir(scratch)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    torch.set_num_threads(share_of_cores(count))
    os.environ["OMP_NUM_THREADS"] = str(share_of_cores(count))  # or Accelerate and Lightning choose their own
    if count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    try:
        result = function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    if rank == 0:
        Path("result").write_bytes(pickle.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()  # waits until no rank needs the others


def in_turns(measures: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each round takes every measure once, starting one further on, so that a drift of the machine hits all alike."""
    names, results = list(measures), {name: list[T]() for name in measures}
    for first in range(rounds):
        for turn in range(len(names)):
            name = names[(first + turn) % len(names)]
            results[name].append(measures[name]())
    return results


def ratio(values: Sequence[float], references: Sequence[float]) -> str:
    """The median of the rounds' ratios, and its quartiles."""
    ratios = [value / reference for value, reference in zip(values, references, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return f"{median:.2f} ({low:.2f} to {high:.2f})"
