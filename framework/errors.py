"""The ways a run ends early, and the wording that they share."""

import difflib
import errno
import importlib
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

# cuDNN passes over each algorithm whose workspace it cannot allocate, and then says only that none is left.
_NO_CONVOLUTION = ("unable to find an engine", "unable to find a valid cudnn algorithm")


class UsageError(Exception):
    """The user's mistake. Its message names the cause and the fix, and is shown without a traceback. Exit status 2."""

    will_recur = True  # at every further launch, so a scheduler should not try again


class Unavailable(UsageError):
    """A server that the launch needs gives no answer. Its address may be wrong, or it may be back in a moment."""

    will_recur = False


class DamagedCheckpoint(UsageError):
    """A checkpoint file that is not what was written."""

    def __init__(self, damage: str) -> None:
        self.damage = damage

    def __str__(self) -> str:
        return f"{self.damage}. Use another checkpoint, or a copy of this one."


class RunFailure(Exception):
    """A failure that its message explains in full, such as a full disk. Exit status 1."""


class Diverged(RunFailure):
    """A loss, a gradient or a weight is not finite."""


class Deviated(RunFailure):
    """The run is no longer the one that was asked for, and only the user can say whether it should go on."""

    will_recur = True


class FolderLost(RunFailure):
    """The run's folder is no longer its own, and must not be written to."""


class Interrupted(SystemExit):
    """A signal ended the run, and its checkpoint is safe. Exit status 128 + signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


def exit_status(error: BaseException) -> int:
    return 2 if isinstance(error, UsageError) else 1


@contextmanager
def blamed_on(place: object) -> Iterator[None]:
    """A `UsageError` from in here begins by saying where the mistake is, such as in which file."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


@contextmanager
def recurring_failures() -> Iterator[None]:
    """An exception from in here would come at every launch, unless a machine or a server may have caused it."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, UsageError | OSError | RuntimeError | MemoryError):
            vars(error)["will_recur"] = True
        raise


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explain_full_disk(error: OSError) -> str:
    return f"Cannot write {error.filename or 'a file'}: {error.strerror}. Make room on its disk, and try again."


def is_out_of_memory(error: BaseException) -> bool:
    """By its words, because torch has a class for it only on a GPU, and not for cuDNN's or cuBLAS's."""
    signs = ("out of memory", "can't allocate memory", "alloc_failed", *_NO_CONVOLUTION)
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        is_sure = not any(sign in str(error).lower() for sign in _NO_CONVOLUTION)
        doubt = "" if is_sure else " If a small size fails too, cuDNN does not support this GPU or convolution."
        raise RunFailure(f"Out of memory {advice}{doubt}\ntorch says: {error}") from error


def nearest(word: object, options: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The option that `word` is most likely a misspelling of."""
    by_lower_case = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: object, options: Iterable[str]) -> str:
    """A sentence that offers the nearest spelling, or else the choices."""
    choices = sorted(options)
    if match := nearest(word, choices):
        return f"Did you mean {match!r}?"
    return f"Choose from: {abridge(choices, 25)}." if choices else "There is nothing to choose from."


def abridge(items: Iterable[object], limit: int) -> str:
    """The first `limit` items, and how many more there are."""
    words = [str(item) for item in items]
    return ", ".join(words[:limit]) + (f" and {len(words) - limit} more" if len(words) > limit else "")


def import_for_search(module: str) -> ModuleType:
    """One of the `study` extra's packages. Its command installs them all, so that nobody is sent back for each."""
    packages = "cloudpickle nvidia-ml-py optuna pandas rich scipy sqlalchemy threadpoolctl"
    return import_extra(module, module.partition(".")[0], "A search", f"pip install {packages}")


def import_extra(module: str, package: str, purpose: str, command: str | None = None) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        raise UsageError(
            f"{purpose} needs {package}, which is not installed. Run: {command or f'pip install {package}'}"
        )
    return importlib.import_module(module)
