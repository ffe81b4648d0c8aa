"""Fast-U2++, the streaming conformer whose bottleneck features (BNF) carry what is said."""

from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.attention import HIDDEN, attend, scores, split_heads
from meanvc_core.nn.meanflow.fbank import SPAN_FRAMES
from meanvc_core.nn.sequence import Past, windows

BNF_WIDTH, FEED_WIDTH, TAPS, SUBSAMPLED_BINS = 256, 2048, 9, 19
CACHED_CHUNKS = 2
# Positions are absolute, and the decoders were trained on the first 9.6 s of each utterance. So
# a stream's offset rises to there and stays: it never jumps, and never leaves that range.
LAST_OFFSET = 240


class Subsampler(nn.Module):
    """Two 3 by 3 convolutions of stride 2, written as linear layers so that int8 applies."""

    patches: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(MEL_BANDS), requires_grad=False)
        self.inverse_deviation = nn.Parameter(torch.ones(MEL_BANDS), requires_grad=False)
        self.first = nn.Linear(9, BNF_WIDTH)
        self.second = nn.Linear(9 * BNF_WIDTH, BNF_WIDTH)
        self.out = nn.Linear(SUBSAMPLED_BINS * BNF_WIDTH, BNF_WIDTH)
        cells = torch.arange(SPAN_FRAMES * MEL_BANDS).reshape(SPAN_FRAMES, MEL_BANDS)
        patches = cells.unfold(0, 3, 2).unfold(1, 3, 2).unfold(1, 3, 2).permute(1, 0, 4, 2, 3)
        self.register_buffer("patches", patches.reshape(-1, 9), persistent=False)

    def forward(self, spans: Tensor) -> Tensor:
        """[B, N, 7, 80] to [B, N, 256]."""
        x = ((spans - self.mean) * self.inverse_deviation).flatten(2)[..., self.patches]
        x = self.first(x).relu().reshape(*spans.shape[:2], SUBSAMPLED_BINS, -1)
        embedded: Tensor = self.out(self.second(x).relu().flatten(2)) * BNF_WIDTH**0.5
        return embedded


class FeedForward(nn.Module):
    """Half of one, as a conformer layer adds before and after the rest."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(BNF_WIDTH)
        self.up = nn.Linear(BNF_WIDTH, FEED_WIDTH)
        self.down = nn.Linear(FEED_WIDTH, BNF_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        fed: Tensor = self.down(functional.silu(self.up(self.norm(x))))
        return x + 0.5 * fed


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(BNF_WIDTH)
        self.query = nn.Linear(BNF_WIDTH, BNF_WIDTH)
        self.key_value = nn.Linear(BNF_WIDTH, 2 * BNF_WIDTH)
        self.position = nn.Linear(BNF_WIDTH, BNF_WIDTH)
        self.content_bias = nn.Parameter(torch.zeros(BNF_WIDTH))
        self.position_bias = nn.Parameter(torch.zeros(BNF_WIDTH))
        self.out = nn.Linear(BNF_WIDTH, BNF_WIDTH)

    def forward(self, x: Tensor, places: Tensor, bias: Tensor, past: Past) -> tuple[Tensor, Past]:
        """`places` is [B, chunks, window, 256]: the position vector of each key."""
        chunk, y = x.shape[1] // places.shape[1], self.norm(x)
        recent, past = windows(self.key_value(y), past, places.shape[2], stride=chunk)
        keys, values = split_heads(recent).chunk(2, 2)
        queries = self.query(y)
        placed = scores(queries + self.position_bias, split_heads(self.position(places)), chunk)
        y = attend(queries + self.content_bias, keys, values, chunk, placed + bias)
        return x + self.out(y), past


class Convolution(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(BNF_WIDTH)
        self.up = nn.Linear(BNF_WIDTH, 2 * BNF_WIDTH)
        self.taps = nn.Parameter(torch.randn(TAPS, BNF_WIDTH) / TAPS)
        self.bias = nn.Parameter(torch.zeros(BNF_WIDTH))
        self.inner_norm = nn.LayerNorm(BNF_WIDTH)
        self.down = nn.Linear(BNF_WIDTH, BNF_WIDTH)

    def forward(self, x: Tensor, past: Past) -> tuple[Tensor, Past]:
        # The past is kept after the gate, less what the gate makes of the zeros before a stream.
        at_rest = functional.glu(self.up.bias)
        recent, past = windows(functional.glu(self.up(self.norm(x))) - at_rest, past, TAPS)
        y = (recent * self.taps).sum(2) + (self.bias + at_rest * self.taps.sum(0))
        return x + self.down(functional.silu(self.inner_norm(y))), past


class LayerState(NamedTuple):
    attention: Past = None
    convolution: Past = None


ConformerState: TypeAlias = tuple[LayerState, ...] | None


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_feed, self.last_feed = FeedForward(), FeedForward()
        self.attention, self.convolution = Attention(), Convolution()
        self.norm = nn.LayerNorm(BNF_WIDTH)

    def forward(
        self, x: Tensor, places: Tensor, bias: Tensor, state: LayerState
    ) -> tuple[Tensor, LayerState]:
        x, attention = self.attention(self.first_feed(x), places, bias, state.attention)
        x, convolution = self.convolution(x, state.convolution)
        return self.norm(self.last_feed(x)), LayerState(attention, convolution)


class Conformer(nn.Module):
    """A chunk sees itself and the two before it. Zeros at positions from 0 on count as frames."""

    def __init__(self, layer_count: int, chunk: int, first_offset: int) -> None:
        super().__init__()
        self.chunk, self.first_offset, self.last_offset = chunk, first_offset, LAST_OFFSET
        self.subsampler = Subsampler()
        self.layers = nn.ModuleList(Layer() for _ in range(layer_count))
        self.norm = nn.LayerNorm(BNF_WIDTH)

    def forward(
        self, spans: Tensor, position: Tensor, state: ConformerState = None
    ) -> tuple[Tensor, ConformerState]:
        """Whole chunks of spans [B, N, 7, 80], after `position` [B] others, to [B, N, 256]."""
        count = partial(torch.arange, device=spans.device)
        starts = self.first_offset + count(0, spans.shape[1], self.chunk)
        offsets = (position[:, None] + starts).clamp(max=self.last_offset)
        keys_at = offsets[..., None] + count(-CACHED_CHUNKS * self.chunk, self.chunk)
        angles = keys_at[..., None] * 10000 ** -(count(0, BNF_WIDTH, 2) / BNF_WIDTH)
        places = torch.stack([angles.sin(), angles.cos()], -1).flatten(3)
        bias = (keys_at < 0)[:, :, None, None] * HIDDEN

        x, states = self.subsampler(spans), list(state or [LayerState()] * len(self.layers))
        for index, layer in enumerate(self.layers):
            x, states[index] = layer(x, places, bias, states[index])
        return self.norm(x), tuple(states)
