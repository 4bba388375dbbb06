"""The examples in the docs: every Python block that starts with a file name is written there and run."""

import re
import sys

import pytest

from tests.support import files
from tests.support.project import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = dict(
    pair for page in PAGES for pair in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", page.read_text(), re.S)
)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_example_runs(project, name):
    for other, source in EXAMPLES.items():
        project.write(other, source)
    if name.startswith("output/"):
        project.config = project.root / name
        status, _, error = project.call()
        assert (status, error) == (0, "")
        assert files.summary(project.config.parent)["status"] == "finished"
    else:
        assert project.spawn([sys.executable, name]).ends_with(0).out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
