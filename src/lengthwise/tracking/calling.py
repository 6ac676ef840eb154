"""Modules pickled whole by version 0.1.0 look for these classes here."""

from lengthwise.probing.conventions import Convention, Function, WithCounts, WithRelative

__all__ = ["Convention", "Function", "WithCounts", "WithRelative"]
