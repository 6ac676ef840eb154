"""The path of a batch whose utterances are handled one by one: by transforms, or as features."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lengthwise.data.augment.transform import SPEED, Example
from lengthwise.data.loading.worker_batch import pad_arrays, stack_numbers
from lengthwise.errors import ConfigError

# Users may give any function in place of a `Transform`.
TransformFunction = Callable[..., Any]


def draw_key(seed: int, epoch: int, utterance: str, copy: int) -> int:
    """128 random bits that depend on nothing else: not on the batch, the worker or the rank."""
    key = f"{seed}/{epoch}/{copy}/{utterance}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(key, digest_size=16).digest(), "little")


def stretch_of(transform: TransformFunction) -> float:
    """The factor by which a transform may lengthen audio."""
    return float(getattr(transform, "max_stretch", 1.0))


def name_of(transform: TransformFunction) -> str:
    return getattr(transform, "__qualname__", type(transform).__name__)


def apply_transforms(
    example: Example,
    transforms: Sequence[TransformFunction],
    key: int,
    context: Mapping[str, Any],
) -> tuple[Example, float]:
    """Run the transforms, holding each to the length that the budget allowed for.

    Also returns by what factor they sped the audio up: NaN if they changed its length otherwise.
    """
    rng = np.random.default_rng(key)
    utterance, audio_fields = example["id"], context["audio_fields"]
    hidden = {name: example[name] for name in context if name in example}
    speed, timed = 1.0, (*audio_fields, "feats")
    for transform in transforms:
        before = {name: len(example[name]) for name in audio_fields if name in example}
        sizes = [np.shape(example[name])[:1] for name in timed if name in example]
        result = transform({**example, **context, SPEED: 1.0}, rng)
        if not isinstance(result, Mapping):
            raise ConfigError(
                f"The transform {name_of(transform)} must return the example, a dictionary, but "
                f"returned {type(result).__name__} for utterance {utterance!r}."
            )
        example = {"id": utterance, **result}
        for name in before.keys() & example.keys():
            example[name] = np.asarray(_as_numpy(example[name]), np.float32)
            _check_stretch(transform, before[name], len(example[name]), utterance)
        speed *= (factor := example.pop(SPEED, 1.0))
        after = [np.shape(example[name])[:1] for name in timed if name in example]
        if not _is_sped_up(sizes, after, factor):
            speed = math.nan
    return {name: value for name, value in example.items() if name not in context} | hidden, speed


def _is_sped_up(before: list[Any], after: list[Any], factor: float) -> bool:
    """Whether the factor explains these shapes. Resampling rounds, perhaps more than once."""
    if factor == 1:
        return after[: len(before)] == before
    return all(abs(sum(b) / factor - sum(a)) <= 2 for b, a in zip(before, after, strict=False))


def _check_stretch(transform: TransformFunction, before: int, after: int, utterance: str) -> None:
    if after > math.ceil(before * stretch_of(transform)):
        raise ConfigError(
            f"The transform {name_of(transform)} lengthened utterance {utterance!r} from {before} "
            f"to {after} samples, which could break the batch budget. Give the transform an "
            f"attribute max_stretch, the largest factor it lengthens by (now "
            f"{stretch_of(transform):g})."
        )


def _as_numpy(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


def collate(examples: Sequence[Example], widths: Mapping[str, int], fixed: bool) -> dict[str, Any]:
    """Pad what has steps, to at least its entry in `widths`, and stack numbers.

    With `fixed` shapes, a field that has no entry is padded to a power of two.
    """
    for example in examples:
        if different := example.keys() ^ examples[0].keys():
            raise ConfigError(
                f"Only one of the utterances {examples[0]['id']!r} and {example['id']!r} has the "
                f"fields {sorted(different)}. Every example of a batch needs the same ones."
            )
    fields: dict[str, Any] = {}
    for key in examples[0]:
        values = [_as_numpy(example[key]) for example in examples]
        values = [each[()] if isinstance(each, np.ndarray) else each for each in values]
        if all(isinstance(each, np.ndarray) and each.dtype.kind in "biufc" for each in values):
            rounded = 1 << (max(map(len, values)) - 1).bit_length() if fixed else 0
            fields[key] = pad_arrays(key, values, widths.get(key, rounded))
        else:
            fields[key] = stack_numbers(values)
    return fields
