"""The mean-flow objective (Geng et al., 2025), with guidance trained in, as MeanVC uses it."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Self, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

Field: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The mean velocity at a noisy sample [B, T, D], from time t [B] back to time r [B]."""


class Draw(NamedTuple):
    """All that is random in one step."""

    noise: Tensor
    t: Tensor
    r: Tensor

    @classmethod
    def like(cls, clean: Tensor, instant_share: float) -> Self:
        """With r = t, the objective is flow matching. That share of the examples have it so."""
        times = (torch.randn(2, len(clean), device=clean.device) - 0.4).sigmoid()
        t, r = times.amax(0), times.amin(0)
        instant = torch.randperm(len(t), device=t.device) < int(instant_share * len(t))
        return cls(torch.randn_like(clean), t, torch.where(instant, t, r))

    def noisy(self, clean: Tensor) -> Tensor:
        return torch.lerp(clean, self.noise, self.t[:, None, None])


def mean_flow_target(
    field: Field, noisy: Tensor, velocity: Tensor, t: Tensor, r: Tensor
) -> tuple[Tensor, Tensor]:
    """The field's value, and what the mean-flow identity says it should be: v - (t - r) du/dt."""
    with forward_ad.dual_level():
        moving = forward_ad.make_dual(noisy, velocity), forward_ad.make_dual(t, torch.ones_like(t))
        mean, change = forward_ad.unpack_dual(field(*moving, r))
        return mean, (velocity - (t - r)[:, None, None] * change).detach()


def adaptive_loss(error: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame counts by about the root of its squared error. Also, the plain mean square."""
    squared = error.square().mean(-1)
    return (squared / (squared.detach() + 0.001).sqrt()).mean(), squared.detach().mean()


def mean_flow_loss(
    field: Field, clean: Tensor, draw: Draw, unconditional: Field | None = None
) -> tuple[Tensor, Tensor]:
    """With an `unconditional` field, the target is pushed away from it: guidance of 2."""
    noisy, velocity = draw.noisy(clean), draw.noise - clean
    if unconditional:
        with torch.no_grad():
            velocity = 2 * velocity - unconditional(noisy, draw.t, draw.t)
    mean, target = mean_flow_target(field, noisy, velocity, draw.t, draw.r)
    return adaptive_loss(mean - target)


def sample(field: Field, noise: Tensor, steps: int = 1, instant: bool = False) -> Tensor:
    """`instant` takes Euler steps instead, as a field trained by flow matching needs."""
    grid = torch.linspace(1, 0, steps + 1, device=noise.device)[:, None].expand(-1, len(noise))
    for t, r in pairwise(grid):
        noise = noise - (t - r)[:, None, None] * field(noise, t, t if instant else r)
    return noise
