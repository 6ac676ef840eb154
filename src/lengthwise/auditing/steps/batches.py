"""Finding the audio, its lengths and the ids in anyone's batch."""

from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lengthwise.errors import ConfigError
from lengthwise.padded import PaddedBatch, PaddedData
from lengthwise.padded.data import is_speechbrain_pair
from lengthwise.probing.length_detection import DetectedLengths, read_lengths
from lengthwise.probing.nested import is_column, is_number_list, join, leaves

_INPUT_NAMES = ("wav", "sig", "audio", "feats", "features", "inputs", "input_values", "src_tokens")
# Best first: beside an `utt_id`, fairseq's `id` holds row numbers.
_ID_NAMES = ("utt_id", "utt_ids", "uttid", "id", "ids", "key", "keys", "cut")
_Pair = namedtuple("_Pair", "data lengths")


@dataclass(frozen=True)
class Fields:
    """Dotted paths into a batch, such as `supervisions.num_frames` or `1`; None means "find it".

    Attributes:
        inputs: The padded audio or features.
        lengths: Their relative lengths (floats), counts (integers) or mask.
        ids: The utterances' ids.
        time_dim: The time axis of the inputs.
    """

    inputs: str | None = None
    lengths: str | None = None
    ids: str | None = None
    time_dim: int | None = None

    @classmethod
    def of(cls, inputs: object, lengths: object, ids: object, time_dim: int | None) -> "Fields":
        """From options, in which a position may be a number."""
        paths = [None if path is None else str(path) for path in (inputs, lengths, ids)]
        return cls(paths[0], paths[1], paths[2], time_dim)

    def read(self, batch: Any) -> PaddedData | None:
        """The batch's inputs with their counts and ids, or None if they cannot be found."""
        found = _fields(batch)
        inputs = follow(batch, self.inputs, "inputs") if self.inputs else _guess_inputs(found)
        if isinstance(inputs, PaddedData) and not (self.lengths or self.ids) and inputs.ids:
            return inputs
        data = inputs[0] if _is_padded(inputs) else inputs
        if not isinstance(data, Tensor) or data.ndim < 2:
            if self.inputs:
                raise ConfigError(
                    f"inputs={self.inputs!r} holds {inputs!r:.80}, not a padded tensor."
                )
            return None
        ids = self._ids(batch, found, len(data))
        if isinstance(inputs, PaddedData) and not self.lengths:
            return PaddedData.from_counts(data, inputs.host_counts, inputs.time_dim, ids)
        lengths: Tensor | None
        if self.lengths:
            lengths = torch.as_tensor(follow(batch, self.lengths, "lengths"))
        else:
            lengths = inputs[1] if _is_padded(inputs) else _guess_lengths(found, data)
        return None if lengths is None else self._padded(data, lengths, ids)

    def _padded(self, data: Tensor, lengths: Tensor, ids: list[Any] | None) -> PaddedData:
        said = read_lengths("lengths" if lengths.ndim == 1 else "mask", lengths, len(data))
        if said is None:
            raise ConfigError(
                f"lengths={self.lengths!r} holds a tensor of shape {tuple(lengths.shape)}, not "
                f"relative lengths, counts or a mask for {len(data)} utterances."
            )
        axis = self.time_dim or _time_axis(data, said)
        if said.kind == "relative":
            return PaddedData(data, lengths, axis, ids)
        return PaddedData.from_counts(data, said.counts(0), axis, ids)

    def _ids(self, batch: Any, found: dict[str, Any], size: int) -> list[Any] | None:
        if self.ids:
            return list(follow(batch, self.ids, "ids"))
        listed = {
            path: value.tolist() if isinstance(value, Tensor) else list(value)
            for path, value in found.items()
            if is_column(value) or (isinstance(value, Tensor) and value.ndim == 1)
        }
        listed = {path: values for path, values in listed.items() if len(values) == size}
        names = {path.rpartition(".")[2].lower(): path for path in reversed(listed)}
        if name := next((name for name in _ID_NAMES if name in names), None):
            return [getattr(value, "id", value) for value in listed[names[name]]]
        # In a tuple nothing has a name, but ids differ from each other and hold no spaces.
        for path, values in listed.items():
            words = {each for each in values if isinstance(each, str) and " " not in each}
            if path.isdigit() and len(words) == size:
                return values
        return None


def padded_fields(batch: Any) -> list[PaddedData]:
    """The fields of the batch that state their own counts."""
    return [each for each in _fields(batch).values() if isinstance(each, PaddedData)]


