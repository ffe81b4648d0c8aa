"""The diffusion transformer block that every decoder is made of."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.nn.attention import HEAD_WIDTH, HIDDEN, Rotation, attend, split_heads
from meanvc_core.nn.sequence import Past, delayed, windows


class Reach(NamedTuple):
    """What a token sees: its chunk, and so many tokens before and after that chunk."""

    chunk: int
    before: int
    after: int

    @property
    def size(self) -> int:
        return self.before + self.chunk + self.after


class Modulation(NamedTuple):
    """Adaptive layer norm, [B, 1, width] each. It is constant over a stream, so it is made once."""

    attention_shift: Tensor
    attention_scale: Tensor
    attention_gate: Tensor
    feed_shift: Tensor
    feed_scale: Tensor
    feed_gate: Tensor


class DiTState(NamedTuple):
    keys: Past = None
    values: Past = None
    waiting_inputs: Past = None
    waiting_queries: Past = None


def plain_norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6)


class DiTBlock(nn.Module):
    """`forward` is future-receptive chunking (MeanVC 2's FRC) for a single evaluation. Decoders
    that attend otherwise call its two halves, `project` and `finish`.
    """

    def __init__(
        self, width: int, hidden: int, heads: int, style_width: int, resting_gate: int = 1
    ) -> None:
        super().__init__()
        self.resting_gate = resting_gate
        self.modulation = nn.Linear(style_width, len(Modulation._fields) * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        self.qkv = nn.Linear(width, 3 * heads * HEAD_WIDTH)
        self.q_norm = nn.RMSNorm(HEAD_WIDTH, eps=1e-6)
        self.k_norm = nn.RMSNorm(HEAD_WIDTH, eps=1e-6)
        self.out = nn.Linear(heads * HEAD_WIDTH, width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def modulate(self, style: Tensor) -> Modulation:
        shift, scale, gate, *feed = self.modulation(style).float()[:, None].chunk(6, -1)
        rest = self.resting_gate
        return Modulation(shift, 1 + scale, rest + gate, feed[0], 1 + feed[1], rest + feed[2])

    def project(
        self, x: Tensor, modulation: Modulation, rotation: Rotation
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, [B, T, heads * 64] each."""
        y = plain_norm(x) * modulation.attention_scale + modulation.attention_shift
        queries, keys, values = self.qkv(y).float().chunk(3, -1)
        queries = rotation.apply(_each_head(self.q_norm, queries))
        return queries, rotation.apply(_each_head(self.k_norm, keys)), values

    def finish(self, x: Tensor, attended: Tensor, modulation: Modulation) -> Tensor:
        x = x + modulation.attention_gate * self.out(attended)
        y = plain_norm(x) * modulation.feed_scale + modulation.feed_shift
        fed = self.down(functional.gelu(self.up(y), approximate="tanh"))
        finished: Tensor = x + modulation.feed_gate * fed
        return finished

    def forward(
        self,
        x: Tensor,
        modulation: Modulation,
        reach: Reach,
        positions: Tensor,
        rotation: Rotation,
        state: DiTState,
    ) -> tuple[Tensor, DiTState]:
        """[B, T, width] at `positions` [B, T], to the same shape `reach.after` tokens late.

        Rows wait here for their look-ahead, so none is computed twice.
        """
        queries, keys, values = self.project(x, modulation, rotation)
        keys, past_keys = windows(keys, state.keys, reach.size, stride=reach.chunk)
        values, past_values = windows(values, state.values, reach.size, stride=reach.chunk)
        x, waiting_inputs = delayed(x, state.waiting_inputs, reach.after)
        queries, waiting_queries = delayed(queries, state.waiting_queries, reach.after)
        bias = _hide_before_start(positions, reach)
        y = attend(queries, split_heads(keys), split_heads(values), reach.chunk, bias)
        x = self.finish(x, y, modulation)
        return x, DiTState(past_keys, past_values, waiting_inputs, waiting_queries)


def _each_head(norm: nn.Module, x: Tensor) -> Tensor:
    normed: Tensor = norm(x.reshape(*x.shape[:2], -1, HEAD_WIDTH))
    return normed.flatten(2)


def _hide_before_start(positions: Tensor, reach: Reach) -> Tensor:
    """[B, chunks, 1, 1, window]: a score bias against the zeros that precede a stream."""
    newest = positions[:, reach.chunk - 1 :: reach.chunk, None, None, None]
    ages = torch.arange(reach.size - 1, -1, -1, device=positions.device)
    return (newest < ages) * HIDDEN
