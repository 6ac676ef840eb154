import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lengthwise import batch_pad_right, pad_right_to
from lengthwise.errors import LengthError


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5).filter(any), st.booleans())
def test_constant_padding_equals_speechbrains(counts, stereo):
    theirs = pytest.importorskip("speechbrain.utils.data_utils")
    items = [torch.randn(count, 2) if stereo else torch.randn(count) for count in counts]
    torch.testing.assert_close(
        batch_pad_right(items, value=-3), theirs.batch_pad_right(items, value=-3), rtol=0, atol=0
    )
    target = [size + 2 for size in items[0].shape]
    torch.testing.assert_close(
        pad_right_to(items[0], target), theirs.pad_right_to(items[0], target)
    )


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_the_other_modes_equal_numpys(mode, numpy_mode):
    items = [torch.randn(count) for count in (11, 3, 1)]
    for row, item in zip(batch_pad_right(items, mode)[0], items, strict=True):
        assert row.tolist() == np.pad(item.numpy(), (0, 11 - len(item)), numpy_mode).tolist()


def test_empty_targets_work_and_do_not_turn_ids_into_floats():
    data, lengths = batch_pad_right([torch.tensor([]), torch.tensor([4, 2])])
    assert (data.dtype, lengths.tolist()) == (torch.int64, [0.0, 1.0])
    data, lengths = batch_pad_right([torch.tensor([]), torch.tensor([])])
    assert (data.shape, lengths.tolist()) == ((2, 0), [0.0, 0.0])


def test_channel_first_audio_is_noticed():
    with pytest.raises(LengthError, match="Time comes first"):
        batch_pad_right([torch.zeros(2, 16000), torch.zeros(2, 9600)])
    with pytest.warns(UserWarning, match="channel-first"):
        batch_pad_right([torch.zeros(2, 16000), torch.zeros(2, 16000)])


def test_what_cannot_be_padded_is_refused():
    with pytest.raises(LengthError, match="empty list"):
        batch_pad_right([])
    with pytest.raises(LengthError, match="none of them smaller"):
        pad_right_to(torch.zeros(3), (2,))
    with pytest.raises(ValueError, match="Unknown padding mode"):
        pad_right_to(torch.zeros(3), (4,), mode="mirror")
