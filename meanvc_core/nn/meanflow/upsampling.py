"""Bottleneck features, one every 40 ms, to one for each mel frame."""

import torch
from torch import Tensor
from torch.nn import functional

from meanvc_core.nn.meanflow.fbank import SPAN_STRIDE
from meanvc_core.nn.sequence import Past, delayed


def upsample(features: Tensor, position: Tensor, past: Past = None) -> tuple[Tensor, Past]:
    """[B, N, D], after `position` [B] others, to [B, 4 N, D]: each is reached in four steps."""
    before, past = delayed(features, past, 1)
    is_first = position[:, None] + torch.arange(features.shape[1]).to(position) == 0
    change = (features - before) * ~is_first[..., None]
    left_to_go = torch.arange(SPAN_STRIDE - 1, -1, -1).to(features)[:, None] / SPAN_STRIDE
    return (features[:, :, None] - left_to_go * change[:, :, None]).flatten(1, 2), past


def upsample_whole(features: Tensor) -> Tensor:
    """The form used in training. It needs the utterance's length, so it cannot stream."""
    stretched: Tensor = functional.interpolate(
        features.mT, scale_factor=SPAN_STRIDE, mode="linear", align_corners=True
    )
    return stretched.mT
