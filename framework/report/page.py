"""`samerun report`: one page that needs nothing else."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from importlib import resources

from framework.errors import import_extra
from framework.report import gallery
from framework.report.averages import Method, methods_of, within_limits
from framework.report.charts import curve_charts, text
from framework.report.formats import columns_of, show
from framework.report.listing import list_runs, ranked
from framework.report.markup import as_latex, as_markdown
from framework.report.paper import paper_table
from framework.report.runs import Run, differing_keys
from framework.report.styles import Style, style
from framework.report.tables import headline_metrics, shared_goal
from framework.report.text_tables import text_galleries
from framework.report.verdicts import Leaderboard, failures, of_leased_run
from framework.run_folder.json_files import Row

_MOST_DRAWN = 50
_SCRIPTS = ("state", "means", "charts", "pictures", "paper", "filter", "watching")


def render(runs: list[Run], searches: Sequence[Leaderboard], watch: Row | None = None) -> str:
    """`watch` tells the page where to ask whether it is out of date."""
    plotly = import_extra("plotly.offline", "plotly", "samerun report")
    jinja = import_extra("jinja2", "jinja2", "samerun report")
    leaderboards = [*searches, *of_leased_run(runs)]
    table = paper_table(runs)
    paper = table if any(len(group.cells) > 1 for group in table.groups) else None
    every_method = methods_of(table.groups)
    methods = within_limits(every_method)
    by_path, runs, differing = runs, ranked(runs), differing_keys(runs)
    leading = _leaders_first(runs)
    styles, method_styles = _styles(by_path, {run.name for run in leading[:_MOST_DRAWN]}, methods)
    curves = curve_charts([run for run in runs if run.name in styles], styles, headline_metrics(runs), methods)
    galleries, with_pictures = gallery.galleries(leading)
    config = next((run.config for run in runs if run.config), {})
    facts = {
        "clocks": curves.clocks,
        "colours": [[name, look.colour] for name, look in styles.items()],
        "keys": [[run.name, _key(run)] for run in runs],
        "methods": [_facts_of(method, method_styles[method.runs[0].name]) for method in methods],
        "paper": paper and {"LaTeX": as_latex(paper), "Markdown": as_markdown(paper)},
        "watch": watch,
    }
    texts, texts_left_out = text_galleries(leading)
    template = jinja.Template(_asset("page.html"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page: str = template.render(
        runs=list_runs(runs).brief,
        styles=styles,
        leaderboards=leaderboards,
        failures=failures(runs, leaderboards),
        deviations={run.name: run.summary["deviations"] for run in runs if run.deviations},
        paper=paper,
        methods=methods,
        method_styles=method_styles,
        methods_left_out=len(every_method) - len(methods),
        searches=[(board.title, figures) for board in leaderboards if (figures := board.figures(styles))],
        sections=curves.sections,
        galleries=galleries,
        more_with_pictures=with_pictures - gallery.MOST_RUNS,
        texts=texts,
        texts_left_out=texts_left_out,
        shared={key: value for key, value in config.items() if key not in differing},
        facts=facts,
        order=_order(runs),
        show=show,
        columns_of=columns_of,
        plotly=plotly.get_plotlyjs(),
        script="\n".join(map(_asset, [*(f"page.{name}.js" for name in _SCRIPTS), "page.js"])),
        style=_asset("page.css"),
    )
    return page


def _styles(
    by_path: list[Run], drawn: set[str], methods: Sequence[Method]
) -> tuple[dict[str, Style], dict[str, Style]]:
    """By the names of runs: the style of each that is drawn, and that of its method.

    They go by path, so that a change in the ranking changes no colour. The first are the easiest to tell apart, and
    go to the methods and then to the lone runs. A method shares its style with one of its runs.
    """
    method_of = {run.name: number for number, method in enumerate(methods) for run in method.runs}
    in_order = dict.fromkeys(method_of[run.name] for run in by_path if run.name in method_of)
    unused = {method: style(number) for number, method in enumerate(in_order)}
    of_methods = {name: unused[method] for name, method in method_of.items()}
    styles, numbers = {}, itertools.count(len(methods))
    for name in sorted((run.name for run in by_path if run.name in drawn), key=lambda name: name in method_of):
        styles[name] = unused.pop(method_of[name]) if method_of.get(name) in unused else style(next(numbers))
    return styles, of_methods


def _facts_of(method: Method, look: Style) -> Row:
    return {
        "name": method.name,
        "label": text(method.name),
        "line": look.line,
        "members": [run.name for run in method.members],
        "runs": [run.name for run in method.runs],
        "finishedFolds": [run.name for run in method.members if run.fold is not None and run.status == "finished"],
    }


def _key(run: Run) -> str:
    """What the page's address calls it. Unlike its name, this does not depend on the other runs."""
    return hashlib.sha256(run.place.encode(errors="backslashreplace")).hexdigest()[:8]


def _order(runs: list[Run]) -> str:
    """What `ranked` has done with them, in words."""
    single = [run for run in runs if run.entry is None]
    goal = shared_goal(single)
    if len(single) < len(runs):
        searches = "The runs of each study or population stand together, best first."
        then = f"best first by {goal.metric}" if goal else "by name"
        return f"{searches} The others follow, {then}." if single else searches
    if goal:
        return f"Best first, by {goal.metric}."
    if any(run.goal for run in runs):
        return "By name, because the runs are not all judged by the same metric."
    return "By name, because no run has an eval.monitor to rank it by."


def _leaders_first(runs: list[Run]) -> list[Run]:
    """The best of each search, then the second of each, so that a large study does not crowd out the other runs."""
    seen, places = Counter[object](), {}
    for run in runs:
        seen[search := run.entry and run.entry.search] += 1
        places[run.name] = seen[search]
    return sorted(runs, key=lambda run: places[run.name])


def _asset(name: str) -> str:
    return (resources.files("framework.report") / name).read_text(encoding="utf-8")
