"""The data module's options, checked once. `SpeechDataModule` documents them."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from lengthwise.errors import ConfigError

DEFAULT_BATCH_SECONDS = 100.0
AUTO = "auto"

_COUNTS = (
    "sample_rate",
    "batch_size",
    "eval_batch_size",
    "batch_tokens",
    "shapes",
    "decode_threads",
    "prefetch_factor",
)
_SECONDS = ("eval_batch_seconds", "quadratic_seconds", "max_duration", "crop_seconds")
_NEVER_NONE = ("sample_rate", "decode_threads", "num_workers", "seed")
_CHOICES = {
    "on_error": ("raise", "skip"),
    "crop_short": ("pad", "repeat", "drop"),
    "layout": ("padded", "fairseq"),
}
_UNITS = ("utterances", "seconds")
_AXES = (["duration"], ["duration", "tokens"])


@dataclass(frozen=True, kw_only=True)
class LoaderOptions:
    sample_rate: int
    batch_seconds: float | str | None
    batch_size: int | None
    num_workers: int
    seed: int
    on_error: str
    eval_batch_seconds: float | None
    eval_batch_size: int | None
    batch_tokens: int | None
    quadratic_seconds: float | None
    bucket_by: Sequence[str] | None
    temperature: float | Mapping[str, float] | None
    weight_by: str
    shapes: int | None
    shortest_first: bool
    longest_first: bool
    min_duration: float | None
    max_duration: float | None
    val_fraction: float | None
    val_by: str | None
    crop_seconds: float | None
    crop_short: str
    transforms: Sequence[Callable[..., Any]] | None
    augment: Sequence[Callable[..., Any]] | None
    label: str | None
    channel: int | None
    max_skipped: float | None
    cache_audio: str | os.PathLike[str] | None
    layout: str
    decode_threads: int
    pin_memory: bool | None
    prefetch_factor: int | None

    def __post_init__(self) -> None:
        self._require(_COUNTS, Integral, lambda n: n > 0, "a whole number above 0")
        self._require(
            ("num_workers", "seed", "channel"), Integral, lambda n: n >= 0, "a whole number from 0"
        )
        self._require(_SECONDS, Real, lambda x: 0 < x < math.inf, "a number of seconds above 0")
        if not self.is_auto:
            wanted = f"a number of seconds above 0, or {AUTO}"
            self._require(("batch_seconds",), Real, lambda x: 0 < x < math.inf, wanted)
        self._require(("min_duration",), Real, lambda x: x >= 0, "a number of seconds from 0")
        self._require(("val_fraction",), Real, lambda x: 0 < x < 1, "a share between 0 and 1")
        self._require(("max_skipped",), Real, lambda x: 0 <= x <= 1, "a share from 0 to 1")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ConfigError(
                    f"{name} must be one of {', '.join(choices)}, but is {getattr(self, name)!r}."
                )
        for name in ("transforms", "augment"):
            _require_callables(name, getattr(self, name))
        if self.val_by is not None and self.val_fraction is None:
            raise ConfigError("val_by says how val_fraction is drawn; give val_fraction too.")
        if self.quadratic_seconds is not None and self.limits(training=True)[0] is None:
            raise ConfigError("quadratic_seconds is charged to batch_seconds; give that too.")
        self._check_bucket_by()
        self._check_mixing()

    def _check_bucket_by(self) -> None:
        if self._axes not in _AXES:
            raise ConfigError(
                f"bucket_by must be [duration] or [duration, tokens], but is {self.bucket_by!r}."
            )
        if self.by_tokens and self.shapes is not None:
            raise ConfigError(
                "shapes gives each audio width one token width, so bucket_by cannot lower the "
                "padding of tokens. Leave one of the two out."
            )

    def _check_mixing(self) -> None:
        if self.weight_by not in _UNITS:
            raise ConfigError(
                f"weight_by must be {' or '.join(_UNITS)}, but is {self.weight_by!r}. To even out "
                "the values of a column, write temperature: {COLUMN: NUMBER}."
            )
        given = self.temperature
        is_single = not isinstance(given, Mapping) or list(map(type, given)) == [str]
        value: Any = self.tempering[1] if is_single else None
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
            raise ConfigError(
                "temperature must be a number above 0, or one column and such a number, as in "
                f"{{language: 3}}, but is {given!r}."
            )

    @property
    def is_auto(self) -> bool:
        """Whether `batch_seconds` has still to be found."""
        return isinstance(self.batch_seconds, str) and self.batch_seconds == AUTO

    @property
    def _axes(self) -> list[str]:
        given = "duration" if self.bucket_by is None else self.bucket_by
        is_list = isinstance(given, Sequence) and not isinstance(given, str)
        return sorted(map(str, given)) if is_list else [str(given)]

    @property
    def by_tokens(self) -> bool:
        """Whether training batches are grouped by token count too."""
        return "tokens" in self._axes

    @property
    def tempering(self) -> tuple[str | None, float]:
        """The column that the temperature applies to, or None for the corpora; and its value."""
        if isinstance(self.temperature, Mapping):
            return next(iter(self.temperature.items()))
        return None, 1.0 if self.temperature is None else self.temperature

    def _require(
        self, names: Sequence[str], kind: type, holds: Callable[[Any], bool], wanted: str
    ) -> None:
        for name in names:
            value = getattr(self, name)
            if value is None and name not in _NEVER_NONE:
                continue
            if isinstance(value, bool) or not isinstance(value, kind) or not holds(value):
                raise ConfigError(f"{name} must be {wanted}, but is {value!r}.")

    def limits(self, training: bool) -> tuple[float | None, int | None, int | None]:
        """A batch's padded seconds, utterances and padded tokens at most."""
        if not training and (self.eval_batch_seconds or self.eval_batch_size):
            return self.eval_batch_seconds, self.eval_batch_size, None
        if isinstance(self.batch_seconds, str) or not (self.batch_seconds or self.batch_size):
            return DEFAULT_BATCH_SECONDS, self.batch_size, self.batch_tokens
        return self.batch_seconds, self.batch_size, self.batch_tokens

    def crop(self, training: bool) -> int | None:
        """The count of samples to crop to."""
        if not training or self.crop_seconds is None:
            return None
        return max(round(self.crop_seconds * self.sample_rate), 1)

    def pipeline(self, training: bool) -> list[Callable[..., Any]]:
        """What is applied to each example, in order."""
        return [*((self.augment or ()) if training else ()), *(self.transforms or ())]


def _require_callables(name: str, given: object) -> None:
    if given is None:
        return
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise ConfigError(f"{name} is a list, also of one transform, but got {given!r}.")
    for entry in given:
        if isinstance(entry, type) or not callable(entry):
            remedy = " A class_path is for YAML; in Python" if isinstance(entry, Mapping) else ""
            raise ConfigError(
                f"{name} holds {entry!r}, which is no transform.{remedy or ' Instead'}, pass a "
                "function or an instance that takes (example, rng) and returns the example."
            )
