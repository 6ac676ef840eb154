"""Between a `PaddedBatch` and fairseq's dictionary."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lengthwise.errors import ConfigError, LengthError
from lengthwise.padded import PaddedBatch, PaddedData

_SOURCES = ("feats", "wav")
_TOKENS = ("tokens", "tokens_bos", "tokens_eos")
_LAYOUT = ("id", "utt_id", "ntokens", "nsentences", "net_input", "target", "target_lengths")


def to_fairseq(
    batch: PaddedBatch,
    *,
    pad_index: int,
    eos_index: int,
    bos_index: int | None = None,
    ids: Sequence[int] | Tensor | None = None,
) -> dict[str, Any]:
    """A batch as `Seq2SeqCollater` would give it: longest first, with counts as lengths.

    The source is `feats` or else `wav`; the target is `tokens_eos` or else `tokens` and eos.
    Other fields keep their names, string ids go to `utt_id`, and a filler has `is_filler`.

    Args:
        batch: The batch, which is left as it is.
        pad_index: Fills the padding of the targets.
        eos_index: Closes each target and, by fairseq's habit, opens `prev_output_tokens`.
        bos_index: Opens `prev_output_tokens` instead.
        ids: A number for each utterance. By default the batch's ids if they are numbers, or
            else its positions.

    Returns:
        fairseq's dictionary, with `id`, `net_input`, `target`, `target_lengths`, `ntokens` and
        `nsentences`.

    Raises:
        ConfigError: If the batch has neither `feats` nor `wav`, or a field has one of those names.
    """
    fields = batch.as_dict()
    name = next((name for name in _SOURCES if name in fields), None)
    if name is None:
        raise ConfigError(f"to_fairseq needs a field feats or wav, but got {batch!r}.")
    source, names = fields.pop(name), fields.pop("id", None)
    tokens, _, target = (fields.pop(key, None) for key in _TOKENS)
    if target is None and tokens is not None:
        target = _with_eos(tokens, eos_index)
    if names is not None and not isinstance(names, Tensor):
        fields["utt_id"], names = names, None
    if ids is None:
        ids = range(len(batch)) if names is None else names
    first = eos_index if bos_index is None else bos_index
    sample = arrange(torch.as_tensor(ids), source, target, pad_index, first, fields)
    return sample | {"is_filler": True} if batch.is_filler else sample


def from_fairseq(
    sample: Mapping[str, Any], *, eos_index: int, bos_index: int | None = None
) -> PaddedBatch:
    """fairseq's dictionary, whose lengths are counts, as a batch in the same order.

    The batch has `id`, `feats` (or `wav`, for a source with two axes), `tokens`, `tokens_bos`,
    `tokens_eos` and any other entry that has a value for each utterance.

    Args:
        sample: The dictionary, padded on the right.
        eos_index: Left out of `tokens`; it closes `tokens_eos` and opens `tokens_bos`.
        bos_index: Opens `tokens_bos` instead.

    Returns:
        The batch.

    Raises:
        ConfigError: If the dictionary lacks one of fairseq's entries.
    """
    try:
        names = sample["utt_id"] if "utt_id" in sample else sample["id"]
        data, counts = (sample["net_input"][key] for key in ("src_tokens", "src_lengths"))
        target = sample.get("target")
        if target is not None:
            target = PaddedData.from_counts(target, sample["target_lengths"], ids=names)
    except KeyError as error:
        raise ConfigError(
            f"from_fairseq needs the entry {error}, as Seq2SeqCollater gives it; the dictionary "
            f"has {', '.join(sample) or 'none'}."
        ) from None
    source = PaddedData.from_counts(data, counts, ids=names)
    fields = {"id": names, "wav" if data.ndim == 2 else "feats": source}
    if target is not None:
        tokens = _without_eos(target, eos_index)
        opened = pad(tokens.data, (1, 0), value=eos_index if bos_index is None else bos_index)
        fields["tokens"] = tokens
        fields["tokens_bos"] = tokens.with_data(opened, counts=tokens.host_counts + 1)
        fields["tokens_eos"] = _with_eos(tokens, eos_index)
    for key, value in sample.items():
        if key not in _LAYOUT and _size(value) == len(data):
            fields[key] = value
    return PaddedBatch.from_fields(fields, is_filler=bool(sample.get("is_filler", False)))


def arrange(
    ids: Tensor,
    source: PaddedData,
    target: PaddedData | None,
    pad_index: int,
    first: int | None,
    others: Mapping[str, Any],
) -> dict[str, Any]:
    """fairseq's dictionary. With no `first` token, the decoder's input is the target itself."""
    if len(ids) != len(source.data):
        raise LengthError(f"Expected {len(source.data)} ids but got {len(ids)}.")
    if taken := [key for key in others if key in _LAYOUT and key != "utt_id"]:
        raise ConfigError(f"fairseq's layout has its own {taken[0]!r}: rename that column.")
    order = torch.argsort(source.host_counts, descending=True, stable=True).tolist()
    source = _reordered(source, order).cleared()
    inputs = {"src_tokens": source.data.movedim(source.time_dim, 1), "src_lengths": source.counts}
    if target is not None:
        target = _reordered(target, order).cleared(pad_index)
        previous = target.data if first is None else pad(target.data, (1, 0), value=first)[:, :-1]
        inputs["prev_output_tokens"] = previous.masked_fill(~target.mask(), pad_index)
    return {
        "id": ids[order].long(),
        "ntokens": int((source if target is None else target).host_counts.sum()),
        "nsentences": len(order),
        "net_input": inputs,
        "target": None if target is None else target.data,
        "target_lengths": None if target is None else target.counts,
        **{key: _reordered(value, order) for key, value in others.items()},
    }


def _reordered(value: Any, order: list[int]) -> Any:
    if isinstance(value, PaddedData):
        names = value.ids and _reordered(value.ids, order)
        counts = value.host_counts[order]
        return PaddedData.from_counts(value.data[order], counts, value.time_dim, names)
    return value[order] if isinstance(value, Tensor) else [value[item] for item in order]


def _with_eos(tokens: PaddedData, eos_index: int) -> PaddedData:
    data = pad(tokens.data.long(), (0, 1)).scatter(1, tokens.counts[:, None], eos_index)
    return tokens.with_data(data, counts=tokens.host_counts + 1)


def _without_eos(target: PaddedData, eos_index: int) -> PaddedData:
    closed = [len(row) > 0 and bool(row[-1] == eos_index) for row in target.unpad()]
    counts = target.host_counts - torch.tensor(closed).long()
    return target.with_data(target.data[:, : int(counts.max())], counts=counts).cleared()


def _size(value: object) -> int | None:
    if isinstance(value, PaddedData):
        return len(value.data)
    sized = isinstance(value, list) or (isinstance(value, Tensor) and value.ndim > 0)
    return len(value) if sized else None  # type: ignore[arg-type]
