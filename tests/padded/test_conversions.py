import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lengthwise import length_to_mask, to_counts, to_relative
from lengthwise.errors import LengthError


@given(st.integers(1, 2**31).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n))))
def test_a_count_survives_the_round_trip_and_a_consumer_that_rounds(pair):
    size, count = pair
    lengths = to_relative([count], size)
    assert to_counts(lengths, size).item() == count
    assert torch.round(lengths * size).item() == count


@pytest.mark.parametrize("size", [2**23 - 1, 2**23, 2**23 + 1, 57_600_000])
def test_rounding_is_exact_on_both_sides_of_the_float32_limit(size):
    counts = torch.randint(0, size + 1, (50_000,))
    lengths = to_relative(counts, size)
    assert lengths.dtype == (torch.float32 if size <= 2**23 else torch.float64)
    assert torch.equal(torch.round(lengths * size).long(), counts)


def test_a_half_default_dtype_changes_nothing():
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert to_relative([15990], 16000).dtype == torch.float32
        assert to_counts([15990 / 16000], 16000).tolist() == [15990]
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        (torch.tensor([100, 60]), "look like counts"),
        ([100.0, 60.0], "item 0 has 100.*from_counts"),
        ([1.0, float("nan")], "item 1 has nan"),
        ([1.0, -0.1], "item 1 has -0.1"),
        (torch.ones(2, 100), "one number for each utterance"),
        (None, "got NoneType"),
    ],
)
def test_bad_relative_lengths_say_what_was_expected(lengths, message):
    with pytest.raises(LengthError, match=f"Expected relative lengths.*{message}"):
        to_counts(lengths, 100)


@pytest.mark.parametrize(
    ("counts", "message"),
    [([1.0, 0.6], "look like relative"), ([100, 101], "item 1 has 101"), ([-1], "item 0 has -1")],
)
def test_bad_counts_say_what_was_expected(counts, message):
    with pytest.raises(LengthError, match=f"Expected counts.*{message}"):
        to_relative(counts, 100)


def test_lengths_too_coarse_for_their_axis_do_not_pass_in_silence():
    assert to_counts(torch.tensor([0.5]).bfloat16(), 256).item() == 128
    with pytest.raises(LengthError, match="bfloat16 cannot identify"):
        to_counts(torch.tensor([0.5]).bfloat16(), 257)
    with pytest.warns(UserWarning, match="may be off by"):
        to_counts(torch.tensor([0.3]), 57_600_000)


@pytest.mark.parametrize(
    ("length", "options"),
    [
        ([3, 1, 0], {}),
        ([1.5, 2.5], {}),
        ([1.5, 2.5], {"max_len": 3}),
        ([9, -1], {"max_len": 4, "dtype": torch.bool}),
        ([1.0, 1.0], {"max_len": 1}),
    ],
)
def test_length_to_mask_equals_speechbrains(length, options):
    theirs = pytest.importorskip("speechbrain.dataio.dataio").length_to_mask
    length = torch.tensor(length)
    torch.testing.assert_close(length_to_mask(length, **options), theirs(length, **options))


def test_length_to_mask_avoids_speechbrains_traps():
    with pytest.raises(LengthError, match="look like relative lengths"):
        length_to_mask(torch.tensor([1.0, 0.6]))
    assert length_to_mask(torch.tensor([300.0]).bfloat16(), dtype=torch.bool).sum() == 300
