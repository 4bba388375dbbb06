"""Ending a launch that has found a deviation."""

from framework.engine.run import Run
from framework.errors import RunFailure
from framework.session.folder import FolderSession


def stop_if_deviated(run: Run, session: FolderSession) -> None:
    """No collective. Rank 0 has the run's list, and its failure ends the other ranks."""
    if not (run.deviations.unaccepted and run.settings.train.on_deviation == "stop" and run.context.is_main):
        return
    command = session.command_to_go_on("--accept_deviation")
    accept = f"run:\n  {command}" if command else 'resume once with "accept_deviation": True in the config.'
    first = run.deviations.unaccepted[0]
    raise RunFailure(
        f"The run has stopped at a deviation ({first['kind']}). {first['message']}\nIts checkpoints are as they were. "
        f"Fix the cause and launch again. Or, to go on all the same and have the deviation recorded, {accept}"
    )
