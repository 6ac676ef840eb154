"""The topic pages' code runs, and links lead somewhere. `test_guides.py` runs the other pages."""

import doctest
import importlib
import re
import sys
import types
from pathlib import Path

import pytest
import yaml

import lengthwise
from tests.manual import GUIDES, PAGES, ROOT, blocks

SOURCE = Path(lengthwise.__file__).parent
TOPICS = [page for page in PAGES if page not in GUIDES and page != ROOT / "README.md"]
WITH_EXAMPLES = [path for path in sorted(SOURCE.rglob("*.py")) if ">>> " in path.read_text("utf-8")]


def anchors(page):
    if page.parent.name == "api":  # generated, with an anchor for each public name
        pin = (ROOT / "tests" / "public_api.txt").read_text(encoding="utf-8")
        return set(re.findall(r"^[\w.]+", pin, re.MULTILINE))
    headings = re.findall(r"^#+ (.*)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [page for page in TOPICS if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in blocks(page, "python"):
        compiled = compile("\n" * block.line + block.code, str(page), "exec")
        if block.mark != "fragment":
            exec(compiled, vars(module))


def test_yaml_blocks_parse_and_name_real_classes():
    texts = [block.code for page in PAGES for block in blocks(page, "yaml")]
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
