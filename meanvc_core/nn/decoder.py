"""Content, prosody and a voice to mel frames, in one evaluation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.bases import MEL_BANDS, mel_corners_hz
from meanvc_core.nn.attention import Rotation, attend, split_heads
from meanvc_core.nn.corrector import Corrector
from meanvc_core.nn.dit import DiTBlock, DiTState, Modulation, Reach, plain_norm
from meanvc_core.nn.encoders import CONTENT_WIDTH, Prosody
from meanvc_core.nn.sequence import Past, as_frames, as_tokens, delayed
from meanvc_core.nn.timbre import SPEAKER_WIDTH, TIMBRE_WIDTH, Timbre
from meanvc_core.units import FRAMES_PER_TOKEN

WIDTH, STYLE_WIDTH, RIPPLE_BANDS = 512, 96, 48
TIME_WAVES = 8
PAST_CHUNKS = (2, 2, 1, 1)
CLEANNESS = 0.5  # the recording to imitate: (SNR in dB - 40) / 10


class Schedule(NamedTuple):
    """FRC in tokens. `future`, a whole number of chunks, is seen by the first block alone."""

    chunk: int
    future: int


class Conditioning(NamedTuple):
    """All that the decoder derives from a voice alone."""

    keys: Tensor  # [B, 1, heads, 32, 64]
    values: Tensor
    offset: Tensor  # [B, 1, 512]
    modulations: tuple[Modulation, ...]
    correction: Tensor | None = None  # [B, 2, 48, 80]: see `Corrector`


class DecoderState(NamedTuple):
    position: Tensor  # [B]: tokens read so far
    blocks: tuple[DiTState, ...] = (DiTState(),) * len(PAST_CHUNKS)
    waiting_level: Past = None


class NoiseInputs(nn.Module):
    """What makes a decoder a mean flow: a noisy mel and two times. They start with no effect."""

    def __init__(self) -> None:
        super().__init__()
        self.mel = nn.Linear(FRAMES_PER_TOKEN * MEL_BANDS, WIDTH, bias=False)
        self.times = nn.Linear(2 * TIME_WAVES, STYLE_WIDTH, bias=False)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def style(self, t: Tensor, r: Tensor) -> Tensor:
        """It is 0 for one whole step, from 1 to 0, which is all that is served."""
        angles = torch.stack([1 - t, r], 1)[..., None] * torch.arange(1, 1 + TIME_WAVES).to(t)
        style: Tensor = self.times(angles.sin().flatten(1))
        return style


class Decoder(nn.Module):
    ripple_hz: Tensor

    def __init__(self) -> None:
        super().__init__()
        centres = torch.tensor(mel_corners_hz(0)[1 : 1 + RIPPLE_BANDS], dtype=torch.float32)
        self.register_buffer("ripple_hz", centres, persistent=False)
        self.query = nn.Linear(CONTENT_WIDTH, TIMBRE_WIDTH)
        prosody_width = FRAMES_PER_TOKEN * (RIPPLE_BANDS + 3)
        self.embed = nn.Linear(CONTENT_WIDTH + TIMBRE_WIDTH + prosody_width, WIDTH)
        self.style = nn.Linear(SPEAKER_WIDTH + 1, STYLE_WIDTH)
        self.speaker = nn.Linear(SPEAKER_WIDTH, WIDTH)
        self._blocks = [DiTBlock(WIDTH, 1024, 4, STYLE_WIDTH) for _ in PAST_CHUNKS]
        self.blocks = nn.ModuleList(self._blocks)
        self.head = nn.Linear(WIDTH, FRAMES_PER_TOKEN * MEL_BANDS)
        self.corrector = Corrector(WIDTH)
        self.noise_inputs: NoiseInputs | None = None

    def take_noise(self) -> None:
        self.noise_inputs = self.noise_inputs or NoiseInputs()

    def condition(
        self,
        timbre: Timbre,
        cleanness: Tensor | float = CLEANNESS,
        times: tuple[Tensor, Tensor] | None = None,
    ) -> Conditioning:
        """`cleanness` is one number, or [B, 1]. `times` are t and r, in training."""
        cleanness = torch.zeros_like(timbre.speaker[:, :1]) + cleanness
        style = self.style(torch.cat([timbre.speaker, cleanness], -1))
        if self.noise_inputs and times:
            style = style + self.noise_inputs.style(*times)
        style = functional.silu(style)
        return Conditioning(
            split_heads(timbre.keys[:, None]),
            split_heads(timbre.values[:, None]),
            self.speaker(timbre.speaker)[:, None],
            tuple(block.modulate(style) for block in self._blocks),
        )

    def forward(
        self,
        content: Tensor,
        prosody: Prosody,
        voice: Conditioning,
        schedule: Schedule,
        state: DecoderState | None = None,
        noisy: Tensor | None = None,
    ) -> tuple[Tensor, DecoderState]:
        """Whole chunks of content [B, T, 64] to mel [B, 2 T, 80], `schedule.future` tokens late."""
        hidden, level, state = self.last_layer(content, prosody, voice, schedule, state, noisy)
        mel = as_frames(self.head(hidden).float()) + level
        if voice.correction is not None:
            mel = mel + self.corrector(hidden, level, voice.correction)
        return mel, state

    def last_layer(
        self,
        content: Tensor,
        prosody: Prosody,
        voice: Conditioning,
        schedule: Schedule,
        state: DecoderState | None = None,
        noisy: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, DecoderState]:
        """[B, T, 512], and the level [B, 2 T, 1] that goes with it."""
        batch, length, _ = content.shape
        state = state or DecoderState(content.new_zeros(batch, dtype=torch.int64))
        positions = state.position[:, None] + torch.arange(length, device=content.device)
        rotation = Rotation.at(positions)  # only differences count, so it serves every block

        colour = attend(self.query(content), voice.keys, voice.values, schedule.chunk)
        x = torch.cat([content, colour, as_tokens(self.describe(prosody))], -1)
        x = self.embed(x).float() + voice.offset
        if self.noise_inputs and noisy is not None:
            x = x + self.noise_inputs.mel(as_tokens(noisy))
        blocks = list(state.blocks)
        for index, block in enumerate(self.blocks):
            before = PAST_CHUNKS[index] * max(schedule.chunk, 2)
            reach = Reach(schedule.chunk, before, after=0 if index else schedule.future)
            modulation = voice.modulations[index]
            x, blocks[index] = block(x, modulation, reach, positions, rotation, blocks[index])
            positions = positions - reach.after

        late_frames = FRAMES_PER_TOKEN * schedule.future
        level, waiting_level = delayed(prosody.level, state.waiting_level, late_frames)
        state = DecoderState(state.position + length, tuple(blocks), waiting_level)
        return plain_norm(x), level, state

    def describe(self, prosody: Prosody) -> Tensor:
        """Prosody as features. The ripple tells each low mel band how near a harmonic it is."""
        ripple = torch.cos(math.tau * self.ripple_hz / prosody.pitch_hz)
        pitch = torch.cat([ripple, prosody.octaves], -1) * prosody.voicing
        return torch.cat([pitch, prosody.voicing, prosody.level], -1)
