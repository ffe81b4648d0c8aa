"""Attention by chunks, with rotary positions.

Each chunk attends to a window of its own, so cost is linear in length, and the arithmetic of a
chunk is the same however many chunks one call holds.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

HEAD_WIDTH = 64
HIDDEN = -1e4  # the score bias of a key that must not be seen


def split_heads(x: Tensor, width: int = HEAD_WIDTH) -> Tensor:
    """[..., rows, heads * width] to [..., heads, rows, width]."""
    return x.reshape(*x.shape[:-1], -1, width).transpose(-2, -3)


def scores(queries: Tensor, keys: Tensor, chunk: int) -> Tensor:
    """Queries [B, T, D] against keys, to [B, T / chunk, heads, chunk, rows]."""
    batch, _, width = queries.shape
    heads = split_heads(queries.reshape(batch, -1, chunk, width), keys.shape[-1])
    scaled: Tensor = heads @ keys.mT / keys.shape[-1] ** 0.5
    return scaled


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, chunk: int, bias: Tensor | None = None
) -> Tensor:
    """Queries [B, T, D] over keys and values [B, T / chunk or 1, heads, rows, 64], to [B, T, D]."""
    found = scores(queries, keys, chunk)
    weights = (found if bias is None else found + bias).softmax(-1)
    return (weights @ values).transpose(2, 3).reshape(queries.shape)


class Rotation(NamedTuple):
    """Rotary positions on adjacent pairs of features. Both are [B, T, 32]."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor) -> "Rotation":
        """Angles are reduced in double precision, so they stay exact for years of audio."""
        pairs = torch.arange(0, HEAD_WIDTH, 2, dtype=torch.float64, device=positions.device)
        turns = positions.double()[..., None] * (10000 ** -(pairs / HEAD_WIDTH) / math.tau)
        angles = (turns - turns.floor()).float() * math.tau
        return cls(angles.cos(), angles.sin())

    def of_rows(self, rows: slice) -> "Rotation":
        return Rotation(self.cos[:, rows], self.sin[:, rows])

    def apply(self, x: Tensor) -> Tensor:
        """Turn every head of [B, T, heads * 64]."""
        heads = x.shape[-1] // HEAD_WIDTH
        if torch.onnx.is_in_onnx_export():
            return torch.onnx.ops.rotary_embedding(x, *self, interleaved=True, num_heads=heads)
        even, odd = x.reshape(*x.shape[:2], heads, -1, 2).unbind(-1)
        cos, sin = self.cos[:, :, None], self.sin[:, :, None]
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)
