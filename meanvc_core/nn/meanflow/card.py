"""MeanVC's chunk-wise autoregressive denoising: each chunk follows the clean mel before it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.attention import HIDDEN, Rotation
from meanvc_core.nn.meanflow.flow import EVERY_ROW, WIDTH, Draft, MeanFlowDiT, Moment, Rows, View

PAST_CHUNKS = (5, 5, 5, 5)


class CardDecoder(MeanFlowDiT):
    def __init__(self, chunk: int, width: int = WIDTH) -> None:
        super().__init__(chunk, 0, PAST_CHUNKS, width)
        self.embed_clean = nn.Linear(MEL_BANDS, width)

    def times(self, steps: int) -> Tensor:
        return torch.tensor([1, 0.8, 0]) if steps == 2 else super().times(steps)

    def velocity(self, noisy: Tensor, condition: Tensor, moment: Moment, clean: Tensor) -> Tensor:
        """Of a whole sequence [B, T, 80] at once, after the true mel, as in training."""
        length = noisy.shape[1]
        frames = torch.arange(length, device=noisy.device)
        own = (frames // self.chunk)[:, None] == frames // self.chunk
        earlier = self.sees(0, frames, frames) & ~own
        for_noisy = torch.cat([earlier, own], 1)
        for_all = torch.cat([torch.cat([own, torch.zeros_like(own)], 1), for_noisy])
        views = [View(~for_all * HIDDEN)] * (len(self.stack) - 1)
        views.append(View(~for_noisy * HIDDEN, kept=slice(length, None)))
        rotation = Rotation.at(frames.repeat(1, 2))
        x = torch.cat([self.embed_clean(clean), self.embed_noisy(noisy) + condition], 1)
        return self.forward(self.enter(x, moment, rotation), moment, rotation, views)[0]

    def no_past(self, batch: int) -> tuple[Tensor, ...]:
        return *super().no_past(batch), torch.zeros(batch, self.chunk, MEL_BANDS)

    def sample_chunk(
        self, draft: Draft, moments: Sequence[Moment], position: Tensor, past: Sequence[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """A chunk at `position` [B] to its mel. The last of `past` is the mel before it."""
        noisy, condition, rows = draft
        frames, clean = range(-self.chunk, noisy.shape[1]), self.embed_clean(past[-1])
        rotation = Rotation.at(position[:, None] + torch.arange(frames.start, frames.stop))
        before = rotation.of_rows(slice(self.chunk))
        during = rotation.of_rows(noisy_rows := slice(self.chunk, None))
        kept = [*[EVERY_ROW] * (len(self.stack) - 1), noisy_rows]
        views = [
            self.streaming_view(at, position, frames, kept[at], past[at]) for at in range(len(kept))
        ]
        for step, moment in enumerate(moments):
            if step:
                rows = self.draft(noisy, condition, moment, during).rows
            halves = zip(self.enter(clean, moment, before), rows, strict=True)
            both = Rows(*(torch.cat(pair, 1) for pair in halves))
            velocity, seen = self.forward(both, moment, rotation, views)
            noisy = noisy - moment.span * velocity
        return noisy, (*self.carried_on(seen), noisy)
