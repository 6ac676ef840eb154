"""Exports that load on first use."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any


def load_export(package: str, name: str, homes: Mapping[str, str]) -> Any:
    """A name in the package's `__all__`: from its submodule in `homes`, or else a submodule."""
    exporter = sys.modules[package]
    if name not in exporter.__all__:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    module = importlib.import_module(f"{package}.{homes.get(name, name)}")
    setattr(exporter, name, getattr(module, name) if name in homes else module)
    return getattr(exporter, name)
