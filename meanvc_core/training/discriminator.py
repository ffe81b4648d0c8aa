"""MeanVC's discriminator: a copy of the DiT, read after its second and fourth blocks."""

import copy

import torch
from torch import Tensor, nn

from meanvc_core.nn.dit import DiTBlock
from meanvc_core.training.examples import Examples
from meanvc_core.training.flows.base import Flow
from meanvc_core.training.mean_flow import Draw


class Pooling(nn.Module):
    """One learned query over all the frames."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        pooled: Tensor = self.attention(self.query.expand(len(x), -1, -1), x, x)[0]
        return pooled[:, 0]


class Discriminator(nn.Module):
    """It starts from the generator's weights, as in the paper, and judges noised mels."""

    def __init__(self, generator: Flow) -> None:
        super().__init__()
        self.flow, width = copy.deepcopy(generator), generator.dit.head.in_features
        for parameter in self.flow.trained():
            if parameter.dim() > 1 and not parameter.any():  # at zero, it would hide the mel
                nn.init.normal_(parameter, std=0.02)
        self.poolings = nn.ModuleList([Pooling(width), Pooling(width)])
        self.verdict = nn.Sequential(
            nn.Linear(2 * width, 8 * width),
            nn.GELU(),
            nn.Linear(8 * width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, 1),
        )

    def trained(self) -> list[nn.Parameter]:
        return [*self.flow.trained(), *self.poolings.parameters(), *self.verdict.parameters()]

    def forward(self, examples: Examples, mel: Tensor, draw: Draw) -> Tensor:
        """[B]: 1 for real, 0 for made."""
        third, states = self.flow.dit.blocks[2], list[Tensor]()
        assert isinstance(third, DiTBlock)

        def keep(_: nn.Module, inputs: tuple[Tensor]) -> None:
            states.append(inputs[0][:, -mel.shape[1] :])  # CARD's clean rows come first

        with (
            third.qkv.register_forward_pre_hook(keep),
            self.flow.dit.head.register_forward_pre_hook(keep),
        ):
            self.flow.field(examples)(draw.noisy(mel), draw.t, draw.r)
        pooled = [pool(state) for pool, state in zip(self.poolings, states, strict=True)]
        score: Tensor = self.verdict(torch.cat(pooled, -1))
        return score[:, 0]
