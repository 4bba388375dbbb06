"""Killing a run from within."""

import os
import signal

from tests.support import files


def killing_after_step(folder, at):
    """An `after_step` that kills each rank, once its checkpoint is on disk and its journal has the steps since."""

    def after_step(self):
        if self.num_iterations == at:
            self._run.context.barrier()
            while at - 1 not in files.checkpoints(folder):
                pass
            os.kill(os.getpid(), signal.SIGKILL)

    return after_step
