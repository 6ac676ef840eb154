"""HTML for notebooks, in which whatever came from a corpus stays plain text."""

import html
import re
import reprlib
from collections.abc import Iterable, Sequence

MOST_ROWS, MOST_COLUMNS, _MOST_CHARACTERS = 8, 12, 200
# Control codes and lone surrogates, which a page would hide or a notebook could not save.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MATH_DELIMITERS = re.compile(r"[$\\]")


def as_text(value: object) -> str:
    """Any value as HTML that shows it literally, cut to a bounded length."""
    if isinstance(value, float):
        value = f"{value:.10g}"
    text = value if isinstance(value, str) else "" if value is None else reprlib.repr(value)
    if len(text) > _MOST_CHARACTERS:
        text = text[:_MOST_CHARACTERS] + "…"
    text = html.escape(_UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text))
    # Jupyter typesets what lies between two delimiters, but does not match across elements.
    text = _MATH_DELIMITERS.sub(r"<span>\g<0></span>", text)
    return f"<bdi>{text}</bdi>"


def note(markup: str) -> str:
    """A line of small print."""
    return f'<div style="font-size:85%;opacity:.75">{markup}</div>'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(heading: str, names: Sequence[object], rows: Sequence[Sequence[str]], size: int) -> str:
    """The first `rows` of `size`, under the first `names`. The heading and the cells are HTML."""
    lines = [_line("th", map(as_text, names[:MOST_COLUMNS])), *(_line("td", row) for row in rows)]
    hidden = {"more row": size - len(rows), "more column": len(names) - MOST_COLUMNS}
    rest = " and ".join(counted(number, noun) for noun, number in hidden.items() if number > 0)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{heading}'
        f'<table style="table-layout:auto;margin-left:0"><thead>{lines[0]}</thead>'
        f"<tbody>{''.join(lines[1:])}</tbody></table>{note(f'… and {rest}') if rest else ''}</div>"
    )


def _line(tag: str, cells: Iterable[str]) -> str:
    style = "text-align:left;vertical-align:top;padding:.3em .6em"
    return "<tr>" + "".join(f'<{tag} style="{style}">{cell}</{tag}>' for cell in cells) + "</tr>"
