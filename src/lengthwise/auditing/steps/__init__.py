"""Auditing a training step that was written without this library, from the calls that it makes."""