def is_filler(batch: Any) -> bool:
    """Whether the batch only keeps a rank in step with the others, in either layout."""
    if isinstance(batch, Mapping):
        return bool(batch.get("is_filler"))
    return getattr(batch, "is_filler", False)


def follow(batch: Any, path: str, option: str) -> Any:
    """What a dotted path leads to. A name after a list is looked up in each of its entries."""
    value = batch
    for name in str(path).split("."):
        try:
            value = _step(value, name)
        except (AttributeError, LookupError):
            paths = ", ".join(_fields(batch)) or "nothing that has a name"
            raise ConfigError(
                f"{option}={path!r} leads nowhere: there is no {name!r}. The batch has {paths}."
            ) from None
    return value


def _step(value: Any, name: str) -> Any:
    if isinstance(value, Mapping):
        return value[name]
    if name.isdigit():
        return list(value)[int(name)]
    if isinstance(value, list):
        return [_step(each, name) for each in value]
    return getattr(value, name)


def _is_padded(value: Any) -> bool:
    return isinstance(value, PaddedData) or is_speechbrain_pair(value)


def _fields(batch: Any) -> dict[str, Any]:
    """By dotted path, the batch's tensors, padded fields and columns."""
    if isinstance(batch, PaddedBatch):
        batch = batch.as_dict()
    elif not isinstance(batch, Mapping | tuple | list | PaddedData | Tensor):
        batch = getattr(batch, "__dict__", batch)  # SpeechBrain's batch, and other plain classes
    found = {}
    for path, leaf in leaves(batch):
        if isinstance(leaf, PaddedBatch):
            found.update({join(path, name): each for name, each in _fields(leaf).items()})
        elif isinstance(leaf, Tensor | PaddedData) or is_column(leaf):
            found[path] = leaf
    # SpeechBrain's padded field is a pair, which goes by the field's own name.
    for path in [path.removesuffix(".data") for path in found if path.endswith(".data")]:
        if f"{path}.lengths" in found:
            found[path] = _Pair(found.pop(f"{path}.data"), found.pop(f"{path}.lengths"))
    return {path: leaf for path, leaf in found.items() if not path.startswith("_")}


def _guess_inputs(found: dict[str, Any]) -> Any:
    tensors = {path: value[0] if _is_padded(value) else value for path, value in found.items()}
    signals = [
        path
        for path, tensor in tensors.items()
        if isinstance(tensor, Tensor) and tensor.ndim > 1 and tensor.is_floating_point()
    ]
    named = [path for name in _INPUT_NAMES for path in signals if path.rpartition(".")[2] == name]
    return next((found[path] for path in named + signals), None)


def _guess_lengths(found: dict[str, Any], data: Tensor) -> Tensor | None:
    fitting, loose = [], []
    for path, value in found.items():
        tensor = torch.tensor(value) if is_number_list(value) else value
        said = isinstance(tensor, Tensor) and tensor.ndim and read_lengths(path, tensor, len(data))
        if not said:
            continue
        longest = said.width or max(said.values)
        if said.kind == "relative" or longest in data.shape[1:]:
            fitting.append((not said.certain, tensor))
        elif said.kind == "counts" and said.certain and longest < max(data.shape[1:]) < 4 * longest:
            loose.append(tensor)
    fitting.sort(key=lambda each: each[0])
    return next(iter([tensor for _, tensor in fitting] + loose), None)


def _time_axis(data: Tensor, said: DetectedLengths) -> int:
    longest = said.width or max(said.values)
    axes = [axis for axis in range(1, data.ndim) if data.shape[axis] > max(longest - 1, 1)] or [1]
    axes = [axis for axis in axes if data.shape[axis] == longest] or axes
    if len(axes) == 1:
        return axes[0]
    shortest = said.values.index(min(said.values))
    share = min(said.values) / (max(said.values) or 1)
    return next((axis for axis in axes if ends_flat(data[shortest], axis - 1, share)), axes[0])


def ends_flat(row: Tensor, axis: int, share: float) -> bool:
    """Whether an utterance mostly repeats one frame after `share` of this axis, and not before."""
    frames = row.detach().movedim(axis, 0).reshape(row.shape[axis], -1)
    repeats = (frames[1:] == frames[:-1]).all(1).float()
    end = round(share * len(frames))
    return 0 < end < len(repeats) and bool(repeats[end:].mean() > 0.5 > repeats[:end].mean())
