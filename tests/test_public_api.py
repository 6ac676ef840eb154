"""Every public name, signature and flag is a promise. Run this module to record new ones."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import io
import re
from pathlib import Path

from lengthwise.cli import main

ROOT = Path(__file__).resolve().parents[1]
PINNED = ROOT / "tests" / "public_api.txt"
SUBMODULES = """auditing callbacks cli compat ctc data data.augment errors kaldi losses masks nn
recipes testing"""
MODULES = ["lengthwise", *(f"lengthwise.{name}" for name in SUBMODULES.split())]
ONLY_RETURNED = ["lengthwise.Corpus", "lengthwise.auditing.Finding", "lengthwise.auditing.Report"]
COMMANDS = ["demo", "audit", "export", "inspect", "pack", "features"]


def exports():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


def signature(function):
    """Names, kinds and defaults. Annotations print differently in each Python."""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(bare)))


@functools.cache
def code_words():
    """The names that occur in the manual's code."""
    pages = "\n".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md"))
    code = re.findall(r"```.*?```|`[^`\n]+`", pages, re.DOTALL)
    return {"forward", *re.findall(r"\w+", " ".join(code))}


def members(cls):
    """What the manual shows of all that our class adds to torch's and Lightning's."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lengthwise")]
    inherited = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    names = {name for base in ours for name in vars(base)} - (inherited - {"forward"})
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for name in sorted(name for name in names & code_words() if not name.startswith("_")):
        value = getattr(cls, name, None)
        is_method = inspect.isroutine(value) and not isinstance(value, functools.cached_property)
        yield name + (signature(value) if is_method else "")


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([command, "--help"])
    options = re.findall(r"^ {1,4}-.*?(?= {2}|$)", printed.getvalue(), re.MULTILINE)
    found = {flag for option in options for flag in re.findall(r"(?<![\w-])--[\w.-]+", option)}
    # Those with dots are constructor arguments, pinned as signatures, or Lightning's.
    return sorted(flag for flag in found if "." not in flag)


def surface():
    first_names = {}
    for name, value in exports():
        if first_names.setdefault(id(value), name) != name:
            yield f"{name} is {first_names[id(value)]}"
            continue
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        is_built_by_users = callable(value) and not is_error and name not in ONLY_RETURNED
        yield name + (signature(value) if is_built_by_users else "")
        if inspect.isclass(value):
            yield from (f"{name}.{member}" for member in members(value))
    for command in COMMANDS:
        yield from (f"lengthwise {command} {flag}" for flag in flags(command))


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text(encoding="utf-8").splitlines()


def test_every_export_is_documented():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    short = {name: name.rpartition(".")[2] for name, _ in exports()}
    assert [name for name in short if not re.search(rf"`{short[name]}\b", reference)] == []
    assert [name for name, value in exports() if callable(value) and not value.__doc__] == []


def test_what_users_copy_imports_public_names_only():
    patterns = "README.md", "docs/*.md", "examples/*.py", "notebooks/*.ipynb", "configs/*.yaml"
    used = r"from (lengthwise[\w.]*) import|class_path: (lengthwise[\w.]*)\.\w+"
    internal = [
        f"{path.name}: {module}"
        for pattern in patterns
        for path in ROOT.glob(pattern)
        for module in map("".join, re.findall(used, path.read_text(encoding="utf-8")))
        if module not in MODULES
    ]
    assert internal == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", encoding="utf-8")
