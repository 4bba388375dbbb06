"""The pages, and the Markdown that they share."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tools.reference import api, command_line, config_keys

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "docs/reference"
_WARNING = "<!-- Made from the code by `make reference`. Change the code, not this page. -->"

Block = str | list[list[str]]  # a paragraph, or a table with its headings first


def pages() -> dict[str, str]:
    blocks = {
        "api.md": api.blocks(),
        "command-line.md": command_line.blocks(),
        "config-keys.md": config_keys.blocks(ROOT),
    }
    return {name: _linked("\n\n".join([_WARNING, *_as_markdown(page)])) + "\n" for name, page in blocks.items()}


def _as_markdown(blocks: Iterable[Block]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, str):
            yield block
        else:
            head, *rows = block
            yield "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _linked(text: str) -> str:
    """A path like docs/promise.md#limits becomes a link, with the heading that it leads to as its text."""

    def link(match: re.Match[str]) -> str:
        headings = re.findall(r"^#+ (.*)", (ROOT / match[1]).read_text(encoding="utf-8"), re.MULTILINE)
        title = {anchor(heading): heading for heading in headings}[match[3]] if match[3] else headings[0]
        return f"[{title}]({os.path.relpath(ROOT / match[1], FOLDER)}{match[2] or ''})"

    return re.sub(r"(docs/[\w/-]+\.md)(#([\w-]+))?", link, text)


def anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
