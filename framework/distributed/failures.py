"""When one rank fails, the others fail too. This finds the first cause, and has it reported once.

It goes through the shared store, never through a collective, which a failed rank could not complete.
"""

import re
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from framework.config.secrets import masked_output
from framework.distributed.launchers import current_launcher, placement
from framework.errors import RunFailure, UsageError, abridge, explain_full_disk, is_disk_full

_BROKEN_CONNECTION = re.compile(
    r"gloo.*(Connection closed|Connection reset|Broken pipe|Read error)|NCCL.*remote process exit", re.DOTALL
)
_NO_PEER_ACCESS = re.compile(r"NCCL.*(invalid device ordinal|peer access is not supported)", re.DOTALL)
_NOT_DETERMINISTIC = re.compile(r"(\S[^\n]*?) does not have a deterministic implementation")
_OWN_FOLDER = Path(__file__).parents[1]
_runs_ended = 0


def count(topic: str, add: int = 0) -> int:
    """A counter that all ranks share. Raises RuntimeError if the store is gone."""
    from framework.distributed.rendezvous import shared_store  # late: a single process fails sooner without torch

    return shared_store().add(f"failures/{_runs_ended}/{topic}", add)


def forget() -> None:
    """Start with clean counters, for a script that goes on to another run after one has failed."""
    global _runs_ended
    _runs_ended += 1


def wait_until(condition: Callable[[], object], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def unresponsive_ranks(topic: str, seconds: float) -> list[int]:
    """Answer for this rank, wait for the others to do so, and return those that don't."""
    count(topic, 1)
    count(f"{topic}/{placement().rank}", 1)

    def missing() -> list[int]:
        return [rank for rank in range(placement().size) if not count(f"{topic}/{rank}")]

    wait_until(lambda: count("status") or not missing(), seconds)
    return missing()


def report(error: BaseException, show: Callable[[str], None]) -> int:
    """Pass an account of `error` to `show`, unless another rank has the first cause. Returns the job's exit status."""
    if "exit_status" not in vars(error):  # it meets several handlers on its way up, and the innermost reports it
        vars(error)["exit_status"] = _report_once(error, show)
    return int(vars(error)["exit_status"])


def _report_once(error: BaseException, show: Callable[[str], None]) -> int:
    status, account = current_launcher().exit_status(error), describe(error)
    if placement().size > 1:
        try:
            if _BROKEN_CONNECTION.search(str(error)):
                account = "Another rank ended without a word, with the machine that kept the ranks in touch."
                gone = unresponsive_ranks("alive", 2)
                account = _describe_loss(gone) if gone else describe(error)
            if count("failed", 1) > 1:
                wait_until(lambda: count("status"), 3)  # if we left first, the launcher would cut the report short
                return count("status") or 1
        except RuntimeError:
            pass  # with no store to ask, a repeated report is better than none
    show(account)
    current_launcher().note_failure(masked_output(account))
    if placement().size > 1:
        with suppress(RuntimeError):
            count("status", status)
    return status


def _describe_loss(ranks: list[int]) -> str:
    return f"The job lost rank {abridge(ranks, 8)}: the process died without a word, or its machine is out of reach."


def describe(error: BaseException) -> str:
    """The message alone where it says it all. Otherwise the traceback, from the first frame that isn't ours."""
    if isinstance(error, UsageError | RunFailure):
        return str(error)
    if isinstance(error, OSError) and is_disk_full(error):
        return explain_full_disk(error)
    start = error.__traceback__
    while start is not None and _is_plumbing(start.tb_frame.f_code.co_filename):
        start = start.tb_next
    if start is None and not isinstance(error, SyntaxError):  # all ours, so all of it matters
        start = error.__traceback__
    account = "".join(traceback.format_exception(type(error), error, start)).rstrip()
    return f"{account}\n{advice}" if (advice := _advice(str(error))) else account


def nondeterministic_operations(text: str) -> list[str]:
    """Those that torch's errors or warnings in `text` name."""
    return list(dict.fromkeys(match[1].rpartition("Warning: ")[2] for match in _NOT_DETERMINISTIC.finditer(text)))


def _advice(message: str) -> str | None:
    """For a failure whose own message does not point to its fix."""
    if operations := nondeterministic_operations(message):
        return (
            f"{operations[0]} is not repeatable on this device, and train.deterministic, train.bitwise and samerun "
            "verify insist on that. Replace it, or accept that it rounds differently each time with "
            "--set train.deterministic=warn."
        )
    if _NO_PEER_ACCESS.search(message) and (advice := current_launcher().peer_access_advice):
        return advice
    if "FSDP does not support deepcopy" in message:
        return "The model is sharded. Copy it in build_model, and return both copies in one module, or use ema."
    if "mixed torch.Tensor and DTensor" in message:
        return (
            "The model is sharded, so outside a forward pass its parameters and gradients are DTensors. Make a tensor "
            "to go with one by torch.zeros_like, or get all of one by its full_tensor(), on every rank."
        )
    if "Duplicate GPU detected" in message:
        return (
            "NCCL needs a GPU for each process. Ask for as many GPUs as processes, or set distributed.backend to gloo."
        )
    return None


def _is_plumbing(file: str) -> bool:
    return Path(file).is_relative_to(_OWN_FOLDER) or Path(file).name == "contextlib.py"
