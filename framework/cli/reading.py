"""The subcommands that read runs: `runs`, `report` and `export`."""

import argparse
import json
import logging
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.cli.hardware import positive
from framework.cli.parser import AddCommand
from framework.errors import UsageError

if TYPE_CHECKING:
    from framework.report.runs import At, Run
    from framework.report.verdicts import Leaderboard


def add_commands(command: AddCommand) -> None:
    sub = command(runs, "List the runs below a folder, best first, with the config keys that differ.")
    sub.add_argument("folders", nargs="*", metavar="FOLDER", help="where to look, or a mirror's URL (default: here)")
    example = "keep only the runs that meet this, like 'optim.lr<0.01', status=finished or 'run=*cnn*'. May be repeated"
    sub.flag("filter", dest="conditions", action="append", default=[], metavar="CONDITION", help=example)
    sub.flag("sort", metavar="KEY", help="a column, a metric or a config key. Monitored metrics sort best first")
    sub.flag("reverse", action="store_true", help="the other way round")
    at = "the evaluation whose scores are shown (default: best, or last if there are folds)"
    sub.flag("at", choices=("best", "last"), help=at)
    metric = "a metric to show, in place of the monitored ones. NAME:max or NAME:min says what is best. May be repeated"
    sub.flag("metric", dest="metrics", action="append", default=[], metavar="NAME", help=metric)
    sub.flag("digits", type=int, choices=range(18), metavar="N", help="digits after the point")
    sub.flag("group", action="store_true", help="a row for each method: mean, deviation and count over seeds and folds")
    by = "a row for each value of this config key, or of config, trainer, seed or fold. May be repeated"
    sub.flag("group_by", dest="by", action="append", default=[], metavar="KEY", help=by)
    pool = "count runs as one method though they differ in this key, or in code or trainer. May be repeated"
    sub.flag("pool", action="append", default=[], metavar="KEY", help=pool)
    baseline = "add each method's paired difference from this row, with its 95%% confidence interval"
    sub.flag("baseline", metavar="NAME", help=baseline)
    forms = {"json": "JSON", "csv": "CSV", "markdown": "the methods in Markdown", "latex": "the methods in LaTeX"}
    for form, what in forms.items():
        sub.flag(
            form,
            dest=f"{form}_file",
            nargs="?",
            const="-",
            metavar="FILE",
            help=f"write {what}, to FILE or to standard output",
        )

    sub = command(report, "Write one page with the curves, results, configs and pictures of runs.")
    sub.add_argument("folders", nargs="*", metavar="FOLDER", help="runs, or folders with runs below them")
    sub.flag("output", default="report.html", metavar="FILE", help="the page to write (default: report.html)")
    sub.flag("filter", dest="conditions", action="append", default=[], metavar="CONDITION", help=example)
    sub.flag("watch", action="store_true", help="keep the page fresh while runs train, until Ctrl-C")
    sub.flag(
        "interval", type=positive(float), default=10, metavar="SECONDS", help="how often --watch looks (default: 10)"
    )

    sub = command(export, "Write a run's weights as a bare state dict, or as a Hugging Face folder.")
    sub.add_argument("run", metavar="RUN", help="a run's folder or mirror, or one checkpoint")
    sub.flag("output", required=True, type=Path, metavar="FOLDER", help="where to write the files")
    which = "best (the default), last, an iteration or a checkpoint's folder name. Several are averaged"
    sub.flag("checkpoint", dest="names", action="append", default=[], metavar="WHICH", help=which)
    sub.flag("average", type=int, metavar="N", help="the mean of the last N checkpoints")
    sub.flag("ema", action=argparse.BooleanOptionalAction, help="the moving average (default: if the run evaluated it)")
    sub.flag("format", dest="form", choices=("pt", "safetensors", "huggingface"), default="pt", help="default: pt")
    sub.flag("merge", action="store_true", help="for huggingface: add the adapter into the model's own weights")
    sub.flag("module", metavar="PATH", help="for huggingface: the part of the model to write, like encoder")
    sub.flag(
        "config_file", metavar="FILE", help="the run's config, if it is needed and has moved or is new to this machine"
    )
    sub.flag("overwrite", action="store_true", help="replace an earlier export")


