"""The mean-flow DiT: the mean velocity that takes a noisy mel from time t to an earlier time r."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.attention import HEAD_WIDTH, HIDDEN, Rotation, attend, split_heads
from meanvc_core.nn.dit import DiTBlock, Modulation, plain_norm
from meanvc_core.nn.meanflow.conformer import BNF_WIDTH
from meanvc_core.units import EMBEDDING_WIDTH

WIDTH, HEADS, TIME_RATES = 512, 2, 128
EVERY_ROW = slice(None)


class Moment(NamedTuple):
    """All that follows from t and r. A stream's are constant, so they are made once."""

    span: Tensor  # t - r
    blocks: tuple[Modulation, ...]
    scale: Tensor
    shift: Tensor


class Rows(NamedTuple):
    """Frames that have entered the first block, and not yet seen each other."""

    x: Tensor
    queries: Tensor
    keys: Tensor
    values: Tensor


class Draft(NamedTuple):
    """As much of the first step as each frame can take alone, so that it takes it only once."""

    noise: Tensor
    condition: Tensor
    rows: Rows


class View(NamedTuple):
    """What one block attends to, and which rows are still needed after it."""

    bias: Tensor
    past: Tensor | None = None  # [B, frames, keys then values]
    kept: slice = EVERY_ROW


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2 * TIME_RATES, width), nn.SiLU(), nn.Linear(width, width)
        )

    def forward(self, time: Tensor) -> Tensor:
        angles = time[:, None] * 1000 * 10000 ** -torch.linspace(0, 1, TIME_RATES).to(time)
        embedded: Tensor = self.layers(torch.cat([angles.sin(), angles.cos()], -1))
        return embedded


class MeanFlowDiT(nn.Module):
    """A frame sees its chunk, `past_chunks` before it, and in the first block `future` frames."""

    def __init__(self, chunk: int, future: int, past_chunks: Sequence[int], width: int) -> None:
        super().__init__()
        self.chunk, self.future, self.past_chunks = chunk, future, past_chunks
        self.draft_widths = [MEL_BANDS, width, width, *[HEADS * HEAD_WIDTH] * 3]
        self.embed_t, self.embed_r = TimeEmbedding(width), TimeEmbedding(width)
        self.embed_noisy = nn.Linear(MEL_BANDS, width, bias=False)
        self.embed_content = nn.Linear(BNF_WIDTH, width)
        self.embed_speaker = nn.Linear(EMBEDDING_WIDTH, width, bias=False)
        self.stack = [DiTBlock(width, 2 * width, HEADS, width, resting_gate=0) for _ in past_chunks]
        self.blocks = nn.ModuleList(self.stack)
        self.modulation = nn.Linear(width, 2 * width)
        self.head = nn.Linear(width, MEL_BANDS)
        for parameter in (*self.modulation.parameters(), *self.head.parameters()):
            nn.init.zeros_(parameter)

    def moment(self, t: Tensor, r: Tensor) -> Moment:
        """Each is [B], or [1] for the whole batch."""
        style = functional.silu(self.embed_t(t) + self.embed_r(r))
        scale, shift = self.modulation(style)[:, None].chunk(2, -1)
        blocks = tuple(block.modulate(style) for block in self.stack)
        return Moment((t - r)[:, None, None], blocks, 1 + scale, shift)

    def moments(self, steps: int) -> list[Moment]:
        return [self.moment(t, r) for t, r in pairwise(self.times(steps)[:, None])]

    def times(self, steps: int) -> Tensor:
        return torch.linspace(1, 0, steps + 1)

    def condition(self, content: Tensor, speaker: Tensor) -> Tensor:
        """Content [B, T, 256] after UTTE or MRTE, and `embed_speaker`'s result [B, 1, width]."""
        embedded: Tensor = self.embed_content(content)
        return embedded + speaker

    @property
    def no_condition(self) -> Tensor:
        """`condition` of no content and no speaker."""
        return self.embed_content.bias

    def enter(self, x: Tensor, moment: Moment, rotation: Rotation) -> Rows:
        return Rows(x, *self.stack[0].project(x, moment.blocks[0], rotation))

    def draft(self, noise: Tensor, condition: Tensor, moment: Moment, rotation: Rotation) -> Draft:
        rows = self.enter(self.embed_noisy(noise) + condition, moment, rotation)
        return Draft(noise, condition, rows)

    def forward(
        self, rows: Rows, moment: Moment, rotation: Rotation, views: Sequence[View]
    ) -> tuple[Tensor, list[Tensor]]:
        """The velocity of the rows that are kept, and the keys and values that each block saw."""
        (x, queries, keys, values), seen = rows, []
        for index, (block, view) in enumerate(zip(self.stack, views, strict=True)):
            modulation = moment.blocks[index]
            if index:
                queries, keys, values = block.project(x, modulation, rotation)
            pairs = torch.cat([keys, values], -1)
            seen.append(pairs if view.past is None else torch.cat([view.past, pairs], 1))
            keys, values = split_heads(seen[-1][:, None]).chunk(2, 2)
            x, queries = x[:, view.kept], queries[:, view.kept]
            rotation = rotation.of_rows(view.kept)
            x = block.finish(x, attend(queries, keys, values, x.shape[1], view.bias), modulation)
        return self.head(plain_norm(x) * moment.scale + moment.shift), seen

    def sees(self, block: int, queries_at: Tensor, keys_at: Tensor) -> Tensor:
        """[queries, keys], from their frame numbers."""
        chunks_back = (queries_at // self.chunk)[:, None] - keys_at // self.chunk
        behind = (chunks_back >= 0) & (chunks_back <= self.past_chunks[block])
        ahead = (chunks_back == -1) & (keys_at % self.chunk < self.future)
        return behind if block else behind | ahead

    def streaming_view(
        self, block: int, position: Tensor, frames: range, kept: slice, past: Tensor
    ) -> View:
        """The rows are `frames`, numbered from a chunk that starts at `position` [B]."""
        keys_at = torch.arange(frames.start - past.shape[1], frames.stop)
        queries_at = keys_at[past.shape[1] :][kept]
        before_start = (position[:, None] < -keys_at)[:, None, None, None]
        return View((before_start | ~self.sees(block, queries_at, keys_at)) * HIDDEN, past, kept)

    def no_past(self, batch: int) -> tuple[Tensor, ...]:
        """What a stream carries from chunk to chunk, as it is at the start."""
        depths = (chunks * self.chunk for chunks in self.past_chunks)
        return tuple(torch.zeros(batch, depth, 2 * HEADS * HEAD_WIDTH) for depth in depths)

    def carried_on(self, seen: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Each block's past, a chunk later."""
        depths = (chunks * self.chunk for chunks in self.past_chunks)
        return tuple(x[:, self.chunk : self.chunk + n] for x, n in zip(seen, depths, strict=True))
