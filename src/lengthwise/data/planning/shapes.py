"""Choosing a few widths to pad to."""

import numpy as np

_CANDIDATES = 512


def round_up_to_shapes(sizes: np.ndarray, shapes: int) -> np.ndarray:
    """Raise each size to the next of at most `shapes` widths, chosen to add the least."""
    ordered = np.sort(sizes)
    ranks = np.linspace(0, len(ordered) - 1, _CANDIDATES).astype(np.int64)
    # Quantiles alone would step over a thin tail, where a width saves most.
    evenly = ordered.searchsorted(np.linspace(ordered[0], ordered[-1], _CANDIDATES))
    widths = np.unique(ordered[np.concatenate([ranks, evenly])])
    covered = ordered.searchsorted(widths, "right")

    # step[i, j]: the padded size of everything above width i, up to and at width j.
    step = (covered[None, :] - covered[:, None]) * widths[None, :].astype(float)
    step[np.tril_indices(len(widths), -1)] = np.inf
    best = covered * widths.astype(float)
    below = []
    for _ in range(min(shapes, len(widths)) - 1):
        totals = best[:, None] + step
        below.append(totals.argmin(axis=0))
        best = totals.min(axis=0)

    chosen = [len(widths) - 1]
    for previous in reversed(below):
        chosen.append(previous[chosen[-1]])
    kept = np.unique(widths[chosen])
    return kept[kept.searchsorted(sizes)]
