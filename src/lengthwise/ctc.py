"""Words and tokens with their times, from the scores of a CTC model."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lengthwise.errors import ConfigError, LengthError, import_torchaudio
from lengthwise.losses.ctc import frames_needed
from lengthwise.padded import PaddedData
from lengthwise.padded.data import name_utterances, require_padded

if TYPE_CHECKING:
    from lengthwise.data import Tokenizer

__all__ = ["Token", "Word", "align", "words"]

# The aligner keeps about a byte for each frame and token.
_MOST_CELLS = 2**32
# Whether a token opens a word is told by decoding it after this many of those before it.
_CONTEXT = 16


class Token(NamedTuple):
    """A token and its place in the recording.

    Attributes:
        id: Its id in the vocabulary.
        start: In seconds of the recording.
        end: In seconds of the recording.
        score: Its mean probability.
    """

    id: int
    start: float
    end: float
    score: float


class Word(NamedTuple):
    """A word and its place in the recording.

    Attributes:
        text: The word.
        start: In seconds of the recording.
        end: In seconds of the recording.
        score: The mean probability of its tokens.
    """

    text: str
    start: float
    end: float
    score: float


def words(scores: PaddedData, tokenizer: "Tokenizer") -> list[list[Word]]:
    """Each utterance's words, decoded greedily. Spaces divide them.

    Args:
        scores: Logits or log-probabilities, batch × time × classes, that have `times()`.
        tokenizer: What spells the ids, and knows the blank.

    Returns:
        For each utterance, its words in order.

    Raises:
        LengthError: If the scores have another shape, hold NaN, or have no times.
        ConfigError: If the tokenizer is not one of lengthwise's.
    """
    _require_tokenizer(tokenizer)
    found = []
    for row in _utterances(scores, "ctc.words"):
        tokens = row.tokens(row.scores.argmax(-1), tokenizer.blank_id)
        found.append(_as_words(tokens, tokenizer))
    return found


def align(
    scores: PaddedData,
    tokens: PaddedData | Sequence[Sequence[int]] | Sequence[str],
    tokenizer: "Tokenizer | None" = None,
    *,
    blank: int | None = None,
) -> list[list[Token]] | list[list[Word]]:
    """Where each token of a known transcript lies; with a `tokenizer`, where each word does.

    >>> scores = PaddedData(torch.eye(3)[None, [0, 1, 1, 0, 2]] * 9, [1.0]).with_clock(10)
    >>> [(each.id, round(each.start, 2), round(each.end, 2)) for each in align(scores, [[1, 2]])[0]]
    [(1, 0.05, 0.25), (2, 0.35, 0.45)]

    Args:
        scores: Logits or log-probabilities, batch × time × classes, that have `times()`.
        tokens: `batch.tokens`, or each utterance's ids; with a tokenizer, also its text.
        tokenizer: What spells the ids.
        blank: The blank's id. By default the tokenizer's, or else 0.

    Returns:
        For each utterance its `Token`s in order or, with a tokenizer, its `Word`s.

    Raises:
        LengthError: If a transcript needs more frames than its utterance has, if an id is the blank
            or out of range, or if the scores have no times.
        ConfigError: If a text is given without a tokenizer.
    """
    if tokenizer is not None:
        _require_tokenizer(tokenizer)
    blank = (tokenizer.blank_id if tokenizer else 0) if blank is None else blank
    rows = list(_utterances(scores, "ctc.align"))
    given = tokens.unpad() if isinstance(tokens, PaddedData) else tokens
    if isinstance(given, Tensor | str) or len(given) != len(rows):
        raise LengthError(
            f"ctc.align takes a PaddedData of ids, or a list with a transcript for each of "
            f"{len(rows)} utterances, but got {tokens!r:.100}."
        )
    aligned = []
    for row, own in zip(rows, given, strict=True):
        if isinstance(own, str) and tokenizer is None:
            raise ConfigError("ctc.align needs the tokenizer to align a text. Pass it, or the ids.")
        ids = tokenizer.encode(own) if isinstance(own, str) and tokenizer else own
        path = row.forced_path(torch.as_tensor(ids, dtype=torch.int64, device="cpu"), blank)
        aligned.append(row.tokens(path, blank))
    return aligned if tokenizer is None else [_as_words(each, tokenizer) for each in aligned]


class _Utterance(NamedTuple):
    """Time × classes log-probabilities, with their clock and the seconds that the audio covered."""

    name: str
    scores: Tensor
    start: float
    step: float
    earliest: float
    latest: float

    def forced_path(self, ids: Tensor, blank: int) -> Tensor:
        frames, classes = self.scores.shape
        if not len(ids):
            return torch.full((frames,), blank, device="cpu")
        needed = frames_needed(ids.tolist())
        if blank in ids or not 0 <= blank < classes or ((ids < 0) | (ids >= classes)).any():
            raise LengthError(
                f"The ids of {self.name} must lie from 0 to {classes - 1} and not be the blank, "
                f"{blank}. Check the tokenizer, and pass blank= if that is another id."
            )
        if needed > frames:
            raise LengthError(
                f"The transcript of {self.name} needs {needed} frames, but it has {frames}. Check "
                "that the text belongs to the audio, or use a model with a smaller hop."
            )
        if frames * len(ids) > _MOST_CELLS:
            raise LengthError(
                f"Aligning {len(ids)} tokens with the {frames} frames of {self.name} would take "
                f"over {_MOST_CELLS >> 30} GB. Align it in parts, such as chapters."
            )
        forced_align = import_torchaudio().functional.forced_align
        return forced_align(self.scores[None], ids[None], blank=blank)[0][0]

    def tokens(self, path: Tensor, blank: int) -> list[Token]:
        """A token for each run of one id. A frame lasts from half a step before its centre."""
        ids, counts = path.unique_consecutive(return_counts=True)
        ends = counts.cumsum(0)
        chances = self.scores.gather(1, path[:, None].long())[:, 0].double().exp()
        sums = torch.cat([chances.new_zeros(1), chances.cumsum(0)])
        means = ((sums[ends] - sums[ends - counts]) / counts).clamp(0, 1)
        edges = self.start + self.step * (torch.stack([ends - counts, ends]).double() - 0.5)
        columns = ids, *edges.clamp(self.earliest, self.latest), means
        found = map(Token._make, zip(*(each.tolist() for each in columns), strict=True))
        return [each for each in found if each.id != blank]


def _utterances(scores: PaddedData, caller: str) -> Iterator[_Utterance]:
    scores = require_padded(scores, caller)
    if scores.data.ndim != 3 or not scores.data.is_floating_point():
        raise LengthError(f"{caller} takes scores, batch × time × classes, but got {scores!r}.")
    clock = [each.tolist() for each in (*scores._grid(), *scores._clock.extent())]
    for item, (row, *times) in enumerate(zip(scores.unpad(), *clock, strict=True)):
        name = name_utterances([item], scores.ids)
        row = row.detach().movedim(scores.time_dim - 1, 0).float().cpu().log_softmax(-1)
        if row.isnan().any():
            raise LengthError(f"The scores of {name} hold NaN. Audit the model to find its source.")
        yield _Utterance(name, row.contiguous(), *times)


def _require_tokenizer(tokenizer: object) -> None:
    if not hasattr(tokenizer, "blank_id"):
        raise ConfigError(
            f"The tokenizer has to be one of lengthwise's, but is a {type(tokenizer).__name__}. "
            "Pass the data module's, or wrap it in lengthwise.data.HuggingFaceTokenizer."
        )


def _as_words(tokens: list[Token], tokenizer: "Tokenizer") -> list[Word]:
    """Group tokens into words by decoding them, as a token's text depends on context."""

    def spelt(some: list[Token]) -> list[str]:
        return tokenizer.decode([each.id for each in some]).split()

    groups: list[list[Token]] = [[]]
    for token in tokens:
        before = groups[-1][-_CONTEXT:]
        if 0 < len(spelt(before)) < len(spelt([*before, token])):
            groups.append([])
        groups[-1].append(token)
    found = []
    for group in groups:
        # A space, or a special token, takes no part in the time of the word beside it.
        text = spelt(group)
        while text and spelt(group[:-1]) == text:
            group.pop()
        while text and spelt(group[1:]) == text:
            group.pop(0)
        if text:
            score = sum(each.score for each in group) / len(group)
            found.append(Word(" ".join(text), group[0].start, group[-1].end, score))
    return found
