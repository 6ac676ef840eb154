import copy
import pickle

import pytest
import torch
from torch import nn

import lengthwise as lw
from lengthwise.errors import ConfigError, LengthError


def frames(*counts):
    torch.manual_seed(0)
    return lw.PaddedData.from_counts(torch.randn(len(counts), 4, max(counts)), counts, 2)


def alone(module, padded):
    return [module(row[None])[0] for row in padded.unpad()]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv1d(4, 4, 12, 6, 3), nn.ConvTranspose1d(4, 4, 12, 6, 3)
        self.wide = nn.Conv1d(4, 4, 61, padding=30)

    def forward(self, x):
        padded = nn.functional.pad(x, (0, -x.shape[2] % 6))
        return self.up(self.down(padded).relu())[..., : x.shape[2]] + self.wide(x)


class SameAsTensorFlow(nn.Conv1d):
    def forward(self, x):
        total = max(self.kernel_size[0] - (x.shape[2] % self.stride[0] or self.stride[0]), 0)
        return super().forward(nn.functional.pad(x, (total // 2, total - total // 2)))


class Positional(nn.Module):
    def forward(self, x):
        return x + torch.arange(x.shape[2]).sin()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.rnn = nn.Conv1d(4, 4, 7, 3), nn.GRU(4, 4, batch_first=True)

    def forward(self, x):
        return self.rnn(self.conv(x).mT)[0]


class Scales(nn.Conv1d):
    def forward(self, x):
        pooled = [(n, nn.functional.avg_pool1d(x, n, ceil_mode=True)) for n in (2, 3)]
        return super().forward(x) + sum(
            each.repeat_interleave(n, 2)[..., : x.shape[2]] for n, each in pooled
        )


class InBlocks(nn.Conv1d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (0, -x.shape[2] % 64)))


BOUNDED = {
    "branches with other strides": lambda: Scales(4, 4, 9, padding=4),
    "padding to a multiple": lambda: InBlocks(4, 4, 8, 4, 2),
    "inner strides": UNet,
    "padding that depends on the length": lambda: SameAsTensorFlow(4, 4, 7, 4),
    "reflected on the left": lambda: nn.Sequential(
        nn.ReflectionPad1d((40, 0)), nn.Conv1d(4, 4, 41)
    ),
    "upsampling": lambda: nn.ConvTranspose1d(4, 2, 16, 8, 4),
    "batch norm in eval mode": lambda: nn.Sequential(nn.Conv1d(4, 4, 3, 2), nn.BatchNorm1d(4)),
}


@pytest.mark.parametrize("name", BOUNDED)
@pytest.mark.parametrize("size", [1, 500])
@pytest.mark.filterwarnings("error")
def test_bounded_spans_give_the_whole(name, size):
    module, padded = BOUNDED[name]().eval(), frames(2003, 1999, 60, 1400)
    result = lw.chunked(module, size)(padded)
    for ours, whole in zip(result.unpad(), alone(module, padded), strict=True):
        torch.testing.assert_close(ours, whole, rtol=0, atol=1e-5)
    assert torch.equal(result.data, result.cleared().data)


def test_chunks_are_batched_and_about_as_long_as_asked():
    module, shapes = nn.Conv1d(4, 4, 9, 4), []
    chunks = lw.chunked(module, 1000)
    chunks(frames(5000))
    module.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    chunks(frames(100_000))
    assert {(rows <= 16, 990 <= width <= 1000) for rows, _, width in shapes[-6:]} == {(True, True)}
    assert len([each for each in shapes if each[2] >= 990]) < 15


def test_gradients_are_those_of_the_whole():
    module, padded = nn.Conv1d(4, 4, 9, 4, 2), frames(3000)
    ours = torch.autograd.grad(lw.chunked(module, 300)(padded).data.square().mean(), module.weight)
    whole = torch.autograd.grad(module(padded.data).square().mean(), module.weight)
    torch.testing.assert_close(ours, whole)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Recurrent(), r"layer 'rnn' \(GRU\) reads the whole input"),
        (nn.Sequential(nn.Conv1d(4, 4, 5, 2), nn.GroupNorm(2, 4)), r"layer '1' \(GroupNorm\)"),
        (Positional(), "depend on the place"),
        (lambda x: x * (torch.arange(x.shape[2]) % 2 - 0.5), "depend on the place"),
        (lambda x: nn.functional.adaptive_avg_pool1d(x, x.shape[2] // 4), "on its length"),
        (lambda x: x * (torch.arange(x.shape[2]) < 9), "do not repeat"),
        (lambda x: x * 1000 / x.shape[2], "on its length"),
        (nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"), "far end"),
    ],
)
def test_what_is_not_bounded_asks_for_an_overlap_and_says_so(module, cause):
    padded = frames(3001, 1777).with_clock(100, 5)
    with pytest.raises(ConfigError, match=f"{cause}.*give chunked an overlap"):
        lw.chunked(module, 400)(padded)
    whole = lw.Chain(module)(padded)
    for overlap in (0, 100):
        with pytest.warns(UserWarning, match=f"approximate: .*{cause}"):
            result = lw.chunked(module, 400, overlap)(padded)
        assert torch.equal(result.host_counts, whole.host_counts)
        assert torch.equal(result.times(), whole.times())


@pytest.mark.filterwarnings("ignore:In chunks")
def test_an_overlap_lets_a_recurrent_layer_settle():
    module, padded = Recurrent(), frames(3001)
    errors = [
        (lw.chunked(module, 400, overlap)(padded).data - module(padded.data)).abs().max()
        for overlap in (0, 200)
    ]
    assert errors[0] > 0.05 > 1e-4 > errors[1]


def test_it_follows_the_modules_mode_and_can_be_copied():
    chunks, padded = lw.chunked(nn.BatchNorm1d(4), 100), frames(500)
    with pytest.raises(ConfigError, match=r"call eval\(\)"):
        chunks(padded)
    result = chunks.eval()(padded)
    for twin in (copy.deepcopy(chunks), pickle.loads(pickle.dumps(chunks))):
        assert torch.equal(twin(padded).data, result.data)


def test_wrong_calls_say_what_is_wrong():
    conv = nn.Conv1d(4, 4, 50)
    for size, overlap in ((30.0, None), (0, None), (100, 100), (100, -1)):
        with pytest.raises(ConfigError, match="overlap|size"):
            lw.chunked(conv, size, overlap)
    with pytest.raises(LengthError, match="at least 50 steps, but got 9 for utterance 1"):
        lw.chunked(conv, 100)(frames(500, 9))
    with pytest.raises(LengthError, match="pools time away"):
        lw.chunked(lambda x: x.mean(2), 100)(frames(500))
    with pytest.raises(LengthError, match="cuts a long input short"):
        lw.chunked(lambda x: x[..., :3000], 100)(frames(5000))
