"""The manual's code runs, and its links lead somewhere."""

import doctest
import importlib
import re
import sys
import types
from pathlib import Path

import pytest
import yaml

import lengthwise

ROOT = Path(__file__).resolve().parents[1]
SOURCE = Path(lengthwise.__file__).parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [path for path in sorted(SOURCE.rglob("*.py")) if ">>> " in path.read_text("utf-8")]


def blocks(page, language):
    """Each fenced block's first line number and code, and whether it is marked as a fragment."""
    text = page.read_text(encoding="utf-8")
    pattern = rf"^(<!-- fragment -->\n+)?```{language}\n(.*?)^```$"
    for match in re.finditer(pattern, text, re.MULTILINE | re.DOTALL):
        yield text.count("\n", 0, match.start(2)), match[2], bool(match[1])


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks(page, "python"))], ids=lambda page: page.name
)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for line, code, is_fragment in blocks(page, "python"):
        compiled = compile("\n" * line + code, str(page), "exec")
        if not is_fragment:
            exec(compiled, vars(module))


def test_yaml_blocks_parse_and_name_real_classes():
    texts = [code for page in PAGES for _, code, _ in blocks(page, "yaml")]
    assert all(yaml.safe_load(text) for text in texts)
    paths = {path for text in texts for path in re.findall(r"class_path: (lengthwise[\w.]+)", text)}
    assert paths
    for module, _, name in (path.rpartition(".") for path in paths):
        assert name in importlib.import_module(module).__all__, f"{module}.{name}"


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(
            r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL
        )
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


@pytest.mark.parametrize("path", WITH_EXAMPLES, ids=lambda path: str(path.relative_to(SOURCE)))
def test_docstring_examples(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
    results = doctest.testmod(importlib.import_module(name.removesuffix(".__init__")))
    assert results.attempted and not results.failed
