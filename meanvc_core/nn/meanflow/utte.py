"""MeanVC 2's universal timbre token encoder: content chooses among a speaker's tokens."""

import torch
from torch import Tensor, nn

from meanvc_core.nn.attention import attend, split_heads
from meanvc_core.nn.meanflow.conformer import BNF_WIDTH
from meanvc_core.units import EMBEDDING_WIDTH

TOKENS, ATTENTION_WIDTH, HEAD_WIDTH = 32, 128, 32


class Tokens(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.make = nn.Sequential(
            nn.Linear(EMBEDDING_WIDTH, BNF_WIDTH),
            nn.SiLU(),
            nn.Linear(BNF_WIDTH, TOKENS * BNF_WIDTH),
            nn.Unflatten(-1, (TOKENS, BNF_WIDTH)),
        )
        self.prior = nn.Parameter(0.02 * torch.randn(TOKENS, BNF_WIDTH))
        self.norm = nn.LayerNorm(BNF_WIDTH)
        self.project = nn.Linear(BNF_WIDTH, ATTENTION_WIDTH)

    def memory(self, embedding: Tensor) -> Tensor:
        memory: Tensor = self.norm(self.make(embedding) + self.prior.tanh())
        return memory

    def forward(self, embedding: Tensor) -> Tensor:
        """[B, 256] to [B, 1, heads, 32, 32], once a voice."""
        return split_heads(self.project(self.memory(embedding))[:, None], HEAD_WIDTH)


class Utte(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.keys, self.values = Tokens(), Tokens()
        self.query = nn.Linear(BNF_WIDTH, ATTENTION_WIDTH)
        self.out = nn.Linear(ATTENTION_WIDTH, BNF_WIDTH)
        self.norm = nn.LayerNorm(BNF_WIDTH)

    def forward(self, content: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """[B, T, 256] to the same. Content passes only through the attention's weights."""
        chosen = attend(self.query(content), keys, values, content.shape[1])
        coloured: Tensor = self.norm(self.out(chosen))
        return coloured
