"""Adapts the docstrings to Markdown, for the API pages."""

import re

import griffe

DOCTEST = re.compile(r"(?<=\n\n)>>> .*?(?=\n\n|\Z)", re.DOTALL)


class FenceDoctests(griffe.Extension):
    """Markdown would take a paragraph that starts with `>>>` for a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
