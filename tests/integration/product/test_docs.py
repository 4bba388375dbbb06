"""The manual is true: its examples and its tutorial run, and what it quotes is in the code."""

import ast
import os
import re
import sys
import sysconfig
from importlib.util import find_spec

import pytest

from tests.support import files
from tests.support.project import ROOT
from tools.reference import pages

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLES = dict(
    pair for page in PAGES for pair in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", page.read_text(), re.S)
)
NUMBER = r"\d[\d.,:e+-]*"


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_example_runs_and_resumes_on_any_process_count(project, name):
    if name.startswith("with_") and not find_spec(peer := name.removeprefix("with_").removesuffix(".py")):
        pytest.skip(f"{peer} is not installed")
    for other, source in EXAMPLES.items():
        project.write(other, source)
    if name.startswith("output/"):
        project.config = project.root / name
        for flags in (["--pause_at=1"], ["--pause_at=2"], ["--pause_at=3", "--nproc=2"], []):
            status, _, error = project.call(*flags, fork_ranks=True)
            assert (status, [line for line in error.splitlines() if "no repeated blocks" not in line]) == (0, [])
        assert (
            files.summary(project.config.parent)["status"] == "finished"
            and not (project.config.parent / "attempts").exists()
        )
    else:
        assert project.spawn([sys.executable, name]).ends_with(0).out


def assert_printed(shown, printed):
    """Each line that the page shows comes in that order, but for its numbers and what it leaves out."""
    lines = iter(printed.splitlines())
    for line in filter(lambda line: line.strip() not in ("", "..."), shown.splitlines()):
        parts = re.split(rf"(\.\.\.|\s+|{NUMBER})", line)
        wild = [
            ".*" if p == "..." else r"\s+" if p.isspace() else NUMBER if p[:1].isdigit() else re.escape(p)
            for p in parts
        ]
        assert any(re.fullmatch("".join(wild), other) for other in lines), f"{line!r} is not in:\n{printed}"


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows_and_the_readme_quotes_it(project):
    pytest.importorskip("plotly")
    text, script, shown = (ROOT / "docs/tutorial.md").read_text(), ["set -e", "mkdir empty", "cd empty"], []
    for file, kind, block in re.findall(r"(?:Save this as `(\S+)`[^`]*)?```(\w+)\n(.*?)```", text, re.S):
        if file:
            script.append(f"mkdir -p $(dirname {file}); cat > {file} <<'END'\n{block}END")
        for command, output in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M) if kind == "console" else ():
            script += ["echo NEXT COMMAND", command]
            shown.append(output)
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    job = project.spawn(["bash", "-c", "\n".join(script)], env={"PATH": path})
    job.process.wait(600)
    _, *printed = job.ends_with(0).out.split("NEXT COMMAND\n")
    for expected, output in zip(shown, printed, strict=True):
        assert_printed(expected, output)
    [quoted] = re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert_printed(re.sub(r"^\$ .*", "", quoted, flags=re.M), job.out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchor in map(pages.anchor, re.findall(r"^#+ (.*)", target.read_text(), re.M))


def test_the_reference_is_what_the_code_says():
    for name, text in pages.pages().items():
        assert (pages.FOLDER / name).read_text() == text, "Run: make reference"


def test_the_messages_that_can_be_looked_up_are_real():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("framework/**/*.py"))
    texts = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    listed = (ROOT / "docs/guides/troubleshooting.md").read_text().partition("## No message")[0]
    quoted = [part for message in re.findall(r"^\| `(.*?)` \|", listed, re.M) for part in message.split(" ... ")]
    assert quoted and [part for part in quoted if part not in texts] == []
