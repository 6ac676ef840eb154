import copy

import pytest
import torch
from torch import nn

import lengthwise as lw


def encoder():
    torch.manual_seed(0)
    front = lw.nn.Fbank(8000, n_mels=8, top_db=None)
    return lw.Chain(front, lambda x: x.mT, nn.Conv1d(8, 6, 5, stride=2), lambda x: x.mT).eval()


def audio():
    wav = lw.PaddedData.from_counts(torch.randn(2, 40000), [40000, 23111]).cleared()
    return wav.with_clock(8000, start=[0, 3600])


@pytest.mark.usefixtures("full_precision")
@torch.no_grad()
def test_chunks_times_targets_and_tokens_equal_those_on_the_host(device):
    model, wav = encoder(), audio()
    expected = model(wav)
    found = lw.chunked(copy.deepcopy(model).to(device), 8000)(wav.to(device))
    assert found.data.device.type == found.times().device.type == device.type
    torch.testing.assert_close(found.data.cpu(), expected.data, atol=1e-3, rtol=1e-4)
    assert found.times().cpu().equal(expected.times())

    turns = [[(1, 2, "ann")], [(3601, 3602.5, "bob")]]
    targets = lw.frame_targets(turns, found).data
    assert targets.device.type == device.type
    assert targets.cpu().equal(lw.frame_targets(turns, expected).data)
    tokens = [[1, 2, 2], [5]]
    assert lw.ctc.align(expected.to(device), tokens) == lw.ctc.align(expected, tokens)


@pytest.mark.parametrize(("is_two_way", "blamed"), [(False, []), (True, ["lookahead"])])
def test_lookahead_through_a_recurrent_layer(device, is_two_way, blamed):
    model = lw.nn.LSTM(8, 8, bidirectional=is_two_way).to(device).eval()
    frames = lw.PaddedData.from_counts(torch.randn(2, 50, 8), [50, 31]).cleared().to(device)
    assert [each.kind for each in lw.audit(model, frames, lookahead=0).findings] == blamed
