"""MeanVC's multi-reference timbre encoder: content attends to the reference's mel frames."""

import torch
from torch import Tensor, nn

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.attention import HEAD_WIDTH, split_heads
from meanvc_core.nn.meanflow.conformer import BNF_WIDTH

HEADS = BNF_WIDTH // HEAD_WIDTH


class PromptLayer(nn.Module):
    """Keys and values are linear in the prompt, so their layers act on the queries and the results
    instead. A voice then holds the prompt alone, a thirteenth of their size. The speaker embedding
    and the keys' bias add the same to every score, and so drop out.
    """

    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(BNF_WIDTH, BNF_WIDTH)
        self.key_weight = nn.Parameter(torch.randn(HEADS, HEAD_WIDTH, MEL_BANDS) / MEL_BANDS**0.5)
        self.value = nn.Linear(MEL_BANDS, BNF_WIDTH)
        self.out = nn.Linear(BNF_WIDTH, BNF_WIDTH)
        self.up, self.down = nn.Linear(BNF_WIDTH, BNF_WIDTH), nn.Linear(BNF_WIDTH, BNF_WIDTH)
        self.first_norm, self.last_norm = nn.LayerNorm(BNF_WIDTH), nn.LayerNorm(BNF_WIDTH)

    def forward(self, x: Tensor, prompt: Tensor, bias: Tensor) -> Tensor:
        sought = split_heads(self.query(x)) @ (self.key_weight / HEAD_WIDTH**0.5)
        weights = (sought.flatten(1, 2) @ prompt.mT + bias).softmax(-1)
        found = (weights @ prompt).reshape(sought.shape)
        values = found @ self.value.weight.reshape(self.key_weight.shape).mT
        x = self.first_norm(x + self.out(values.transpose(1, 2).flatten(2) + self.value.bias))
        coloured: Tensor = self.last_norm(x + self.down(self.up(x).relu()))
        return coloured


class Mrte(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([PromptLayer(), PromptLayer()])

    def forward(self, content: Tensor, prompt: Tensor, bias: Tensor) -> Tensor:
        """[B, T, 256] to the same. `bias` [B, 1, P] hides the padding of `prompt` [B, P, 80]."""
        for layer in self.layers:
            content = layer(content, prompt, bias)
        return content
