"""Every public name, signature and flag is a promise, and `public_api.txt` lists them all.

The manual's API pages are generated from the same file, in its order. To make a member public, add
its dotted name there. Running this module then fills in signatures, and adds new exports and flags.
"""

import contextlib
import functools
import importlib
import inspect
import io
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import lengthwise as lw
from lengthwise.cli import main

ROOT = Path(__file__).resolve().parents[1]
PINNED = ROOT / "tests" / "public_api.txt"
SUBMODULES = """auditing callbacks cli compat ctc data data.augment errors kaldi losses masks nn pl
recipes testing"""
MODULES = ["lengthwise", *(f"lengthwise.{name}" for name in SUBMODULES.split())]
# Exported, but users do not call their constructors.
ONLY_RETURNED = ["lengthwise.Corpus", "lengthwise.auditing.Finding", "lengthwise.auditing.Report"]
COMMANDS = ["demo", "audit", "export", "inspect", "pack", "features"]


def pinned_lines():
    return PINNED.read_text(encoding="utf-8").splitlines()


def pinned_names():
    lines = [line for line in pinned_lines() if not line.startswith("lengthwise ")]
    return [re.match(r"[\w.]+", line)[0] for line in lines]


def exports():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                yield f"{module.__name__}.{name}", value


@functools.cache
def instances():
    """By class: objects as users get them, for the attributes that a class does not show."""
    corpus, layer = lw.Corpus.read("demo:valid"), torch.nn.Conv1d(1, 1, 1)
    data = lw.SpeechDataModule(predict=corpus)
    made = [corpus, corpus.take([0]), data, data.predict_dataloader(), lw.losses.CTCLoss()]
    made += [lw.length_map(layer, torch.ones(1, 1, 4), 2), lw.seal(layer), lw.seal_(layer).forward]
    made += [lw.callbacks.LengthCheck(), lw.callbacks.LeakCheck()]
    made += [lw.kaldi.IndexVector(), lw.kaldi.CindexVector()]
    return {type(each): each for each in made}


def signature(function):
    """Names, kinds and defaults. Annotations print differently in each Python."""
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(bare)))


def member_signature(cls, name):
    is_field = name in getattr(cls, "__dataclass_fields__", ())
    exists = is_field or hasattr(cls, name) or hasattr(instances().get(cls), name)
    assert exists, f"{cls.__name__}.{name} is public, and is gone."
    value = getattr(cls, name, None)
    is_method = inspect.isroutine(value) and not isinstance(value, functools.cached_property)
    return signature(value) if is_method else ""


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main([command, "--help"])
    options = re.findall(r"^ {1,4}-.*?(?= {2}|$)", printed.getvalue(), re.MULTILINE)
    found = {flag for option in options for flag in re.findall(r"(?<![\w-])--[\w.-]+", option)}
    # Those with dots are constructor arguments, pinned as signatures, or Lightning's.
    return sorted(flag for flag in found if "." not in flag)


def surface():
    """The pin's lines as the code has them now, with any export or flag that it lacks."""
    exported, listed = dict(exports()), pinned_names()
    names = listed + [name for name in exported if name not in listed]
    second_names = dict(line.split(" is ") for line in pinned_lines() if " is " in line)
    for name in names:
        owner, _, member = name.rpartition(".")
        if owner in names:
            yield name + member_signature(pkgutil.resolve_name(owner), member)
            continue
        assert name in exported or owner not in MODULES, f"{name} is public, and not in __all__."
        value = pkgutil.resolve_name(name)
        if name in second_names:
            assert value is exported[second_names[name]]
            yield f"{name} is {second_names[name]}"
        elif owner == "lengthwise.pl":
            (first,) = [each for each in exported if exported[each] is value.__base__]
            yield f"{name} extends {first}"
        else:
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            is_called = name in exported and name not in ONLY_RETURNED and callable(value)
            yield name + (signature(value) if is_called and not is_error else "")
    for command in COMMANDS:
        yield from (f"lengthwise {command} {flag}" for flag in flags(command))


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == pinned_lines()


def test_the_objects_that_users_get_have_pinned_classes():
    names = pinned_names()
    pinned = [pkgutil.resolve_name(name) for name in names if name.rpartition(".")[0] not in names]
    assert [cls for cls in instances() if cls not in pinned] == []


def test_a_member_that_is_gone_is_noticed():
    with pytest.raises(AssertionError, match="LeakCheck.finding is public"):
        member_signature(lw.callbacks.LeakCheck, "finding")


def test_every_public_name_is_on_an_api_page():
    pages = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md"))
    shown = " ".join(re.findall(r"<!-- api: (.*) -->", pages)).split()
    names = pinned_names()
    assert [name for name in names if name.rpartition(".")[0] not in shown + names] == []
    assert [name for name, value in exports() if callable(value) and not value.__doc__] == []


def test_what_users_copy_imports_public_names_only():
    patterns = "README.md", "docs/**/*.md", "examples/*.py", "notebooks/*.ipynb", "configs/*.yaml"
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
