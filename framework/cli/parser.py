"""argparse, with our spelling of flags and our errors."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from framework.errors import UsageError, nearest

# Adds a subcommand, named as its action is, with a summary.
AddCommand = Callable[[Callable[..., int], str], "Parser"]


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # an abbreviation would break when a later flag shares it

    def flag(self, name: str, **options: Any) -> None:
        self.add_argument(*dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")), **options)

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


def add_config_flags(sub: Parser) -> None:
    sub.flag("config_file", required=True, metavar="FILE", help="output/<task>/<group>/<name>/<name>.py")
    sub.flag("nproc", type=int, metavar="N", help="processes to start (default: one for each visible GPU, or 1)")
    sub.flag("device", choices=("cpu", "cuda"), help="default: cuda, if there is a GPU")
    sub.flag(
        "set",
        dest="overrides",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a config key, as in optim.lr=3e-4. May be repeated, and is remembered on resume",
    )
