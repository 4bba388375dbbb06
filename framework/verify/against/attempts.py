"""Having a stretch trained in new processes, and reading what they computed."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from framework.errors import Interrupted
from framework.launching.devices import available_cores, plan_processes
from framework.launching.processes import python_command, run_ranks
from framework.launching.request import LaunchRequest
from framework.run_folder.curves import read_rows
from framework.run_folder.folder import RunFolder
from framework.run_folder.journal import Journal
from framework.run_folder.json_files import Row
from framework.verify.against.config_keys import patterns_in
from framework.verify.against.orders import JOURNALS, Facts, Orders
from framework.verify.against.record import Launch, Record, Values
from framework.verify.against.run_files import of_evaluation, recorded_steps
from framework.verify.against.stretches import Stretch

_MOST_ON_FEW_CORES = 8  # processes


@dataclass(frozen=True)
class Attempt:
    """Today's steps of a stretch, as far as they got."""

    stretch: Stretch
    processes: int
    facts: Facts
    header: Row  # of the journal of the first step
    steps: dict[int, Values]
    error: str | None  # what the processes said, if they failed


def attempt(stretch: Stretch, record: Record, request: LaunchRequest, nudge: float = 0.0) -> Attempt:
    count, device = _plan(request, stretch.launch)
    with tempfile.TemporaryDirectory(prefix="samerun-verify-") as scratch, tempfile.TemporaryFile() as output:
        orders = Orders(
            request=replace(request, trainer_mode="train", out_dir=scratch, device=device),
            launch=stretch.launch,
            latest_overrides=stretch.latest_overrides,
            patterns=patterns_in(record.config),
            eval_batch_size=record.first_batches[1].eval_batch_size if 1 in record.first_batches else None,
            checkpoint=stretch.checkpoint,
            end=stretch.end,
            evaluates=stretch.evaluates,
            nudge=nudge,
        )
        command = python_command("framework.verify.against.worker:run_stretch", orders.model_dump_json())
        with _threads_of(stretch.launch):
            ending = run_ranks(command, count, quiet=True, output=output.fileno())
        if ending.signal is not None:
            raise Interrupted(ending.signal)
        folder, facts = RunFolder(Path(scratch)), Facts.read(Path(scratch))
        found = filter(None, map(Journal.read, folder.path.glob(JOURNALS.format("*"))))
        journals = sorted(found, key=lambda journal: journal.header["iter"])
        steps = recorded_steps(journals, read_rows(folder.metrics))
        if facts.evaluation:
            steps.setdefault(stretch.start, of_evaluation(facts.evaluation))
        output.seek(0)
        said = output.read().decode(errors="replace") + (ending.unreported or "")
    error = None if ending.status == 0 and facts.reached is not None else said.strip() or "The process ended early."
    return Attempt(stretch, count, facts, journals[0].header if journals else {}, steps, error)


def _plan(request: LaunchRequest, launch: Launch) -> tuple[int, str | None]:
    """As near to the run's processes and device as this machine allows. More than it had would cut the batch anew."""
    device = request.device or ("cpu" if launch.device == "CPU" else None)
    most, device = plan_processes(request.nproc, device)
    if request.nproc is None and device != "cuda":
        most = max(available_cores(), _MOST_ON_FEW_CORES)
    return min(most, launch.processes), device


@contextmanager
def _threads_of(launch: Launch) -> Iterator[None]:
    """Sums round differently on another number of them."""
    is_ours = "OMP_NUM_THREADS" not in os.environ and launch.threads is not None
    if is_ours:
        os.environ["OMP_NUM_THREADS"] = str(min(launch.threads or 1, available_cores()))
    try:
        yield
    finally:
        if is_ours:
            del os.environ["OMP_NUM_THREADS"]
