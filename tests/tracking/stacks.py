"""Random stacks of layers, from batch × samples to batch × channels × time."""

import torch
import torchaudio.transforms as T
from torch import nn
from torch.nn import functional as F

CHANNELS = 4
RATES = (8000, 11025, 16000, 22050, 44100, 48000)


class Residual(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.conv = nn.Conv1d(CHANNELS, CHANNELS, kernel, padding="same")

    def forward(self, x):
        return x + self.conv(x).tanh()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(CHANNELS, CHANNELS // 2, bidirectional=True)

    def forward(self, x):
        return self.rnn(x.permute(2, 0, 1))[0].permute(1, 2, 0)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _front_end(rng):
    n_fft = rng.choice([200, 256, 400, 511])
    options = {
        "n_fft": n_fft,
        "win_length": rng.randint(n_fft // 2, n_fft),
        "hop_length": rng.randint(80, 250),
        "center": rng.random() < 0.5,
        "pad": rng.choice([0, 0, 7]),
    }
    kernel = rng.randint(100, 400)
    return rng.choice(
        [
            lambda: [T.MelSpectrogram(n_mels=CHANNELS, **options), Apply(torch.log1p)],
            lambda: [T.Spectrogram(power=1, **options), Apply(lambda x: x[:, 1 : CHANNELS + 1])],
            lambda: [
                Apply(lambda x: x.unsqueeze(1)),
                nn.Conv1d(1, CHANNELS, kernel, options["hop_length"], rng.randint(0, kernel // 2)),
            ],
        ]
    )()


def _stacking(size, pads):
    def stack(x):
        if pads and x.shape[1] % size:
            x = F.pad(x, (0, 0, 0, -x.shape[1] % size))
        return x[:, : x.shape[1] // size * size].reshape(len(x), -1, CHANNELS * size)

    return [
        Apply(lambda x: x.mT),
        Apply(stack),
        nn.Linear(CHANNELS * size, CHANNELS),
        Apply(lambda x: x.mT),
    ]


def _block(rng):
    kernel, stride, dilation = rng.randint(1, 5), rng.randint(1, 3), rng.randint(1, 3)
    padding, ceil_mode = rng.randint(0, kernel // 2), rng.random() < 0.5
    mode = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    size = (CHANNELS, CHANNELS, kernel, stride)
    return rng.choice(
        [
            lambda: [nn.Conv1d(*size, rng.randint(0, 4), dilation, padding_mode=mode)],
            lambda: [nn.ConvTranspose1d(*size, padding, rng.randrange(stride), dilation=dilation)],
            lambda: [nn.MaxPool1d(kernel, stride, padding, ceil_mode=ceil_mode)],
            lambda: [nn.AvgPool1d(kernel, stride, padding, ceil_mode, rng.random() < 0.5)],
            lambda: _stacking(stride + 1, ceil_mode),
            lambda: [
                Apply(lambda x: x.mT[:, None]),
                nn.Conv2d(1, 1, (kernel, 3), (stride, 1), (padding, 1)),
                Apply(lambda x: x[:, 0].mT),
            ],
            lambda: [Residual(kernel)],
            lambda: [Recurrent(rng.choice([nn.LSTM, nn.GRU]))],
            lambda: [Apply(lambda x: x[..., padding::stride])],
            lambda: [nn.Upsample(scale_factor=rng.choice([0.7, 1.5, 2]), mode="linear")],
            lambda: [nn.GroupNorm(2, CHANNELS)],
        ]
    )()


def random_stack(rng):
    stages = [T.Resample(16000, rng.choice(RATES))] if rng.random() < 0.5 else []
    stages += _front_end(rng)
    for _ in range(rng.randint(1, 4)):
        stages += _block(rng)
    return stages


def main_tensor(output):
    return output[0] if isinstance(output, tuple) else output
