"""Random networks of ordinary and awkward layers, all on batch × channels × time."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.tracking.stacks import CHANNELS, Apply, Recurrent, Residual

C = CHANNELS


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)[..., :1]


class Attend(nn.MultiheadAttention):
    def forward(self, x):
        x = x.permute(2, 0, 1)
        return super().forward(x, x, x)[0].permute(1, 2, 0)


def hooked(hook, before=False):
    layer = nn.Conv1d(C, C, 1)
    (layer.register_forward_pre_hook if before else layer.register_forward_hook)(hook)
    return layer


def padded_to_multiple(x, size):
    return F.pad(x, (0, -x.shape[2] % size)) if x.shape[2] % size else x


def ordinary(rng):
    kernel, stride = rng.randint(1, 5), rng.randint(1, 2)
    padding, mode = rng.randint(0, kernel // 2), rng.choice(["zeros", "reflect", "replicate"])
    return rng.choice(
        [
            lambda: nn.Conv1d(C, C, kernel, stride, padding, padding_mode=mode),
            lambda: nn.Conv1d(C, C, kernel),
            lambda: nn.ConvTranspose1d(C, C, kernel, stride, padding),
            lambda: nn.MaxPool1d(kernel, stride, padding, ceil_mode=rng.random() < 0.5),
            lambda: nn.AvgPool1d(kernel, stride, padding, rng.random() < 0.5),
            lambda: nn.GroupNorm(2, C),
            lambda: nn.Tanh(),
            lambda: Residual(2 * padding + 1),
            lambda: Recurrent(nn.GRU),
            lambda: Attend(C, 2),
            lambda: Apply(lambda x: x.cumsum(2) / 10),
            lambda: Apply(lambda x: x * x.mean(2, keepdim=True).sigmoid()),
        ]
    )()


def awkward(rng):
    size, limit = rng.randint(2, 7), rng.randint(20, 130)
    functions = [
        lambda x: x - x.sum(2, keepdim=True) / x.shape[2],
        lambda x: x + torch.linspace(0, 1, x.shape[2]),
        lambda x: x * x[..., x.shape[2] // 2, None].sigmoid(),
        lambda x: x * 2 if x.shape[2] > limit else x,
        lambda x: x.flip(1) if x.size(2) % size == 0 else x,
        lambda x: x + 1 if len(x[0, 0]) < limit else x,
        lambda x: x[..., ::2] if x.shape[2] > limit else x,
        lambda x: torch.fft.irfft(torch.fft.rfft(x) * 1j, x.shape[2]),
        lambda x: torch.fft.rfft(x, norm="ortho").abs(),
        lambda x: x.sort(2).values,
        lambda x: x + x.topk(2, 2).values[..., 1:],
        lambda x: x - x.quantile(0.3, 2, keepdim=True),
        lambda x: torch.cat([each.softmax(2) for each in x.split(limit // 2, 2)], 2),
        lambda x: padded_to_multiple(x, size),
        lambda x: F.pad(x, (-x.shape[2] % size, 0)),
        lambda x: F.fold(x.repeat(1, 2, 1), (1, x.shape[2] + 1), (1, 2))[:, :, 0],
        lambda x: x / x.abs().max(),
        lambda x: x + x.mean(0),
        lambda x: x[..., : int(x.shape[2] * 0.9)],
    ]
    hooks = [
        lambda: hooked(lambda module, args, y: y - y.mean(2, keepdim=True)),
        lambda: hooked(lambda module, args, y: y * 50 / y.shape[2]),
        lambda: hooked(lambda module, args: args[0].flip(2), before=True),
        lambda: hooked(lambda module, args, y: y.add_(y.amax(2, keepdim=True)) is None or None),
        lambda: hooked(lambda module, args, y: None),
    ]
    return rng.choice(hooks)() if rng.random() < 0.25 else Apply(rng.choice(functions))


def random_network(rng):
    layers = [(awkward if rng.random() < 0.35 else ordinary)(rng) for _ in range(rng.randint(1, 4))]
    if len(layers) > 2 and rng.random() < 0.5:
        layers[1:] = [rng.choice([nn.Sequential, Skip])(*layers[1:])]
    pooling = [Apply(lambda x: x.mean(2))] * (rng.random() < 0.15)
    return nn.Sequential(nn.Conv1d(C, C, 1), *layers, *pooling).eval()