def runs(
    folders: list[str],
    conditions: list[str],
    at: "At | None",
    group: bool,
    json_file: str | None,
    csv_file: str | None,
    markdown_file: str | None,
    latex_file: str | None,
    **choices: Any,
) -> int:
    from framework.report.formats import as_csv, as_text, printable
    from framework.report.listing import list_runs
    from framework.report.markup import as_latex, as_markdown, as_plain
    from framework.report.paper import TableOptions, paper_table
    from framework.report.verdicts import as_lines, failures
    from framework.run_folder.json_files import strict

    files = {"--json": json_file, "--csv": csv_file, "--markdown": markdown_file, "--latex": latex_file}
    _check_outputs(files)
    _print_warnings()
    found, chosen, leaderboards = _read(folders, conditions, with_curves=False, at=at)
    # So that `| head` ends it quietly. Any earlier, a storage server that hangs up would end it without a word too.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    options, is_for_paper = TableOptions(**choices), bool(markdown_file or latex_file)
    nothing = f"None of the {len(found)} runs passes the filter." if found else "No runs found."
    if group or is_for_paper or options.by or options.pool or options.baseline:
        table = paper_table(chosen, replace(options, aligns_digits=is_for_paper or bool(options.baseline)))
        if is_for_paper and not any(group.counted for group in table.groups):
            cause = "No run has finished." if chosen else nothing
            raise UsageError(f"{cause} A table needs finished runs. Name their folders before the flags.")
        flat = whole = table.records
        plain = as_plain(table).rstrip() if chosen else nothing
        if markdown_file:
            _write(markdown_file, "--markdown", as_markdown(table))
        if latex_file:
            _write(latex_file, "--latex", as_latex(table))
        if "-" in (json_file, csv_file, latex_file):
            for note in table.notes:
                print(f"note: {printable(note)}", file=sys.stderr)
    else:
        listing = list_runs(chosen, options.sort, options.reverse, options.metrics, options.digits)
        flat, whole, plain = listing.flat, listing.whole, as_text(listing.brief) if chosen else nothing
    if json_file:
        _write(json_file, "--json", json.dumps(strict(whole), indent=2) + "\n")
    if csv_file:
        _write(csv_file, "--csv", as_csv(flat))
    if "-" not in files.values():
        print(plain)
        for line in as_lines(leaderboards, failures(chosen, leaderboards)):
            print(line)
    return 0


def _check_outputs(files: dict[str, str | None]) -> None:
    for flag, file in files.items():
        if file and len(flags := [other for other in files if files[other] == file]) > 1:
            place = "standard output" if file == "-" else file
            raise UsageError(f"{' and '.join(flags)} would both write to {place}. Give {flag} a file of its own.")


def report(folders: list[str], output: str, conditions: list[str], watch: bool, interval: float) -> int:
    from framework.report.page import render

    _print_warnings()
    if watch:
        return _watch(folders, output, conditions, interval)
    _, chosen, leaderboards = _read(folders, conditions, with_curves=True)
    if not chosen:
        raise UsageError("There is no run to report. Name a folder with a summary.json in or below it, or filter less.")
    _write(output, "--output", render(chosen, leaderboards))
    print(f"Wrote {output}, with {len(chosen)} run(s).", file=sys.stderr if output == "-" else sys.stdout)
    return 0


def _watch(folders: list[str], output: str, conditions: list[str], interval: float) -> int:
    from framework.report.watching import watch

    page = Path(output).expanduser().absolute()
    if output == "-" or (page.exists() and not page.is_file()):
        raise UsageError(f"--watch needs a file to write again and again, not {output}. Choose another --output.")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    print(f"Open {page.as_uri()} in a browser. It follows the runs until you press Ctrl-C here.", flush=True)
    watch(
        lambda: _read(folders, conditions, with_curves=True, may_be_early=True)[1:],
        lambda text: _write(output, "--output", text, at_once=True),
        page,
        interval,
    )
    return 0


def _read(
    folders: list[str], conditions: list[str], with_curves: bool, may_be_early: bool = False, at: "At | None" = None
) -> "tuple[list[Run], list[Run], list[Leaderboard]]":
    """All runs, those that meet the conditions, and the searches that these are in."""
    from framework.report.runs import find_runs
    from framework.report.tables import select
    from framework.search.report_sections import rank_searches

    found = find_runs(folders or ["."], with_curves, at)
    if conditions:
        rank_searches(found)  # for the statuses and scores that a condition may ask about
    chosen = select(found, conditions, may_be_early)
    searches = [replace(search, failures=()) if conditions else search for search in rank_searches(chosen)]
    return found, chosen, searches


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


def _write(file: str, flag: str, text: str, at_once: bool = False) -> None:
    """`at_once` is for a file that is being read meanwhile."""
    from framework.run_folder.json_files import replace_text

    if file == "-":
        sys.stdout.write(text)
        return
    path = Path(file).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if at_once:
            replace_text(path.resolve(), text, durable=False)
        else:
            path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        hint = f"Put the folders to read before {flag}." if path.is_dir() else "Choose another file."
        raise UsageError(f"{flag} cannot write to {file}: {error.strerror}. {hint}") from None
