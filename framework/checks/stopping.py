"""Ending a launch that has found a deviation."""

from framework.config.settings import TrainSettings
from framework.errors import Deviated
from framework.session.folder import FolderSession
from framework.state.deviations import Deviations


def stop_if_deviated(deviations: Deviations, settings: TrainSettings, session: FolderSession) -> None:
    """No collective. Rank 0 has the run's list, and its failure ends the other ranks."""
    if not (deviations.unaccepted and settings.on_deviation == "stop" and session.context.is_main):
        return
    command = session.command_to_go_on("--accept_deviation")
    accept = f"run:\n  {command}" if command else 'resume once with "accept_deviation": True in the config.'
    first = deviations.unaccepted[0]
    raise Deviated(
        f"The run has stopped at a deviation ({first['kind']}). {first['message']}\nIts checkpoints are as they were. "
        f"Fix the cause and launch again. Or, to go on all the same and have the deviation recorded, {accept}"
    )
