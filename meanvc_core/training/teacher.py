"""Whisper's encoder as a frozen, differentiable listener (Radford et al., 2022).

Its early layers still carry the voice, and its late layers mostly the words, in any language.
It is given excerpts as they are, not padded to 30 s, which changes its features little.
"""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.bases import MEL_BANDS, Matrix, slaney_bands
from meanvc_core.nn.attention import split_heads
from meanvc_core.nn.basis import Basis
from meanvc_core.nn.weights import read_weights
from meanvc_core.training.config import TrainingError
from meanvc_core.training.spectra import hann_frames, squared
from meanvc_core.units import HOP_SAMPLES

WINDOW, POSITIONS = 400, 1500
VOICE_LAYERS, WORD_LAYERS = 2, 2  # the first and the last so many
PREFIX = "model.encoder."


class Heard(NamedTuple):
    voice: Tensor  # [B, T, 3 width]
    words: Tensor  # [B, T, width]


def whisper_bands() -> Matrix:
    return slaney_bands(WINDOW)


class TeacherLayer(nn.Module):
    """Attributes are named as in the published checkpoints."""

    def __init__(self, width: int) -> None:
        super().__init__()
        names = ("q_proj", "k_proj", "v_proj", "out_proj")
        self.self_attn = nn.ModuleDict({n: nn.Linear(width, width, n != "k_proj") for n in names})
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        *inputs, output = self.self_attn.values()
        y = self.self_attn_layer_norm(x)
        queries, keys, values = (split_heads(project(y)) for project in inputs)
        y = functional.scaled_dot_product_attention(queries, keys, values)
        x = x + output(y.transpose(1, 2).flatten(2))
        result: Tensor = x + self.fc2(functional.gelu(self.fc1(self.final_layer_norm(x))))
        return result


class Teacher(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.width, self.voice_width = width, (1 + VOICE_LAYERS) * width
        self.bands = Basis(whisper_bands)
        self.conv1 = nn.Conv1d(MEL_BANDS, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(POSITIONS, width)
        self.layers = nn.ModuleList(TeacherLayer(width) for _ in range(depth))

    @classmethod
    def load(cls, path: Path) -> Self:
        stored = {name.removeprefix(PREFIX): tensor for name, tensor in read_weights(path).items()}
        if "conv1.weight" not in stored or stored["conv1.weight"].shape[1] != MEL_BANDS:
            raise TrainingError(f"{path} is not a Whisper model with {MEL_BANDS} mel bands.")
        depth = sum(name.startswith("layers.") and name.endswith("fc1.bias") for name in stored)
        teacher = cls(len(stored["conv1.weight"]), depth)
        teacher.load_state_dict({name: stored[name] for name in teacher.state_dict()})
        return teacher.requires_grad_(False)

    def forward(self, wave: Tensor) -> Heard:
        """Speech [B, 320 T] at the corpus's level. Token t is centred on sample 320 t."""
        layers = self._layers(wave, len(self.layers))
        words = torch.stack(layers[-WORD_LAYERS:]).mean(0)
        return Heard(torch.cat(layers[: 1 + VOICE_LAYERS], -1), words)

    def voice(self, wave: Tensor) -> Tensor:
        """`Heard.voice` alone, for less work."""
        return torch.cat(self._layers(wave, VOICE_LAYERS), -1)

    def _layers(self, wave: Tensor, depth: int) -> list[Tensor]:
        frames = hann_frames(wave, WINDOW, HOP_SAMPLES, lead=WINDOW // 2)
        mel = (self.bands(squared(torch.fft.rfft(frames))) + 1e-10).log10()
        mel = (mel.maximum(mel.detach().amax((1, 2), keepdim=True) - 8) + 4) / 4
        x = functional.gelu(self.conv2(functional.gelu(self.conv1(mel.mT)))).mT.contiguous().float()
        outputs = [x]
        x = x + self.embed_positions.weight[: x.shape[1]]
        for layer in list(self.layers)[:depth]:
            x = layer(x)
            outputs.append(x)
        return [functional.layer_norm(output, (self.width,)) for output in outputs]
