"""The subcommands that train a stored run's history again: `fork` and `reproduce`."""

from typing import Any

from framework.cli.parser import AddCommand, Parser, add_set_flag


def add_commands(command: AddCommand) -> None:
    sub = command(
        fork,
        "Train a new run, which has a run's history up to any iteration. This runs the code that is stored in that "
        "run, so you must trust it.",
    )
    sub.flag("at", type=int, required=True, metavar="N", help="the last iteration that the two share")
    _add_shared_flags(sub)
    add_set_flag(sub, "change a config key after that iteration, as in optim.lr=3e-4. May be repeated")
    sub.flag("config_file", metavar="FILE", help="train on with this config and today's code, not with the run's own")
    sub.flag("nproc", type=int, metavar="N", help="processes after that iteration (default: as many as the run had)")
    pause = "evaluate, save and exit here, like 5000 or 2.5ep"
    sub.flag("pause_at", type=lambda text: int(text) if text.isdecimal() else text, metavar="POINT", help=pause)

    sub = command(
        reproduce,
        "Train a run again as it was trained, and say whether the bits are the same: status 0 if so, and 1 if not. "
        "This runs the code that is stored in that run, so you must trust it.",
    )
    _add_shared_flags(sub)
    add_set_flag(sub, "change a config key for the whole run, such as data.root on another machine")
    sub.flag("config_file", metavar="FILE", help="the run's config, if a script made it or it has no copy of its code")
    sub.flag("nproc", type=int, metavar="N", help="processes (default: as many as the run had at each iteration)")


def _add_shared_flags(sub: Parser) -> None:
    sub.add_argument("run", metavar="RUN", help="a run's folder. Nothing in it is changed")
    sub.flag("out_dir", required=True, metavar="FOLDER", help="for the new run. After a stop, the same command goes on")
    sub.flag("project", metavar="FOLDER", help="where the run's project is now, if its data is not found")
    sub.flag("device", choices=("cpu", "cuda"), help="default: the kind that the run had")
    sub.flag("accept_deviation", action="store_true", help="go on past a deviation, which is recorded")


def fork(at: int, pause_at: int | str | None, **arguments: Any) -> int:
    from framework.repeating.options import Options

    (options := Options(**arguments)).check()
    from framework.repeating.fork import Fork
    from framework.repeating.launcher import LaunchFailed

    try:
        Fork(options, at, pause_at).train()
    except LaunchFailed as failure:
        return failure.status
    return 0


def reproduce(**arguments: Any) -> int:
    from framework.repeating.options import Options

    (options := Options(**arguments)).check()
    from framework.repeating.launcher import LaunchFailed
    from framework.repeating.reproduce import Reproduction

    reproduction = Reproduction(options)
    try:
        reproduction.train()
    except LaunchFailed as failure:
        return failure.status
    is_same, lines = reproduction.verdict()
    print("", "\n  ".join(lines), sep="\n")
    return 0 if is_same else 1
