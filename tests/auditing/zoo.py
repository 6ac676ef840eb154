"""Modules with planted faults, and sound ones. All take batch × time × 8 features."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import lengthwise as lw
from lengthwise import PaddedData

C = 8
COUNTS = [48, 29, 42, 13]


def batch(counts=COUNTS, dtype=torch.float32):
    data = torch.randn(len(counts), max(counts), C, generator=torch.Generator().manual_seed(1))
    ids = [f"utt{item}" for item in range(len(counts))]
    return PaddedData.from_counts((data + 0.5).to(dtype), counts, ids=ids).cleared()


class Net(nn.Module):
    """Named children, and a forward given as a function of the module and the input."""

    def __init__(self, run, **children):
        super().__init__()
        self.run = run
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.run(self, x)


class Counted(Net):
    def forward(self, x, lengths):
        return self.run(self, x, lengths)


class Masked(Net):
    def forward(self, x, attention_mask):
        return self.run(self, x, attention_mask)


class Padded(Net):
    def forward(self, x: PaddedData):
        return self.run(self, x)


def op(function):
    return Net(lambda self, x: function(x))


def counted(run, **children):
    return lw.WithCounts(Counted(run, **children))


def relative(run, **children):
    return lw.WithRelative(Counted(run, **children))


def linear():
    return nn.Linear(C, C)


def conv(*args, **kwargs):
    return nn.Conv1d(C, C, *args, **kwargs)


def flip():
    return op(lambda x: x.transpose(1, 2))


def between(*stages):
    """The stages, from "1" on, between two harmless layers."""
    return nn.Sequential(linear(), *stages, linear())


def channels_first(*stages):
    """The stages, from "2" on, with time last."""
    return between(flip(), *stages, flip())


def keep(x, counts):
    return (torch.arange(x.shape[1], device=x.device) < counts[:, None])[..., None]


def masked_mean(self, x, counts):
    return (x * keep(x, counts)).sum(1) / counts[:, None]


def relative_mean(self, x, lengths):
    return masked_mean(self, x, (lengths * x.shape[1]).round())


def over_time(layer, x):
    return layer(x.transpose(1, 2)).transpose(1, 2)


def stretch(x, rate):
    return over_time(lambda y: y[..., (torch.arange(int(y.shape[2] / rate)) * rate).long()], x)


def random_speed(self, x):
    return stretch(x, (1.0, 0.8, 1.25)[torch.randint(3, ())]) if self.training else x


def packed(self, x, counts):
    sequence = pack_padded_sequence(x, counts.cpu(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(self.rnn(sequence)[0], batch_first=True)[0]


def halver(formula):
    return Counted(lambda m, x, n: (over_time(m.conv, x), formula(n)), conv=conv(3, stride=2))


def two_in_turn(self, x, counts):
    return self.second(*self.first(x, counts))


def attention(**options):
    return nn.MultiheadAttention(C, 2, **options)


def transformer(**options):
    return nn.TransformerEncoderLayer(C, 2, 16, batch_first=True, **options)


def rnn(kind=nn.GRU, **options):
    return kind(C, C // 2 if options.get("bidirectional") else C, **options)


def twice(self, x):
    return over_time(self.conv, over_time(self.conv, x))


def in_place(self, x):
    x = self.proj(x)
    self.act(x)
    return self.out(over_time(self.norm, x).relu_())


def by_heads(self, x):
    heads = x.unflatten(2, (2, -1)).transpose(1, 2).flatten(0, 1)
    weights = self.softmax(heads @ heads.transpose(1, 2))
    return (weights @ heads).unflatten(0, (len(x), 2)).transpose(1, 2).flatten(2)


def step_by_step(self, x):
    states = [x.new_zeros(len(x), C)]
    for frame in x.unbind(1):
        states.append(self.cell(frame, states[-1]))
    return torch.stack(states[1:], 1)


def reverse_real_frames(x, counts):
    order = (counts[:, None] - 1 - torch.arange(x.shape[1], device=x.device)) % x.shape[1]
    return x.gather(1, order[..., None].expand_as(x))


def real_frames_only(self, x, counts):
    real = keep(x, counts)[..., 0]
    frames = self.proj(x[real])
    return frames.new_zeros(x.shape).index_put((real,), frames)


def masked_batch_norm(self, x, counts):
    if not self.training:
        return x
    real = x[keep(x, counts)[..., 0]]
    return (x - real.mean(0)) / real.std(0)


def one_by_one(self, x, counts):
    rows = [over_time(self.norm, row[None, :n])[0] for row, n in zip(x, counts, strict=True)]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def stale(speed):
    return counted(lambda m, x, n: m.pool(m.speed(x), n), speed=speed, pool=Counted(masked_mean))


def leak(*stages, source="padding"):
    return [("leak", stage, source) for stage in stages]


def drift(*stages):
    return [("drift", stage, None) for stage in stages]


OTHERS, NON_FINITE = "other utterances", "non-finite padding"

# By name: how to build the module, and its faults in order. A name that ends in "training" is
# audited in training mode.
FAULTY = {
    "padded convolution": (lambda: channels_first(conv(3, padding=1)), leak("2")),
    "second of two convolutions": (
        lambda: nn.Sequential(flip(), conv(3, padding=1), conv(3, padding=1)),
        leak("2"),
    ),
    "reflected edge": (
        lambda: nn.Sequential(flip(), conv(5, padding=2, padding_mode="reflect")),
        leak("1"),
    ),
    "transposed convolution": (lambda: channels_first(nn.ConvTranspose1d(C, C, 4, 2)), leak("2")),
    "pooling with ceil_mode": (lambda: channels_first(nn.AvgPool1d(4, ceil_mode=True)), leak("2")),
    "group norm": (lambda: channels_first(nn.GroupNorm(2, C)), leak("2")),
    "instance norm": (lambda: channels_first(nn.InstanceNorm1d(C)), leak("2")),
    "mean over time": (lambda: between(op(lambda x: x.mean(1))), leak("1")),
    "adaptive pooling": (lambda: channels_first(nn.AdaptiveAvgPool1d(3)), leak("2")),
    "last frame": (lambda: between(op(lambda x: x[:, -1])), leak("1")),
    "softmax over time": (lambda: between(nn.Softmax(1)), leak("1")),
    "reversal": (lambda: between(op(lambda x: x.flip(1))), leak("1")),
    "position as a fraction": (
        lambda: between(op(lambda x: x + torch.linspace(0, 1, x.shape[1]).to(x)[:, None])),
        leak("1"),
    ),
    "bidirectional LSTM": (
        lambda: Net(
            lambda m, x: m.out(m.rnn(x)[0]),
            rnn=rnn(nn.LSTM, bidirectional=True, batch_first=True),
            out=linear(),
        ),
        leak("rnn"),
    ),
    "last state, time first": (
        lambda: Net(lambda m, x: m.out(m.rnn(x.transpose(0, 1))[1][0]), rnn=rnn(), out=linear()),
        leak("rnn"),
    ),
    "unmasked attention": (lambda: between(transformer()), leak("1.self_attn")),
    "attention merged with the batch": (
        lambda: between(Net(by_heads, softmax=nn.Softmax(-1))),
        leak("1.softmax"),
    ),
    "mask ignored": (
        lambda: Masked(lambda m, x, mask: {"logits": m.layer(x)}, layer=transformer()),
        leak("layer.self_attn"),
    ),
    "own code before a child": (
        lambda: between(Net(lambda m, x: m.proj(x - x.mean(1, keepdim=True)), proj=linear())),
        leak("1"),
    ),
    "own code of the root": (lambda: Net(lambda m, x: m.proj(x).std(1), proj=linear()), leak("")),
    "own code and a child": (
        lambda: between(
            Net(lambda m, x: over_time(m.norm, x.flip(1).cumsum(1)), norm=nn.GroupNorm(1, C))
        ),
        leak("1", "1.norm"),
    ),
    "inside a residual block": (
        lambda: between(Net(lambda m, x: x + m.body(x), body=channels_first(conv(3, padding=1)))),
        leak("1.body.2"),
    ),
    "beside an unused last state": (
        lambda: Net(
            lambda m, x: m.norm(m.rnn(x)[0]), rnn=rnn(batch_first=True), norm=nn.Softmax(1)
        ),
        leak("norm"),
    ),
    "second call of a module": (lambda: Net(twice, conv=conv(3, padding=1)), leak("conv")),
    "among work in place": (
        lambda: Net(
            in_place, proj=linear(), act=nn.ReLU(True), norm=nn.GroupNorm(1, C), out=linear()
        ),
        leak("norm"),
    ),
    "three independent leaks": (
        lambda: channels_first(nn.GroupNorm(1, C), conv(1), conv(3, padding=1), nn.Softmax(2)),
        leak("2", "4", "5"),
    ),
    "leak behind dither": (
        lambda: between(op(lambda x: (x + torch.randn_like(x)).flip(1).cumsum(1))),
        leak("1"),
    ),
    "mean over the batch": (lambda: between(op(lambda x: x - x.mean(0))), leak("1", source=OTHERS)),
    "peak of the batch": (lambda: between(op(lambda x: x / x.max())), leak("1", source=OTHERS)),
    "batch_first forgotten": (
        lambda: Net(lambda m, x: m.rnn(x)[0], rnn=rnn()),
        leak("rnn", source=OTHERS),
    ),
    "batch norm with no running statistics": (
        lambda: channels_first(nn.BatchNorm1d(C, track_running_stats=False)),
        leak("2", source=OTHERS),
    ),
    "logarithm of zero": (
        lambda: nn.Sequential(op(torch.square), op(torch.log), linear()),
        leak("1", source=NON_FINITE),
    ),
    "NaN masked by multiplying": (
        lambda: counted(
            lambda m, x, n: m.pool(m.proj(m.unit(x)), n),
            unit=op(lambda x: x / x.norm(dim=2, keepdim=True)),
            proj=linear(),
            pool=Counted(masked_mean),
        ),
        leak("unit", source=NON_FINITE),
    ),
    "wrong formula": (
        lambda: counted(two_in_turn, first=halver(lambda n: n // 2), second=Counted(masked_mean)),
        drift("first"),
    ),
    "wrong formula, handed on": (
        lambda: counted(
            two_in_turn, first=halver(lambda n: n // 2), second=halver(lambda n: (n - 1) // 2)
        ),
        drift("first"),
    ),
    "two wrong formulas": (
        lambda: counted(
            two_in_turn, first=halver(lambda n: n // 2 - 2), second=halver(lambda n: n // 2 - 2)
        ),
        drift("first", "second"),
    ),
    "formula in the caller": (
        lambda: counted(
            lambda m, x, n: m.pool(over_time(m.conv, x), n - 1),
            conv=conv(5),
            pool=Counted(masked_mean),
        ),
        drift(""),
    ),
    "relative lengths reused": (
        lambda: relative(
            lambda m, x, r: m.pool(over_time(m.conv, x), r),
            conv=conv(9),
            pool=Counted(relative_mean),
        ),
        drift("conv"),
    ),
    "counts stale after slowing down": (
        lambda: stale(op(lambda x: stretch(x, 0.8))),
        drift("speed"),
    ),
    "counts stale after speeding up": (
        lambda: stale(op(lambda x: stretch(x, 1.25))),
        drift("speed"),
    ),
    "stale PaddedData": (
        lambda: lw.Chain(
            linear(), Padded(lambda m, p: PaddedData.from_counts(stretch(p.data, 0.8), p.counts))
        ),
        drift("1"),
    ),
    "mask subsampled wrongly": (
        lambda: Masked(
            lambda m, x, mask: m.layer(
                over_time(m.conv, x), src_key_padding_mask=mask[:, :-4] == 0
            ),
            conv=conv(5),
            layer=transformer(),
        ),
        drift(""),
    ),
    "packed with wrong counts": (
        lambda: counted(lambda m, x, n: packed(m, x[:, ::2], n // 2), rnn=rnn(bidirectional=True)),
        drift(""),
    ),
    "drift and an unrelated leak": (
        lambda: counted(
            lambda m, x, n: m.half_rate(over_time(m.norm, x), n),
            norm=nn.GroupNorm(1, C),
            half_rate=halver(lambda n: n // 2),
        ),
        leak("norm") + drift("half_rate"),
    ),
    "batch norm in training": (lambda: channels_first(nn.BatchNorm1d(C)), leak("2")),
    "flattened batch norm after dropout in training": (
        lambda: Net(
            lambda m, x: m.norm(m.drop(x).flatten(0, 1)).view(x.shape),
            drop=nn.Dropout(0.5),
            norm=nn.BatchNorm1d(C),
        ),
        leak("norm"),
    ),
    "random speed in training": (lambda: stale(Net(random_speed)), drift("speed")),
}

SOUND = {
    "linear layers": lambda: between(nn.GELU()),
    "layer norm": lambda: between(nn.LayerNorm(C)),
    "plain function": lambda: torch.tanh,
    "unpadded convolutions": lambda: channels_first(conv(3, stride=2), nn.ReLU(True), conv(3)),
    "padded convolution on zeros": lambda: nn.Sequential(flip(), conv(5, padding=2)),
    "causal convolution": lambda: channels_first(nn.ConstantPad1d((4, 0), 0.0), conv(5)),
    "weight norm": lambda: channels_first(nn.utils.parametrizations.weight_norm(conv(3))),
    "max pooling": lambda: channels_first(nn.MaxPool1d(2)),
    "batch norm in eval mode": lambda: channels_first(nn.BatchNorm1d(C)),
    "frame stacking": lambda: op(lambda x: x.unfold(1, 3, 3).flatten(2)),
    "huge values": lambda: between(op(lambda x: x * 1e6)),
    "tiny values": lambda: nn.Sequential(linear(), op(lambda x: x * 1e-9)),
    "cancellation": lambda: between(op(lambda x: F.layer_norm(x.float(), (C,)).mean(2, True) + x)),
    "time first": lambda: Net(lambda m, x: m.rnn(x.transpose(0, 1))[0], rnn=rnn()),
    "bare GRU": lambda: rnn(batch_first=True),
    "loop over frames": lambda: Net(step_by_step, cell=nn.RNNCell(C, C)),
    "loop over utterances": lambda: counted(one_by_one, norm=nn.GroupNorm(1, C)),
    "time merged with the batch": lambda: Net(lambda m, x: m.proj(x.flatten(0, 1)), proj=linear()),
    "real frames gathered": lambda: counted(real_frames_only, proj=linear()),
    "careless squeeze": lambda: between(op(lambda x: x[..., None].squeeze())),
    "packed bidirectional GRU": lambda: counted(packed, rnn=rnn(bidirectional=True)),
    "reversal of real frames": lambda: counted(lambda m, x, n: reverse_real_frames(x, n)),
    "leak that is undone": lambda: Net(
        lambda m, x: m.back(m.proj(m.there(x))),
        there=op(lambda x: x.flip(1)),
        proj=linear(),
        back=op(lambda x: x.flip(1)),
    ),
    "masked mean, counts": lambda: counted(masked_mean),
    "masked mean, relative": lambda: relative(relative_mean),
    "masked attention": transformer,
    "attention weights": lambda: Masked(
        lambda m, x, mask: m.attend(x, x, x, key_padding_mask=mask == 0),
        attend=attention(batch_first=True),
    ),
    "right formulas": lambda: counted(
        two_in_turn, first=halver(lambda n: (n - 1) // 2), second=halver(lambda n: (n - 1) // 2)
    ),
    "counts that the callee converts": lambda: counted(
        lambda m, x, n: m.pool(x[:, ::2], n),
        pool=Counted(lambda m, x, n: masked_mean(m, x, (n + 1) // 2)),
    ),
    "padded to a fixed size": lambda: counted(
        lambda m, x, n: (m.proj(F.pad(x, (0, 0, 0, 64 - x.shape[1]))), n), proj=linear()
    ),
    "padded to a multiple": lambda: counted(
        lambda m, x, n: (F.pad(x, (0, 0, 0, -x.shape[1] % 8)), n)
    ),
    "class labels beside features": lambda: op(lambda x: (x * 2, x[:, 0].argmax(1))),
    "NaN that is cleared": lambda: lw.Chain(lambda x: x / x.norm(dim=2, keepdim=True), linear()),
    "chain of padded convolutions": lambda: lw.Chain(
        flip(), conv(3, 2, 1), nn.ReLU(), conv(3, 2, 1), flip(), linear()
    ),
    "dither": lambda: between(op(lambda x: x + torch.randn_like(x) + torch.rand(x.shape).to(x))),
    "dropout that is always on": lambda: between(op(lambda x: F.dropout(x, 0.5, training=True))),
    "dropout in training": lambda: between(nn.Dropout(0.5), nn.Dropout1d(0.5)),
    "attention dropout in training": lambda: transformer(dropout=0.5),
    "recurrent dropout in training": lambda: Net(
        lambda m, x: m.rnn(x)[0], rnn=rnn(num_layers=2, dropout=0.5, batch_first=True)
    ),
    "time mask in training": lambda: between(
        op(lambda x: x.index_fill(1, torch.tensor(random.randrange(x.shape[1])).to(x.device), 0))
    ),
    "masked batch statistics in training": lambda: counted(masked_batch_norm),
    "batch norm after pooling in training": lambda: counted(
        lambda m, x, n: m.norm(masked_mean(m, x, n)), norm=nn.BatchNorm1d(C)
    ),
    "lengthwise layers in training": lambda: lw.Chain(
        lw.nn.SpecAugment(), lw.nn.BatchNorm(C), lw.nn.GlobalNorm(C), linear()
    ),
}


def build(name, make):
    module = make()
    return module.train(name.endswith("training")) if isinstance(module, nn.Module) else module
