"""The manual's pages, and the fenced blocks in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GUIDES = [ROOT / "docs" / "getting-started.md", *sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]

_BLOCK = r'^(?:<!-- ([\w ]+) -->\n+)?```(\w*)(?: title="([^"]+)")?\n(.*?)^```$'


class Block(NamedTuple):
    mark: str | None  # the text of a comment just before it, such as "fragment"
    language: str
    title: str | None
    code: str
    line: int


def blocks(page, language=None):
    text = page.read_text(encoding="utf-8")
    matches = re.finditer(_BLOCK, text, re.MULTILINE | re.DOTALL)
    found = [Block(*match.groups(), text.count("\n", 0, match.start(4))) for match in matches]
    return [block for block in found if language in (None, block.language)]
