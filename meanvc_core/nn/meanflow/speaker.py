"""The speaker encoder: WavLM-Large under an ECAPA-TDNN head. Layers bear the checkpoint's names."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import WavLMConfig, WavLMModel

from meanvc_core.units import EMBEDDING_WIDTH

LAYERS, STATE_WIDTH, WIDTH, GROUPS, NARROW = 24, 1024, 512, 8, 128


class Unit(nn.Module):
    def __init__(self, inputs: int, taps: int) -> None:
        super().__init__()
        self.conv, self.bn = nn.Conv1d(inputs, WIDTH, taps, padding="same"), nn.BatchNorm1d(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn(self.conv(x).relu())
        return y


class Res2(nn.Module):
    """Each group of channels but the last is convolved, along with the result of the one before."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        width, units = WIDTH // GROUPS, range(GROUPS - 1)
        self.convs = nn.ModuleList(
            nn.Conv1d(width, width, 3, padding="same", dilation=dilation) for _ in units
        )
        self.bns = nn.ModuleList(nn.BatchNorm1d(width) for _ in units)

    def forward(self, x: Tensor) -> Tensor:
        groups = list(x.chunk(GROUPS, 1))
        for index, (conv, bn) in enumerate(zip(self.convs, self.bns, strict=True)):
            groups[index] = bn(conv(groups[index] + (groups[index - 1] if index else 0)).relu())
        return torch.cat(groups, 1)


class Excitation(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(WIDTH, NARROW), nn.Linear(NARROW, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        gains: Tensor = self.linear2(self.linear1(x.mean(2)).relu()).sigmoid()
        return x * gains[..., None]


class Block(nn.Module):
    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.Conv1dReluBn1, self.Conv1dReluBn2 = Unit(WIDTH, 1), Unit(WIDTH, 1)
        self.Res2Conv1dReluBn, self.SE_Connect = Res2(dilation), Excitation()

    def forward(self, x: Tensor) -> Tensor:
        y = self.Conv1dReluBn2(self.Res2Conv1dReluBn(self.Conv1dReluBn1(x)))
        excited: Tensor = self.SE_Connect(y)
        return x + excited


class Pooling(nn.Module):
    """Attentive mean and deviation over time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear1, self.linear2 = nn.Conv1d(width, NARROW, 1), nn.Conv1d(NARROW, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        weighted = self.linear2(self.linear1(x).tanh()).softmax(2) * x
        mean = weighted.sum(2)
        return torch.cat([mean, ((weighted * x).sum(2) - mean * mean).clamp(min=1e-9).sqrt()], 1)


class EcapaHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.feature_weight = nn.Parameter(torch.zeros(LAYERS + 1))
        self.layer1 = Unit(STATE_WIDTH, 5)
        self.layer2, self.layer3, self.layer4 = Block(2), Block(3), Block(4)
        self.conv, self.pooling = nn.Conv1d(3 * WIDTH, 3 * WIDTH, 1), Pooling(3 * WIDTH)
        self.bn, self.linear = nn.BatchNorm1d(6 * WIDTH), nn.Linear(6 * WIDTH, EMBEDDING_WIDTH)

    def forward(self, states: Tensor) -> Tensor:
        """[B, 25, T, 1024] to [B, 256], which is not of unit length."""
        mixed = torch.einsum("l,bltd->bdt", self.feature_weight.softmax(0), states)
        first = self.layer2(self.layer1(functional.instance_norm(mixed + 1e-6)))
        second = self.layer3(first)
        x = self.conv(torch.cat([first, second, self.layer4(second)], 1)).relu()
        embedding: Tensor = self.linear(self.bn(self.pooling(x)))
        return embedding


class SpeakerEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = WavLMConfig(
            hidden_size=STATE_WIDTH,
            num_hidden_layers=LAYERS,
            num_attention_heads=16,
            intermediate_size=4096,
            feat_extract_norm="layer",
            do_stable_layer_norm=True,
            mask_time_prob=0,
        )
        self.wavlm, self.head = WavLMModel(config), EcapaHead()

    def states(self, wave: Tensor) -> Tensor:
        """[B, samples] to each layer's input and the last one's normed output, [B, 25, T, 1024]."""
        heard = self.wavlm(functional.layer_norm(wave, wave.shape[1:]), output_hidden_states=True)
        return torch.stack([*heard.hidden_states[:LAYERS], heard.last_hidden_state], 1)

    def forward(self, wave: Tensor) -> Tensor:
        embedding: Tensor = self.head(self.states(wave))
        return embedding
