"""Modules with more than one argument, for `seal`, `audit` and `assert_padding_invariant`."""

import pytest
import torch
from torch import nn

import lengthwise as lw
from benchmarks.architectures import batch
from lengthwise import PaddedData
from lengthwise.errors import LengthError
from lengthwise.testing import assert_padding_invariant


class Extractor(nn.Module):
    """A mixture, an enrolment whose mean steers it, and a speaker id for each utterance."""

    def __init__(self):
        super().__init__()
        self.mix, self.enrol = nn.Conv1d(2, 4, 3, 2, 1), nn.Conv1d(2, 4, 5, 3)
        self.speakers, self.norm = nn.Embedding(5, 4), nn.GroupNorm(1, 4)

    def forward(self, mixture, enrolment, speaker, gain=1.0):
        voice = self.enrol(enrolment).mean(2) + self.speakers(speaker)
        return gain * self.norm(self.mix(mixture) * voice[:, :, None])


class Decoder(nn.Module):
    """Its result follows the second sequence."""

    def __init__(self):
        super().__init__()
        self.embed, self.attend = nn.Embedding(9, 4), nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, frames, tokens):
        return self.attend(self.embed(tokens), frames, frames)[0]


class Joiner(Decoder):
    def forward(self, frames, tokens):
        return frames.cumsum(1).flip(1)[:, :, None] + self.embed(tokens).flip(1)[:, None]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 3, padding=1)

    def forward(self, noisy, clean):
        return self.conv(self.conv(noisy) - clean)


def sound(*counts):
    return batch(list(counts), 2, time_dim=2)


def tokens(*counts):
    return PaddedData.from_counts(torch.randint(1, 9, (len(counts), max(counts))), counts).cleared()


def each_alone(module, *args, **kwargs):
    def row_of(value, row):
        if isinstance(value, PaddedData):
            return value.unpad()[row][None]
        return value[row : row + 1] if len(value) > 1 else value

    rows = range(len(args[0].data))
    return [module(*[row_of(each, row) for each in args], **kwargs)[0] for row in rows]


def test_each_sequence_has_its_own_counts():
    module = Extractor().eval()
    sealed = lw.seal(module, fallback=False)
    speakers = torch.tensor([4, 0, 2])
    # At first the two are equally long, by chance.
    for mixture, enrolment in [
        ((40, 31, 18),) * 2,
        ((25, 60, 33), (90, 11, 47)),
        ((9,) * 3, (5, 8, 20)),
    ]:
        args = sound(*mixture), sound(*enrolment), speakers
        expected = each_alone(module, *args, gain=2.0)
        torch.testing.assert_close(sealed(*args, gain=2.0).unpad(), expected)
    shared = *args[:2], torch.tensor([3])
    torch.testing.assert_close(sealed(*shared).unpad(), each_alone(module, *shared))


def test_the_result_has_the_counts_of_the_sequence_that_it_follows():
    module, args = Decoder().eval(), (batch([30, 12, 21], 4), tokens(3, 9, 6))
    output = lw.seal(module, fallback=False)(*args)
    assert output.counts.tolist() == [3, 9, 6]
    torch.testing.assert_close(output.unpad(), each_alone(module, *args))


def test_a_result_that_follows_both_is_zero_outside_either():
    module, args = Joiner().eval(), (batch([30, 12, 21], 4), tokens(3, 9, 6))
    output = lw.seal(module, fallback=False)(*args)
    for row, alone in zip(output.data, each_alone(module, *args), strict=True):
        torch.testing.assert_close(row, lw.pad_right_to(alone, row.shape)[0])


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_second_signal_that_has_to_be_as_long_is_cut_with_the_first(as_tensor):
    module, noisy, clean = Residual().eval(), sound(40, 31, 18), sound(40, 31, 18)
    sealed, second = lw.seal(module, fallback=False), clean.data if as_tensor else clean
    torch.testing.assert_close(sealed(noisy, second).unpad(), each_alone(module, noisy, clean))
    assert not lw.audit(module, noisy, second).ok
    if not as_tensor:
        with pytest.raises(LengthError, match="needs `clean` to be as long as `noisy`"):
            sealed(noisy, sound(40, 30, 18))


def test_gradients_reach_every_sequence_on_the_last_rung_too():
    def joined(first, second):
        return torch.fft.rfft(torch.cat([first, second], 2)).abs().mean(2)

    args = sound(20, 13), sound(7, 11)
    leaves = [each.data.requires_grad_() for each in args]
    with pytest.warns(UserWarning, match="each utterance alone"):
        found = torch.autograd.grad(lw.seal(joined)(*args).sum(), leaves)
    expected = torch.autograd.grad(torch.stack(each_alone(joined, *args)).sum(), leaves)
    torch.testing.assert_close(found, expected)


def test_the_audit_finds_a_leak_that_only_the_second_sequence_has():
    module, args = Extractor().eval(), (sound(30, 30, 30), sound(50, 20, 33))
    options = {"speaker": torch.tensor([4, 0, 2])}
    report = lw.audit(module, *args, kwargs=options)
    assert [(each.kind, each.stage, each.items) for each in report.findings] == [
        ("leak", "", [1, 2])
    ]
    with pytest.raises(AssertionError, match="leak"):
        assert_padding_invariant(module, *args, kwargs=options)
    assert_padding_invariant(lw.seal(module), *args, kwargs=options, nan=True)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ((sound(9, 8), torch.tensor([1, 2, 3])), "2 utterances as `enrolment` and 3 as `mixture`"),
        ((sound(9, 8, 7), torch.tensor([1, 2])), r"shape \(2,\) as `speaker`, for 3 utterances"),
    ],
)
def test_an_argument_that_is_neither_by_utterance_nor_shared_is_refused(extra, message):
    with pytest.raises(LengthError, match=message):
        lw.seal(Extractor())(sound(20, 15, 10), *extra)


def test_a_loss_that_comes_first_is_not_taken_for_the_result():
    conv = nn.Conv1d(2, 2, 3, padding=1)

    def codec(x):
        return x.square().mean(), conv(conv(x))

    padded = sound(20, 13)
    expected = each_alone(lambda x: codec(x)[1], padded)
    torch.testing.assert_close(lw.seal(codec)(padded).unpad(), expected)


def test_a_track_with_no_counts_of_its_own_is_cut_with_the_signal():
    def steered(x, pitch):
        return x * pitch.mean(2, keepdim=True)

    x, pitch = sound(40, 31, 18), sound(40, 31, 18)
    torch.testing.assert_close(
        lw.seal(steered)(x, pitch.data).unpad(), each_alone(steered, x, pitch)
    )
