"""Which of a run's checkpoints stay, in its folder and in its mirror."""

from collections.abc import Collection
from typing import NamedTuple

from framework.run_folder.checkpoints import samples_in


class Saved(NamedTuple):
    """The run's newest checkpoint, and what decides the fate of the others while it is."""

    name: str
    protected: Collection[str]  # which pruning must spare
    backups: Collection[str] = ()  # those saved by the clock alone, which any later checkpoint replaces

    def kept(self, names: Collection[str], keep: int | None) -> list[str]:
        """Newest first. A backup does not count for `keep`, or the clock would decide which others stay."""
        by_age = sorted(names, key=samples_in, reverse=True)
        backups = set(self.backups)
        regular = [name for name in by_age if name not in backups]
        staying = {*by_age[:1], *regular[:keep], *self.protected}
        return [name for name in by_age if name in staying]

    def outdated(self, names: Collection[str], keep: int | None) -> list[str]:
        """Those that are not kept. With no `keep` only backups can go, so the others are not gone through."""
        if keep is None and self.name in names:
            names = [name for name in {self.name, *self.backups} if name in names]
        kept = set(self.kept(names, keep))
        return [name for name in names if name not in kept]
