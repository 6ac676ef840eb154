import ast
import re
import subprocess
import sys
from pathlib import Path

import lengthwise

SOURCE = Path(lengthwise.__file__).parent
ROWS = [
    {"errors", "lazy", "markup", "writing", "torch_private", "lightning_private"},
    {"padded"},
    {"probing"},
    {"tracking", "kaldi"},
    {"nn", "losses", "compat", "masks", "targets"},
    {"data", "auditing"},
    {"sealing", "chunking", "ctc", "testing"},
    {"resuming", "tuning", "exporting"},
    {"datamodule", "callbacks"},
    {"recipes", "pl"},
    {"cli"},
    {"__main__"},
]
ROW_OF = {package: row for row, packages in enumerate(ROWS) for package in packages}


def imports():
    """Each (file, its package, a dotted name that it imports), those inside functions too."""
    for path in sorted(set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}):
        package = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, package, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, package, f"{node.module}.{alias.name}") for alias in node.names)


def test_imports_point_downward():
    upward = [
        f"{path.relative_to(SOURCE)} imports {name}"
        for path, package, name in imports()
        if name.startswith("lengthwise.")
        and (target := name.split(".")[1]) not in (package, "__version__")
        and ROW_OF[target] >= ROW_OF[package]
    ]
    assert not upward


def test_each_dependency_stays_in_its_packages():
    allowed = {
        "lightning": {
            "lightning_private",
            "tuning",
            "datamodule",
            "callbacks",
            "pl",
            "recipes",
            "cli",
        },
        "pytorch_lightning": {"pl"},
        "torchaudio": set(),  # `import_torchaudio` explains why it may not load
        "pyarrow": {"data"},
        "speechbrain": set(),
        "lhotse": set(),
        "kaldiio": set(),
    }
    strays = [
        f"{path.relative_to(SOURCE)} imports {name}"
        for path, package, name in imports()
        if package not in allowed.get(name.partition(".")[0], {package})
    ]
    assert not strays


def test_the_map_names_every_package_and_only_files_that_exist():
    root = Path(__file__).parents[1]
    text = (root / "docs" / "architecture.md").read_text(encoding="utf-8")
    named, folder = set(), ""
    for line in text.splitlines():
        # A bare name is in the folder that its table or list was introduced with.
        intro = re.match(r"(?:\| file in|So) `(\S+/)`", line)
        folder = intro[1] if intro else "" if line.startswith("#") else folder
        for name in re.findall(r"`([\w/]+(?:\.py|/))`", line):
            places = SOURCE / folder / name, SOURCE / name, root / name
            assert any(map(Path.exists, places)), f"docs/architecture.md names {name}"
            named.add(name.removesuffix("/").removesuffix(".py"))
    assert named >= set(ROW_OF) - {"__main__"}


def test_heavy_dependencies_load_only_when_needed():
    script = """
import sys
import lengthwise as lw

def loaded():
    print(sorted({"torch", "lightning", "pyarrow", "matplotlib"} & set(sys.modules)))

loaded()
lw.PaddedBatch, lw.Chain, lw.audit, lw.seal, lw.nn.Fbank, lw.losses.CTCLoss, lw.kaldi.Index
loaded()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.splitlines() == ["[]", "['torch']"]


def test_a_torchaudio_that_does_not_load_spares_the_checks_and_is_explained(tmp_path):
    (tmp_path / "torchaudio.py").write_text("raise OSError('Could not load this library')")
    script = "import lengthwise as lw; print(lw.callbacks.LeakCheck().findings); lw.nn.Fbank(8000)"
    command = [sys.executable, "-c", script]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout == "[]\n"
    assert re.search("MissingExtraError: .*Could not load.*same kind of build", run.stderr)


def test_the_errors_are_at_the_top():
    for name in lengthwise.errors.__all__:
        assert getattr(lengthwise, name) is getattr(lengthwise.errors, name)
