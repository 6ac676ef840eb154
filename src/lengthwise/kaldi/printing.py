"""Kaldi's compact printed forms."""

from collections.abc import Iterable, Sequence

import numpy as np

from lengthwise.errors import ConfigError
from lengthwise.kaldi.indexes import (
    Cindex,
    Cindexes,
    CindexVector,
    Indexes,
    IndexVector,
    int32_array,
    wrap_int32,
)

_KEPT_AT_EACH_END = 100


def format_indexes(indexes: Indexes) -> str:
    """Runs of consecutive frames as `(n,first:last)`, both ends included; long text is cut.

    >>> format_indexes([(0, -1, 0), (0, 0, 0), (0, 1, 0), (1, 5, 0)])
    '[(0,-1:1), (1,5)]'
    """
    rows = IndexVector(indexes).array
    if not len(rows):
        return "[ ]"
    breaks = np.flatnonzero((np.diff(rows, axis=0) != (0, 1, 0)).any(axis=1))
    runs = np.stack([np.r_[0, breaks + 1], np.r_[breaks, len(rows) - 1]], axis=1)
    if len(runs) > 2 * _KEPT_AT_EACH_END:  # The runs in the middle would be cut out anyway.
        runs = np.r_[runs[:_KEPT_AT_EACH_END], runs[-_KEPT_AT_EACH_END:]]
    parts = []
    for first, last in runs.tolist():
        n, t, x = rows[first].tolist()
        until = f":{rows[last, 1]}" if last > first else ""
        parts.append(f"({n},{t}{until}{_spare(x)})")
    text = f"[{', '.join(parts)}]"
    if len(text) <= 2 * _KEPT_AT_EACH_END:
        return text
    return f"{text[:_KEPT_AT_EACH_END]} ... {text[-_KEPT_AT_EACH_END:]}"


def format_cindex(cindex: Cindex, node_names: Sequence[str]) -> str:
    """One cindex as `name(n,t)`, or `name(n,t,x)` where x is not 0."""
    node, (n, t, x) = cindex
    return f"{_name(node, node_names)}({n},{t}{_spare(x)})"


def format_cindexes(cindexes: Cindexes, node_names: Sequence[str]) -> str:
    """For each run of one node, its name and then its indexes as in `format_indexes`."""
    runs = CindexVector(cindexes).by_node()
    return "".join(_name(node, node_names) + format_indexes(run) for node, run in runs) or "[ ]"


def format_integers(values: Iterable[int]) -> str:
    """Three or more equal values as `7x4`, and three or more that count up as `3:6`.

    >>> format_integers([7, 7, 7, 7, 3, 4, 5, 6, 0])
    '[7x4, 3:6, 0]'
    """
    runs: list[list[int]] = []
    for value in int32_array(list(values), "The values").tolist():
        if runs and _continues(runs[-1], value):
            runs[-1].append(value)
        else:
            runs.append([value])
    return f"[{', '.join(map(_format_run, runs)) or ' '}]"


def _continues(run: list[int], value: int) -> bool:
    step = wrap_int32(value - run[-1])
    return step in (0, 1) if len(run) == 1 else step == wrap_int32(run[1] - run[0])


def _format_run(run: list[int]) -> str:
    if len(run) < 3:
        return ", ".join(map(str, run))
    return f"{run[0]}x{len(run)}" if run[0] == run[1] else f"{run[0]}:{run[-1]}"


def _spare(x: int) -> str:
    return f",{x}" if x else ""


def _name(node: int, node_names: Sequence[str]) -> str:
    if not 0 <= node < len(node_names):
        raise ConfigError(f"Node {node} has no name: node_names holds {len(node_names)} names.")
    return node_names[node]
