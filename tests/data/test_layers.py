"""Inside `data/`, imports point downward and form no cycle, those inside functions included."""

import ast
import dataclasses
import graphlib
import re
from pathlib import Path

import pytest

import lengthwise
from lengthwise.data.readers.manifest import Manifest

SOURCE = Path(lengthwise.__file__).parents[1]
ROWS = [
    {"io", "demo"},
    {"audio", "features", "tokenizers"},
    {"readers"},
    {"corpus"},
    {"planning", "augment"},
    {"loading", "shards", "inspection"},
]
ROW_OF = {package: row for row, packages in enumerate(ROWS) for package in packages}
FILES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE / "lengthwise" / "data").glob("**/*.py")
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


GRAPH = {module: set(imported(path)) & FILES.keys() for module, path in FILES.items()}


def test_no_file_is_in_an_import_cycle():
    order = list(graphlib.TopologicalSorter(GRAPH).static_order())
    assert order.index("lengthwise.data.io.text") < order.index("lengthwise.data.corpus.corpus")


def test_packages_import_only_from_rows_below():
    upward = [
        f"{module} imports {target}"
        for module in GRAPH.keys() - {"lengthwise.data"}
        for target in GRAPH[module]
        if (own := module.split(".")[2]) != (other := target.split(".")[2])
        and ROW_OF[other] >= ROW_OF[own]
    ]
    assert not upward


def test_nothing_in_data_touches_a_trainer():
    texts = {module: path.read_text(encoding="utf-8") for module, path in FILES.items()}
    assert not [module for module, text in texts.items() if re.search(r"trainer\.\w", text)]


def test_a_reader_cannot_change_the_manifest_that_others_see():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Manifest("a.csv", None, None, None, None).root = "/elsewhere"
