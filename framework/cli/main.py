"""The `samerun` command. Each subcommand imports what it needs when it runs, so `--help` is instant."""

import io
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from framework import __version__
from framework.cli import debugging, hardware, reading, repeating, searching
from framework.cli.parser import Parser, add_config_flags, add_run_flags
from framework.errors import Interrupted, RunFailure, UsageError, exit_status, explain_full_disk, is_disk_full
from framework.logs.streams import reopen_closed_streams


def build_parser() -> Parser:
    parser = Parser(prog="samerun", description="One config is one run, however often it stops.")
    parser.add_argument("--version", action="version", version=f"samerun {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: Any, summary: str) -> Parser:
        subparser: Parser = commands.add_parser(action.__name__, help=summary, description=summary)
        subparser.set_defaults(action=action)
        return subparser

    sub = command(run, "Train, resume or evaluate a config, or predict with it.")
    add_config_flags(sub)
    add_run_flags(sub)
    sub.flag(
        "smoke", action="store_true", help="try a few steps, an evaluation, a save and a resume, and leave no file"
    )
    hardware.add_gpu_flags(sub)

    sub = command(
        verify,
        "Check in a scratch folder that a config's own code gives the same run after a stop, or with --against that "
        "it still computes what an earlier run did.",
    )
    add_config_flags(sub)
    sub.flag("steps", type=int, metavar="N", help="the length of each short run (default: 8, and 20 with --against)")
    against = (
        "a run's folder, or a file from --save. The status is 0 if today's code computes the same, 1 if not, 125 if "
        "it cannot be tested, and 128 if RUN is of no use. --nproc and --device default to the run's"
    )
    sub.flag("against", metavar="RUN", help=against)
    sub.flag("save", type=Path, metavar="FILE", help="first write the few kilobytes of RUN that a test needs")
    sub.flag("up_to_rounding", action="store_true", help="with --against, let pass what only rounds differently")

    sub = command(
        check, "Read every sample of a config's datasets, list those with a fault, and show a few conversations."
    )
    add_config_flags(sub, with_devices=False)
    sub.flag("workers", type=int, metavar="N", help="processes that read (default: one for each core)")

    for group in (reading, debugging, repeating, searching, hardware):
        group.add_commands(command)
    command(new, "Write a small project that trains at once. It overwrites nothing.").add_argument(
        "folder", metavar="DIR", type=Path, help="a new or empty folder"
    )
    sub = command(
        doctor, "Report on this machine, and try its all-reduce and locks. In a job of several, every rank's."
    )
    sub.flag("promise", action="store_true", help="also train, stop and resume a small model in each precision")
    sub.flag("folder", type=Path, help="where your runs will lie (default: the working directory)")
    return parser


def run(**arguments: Any) -> int:
    from framework.distributed.pods import detect_pod
    from framework.launching.launcher import launch
    from framework.launching.request import LaunchRequest

    leasing = {name: arguments.pop(name) for name in ("gpus", "leases", "free_below")}
    request, pod = LaunchRequest(**arguments), detect_pod()
    for_one_machine = "--gpus" if leasing["gpus"] is not None else "--smoke" if request.smoke else None
    if pod is not None and not for_one_machine:
        from framework.launching.pods import launch_in_pod

        return launch_in_pod(request, pod)
    if pod is not None and pod.count > 1:
        raise UsageError(f"{for_one_machine} is for one machine, and this job has {pod.count} pods. Leave it out.")
    if leasing["gpus"] is None:
        return launch(request)
    from framework.cluster.leased_run import launch_on_lease

    return launch_on_lease(request, hardware.take_gpu_options(leasing))


def verify(steps: int | None, against: str | None, save: Path | None, up_to_rounding: bool, **arguments: Any) -> int:
    from framework.launching.request import LaunchRequest
    from framework.verify import checks

    if against is not None:
        from framework.verify.against.command import verify_against

        return verify_against(LaunchRequest(**arguments), against, steps, save, up_to_rounding)
    if save is not None or up_to_rounding:
        raise UsageError(f"{'--save' if save else '--up_to_rounding'} is for comparing with a run. Add --against RUN.")
    try:
        for verdict in checks.verify(LaunchRequest(**arguments), 8 if steps is None else steps):
            print(verdict, flush=True)
            if verdict.result == "differs":
                return 1
    except checks.RunFailed as failure:
        return failure.status
    return 0


def check(workers: int | None, **arguments: Any) -> int:
    from framework.launching.request import LaunchRequest
    from framework.verify.reading_data import check_data

    if workers is not None and not 0 <= workers <= 256:
        raise UsageError(f"--workers should be from 0 to 256, not {workers}.")
    status = 0
    for is_fault, line in check_data(LaunchRequest(**arguments), workers):
        print(line, flush=True)
        status |= is_fault
    return status


def new(folder: Path) -> int:
    from framework.launching.scaffold import FIRST_CONFIG, write_project

    for name in write_project(folder.expanduser()):
        print(f"wrote {folder / name}")
    print(f"\nTo train:\n  cd {shlex.quote(str(folder))}\n  samerun run --config_file {FIRST_CONFIG}")
    return 0


def doctor(promise: bool, folder: Path | None) -> int:
    from framework.doctor.examination import examine

    return examine(folder, promise)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    reopen_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text may not fit the locale
    try:
        arguments = vars(build_parser().parse_args(argv))
        return int(arguments.pop("action")(**arguments))
    except (UsageError, RunFailure) as error:
        print(f"error: {error}", file=sys.stderr)
        return exit_status(error)
    except OSError as error:
        if not is_disk_full(error):
            raise
        print(f"error: {explain_full_disk(error)}", file=sys.stderr)
        return 1
    except Interrupted as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
