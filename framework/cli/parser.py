"""argparse, with our spelling of flags and our errors."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from framework.errors import UsageError, nearest

if TYPE_CHECKING:
    from framework.launching.request import LaunchRequest

# Adds a subcommand, named as its action is, with a summary.
AddCommand = Callable[[Callable[..., int], str], "Parser"]


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation would break when a later flag shares it

    def flag(self, name: str, *aliases: str, **options: Any) -> None:
        self.add_argument(*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}", *aliases)), **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._subparsers is None:  # a misspelt flag is the cause, even where it leaves a required one missing
            for word in args:
                flag = word.partition("=")[0]
                if flag.startswith("--") and flag not in self._option_string_actions:
                    match = nearest(flag, self._option_string_actions)
                    raise UsageError(f"Unknown flag {flag}. " + (f"Did you mean {match}?" if match else "See --help."))
        return super().parse_known_args(args, namespace)


def add_config_flags(sub: Parser, with_devices: bool = True, for_search: bool = False) -> None:
    sub.flag("config_file", required=True, metavar="FILE", help="output/<task>/<group>/<name>/<name>.py")
    if with_devices:
        count = "for each run (default: 1)" if for_search else "to start (default: one for each visible GPU, or 1)"
        sub.flag("nproc", type=int, metavar="N", help=f"processes {count}")
        sub.flag("device", choices=("cpu", "cuda"), help="default: cuda, if there is a GPU")
    add_set_flag(sub, "change a config key, as in optim.lr=3e-4. May be repeated, and is remembered on resume")


def add_set_flag(sub: Parser, summary: str) -> None:
    sub.flag("set", dest="overrides", action="append", default=[], metavar="KEY=VALUE", help=summary)


def add_run_flags(sub: Parser) -> None:
    sub.flag(
        "trainer_mode",
        default="train_attmpt",
        metavar="MODE",
        help="train_attmpt (the default): go on with an unfinished run of the same config, seed and code, or else "
        "start afresh. train: start afresh, and move earlier files to attempts/. "
        "train_resume: go on from the newest checkpoint. eval: evaluate a checkpoint. "
        "predict: write a checkpoint's predictions",
    )
    sub.flag("eval_path", metavar="PATH", help="a checkpoint file, its folder, or a run's folder or mirror for all")
    which = "best, last or an iteration: the checkpoint to evaluate or predict with, of --eval_path or of this run"
    sub.flag("checkpoint", metavar="WHICH", help=which)
    sub.flag("out_dir", metavar="FOLDER", help="where the run's files go (default: beside the config)")
    sub.flag("resume_from", metavar="CHECKPOINT", help="go on from this checkpoint instead of the newest")
    pause = "evaluate, save and exit here, like 5000 or 2.5ep. Schedules keep the run's full length"
    sub.flag("pause_at", type=lambda text: int(text) if text.isdecimal() else text, metavar="POINT", help=pause)
    accept = "let this one launch go on past a deviation, which is recorded"
    sub.flag("accept_deviation", action="store_true", help=accept)
    sub.flag("verbose", action="store_true", help="show your own code's logging.debug records on the console too")


def add_snapshot_flag(sub: Parser) -> None:
    sub.flag("snapshot", action="store_true", help="run from a copy of the project's Python files, taken now")


def take_request(arguments: dict[str, Any]) -> "LaunchRequest":
    """From the flags that are left once the others have been taken."""
    from framework.launching.request import LaunchRequest

    wants_snapshot = arguments.pop("snapshot")
    request = LaunchRequest(**arguments)
    if wants_snapshot:
        request.check()
    return request.with_snapshot() if wants_snapshot else request
