"""The subcommands that read runs: `runs`, `report` and `export`."""

import argparse
import json
import logging
import signal
import sys
from pathlib import Path
from typing import Any

from framework.cli.parser import AddCommand
from framework.errors import UsageError


def add_commands(command: AddCommand) -> None:
    sub = command(runs, "List the runs below a folder, best first, with the config keys that differ.")
    sub.add_argument("folders", nargs="*", metavar="FOLDER", help="or a mirror's URL. Default: the working directory")
    example = "like 'optim.lr<0.01', status=finished or 'run=*cnn*'. May be repeated"
    sub.flag("filter", dest="conditions", action="append", default=[], metavar="CONDITION", help=example)
    sub.flag("sort", metavar="KEY", help="a column, a metric or a config key. Monitored metrics sort best first")
    sub.flag("reverse", action="store_true", help="the other way round")
    sub.flag("group", action="store_true", help="a row for each params_hash: mean, deviation and count over seeds")
    for form in ("json", "csv"):
        sub.flag(form, dest=f"{form}_file", nargs="?", const="-", metavar="FILE", help="default: standard output")

    sub = command(report, "Write one page with the curves, results, configs and pictures of runs.")
    sub.add_argument("folders", nargs="*", metavar="FOLDER", help="runs, or folders with runs below them")
    sub.flag("output", default="report.html", metavar="FILE", help="default: report.html")
    sub.flag("filter", dest="conditions", action="append", default=[], metavar="CONDITION", help=example)

    sub = command(export, "Write a run's weights as a bare state dict, or as a Hugging Face folder.")
    sub.add_argument("run", metavar="RUN", help="a run's folder or mirror, or one checkpoint")
    sub.flag("output", required=True, type=Path, metavar="FOLDER")
    which = "best (the default), last, an iteration or a checkpoint's folder name. Several are averaged"
    sub.flag("checkpoint", dest="names", action="append", default=[], metavar="WHICH", help=which)
    sub.flag("average", type=int, metavar="N", help="the mean of the last N checkpoints")
    sub.flag("ema", action=argparse.BooleanOptionalAction, help="the moving average (default: if the run evaluated it)")
    sub.flag("format", dest="form", choices=("pt", "safetensors", "huggingface"), default="pt")
    sub.flag("merge", action="store_true", help="for huggingface: add the adapter into the model's own weights")
    sub.flag("module", metavar="PATH", help="for huggingface: the part of the model to write, like encoder")
    sub.flag("config_file", metavar="FILE", help="the run's config, if it is needed and has moved")
    sub.flag("overwrite", action="store_true", help="replace an earlier export")


def runs(
    folders: list[str],
    conditions: list[str],
    sort: str | None,
    reverse: bool,
    group: bool,
    json_file: str | None,
    csv_file: str | None,
) -> int:
    from framework.report.formats import as_csv, as_text
    from framework.report.listing import list_groups, list_runs
    from framework.report.runs import find_runs
    from framework.report.tables import select
    from framework.run_folder.json_files import strict

    _print_warnings()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    found = find_runs(folders or ["."])
    listing = (list_groups if group else list_runs)(select(found, conditions), sort, reverse)
    if json_file:
        _write(json_file, "--json", json.dumps(strict(listing.whole), indent=2) + "\n")
    if csv_file:
        _write(csv_file, "--csv", as_csv(listing.flat))
    if "-" not in (json_file, csv_file):
        nothing = f"None of the {len(found)} runs passes the filter." if found else "No runs found."
        print(as_text(listing.brief) if listing.brief else nothing)
    return 0


def report(folders: list[str], output: str, conditions: list[str]) -> int:
    from framework.report.page import render
    from framework.report.runs import find_runs
    from framework.report.tables import select
    from framework.search.report_sections import sections

    _print_warnings()
    if not (found := select(find_runs(folders or ["."], with_curves=True), conditions)):
        raise UsageError("There is no run to report. Name a folder with a summary.json in or below it, or filter less.")
    _write(output, "--output", render(found, sections(found)))
    print(f"Wrote {output}, with {len(found)} run(s).", file=sys.stderr if output == "-" else sys.stdout)
    return 0


def export(
    run: str,
    output: Path,
    names: list[str],
    average: int | None,
    ema: bool | None,
    form: str,
    overwrite: bool,
    **of_format: Any,
) -> int:
    from framework.report import export

    print(export.export(run, output.expanduser(), names, average, ema, export.Format(form, **of_format), overwrite))
    return 0


def _print_warnings() -> None:
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)


def _write(file: str, flag: str, text: str) -> None:
    if file == "-":
        sys.stdout.write(text)
        return
    path = Path(file).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        hint = f"Put the folders to read before {flag}." if path.is_dir() else "Choose another file."
        raise UsageError(f"{flag} cannot write to {file}: {error.strerror}. {hint}") from None
