"""Which stage a run is in, and where the earlier ones ended."""

from collections.abc import Mapping, Sequence
from typing import Any

from framework.checkpoint.store import Checkpoint
from framework.config.identity import changed_deciding_keys
from framework.config.plain import flatten, masked_alike
from framework.config.stages import LENGTH_KEYS
from framework.errors import UsageError, abridge
from framework.run_folder.json_files import Row

_READ_BY_SAMERUN_ALONE = ("optim.", "train.", "eval.", "data.train", "data.evaluate", "ema")


class Stage:
    """A config without `train.stages` is one stage."""

    def __init__(self, earlier: Sequence[Row] = (), configs: Sequence[Row] = (), whole: Row | None = None) -> None:
        """`earlier` are the ends of the stages before. The configs are plain: those of all stages, and the user's."""
        self.earlier, self._configs, self.whole_config = list(earlier), configs, whole
        self.number = len(earlier)
        self.later_lengths: list[int] = []  # in iterations, only to show how far the whole run has come
        self.later_mixtures: list[str] = []  # what their sets will give, for the log
        self.added_keys: list[tuple[str, ...]] = []  # that the stage brings into the config
        self.has_just_begun = False  # in this launch, from the stage before

    @property
    def is_listed(self) -> bool:
        """Whether the config has `train.stages`."""
        return self.whole_config is not None

    @property
    def is_last(self) -> bool:
        return self.number + 1 >= len(self._configs)

    @property
    def count(self) -> int:
        return max(len(self._configs), 1)

    @property
    def start(self) -> tuple[int, int, int]:
        """The iterations, the samples and the tokens before it."""
        end = self.earlier[-1] if self.earlier else {}
        return end.get("iter", 0), end.get("samples", 0), end.get("tokens") or 0

    @property
    def own_keys(self) -> list[str]:
        """Those that it changes, and that the user's code or the model may read."""
        changed = changed_deciding_keys(*self._configs[self.number - 1 : self.number + 1]) if self.number else []
        return [key for key in changed if not key.startswith(_READ_BY_SAMERUN_ALONE)]

    @property
    def protected(self) -> list[str]:
        """The checkpoints that a fork from the end of an earlier stage needs."""
        return [name for end in self.earlier for name in (end["checkpoint"], end["best"]) if name]

    def refuse_changes_to_past(self, saved_config: Row, has_ended: bool) -> None:
        """An edit must reach a stage that has steps left, or the run's files would name a config that made no step.

        `saved_config` is the present stage's, as the checkpoint has it.
        """
        saved = [end["config"] for end in self.earlier]
        if has_ended and not self.is_last:
            saved.append(saved_config)
        coming = len(saved)
        for number, then in enumerate(saved):
            now = self._configs[number]
            ours, theirs = flatten(now), flatten(self._configs[coming])
            changed = changed_deciding_keys(masked_alike(then, now), now)
            lost = [key for key in changed if key in LENGTH_KEYS or ours.get(key) != theirs.get(key)]
            if number == self.number:  # which may rightly have been cut short, to end here
                lost = [key for key in lost if key not in LENGTH_KEYS]
            if lost:
                raise UsageError(
                    f"Stage {number} has ended, so its change of {abridge(lost, 4)} cannot take effect. Change that "
                    f"back, and set the key in train.stages.{coming} or later. Or go back with --resume_from."
                )
        self.earlier = [end | {"config": now} for end, now in zip(self.earlier, self._configs, strict=False)]

    def state_dict(self) -> dict[str, Any]:
        return {"stages": self.earlier}

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        """With stages, the trainer has been built for the checkpoint's."""
        self.earlier = list(checkpoint["stages"])

    def check_fits(self, checkpoint: Checkpoint) -> None:
        if checkpoint["stages"] and not self.is_listed:
            raise UsageError(
                f"The checkpoint is from stage {len(checkpoint['stages'])}, and the config has no train.stages. Put "
                "them back. To begin a new run with its weights, give it as `pretrained`."
            )


def earlier_stages(checkpoint: Mapping[str, Any]) -> list[Row]:
    return list(checkpoint.get("stages") or ())
