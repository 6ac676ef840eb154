import pytest
import torch
from torch import nn

import lengthwise as lw
from lengthwise.testing import assert_padding_invariant
from tests.auditing import zoo


def test_a_sound_layer_passes_on_a_batch_or_a_list():
    layer = lw.nn.UtteranceNorm()
    assert assert_padding_invariant(layer, zoo.batch(), nan=True).utterances == 4
    assert assert_padding_invariant(layer, zoo.batch().unpad()).utterances == 4


def test_a_leak_fails_with_the_report_unless_it_is_ignored():
    module = zoo.between(nn.Softmax(1))
    with pytest.raises(AssertionError, match=r"leak in 1 \(Softmax\)"):
        assert_padding_invariant(module, zoo.batch())
    assert_padding_invariant(module, zoo.batch(), ignore="1")


def test_a_layer_that_knows_the_lengths_may_not_rely_on_zeros():
    module = zoo.counted(lambda m, x, n: x.sum(1) / n[:, None])
    with pytest.raises(AssertionError, match="With garbage in the padding"):
        assert_padding_invariant(module, zoo.batch())
    assert_padding_invariant(module, zoo.batch(), garbage=False)


def test_nan_fails_masking_by_multiplication_only_when_asked_for():
    module = zoo.counted(zoo.masked_mean)
    assert_padding_invariant(module, zoo.batch())
    with pytest.raises(AssertionError, match="With NaN in the padding"):
        assert_padding_invariant(module, zoo.batch(), nan=True)


def test_it_does_not_pass_vacuously():
    with pytest.raises(AssertionError, match="no padding"):
        assert_padding_invariant(nn.Softmax(1), [torch.ones(5, 2)] * 2)
    with pytest.raises(AssertionError, match="(?s)Not every utterance.*'utt3'"):
        assert_padding_invariant(zoo.channels_first(zoo.conv(20)), zoo.batch())
