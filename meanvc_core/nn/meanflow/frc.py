"""MeanVC 2's future-receptive chunking: no mel is fed back, and the first block looks ahead."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meanvc_core.nn.attention import HIDDEN, Rotation
from meanvc_core.nn.meanflow.flow import EVERY_ROW, WIDTH, Draft, MeanFlowDiT, Moment, View

PAST_CHUNKS, FUTURE_FRAMES = (2, 2, 1, 1), 4


class FrcDecoder(MeanFlowDiT):
    def __init__(self, chunk: int, future: int = FUTURE_FRAMES, width: int = WIDTH) -> None:
        super().__init__(chunk, future, PAST_CHUNKS, width)

    def velocity(self, noisy: Tensor, condition: Tensor, moment: Moment) -> Tensor:
        """Of a whole sequence [B, T, 80] at once, as in training."""
        frames = torch.arange(noisy.shape[1], device=noisy.device)
        rotation = Rotation.at(frames[None])
        views = [View(~self.sees(at, frames, frames) * HIDDEN) for at in range(len(self.stack))]
        rows = self.draft(noisy, condition, moment, rotation).rows
        return self.forward(rows, moment, rotation, views)[0]

    def sample_chunk(
        self, draft: Draft, moments: Sequence[Moment], position: Tensor, past: Sequence[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A chunk at `position` [B] and its look-ahead, to the chunk's mel."""
        noisy, condition, rows = draft
        rotation = Rotation.at(position[:, None] + torch.arange(noisy.shape[1]))
        for step, moment in enumerate(moments):
            if step:
                rows = self.draft(noisy, condition, moment, rotation).rows
            # In the last step, the look-ahead is needed only for the first block's keys and values.
            kept = slice(self.chunk) if moment is moments[-1] else EVERY_ROW
            frames = range(noisy.shape[1])
            views = [
                self.streaming_view(at, position, frames[kept] if at else frames, kept, past[at])
                for at in range(len(self.stack))
            ]
            velocity, seen = self.forward(rows, moment, rotation, views)
            noisy = noisy[:, kept] - moment.span * velocity
        return noisy, self.carried_on(seen)
