"""The subcommands that find out why a run went wrong: `replay` and `diff`."""

import signal
from pathlib import Path
from typing import Any

from framework.cli.parser import AddCommand, add_set_flag
from framework.errors import UsageError


def add_commands(command: AddCommand) -> None:
    sub = command(replay, "Do a past step again on one process, and show its worst samples and its gradient.")
    sub.add_argument("run", metavar="RUN", help="a run's folder. Nothing in it is changed")
    sub.flag("iter", dest="iteration", type=int, required=True, metavar="N", help="the step, as in metrics.jsonl")
    sub.flag("top", type=int, default=10, metavar="K", help="how many samples and modules to show (default: 10)")
    sub.flag("output", type=Path, metavar="FOLDER", help="for pictures of the samples (default: replay-N)")
    sub.flag("save", type=Path, metavar="FILE", help="write the step's micro-batches there, for torch.load")
    sub.flag("pdb", dest="debug", action="store_true", help="stop in the debugger just before the step")
    sub.flag("device", choices=("cpu", "cuda"), help="default: cuda, if there is a GPU")
    sub.flag("config_file", metavar="FILE", help="the run's config, if it has moved")
    add_set_flag(sub, "change a config key, such as data.root on another machine")

    sub = command(diff, "Show what differs between two runs, and where their curves and their weights part.")
    for name in ("first", "second"):
        sub.add_argument(name, metavar="RUN", help="a run's folder or mirror")


def replay(run: str, iteration: int, top: int, output: Path | None, config_file: str | None, **options: Any) -> int:
    if top < 1:
        raise UsageError(f"--top should be 1 or more, not {top}.")
    if options["save"] and options["save"].exists():
        raise UsageError(f"{options['save']} exists already. Choose another file for --save.")
    from framework.replay import replaying
    from framework.replay.history import History

    findings = replaying.replay(History(run, iteration, config_file), replaying.ReplayOptions(top=top, **options))
    print(*findings.lines(top, (output or Path(f"replay-{iteration}")).expanduser()), sep="\n")
    return 0


def diff(first: str, second: str) -> int:
    from framework.report.diff import Difference

    difference = Difference(first, second)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    for line in difference.lines():
        print(line, flush=True)
    return int(difference.results_differ)
