"""`train.profile`: a torch.profiler trace of some steps, from every rank."""

import logging

import torch

from framework.run_folder.folder import RunFolder

logger = logging.getLogger(__name__)


class Profiler:
    def __init__(self, iterations: range | None, folder: RunFolder, rank: int) -> None:
        self._iterations, self._folder, self._rank = iterations or range(0), folder, rank
        self._profile: torch.profiler.profile | None = None

    def before_step(self, iteration: int) -> None:
        if iteration not in self._iterations:
            self.close()
            return
        if self._profile is None:
            self._first = iteration
            self._profile = torch.profiler.profile(record_shapes=True, profile_memory=True, with_stack=True)
            self._profile.start()
        self._last = iteration

    def close(self) -> None:
        """Write what has been traced."""
        if self._profile is not None:
            profile, self._profile = self._profile, None
            profile.stop()
            file = self._folder.profile / f"iter{self._first}-{self._last}_rank{self._rank}.json"
            file.parent.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(file))
            logger.info("Wrote %s. Open it in ui.perfetto.dev or chrome://tracing.", file)
