"""The commands and their flags, from the parser."""

import argparse
from collections import defaultdict
from collections.abc import Iterator

from framework.cli.main import build_parser


def blocks() -> Iterator[str | list[list[str]]]:
    yield "# Command line"
    yield (
        "`samerun COMMAND --help` prints the same. A flag may be written with `_` or with `-`. "
        "docs/reference/launching.md explains the modes, the devices and the exit statuses."
    )
    [commands] = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    first_command: dict[tuple[str, str], str] = {}  # by a flag's row
    for name, parser in commands.choices.items():
        yield from (f"## samerun {name}", parser.description)
        actions = [action for action in parser._actions if not isinstance(action, argparse._HelpAction)]
        own, shared = [], defaultdict(list)
        for action in actions:
            row = (_usage(action), _meaning(action))
            if (first := first_command.setdefault(row, name)) == name or not action.option_strings:
                own.append(list(row))
            else:
                shared[first].append(f"`{action.option_strings[0]}`")
        others = ([", ".join(flags), f"As for [`{first}`](#samerun-{first})"] for first, flags in shared.items())
        yield [["Argument", "Meaning"], *own, *others]


def _usage(action: argparse.Action) -> str:
    value = action.metavar or " or ".join(action.choices or ()) or action.dest.upper()
    value = (
        "" if action.nargs == 0 else f"[{value}]" if action.nargs == "?" else f"{value}{'...' * (action.nargs == '*')}"
    )
    flags = [flag for flag in action.option_strings if "_" in flag or flag.replace("-", "_")[2:] not in _spelt(action)]
    return f"`{' '.join(filter(None, [', '.join(flags), value]))}`"


def _spelt(action: argparse.Action) -> set[str]:
    """Its names that have an underscore, and so a twin with a hyphen."""
    return {flag[2:] for flag in action.option_strings if "_" in flag}


def _meaning(action: argparse.Action) -> str:
    if not action.help:
        raise ValueError(f"{action.dest} needs a help text.")
    text = action.help.replace("%%", "%").replace("<", "&lt;").replace("*", r"\*")
    return text + ". Required" * (action.required and bool(action.option_strings))
