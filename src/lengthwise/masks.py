"""Masks and packed sequences from a `PaddedData`, each in the form that its consumer expects.

Masks come from the counts, never from the values. They hide positions but do not clean them:
call `padded.cleared()` first if the padding may hold NaN.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.padded.data import name_utterances, require_padded

__all__ = [
    "attention_mask",
    "causal_mask",
    "from_packed",
    "key_padding_mask",
    "sdpa_mask",
    "to_packed",
    "transformer_masks",
]


def key_padding_mask(padded: PaddedData) -> Tensor:
    """The `key_padding_mask` of `nn.MultiheadAttention` and `nn.Transformer*`.

    Args:
        padded: The keys, with their counts.

    Returns:
        A boolean tensor, batch × time, that is true in the padding.
    """
    return ~require_padded(padded, "key_padding_mask").mask()


def causal_mask(padded: PaddedData) -> Tensor:
    """The `attn_mask`, `src_mask` or `tgt_mask` that hides the future in torch's attention layers.

    Args:
        padded: The sequence. Only its width and device are used.

    Returns:
        A boolean tensor, time × time, that is true where a key comes after its query.
    """
    padded = require_padded(padded, "causal_mask")
    steps = torch.arange(padded.width, device=padded.data.device)
    return steps > steps[:, None]


def transformer_masks(source: PaddedData, target: PaddedData) -> dict[str, Any]:
    """All masks of `nn.Transformer.forward`, for a causal decoder.

    Args:
        source: The encoder's input, with its counts.
        target: The decoder's input, with its counts.

    Returns:
        Keyword arguments, as in `model(source.data, target.data, **masks)`.
    """
    source_padding = key_padding_mask(source)
    return {
        "src_key_padding_mask": source_padding,
        "memory_key_padding_mask": source_padding,
        "tgt_key_padding_mask": key_padding_mask(target),
        "tgt_mask": causal_mask(target),
        "tgt_is_causal": True,
    }


def sdpa_mask(keys: PaddedData, *, causal: bool = False) -> Tensor:
    """The `attn_mask` of `scaled_dot_product_attention`, on batch × heads × time × size.

    Args:
        keys: The keys, with their counts.
        causal: Also hide the future, for self-attention. Use it in place of `is_causal`.

    Returns:
        A boolean tensor that is true where attention is allowed: batch × 1 × 1 × time, or batch × 1
        × time × time if `causal`.
    """
    allowed = require_padded(keys, "sdpa_mask").mask()[:, None, None, :]
    return allowed & ~causal_mask(keys) if causal else allowed


def attention_mask(padded: PaddedData) -> Tensor:
    """The `attention_mask` of Hugging Face models.

    Args:
        padded: The model's input, with its counts.

    Returns:
        An int64 tensor, batch × time, that is 1 where a step is real.
    """
    return require_padded(padded, "attention_mask").mask().long()


def to_packed(padded: PaddedData) -> PackedSequence:
    """The real steps as a `PackedSequence`, for recurrent layers. No sorting is needed.

    Args:
        padded: The sequences, with their counts.

    Returns:
        The packed sequences, which remember their order in the batch.

    Raises:
        LengthError: If an utterance is empty.
    """
    padded = require_padded(padded, "to_packed")
    if empty := torch.nonzero(padded.host_counts == 0).flatten().tolist():
        raise LengthError(
            f"A PackedSequence cannot hold an empty sequence, and there is no step in "
            f"{name_utterances(empty, padded.ids)}. Leave it out of the batch, or start each "
            "sequence with a token, as tokens_bos does."
        )
    data = padded.data.movedim(padded.time_dim, 1)
    return pack_padded_sequence(data, padded.host_counts, batch_first=True, enforce_sorted=False)


def from_packed(packed: PackedSequence, like: PaddedData | None = None) -> PaddedData:
    """Pad a `PackedSequence` again.

    Args:
        packed: What `to_packed` or a recurrent layer returned.
        like: The `PaddedData` that was packed, to give the result its width, time axis and ids.

    Returns:
        Batch × time × ..., in the original order and with counts.

    Raises:
        LengthError: If `like` has other counts.
    """
    if like is None:
        return PaddedData.from_counts(*pad_packed_sequence(packed, batch_first=True))
    width = max(like.width, len(packed.batch_sizes))
    data, counts = pad_packed_sequence(packed, batch_first=True, total_length=width)
    if not torch.equal(counts, like.host_counts):
        raise LengthError(
            f"The packed sequences have counts {counts.tolist()}, but like= has "
            f"{like.host_counts.tolist()}. Pass the PaddedData that was packed, or no like=."
        )
    return like.with_data(data.movedim(1, like.time_dim))
