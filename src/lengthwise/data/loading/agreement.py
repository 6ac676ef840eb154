"""Making sure, before the first step, that every rank will compute the same plan.

Each function here is a collective: all ranks call it, and all return or all raise.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist

from lengthwise.data.corpus import Corpus, store
from lengthwise.data.loading.examples import stretch_of
from lengthwise.data.loading.pipeline import Pipeline
from lengthwise.data.loading.shares import column_values
from lengthwise.data.loading.splits import Selection
from lengthwise.errors import ConfigError, CorpusError

T = TypeVar("T")

# The options that may differ from rank to rank, or that are compared in another form.
_OWN_OPTIONS = {
    *("num_workers", "decode_threads", "pin_memory", "prefetch_factor", "cache_audio"),
    *("transforms", "augment", "channel", "layout", "max_skipped"),
}
_TEXTS_COMPARED = 1000
_REMEDY = (
    "Make the nodes' copies of the corpus equal. If they are, delete their caches "
    "(LENGTHWISE_CACHE), which may hold an older reading."
)


def agree(pipeline: Pipeline, splits: Sequence[str], read: Callable[[], None]) -> None:
    """Compare what decides the batches of these splits, which `read` then finishes reading."""
    origins = sorted({pipeline.splits.origin(split) for split in splits})
    _require_same(from_each_rank(lambda: _settings(pipeline, origins)), "Give all the same.")
    has_changed = {origin: _match_rows(pipeline, origin) for origin in origins}
    is_training = "train" in splits and pipeline.splits.has("train")
    if is_training and has_changed["train"]:
        # Rank 0 may have learnt its vocabulary from rows that are now left out.
        vocabulary = pipeline.vocabulary
        first = from_each_rank(lambda: None if dist.get_rank() else vocabulary.state_dict())[0]
        from_each_rank(lambda: vocabulary.adopt(first or {}))

    def plans() -> dict[str, Any]:
        read()
        found: dict[str, Any] = {
            f"the order or storage of the {split} split": list(map(_digest, sets.values()))
            for split in splits
            if (sets := pipeline.splits.get(split))
        }
        if is_training and (column := pipeline.options.tempering[0]):
            places = column_values(pipeline.splits.get("train")["train"], column)[1]
            found[f"the column {column}"] = hashlib.sha256(places.data).hexdigest()[:32]
        return found

    _require_same(from_each_rank(plans), _REMEDY)
    if is_training:
        remedy = "Give a fitted tokenizer, or vocabulary_from, or make the corpora equal."
        _require_same(from_each_rank(lambda: _vocabulary(pipeline)), remedy)
    if has_changed.get("train"):
        pipeline.agreed_fingerprint = _digest(pipeline.splits.get("train")["train"])


def from_each_rank(action: Callable[[], T]) -> list[T]:
    """What `action` returns on each rank. A failure on one is raised on all, so that none hangs."""
    results: list[Any] = [None] * dist.get_world_size()
    try:
        mine = action()
    except Exception as error:
        dist.all_gather_object(results, (None, f"{type(error).__name__}: {error}"))
        raise
    dist.all_gather_object(results, (mine, None))
    for rank, (_, failure) in enumerate(results):
        if failure is not None:
            raise CorpusError(f"Rank {rank} cannot set up its data. {failure}")
    return [result for result, _ in results]


def _require_same(ranks: list[dict[str, Any]], remedy: str) -> None:
    for rank, theirs in enumerate(ranks):
        differences = [
            f"{name} ({ranks[0].get(name)!r} and {theirs.get(name)!r})"
            for name in ranks[0] | theirs
            if ranks[0].get(name) != theirs.get(name)
        ]
        if differences:
            raise ConfigError(
                f"Ranks 0 and {rank} differ in {', '.join(differences)}, so their batches would "
                f"not fit together. {remedy}"
            )


def _settings(pipeline: Pipeline, origins: list[str]) -> dict[str, Any]:
    options = pipeline.options
    names = (each.name for each in fields(options) if each.name not in _OWN_OPTIONS)
    stretches = [each for each in map(stretch_of, options.pipeline(True)) if each != 1]
    return {
        **{name: getattr(options, name) for name in names},
        "the transforms' max_stretch": stretches,
        **{f"the weights of the {s} corpora": pipeline.splits.weights(s) for s in origins},
    }


def _match_rows(pipeline: Pipeline, split: str) -> bool:
    """Leave out the rows that some rank lacks, or stop. Returns whether the corpora differed."""
    splits = pipeline.splits
    ranks = from_each_rank(lambda: [corpus.fingerprint for corpus in splits.parts(split)])
    for number, prints in enumerate(zip(*ranks, strict=True)):
        if len(set(prints)) > 1:
            _match_corpus(pipeline, split, number, prints)
    return any(each != ranks[0] for each in ranks)


def _match_corpus(pipeline: Pipeline, split: str, number: int, prints: Sequence[str]) -> None:
    corpus, rank = pipeline.splits.parts(split)[number], dist.get_rank()
    mine = _row_digests(corpus)
    # Of the ranks that read the same rows only the first sends them, to limit the traffic.
    speaks = prints.index(prints[rank]) == rank
    lacking = np.full(len(corpus), -1)
    for other, theirs in enumerate(from_each_rank(lambda: mine if speaks else None)):
        if theirs is not None:
            lacking[~np.isin(mine, theirs)] = other

    def reasons() -> list[tuple[str, str]]:
        rows = corpus.take(odd := np.flatnonzero((lacking >= 0) & speaks))
        return [
            (
                name,
                f"{rows.where(at)}: rank {rank} has it, but rank {lacking[odd[at]]} has left it "
                f"out, or has another text or duration for it. {_REMEDY}",
            )
            for at, name in enumerate(rows.ids)
        ]

    left_out = dict(pair for pairs in reversed(from_each_rank(reasons)) for pair in pairs)
    if left_out and pipeline.options.on_error == "raise":
        raise CorpusError(
            f"The ranks differ in {len(left_out)} utterances of the {split} split. The first: "
            f"{next(iter(left_out.values()))} To go on without them, set on_error=skip."
        )
    if left_out:
        from_each_rank(lambda: pipeline.leave_out(split, number, lacking < 0, left_out))


def _row_digests(corpus: Corpus) -> np.ndarray:
    texts = corpus.values("text") if corpus.has_text else [None] * len(corpus)
    rows = zip(corpus.values("id"), texts, map(float, corpus.durations), strict=True)
    digests = (hashlib.blake2b(ascii(row).encode(), digest_size=8).digest() for row in rows)
    return np.fromiter(digests, "S8", len(corpus)).view(np.int64)


def _digest(selection: Selection) -> str:
    """Stands for all that a planner takes from the rows, wherever they are kept."""
    corpus, digest = selection.corpus, hashlib.sha256()
    columns = [corpus._view.checksums(), corpus.durations]
    if (shards := corpus.shards()) is not None:
        columns += [shards < 0, np.unique(shards, return_inverse=True)[1]]
    for column in columns:
        digest.update(np.ascontiguousarray(column).data)
    return store.digest(digest.hexdigest(), selection.part_sizes)


def _vocabulary(pipeline: Pipeline) -> dict[str, Any]:
    """By what the tokenizer does: its stored form may hold a node's own paths."""
    tokenizer, corpus = pipeline.vocabulary.tokenizer, pipeline.corpora("train")["train"]
    found: dict[str, Any] = {"their classes": store.digest(pipeline.vocabulary.classes)}
    if tokenizer is not None:
        texts = islice(corpus.values("text"), _TEXTS_COMPARED) if corpus.has_text else ()
        ids = [tokenizer.split(tokenizer.normalize(text or "")) for text in texts]
        found |= {"vocab_size": tokenizer.vocab_size, "their token ids": store.digest(ids)}
    return found
