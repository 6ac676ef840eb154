import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from lengthwise import PaddedData, kaldi
from lengthwise.errors import ConfigError, LengthError
from lengthwise.kaldi import NO_TIME, Index, KaldiFormatError, NnetIo, SparseMatrix


def packed(examples, binary=True, **options):
    stream = io.BytesIO()
    kaldi.write_egs(stream, examples, binary, **options)
    return stream.getvalue()


def example(counts=(4,), order="utterance"):
    """Frames with two of left context, a label for every third, posteriors and an i-vector."""
    size, width = len(counts), max(counts)
    feats = PaddedData.from_counts(torch.randn(size, 3 * width + 2, 5), [3 * n + 2 for n in counts])
    labels = PaddedData.from_counts(torch.randint(7, (size, width)), counts)
    rows, indexes = kaldi.to_rows(labels, step=3, order=order)
    soft = SparseMatrix(np.float32([0.25, 0.75]), np.int32([1, 3]), np.array([0] * size + [2]), 4)
    single = [Index(n, 0) for n in range(size)]
    return {
        "input": NnetIo(*kaldi.to_rows(feats, first_t=-2, order=order)),
        "ivector": NnetIo(torch.randn(size, 2), single),
        "output": NnetIo(SparseMatrix.from_labels(rows, 7, 0.5), indexes),
        "soft": NnetIo(soft, single),
    }


@pytest.mark.parametrize("name", ["egs", "egs_compressed", "merged", "merged_compressed"])
def test_real_examples_equal_kaldis_dump_and_rewrite_identically(shared_data, name):
    path = shared_data / "kaldi/egs" / f"{name}.ark"
    examples, dump = list(kaldi.read_egs(path)), path.with_suffix(".txt")
    assert packed(examples) == path.read_bytes()
    assert packed(examples, False) == packed(kaldi.read_egs(dump), False) == dump.read_bytes()
    for (key, found), (dumped_key, dumped) in zip(examples, kaldi.read_egs(dump), strict=True):
        assert (key, list(found)) == (dumped_key, ["input", "output"])
        for part in found:
            assert found[part].indexes == dumped[part].indexes
            assert_allclose(found[part].dense(), dumped[part].dense(), rtol=1e-6)
        feats, (labels, weights) = found["input"].to_padded(), found["output"].to_padded_labels()
        assert (feats.data.shape[1:], labels.width) == ((13, 23), 8)
        assert kaldi.frame_layout(found["input"].indexes) == (-3, 1, "utterance")
        one_hot = torch.nn.functional.one_hot(labels.data, 31) * weights.data[..., None]
        assert torch.equal(found["output"].to_padded().data, one_hot)
    if path.with_suffix(".scp").exists():
        assert packed(kaldi.read_egs(path.with_suffix(".scp"))) == path.read_bytes()


@pytest.mark.parametrize("options", [{}, {"binary": False}, {"compress": True}])
def test_kaldi_copies_our_examples_unchanged(kaldi_program, tmp_path, options):
    examples = {"one": example(), "many": example((2, 5, 1), "time")}
    kaldi.write_egs(tmp_path / "e.ark", examples, scp=tmp_path / "e.scp", **options)
    out = "ark:-" if options.get("binary", True) else "ark,t:-"
    copied = kaldi_program("nnet3-copy-egs", f"scp:{tmp_path}/e.scp", out)
    assert copied == (tmp_path / "e.ark").read_bytes()


def test_what_kaldi_merges_is_the_batch_of_the_single_examples(kaldi_program, tmp_path):
    singles = {f"eg{i}": example() for i in range(3)}
    kaldi.write_egs(tmp_path / "e.ark", singles)
    merged = kaldi_program(
        "nnet3-merge-egs", "--minibatch-size=3", f"ark:{tmp_path}/e.ark", "ark:-"
    )
    [(_, batch)] = kaldi.read_egs(io.BytesIO(merged))
    for name, part in batch.items():
        assert_array_equal(part.to_padded().data, [each[name].dense() for each in singles.values()])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"binary": False}, {"compress": True}])
