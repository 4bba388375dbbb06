"""Where a training launch starts: afresh, from the run's newest checkpoint, or from one that the user names."""

import logging
from collections.abc import Callable
from pathlib import Path

from framework.errors import DamagedCheckpoint, UsageError, abridge
from framework.run_folder.checkpoints import FILE_NAME, CheckpointRef
from framework.run_folder.earlier_run import EarlierRun
from framework.session.folder import FolderSession
from framework.state.run_state import LoadSwitches
from framework.trainer_protocol import Loadable

logger = logging.getLogger(__name__)

WHOLE_STATE = LoadSwitches()._asdict()


class StartingPoint:
    """Chooses and loads the checkpoint that training starts from, alike on every rank."""

    def __init__(self, session: FolderSession, mode: str, resume_from: Callable[[], Path] | None = None) -> None:
        self._session, self._context = session, session.context
        # A restarted job has gone past its --resume_from, unless it died before it had a checkpoint.
        has_gone_past = session.restarted and session.checkpoints()
        self._named = None if resume_from is None or has_gone_past else CheckpointRef(resume_from())
        if session.restarted and mode != "train_resume":
            logger.info("This job has been restarted, so it resumes its run.")
        elif session.goes_on_unasked:
            self._explain_going_on()
        elif session.obstacle is not None:
            logger.info("Starting afresh, because %s holds a run %s.", session.folder.path, session.obstacle)
        continues = session.restarted or session.goes_on_unasked or mode == "train_resume"
        session.note_start(continues)
        self.resumes = continues or self._named is not None

    def candidates(self) -> list[CheckpointRef]:
        """The checkpoints to start from, in the order in which to try them."""
        if self._named is not None:
            return [self._named]
        if not self.resumes:
            return []
        found = self._session.checkpoints()[::-1]
        if not found:
            self._explain_fresh_start()
        return found

    def load_into(self, trainer: Loadable) -> None:
        """The named checkpoint, or else the newest that is whole, if the run has any."""
        if self._named is not None:
            trainer.load_ckpt(str(self._named), **WHOLE_STATE)
            return
        damaged: list[str] = []
        for checkpoint in self.candidates():
            damage = None
            try:
                self._session.provide(checkpoint)
                trainer.load_ckpt(str(checkpoint), **WHOLE_STATE)
            except DamagedCheckpoint as error:
                damage = error.damage
            damages = list(filter(None, self._context.all_gather_object(damage)))  # waits for every rank's attempt
            if not damages:
                for account in damaged if self._context.is_main else ():
                    logger.warning("%s. Going on from an earlier checkpoint.", account)
                return
            damaged.append(damages[0])
        if damaged:
            raise UsageError(
                f"None of the run's checkpoints loads. {abridge(damaged, 3)}. Restore one from a copy, or start afresh "
                f"with {self._afresh}, which keeps these files under attempts/."
            )

    @property
    def _afresh(self) -> str:
        return "--trainer_mode train" if self._session.launched else '"trainer_mode": "train"'

    def _explain_going_on(self) -> None:
        folder, same = self._session.folder, "the same config, seed and code"
        if not self._context.on_main(lambda: EarlierRun.in_folder(folder).has_record_of_code):
            same = "the same config and seed, and no record of its code"
        logger.info(
            "Going on with the run in %s, which has %s. To start afresh, give %s.", folder.path, same, self._afresh
        )

    def _explain_fresh_start(self) -> None:
        path = self._session.folder.path
        logger.info("%s has no checkpoint yet, so the run starts afresh.", path)
        earlier = [file.parents[1] for file in path.glob(f"attempts/*/epc*/{FILE_NAME}")]
        if earlier and self._context.is_main:
            latest = max(earlier, key=lambda attempt: (len(attempt.name), attempt.name))
            logger.warning(
                "An earlier attempt has checkpoints. To go on with that, %s", self._session.how_to_go_back_to(latest)
            )
