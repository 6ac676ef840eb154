"""Duration limits, and seeded choices that do not depend on the order of the rows."""

from numbers import Real

import numpy as np

from lengthwise.errors import ConfigError, CorpusError


def wanted_count(size: float, total: int) -> int:
    """`size` as a number of utterances, leaving at least one on either side."""
    is_count = isinstance(size, int) and not isinstance(size, bool) and size >= 1
    if not is_count and not (isinstance(size, float) and 0 < size < 1):
        raise ConfigError(f"A split is a share between 0 and 1 or a count, not {size!r}.")
    if total < 2 or (is_count and size >= total):
        raise CorpusError(
            f"Holding out {size} of {total} utterances would leave a split empty. Hold out fewer, "
            "or give a validation corpus."
        )
    return int(size) if is_count else min(max(round(size * total), 1), total - 1)


def held_out(keys: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A mask of the `count` rows that come first when shuffled, and of any with the same keys."""
    ranks = _shuffled(keys, seed)
    return ranks <= np.partition(ranks, count - 1)[count - 1]


def held_out_groups(groups: np.ndarray, keys: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A mask of whole groups, as near to `count` rows as their shuffled order allows."""
    order = np.argsort(_shuffled(keys, seed), kind="stable")
    totals = np.cumsum(np.bincount(groups, minlength=len(keys))[order])
    taken = int(np.abs(totals[:-1] - count).argmin()) + 1
    return np.isin(groups, order[:taken])


def within_seconds(
    keys: np.ndarray, durations: np.ndarray, seconds: float, seed: int
) -> np.ndarray:
    """A mask of random rows that last at most `seconds`. It only gains rows as that grows."""
    # Inverted keys keep this draw apart from that of the validation set.
    order = np.argsort(_shuffled(~keys, seed), kind="stable")
    mask = np.zeros(len(keys), bool)
    mask[order[: np.searchsorted(np.cumsum(durations[order]), seconds + 1e-6, "right")]] = True
    return mask


def _shuffled(keys: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64's mixing of each key: a rank that depends on that key and the seed alone."""
    mixed = keys.astype(np.uint64) + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def outside_limits(
    durations: np.ndarray, shortest: float | None, longest: float | None
) -> dict[str, np.ndarray]:
    """A mask of the rows that each limit drops, if it drops any, by the reason."""
    for name, limit in (("min_duration", shortest), ("max_duration", longest)):
        if limit is not None and not (isinstance(limit, Real) and float(limit) >= 0):
            raise ConfigError(f"{name} must be a number of seconds, not {limit!r}.")
    if shortest is not None and longest is not None and shortest > longest:
        raise ConfigError(f"min_duration={shortest} is above max_duration={longest}. Swap them.")
    masks = {}
    if shortest is not None:
        masks[f"shorter than {shortest:g} s"] = durations < shortest
    if longest is not None:
        masks[f"longer than {longest:g} s"] = durations > longest
    return {reason: mask for reason, mask in masks.items() if mask.any()}
