"""The mean-flow objective (Geng et al., 2025), with guidance trained in, as MeanVC uses it."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from meanvc_core.nn.meanflow.card import CardDecoder
from meanvc_core.nn.meanflow.frc import FrcDecoder

Field: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The mean velocity at a noisy sample [B, T, D], from time t [B] back to time r [B]."""


class Draw(NamedTuple):
    """All that is random in one step."""

    noise: Tensor
    t: Tensor
    r: Tensor
    dropped: Tensor  # [B]: examples that are shown no condition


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
    decoder: FrcDecoder | CardDecoder, mel: Tensor, condition: Tensor, draw: Draw
) -> tuple[Tensor, Tensor]:
    noise, t, r, dropped = draw
    noisy = torch.lerp(mel, noise, t[:, None, None])
    with torch.no_grad():
        guided = 2 * (noise - mel) - field_of(decoder, decoder.no_condition, mel)(noisy, t, t)
    shown = torch.where(dropped[:, None, None], decoder.no_condition, condition)
    mean, target = mean_flow_target(field_of(decoder, shown, mel), noisy, guided, t, r)
    return adaptive_loss(mean - target)


def field_of(decoder: FrcDecoder | CardDecoder, condition: Tensor, clean: Tensor) -> Field:
    """Only CARD is shown the `clean` mel, and only of earlier chunks."""
    if isinstance(decoder, CardDecoder):
        return lambda noisy, t, r: decoder.velocity(noisy, condition, decoder.moment(t, r), clean)
    return lambda noisy, t, r: decoder.velocity(noisy, condition, decoder.moment(t, r))
