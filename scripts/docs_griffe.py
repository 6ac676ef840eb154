"""Adapts the docstrings to the API pages."""

import re

import griffe

DOCTEST = re.compile(r"(?<=\n\n)>>> .*?(?=\n\n|\Z)", re.DOTALL)
ATTRIBUTES = re.compile(r"\n\nAttributes:(?:\n    .*)+")


class ForPages(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:  # Markdown would take a paragraph that starts with `>>>` for a quotation
            obj.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_function_instance(self, *, func, **_):
        for name in [each.name for each in func.parameters if each.name.startswith("_")]:
            del func.parameters[name]

    def on_function(self, *, func, **_):
        """A default that is a named constant is shown by its value."""
        for parameter in func.parameters:
            if isinstance(parameter.default, griffe.ExprName) and parameter.default.name.isupper():
                parameter.default = func.modules_collection[parameter.default.canonical_path].value

    def on_class_members(self, *, cls, **_):
        """Each attribute has an entry of its own, so its text moves there from the class."""
        if not cls.docstring or not (section := ATTRIBUTES.search(cls.docstring.value)):
            return
        cls.docstring.value = ATTRIBUTES.sub("", cls.docstring.value)
        _, listed = griffe.Docstring(f"Summary.{section[0]}").parse("google", warnings=False)
        for each in listed.value:
            if each.name in cls.members and not cls[each.name].docstring:
                cls[each.name].docstring = griffe.Docstring(each.description, parent=cls[each.name])

    def on_class(self, *, cls, **_):
        """An override with no docstring takes that of the member that it overrides."""
        for name, member in cls.members.items():
            for base in cls.mro():
                if not member.is_alias and not member.docstring and name in base.members:
                    member.docstring = base[name].docstring
