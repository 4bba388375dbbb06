"""Reads the source for what Samerun tells users to type. integration/product/test_printed_commands.py runs it."""

import argparse
import ast
import re
from collections import Counter

import pytest

from framework.cli.main import build_parser
from tests.support.project import ROOT

# What makes a command, or has one made.
_MAKES_A_COMMAND = re.compile(
    r"""shlex\.join\(|\bcommand\(["']|\\n  samerun |\.(command_to_go_on|advice_to_go_on|how_to_go_back_to)\("""
    r"|(?<!def )\bto_reproduce\(|\._command_to_accept\b(?! =)"
)
# How often each file does.
PLACES = {
    "checks/nonfinite.py": 1,
    "checks/stopping.py": 1,
    "cli/main.py": 1,
    "cluster/kubectl.py": 1,  # both its uses are run in clusters/test_kubernetes.py
    "engine/loop.py": 2,
    "launching/request.py": 1,
    "launching/trust.py": 3,  # that for --storage needs PostgreSQL, and is not run there
    "repeating/fork.py": 4,
    "repeating/launcher.py": 2,  # one needs a signal just as a launch ends, and is not run there
    "repeating/reproduce.py": 1,
    "repeating/retracing.py": 2,
    "replay/findings.py": 2,
    "replay/history.py": 1,
    "report/commands.py": 1,
    "report/failures.py": 1,
    "report/verdicts.py": 2,
    "search/pbt/leaderboard.py": 1,
    "search/report_sections.py": 1,
    "search/results/leaderboard.py": 1,
    "search/studies/config_study.py": 3,
    "session/command.py": 2,
    "session/folder.py": 1,
    "session/starting_point.py": 1,
}
# These also name the flags of Slurm, kubectl, Ray, tar, nvidia-smi or git.
WITH_OTHER_PROGRAMS = (
    *(
        "cluster/kubectl.py",
        "cluster/ray_queue.py",
        "cluster/slurm.py",
        "cluster/slurm_task.py",
        "distributed/launchers.py",
    ),
    *("data/datasets/tar_index.py", "launching/devices.py", "tracking/banner.py"),
)


@pytest.fixture(scope="module")
def sources():
    package = ROOT / "framework"
    return {str(file.relative_to(package)): file.read_text() for file in sorted(package.rglob("*.py"))}


def texts_in(source):
    """Its strings, without docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str) and n not in docstrings]


def test_every_place_that_makes_a_command_is_known(sources):
    found = Counter(name for name, source in sources.items() for _ in _MAKES_A_COMMAND.finditer(source))
    assert dict(found) == PLACES, "Run the new command in test_printed_commands.py, and then count it in PLACES."


def test_every_subcommand_and_flag_that_a_message_names_exists(sources):
    parser = build_parser()
    [commands] = (action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    flags = {name: set(command._option_string_actions) for name, command in commands.items()}
    any_flag, unknown = set().union(parser._option_string_actions, *flags.values()), set()
    for name, source in sources.items():
        if name in WITH_OTHER_PROGRAMS or not ("--" in source or "samerun " in source):
            continue
        for text in texts_in(source):
            unknown |= {(name, flag) for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", text) if flag not in any_flag}
            for command, flag in re.findall(r"\bsamerun ([a-z]+)(?: (--\w+))?", text):
                if command not in flags or (flag and flag not in flags[command]):
                    unknown.add((name, f"samerun {command} {flag}"))
    assert not unknown