def test_damaged_examples_raise_only_our_error(options):
    data, rng, refused = packed({"eg": example((3, 1))}, **options), np.random.default_rng(0), 0
    assert packed(kaldi.read_egs(io.BytesIO(data)), **options) == data
    for cut in range(1, len(data), 3):
        with pytest.raises(KaldiFormatError, match="byte offset"):
            list(kaldi.read_egs(io.BytesIO(data[:cut])))
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.choice([rng.integers(256), *b"\0\4 \n]-9\xff\x7f"])
        try:
            list(kaldi.read_egs(io.BytesIO(damaged)))
        except KaldiFormatError:
            refused += 1
    assert refused > 200


def test_wrong_examples_are_refused():
    with pytest.raises(ConfigError, match="a row for each of its 1 indexes"):
        NnetIo(np.ones((2, 3)), [Index()])
    with pytest.raises(ConfigError, match="from 0 to 7, but there are 7"):
        SparseMatrix.from_labels([0, 7], 7)
    with pytest.raises(ConfigError, match="at least one NnetIo"):
        packed({"eg": {"input": np.ones((1, 1))}})
    with pytest.raises(ConfigError, match="one value in each row"):
        example()["soft"].to_padded_labels()
    with pytest.raises(KaldiFormatError, match="key 'eg'.*chain example"):
        list(kaldi.read_egs(io.BytesIO(b"eg \0B<Nnet3ChainEg> ")))


def test_rows_in_both_orders():
    padded = PaddedData.from_counts(torch.tensor([[1, 2, 9], [3, 4, 5]]), [2, 3])
    rows, indexes = kaldi.to_rows(padded, first_t=-1)
    assert (rows.tolist(), kaldi.format_indexes(indexes)) == (
        [1, 2, 3, 4, 5],
        "[(0,-1:0), (1,-1:1)]",
    )
    rows, indexes = kaldi.to_rows(padded, first_t=-3, step=3, order="time")
    assert rows.tolist() == [1, 3, 2, 4, 5]
    assert indexes == sorted(indexes) == [(0, -3, 0), (1, -3, 0), (0, 0, 0), (1, 0, 0), (1, 3, 0)]


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(-9, 3)), min_size=1, max_size=5),
    st.integers(1, 4),
    st.sampled_from(["utterance", "time"]),
)
def test_rows_round_trip_with_their_context_and_subsampling(items, step, order):
    counts, firsts = map(list, zip(*items, strict=True))
    padded = PaddedData.from_counts(torch.randn(len(counts), 2, 6), counts, time_dim=2)
    rows, indexes = kaldi.to_rows(padded, firsts, step, order)
    back = kaldi.from_rows(rows, indexes, batch_size=len(counts))
    assert back.counts.tolist() == counts
    assert all(torch.equal(a.T, b) for a, b in zip(padded.unpad(), back.unpad(), strict=True))
    if counts[-1]:
        assert kaldi.to_rows(back, *kaldi.frame_layout(indexes))[1] == indexes
    shuffle = np.random.default_rng(0).permutation(len(rows))
    assert torch.equal(kaldi.to_rows(back, like=indexes[shuffle])[0], rows[shuffle])


def test_gradients_pass_through_real_frames_only():
    padded = PaddedData.from_counts(torch.randn(2, 3, requires_grad=True), [1, 3])
    kaldi.from_rows(*kaldi.to_rows(padded)).data.sum().backward()
    assert torch.equal(padded.data.grad, padded.mask().float())


def test_indexes_that_fit_no_time_axis_are_refused():
    rows = torch.arange(3.0)
    for indexes, message in [
        ([(0, 0, 0), (0, 1, 0), (0, 3, 0)], r"\(0 3 0\) breaks a step of 1"),
        ([(0, 0, 0), (0, 0, 0), (0, 1, 0)], "each t once"),
        ([(0, 0, 0), (0, 1, 1), (0, 2, 1)], "one x"),
        ([(0, 0, 0), (-1, 0, 0), (1, 0, 0)], "names no utterance"),
        ([(0, 0, 0), (2**31 - 1, 0, 0), (1, 0, 0)], "names no utterance"),
        ([(0, 0, 0)], "3 rows but 1 indexes"),
    ]:
        with pytest.raises(LengthError, match=message):
            kaldi.from_rows(rows, indexes)
    gaps = kaldi.from_rows(rows, [(0, 9, 0), (0, 1, 0), (0, 0, 0)], allow_gaps=True)
    assert gaps.data.tolist() == [[2, 1, 0]]
    timeless = kaldi.from_rows(rows, [Index(n, NO_TIME) for n in range(3)], ids="abcd")
    assert timeless.counts.tolist() == [1, 1, 1, 0]
