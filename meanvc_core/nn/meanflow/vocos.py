"""Vocos: mel frames to samples. Each frame depends on the 27 before it and the 27 after."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core import bases
from meanvc_core.bases import FILTER_BINS, FILTER_FFT, MEL_BANDS
from meanvc_core.nn.basis import Basis
from meanvc_core.nn.sequence import Past, windows
from meanvc_core.nn.vocoder import OVERLAP, overlap_add

WIDTH, HIDDEN_WIDTH, BLOCKS, SIDE = 320, 1536, 8, 3
REACH_FRAMES = (1 + BLOCKS) * SIDE
OVERLAP_LAG_SAMPLES = FILTER_FFT // 2
WINDOW_POWER = 3 / 8 * OVERLAP  # the sum of overlapping squared Hann windows
LOUDEST = 100


class Mixer(nn.Module):
    """Seven taps and a norm: [B, chunks, rows, inputs] to [B, chunks, rows - 6, 320]."""

    def __init__(self, inputs: int, groups: int = 1) -> None:
        super().__init__()
        # In two dimensions, where ONNX Runtime has its quick depthwise kernel.
        self.convolution = nn.Conv2d(inputs, WIDTH, (1, 2 * SIDE + 1), groups=groups)
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        mixed: Tensor = self.norm(self.convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        return mixed


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mixer = Mixer(WIDTH, groups=WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN_WIDTH), nn.Linear(HIDDEN_WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        fed: Tensor = self.down(functional.gelu(self.up(self.mixer(x))))
        return x[:, :, SIDE:-SIDE] + fed


class VocosState(NamedTuple):
    layers: tuple[Past, ...] = (None,) * (1 + BLOCKS)
    tails: Past = None


class Vocos(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([Mixer(MEL_BANDS), *(Block() for _ in range(BLOCKS))])
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.head = nn.Linear(WIDTH, 2 * FILTER_BINS)
        self.wave = Basis(bases.windowed_wave)

    def forward(
        self, mel: Tensor, chunk: int, future: int, state: VocosState
    ) -> tuple[Tensor, VocosState]:
        """Whole chunks of mel [B, T, 80] to samples [B, 160 T], late by `future` + 2 frames.

        Each frame comes out as it would from one pass over all the mel up to its chunk's end. A
        layer's rows are final once all that they depend on has arrived. Those are kept, the later
        ones are worked out afresh, and no row is computed that the output does not need.
        """
        x = ((mel + 1) / 2).reshape(mel.shape[0], -1, chunk, MEL_BANDS)
        first, last, pasts = -chunk, 0, list(state.layers)  # rows, counted from the chunk's end
        for index, layer in enumerate(self.layers):
            unsettled = (index + 1) * SIDE
            reach = REACH_FRAMES - unsettled  # of the layers that follow
            start, stop = -chunk - min(unsettled, future + reach), min(reach - future, 0)
            if missing := first - (start - SIDE):
                settled = x[:, :, :chunk].flatten(1, 2)
                recent, pasts[index] = windows(settled, pasts[index], missing + chunk, stride=chunk)
                x = torch.cat([recent, x[:, :, chunk:]], 2)
            x, first, last = layer(functional.pad(x, (0, 0, 0, stop + SIDE - last))), start, stop
        wave, tails = overlap_add(self.frames(self.head(self.norm(x.flatten(1, 2)))), state.tails)
        return wave / WINDOW_POWER, VocosState(tuple(pasts), tails)

    def decode(self, mel: Tensor) -> Tensor:
        """A whole utterance [B, T, 80] to [B, 160 (T - 1)] samples."""
        return self.inverse_stft(self.spectra(mel))

    def spectra(self, mel: Tensor) -> Tensor:
        x = ((mel + 1) / 2)[:, None]
        for layer in self.layers:
            x = layer(functional.pad(x, (0, 0, SIDE, SIDE)))
        spectra: Tensor = self.head(self.norm(x[:, 0]))
        return spectra

    def inverse_stft(self, spectra: Tensor) -> Tensor:
        frames = self.frames(spectra)
        power = torch.hann_window(FILTER_FFT).to(frames).square().expand_as(frames)
        wave, weight = (overlap_add(functional.pad(x, (0, 0, 0, 1)))[0] for x in (frames, power))
        return wave[:, OVERLAP_LAG_SAMPLES:] / weight[:, OVERLAP_LAG_SAMPLES:]

    def frames(self, spectra: Tensor) -> Tensor:
        """Log magnitudes and phases [B, T, 642] to windowed samples [B, T, 640]."""
        log_magnitude, phase = spectra.chunk(2, -1)
        magnitude = log_magnitude.exp().clamp(max=LOUDEST)
        frames: Tensor = self.wave(
            torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], -1)
        )
        return frames
