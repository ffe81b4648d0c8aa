"""The default model: its networks, and the two stages that a stream passes through."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.convnext import ConvNeXtState
from meanvc_core.nn.corrector import background
from meanvc_core.nn.decoder import Conditioning, Decoder, DecoderState, Schedule
from meanvc_core.nn.encoders import ContentEncoder, Prosody, ProsodyEncoder
from meanvc_core.nn.frontend import FrontEnd, TargetMel, Unsteadiness
from meanvc_core.nn.sequence import Past, delayed
from meanvc_core.nn.timbre import Timbre, TimbreEncoder
from meanvc_core.nn.vocoder import Vocoder, VocoderState
from meanvc_core.nn.weights import fill, read_weights
from meanvc_core.units import FRAMES_PER_TOKEN, HOP_SAMPLES, TOKEN_SAMPLES

SCHEDULES = {"fast": Schedule(chunk=1, future=0), "relaxed": Schedule(chunk=2, future=2)}
REHEARSAL = SCHEDULES["fast"]  # one correction serves every profile
LAG_SAMPLES = TOKEN_SAMPLES  # the model is trained to speak this late, before any look-ahead


class Analysis(NamedTuple):
    fbank: Tensor
    content: Tensor
    prosody: Prosody
    unsteadiness: Tensor


class AnalysisState(NamedTuple):
    front: Past = None
    content: ConvNeXtState = None
    prosody: ConvNeXtState = None
    unsteadiness: Past = None


class SynthesisState(NamedTuple):
    decoder: DecoderState | None = None
    waiting_prosody: Past = None
    vocoder: VocoderState | None = None


class VoiceConverter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.front = FrontEnd()
        self.unsteadiness = Unsteadiness()
        self.target_mel = TargetMel()
        self.content = ContentEncoder()
        self.prosody = ProsodyEncoder()
        self.timbre = TimbreEncoder()
        self.decoder = Decoder()
        self.vocoder = Vocoder()

    @classmethod
    def load(cls, weights: Path) -> Self:
        model = cls()
        # `flow` and `dapt` save the model inside its flow. The corrector is measured at export.
        tensors = model.decoder.corrector.state_dict(prefix="decoder.corrector.")
        tensors |= {name.removeprefix("model."): x for name, x in read_weights(weights).items()}
        # A distilled model has fewer content blocks, and one trained by mean flows takes noise.
        blocks = sum(name.startswith("content.") and name.endswith(".taps") for name in tensors)
        del model.content.trunk.blocks[blocks:]
        if "decoder.noise_inputs.mel.weight" in tensors:
            model.decoder.take_noise()
        fill(model, tensors, f"{weights} does not hold the default architecture.")
        return model.eval()

    def analyse(
        self, wave: Tensor, state: AnalysisState | None = None
    ) -> tuple[Analysis, AnalysisState]:
        """What [B, whole tokens] of samples say, and how."""
        state = state or AnalysisState()
        spectra, front = self.front(wave, state.front)
        content, content_state = self.content(spectra.fbank, state.content)
        logits, prosody_state = self.prosody(spectra.low_band, spectra.fbank, state.prosody)
        unsteadiness, past_spectra = self.unsteadiness(spectra.kaldi, state.unsteadiness)
        analysis = Analysis(spectra.fbank, content, logits.decode(), unsteadiness)
        return analysis, AnalysisState(front, content_state, prosody_state, past_spectra)

    def timbre_of(self, heard: Analysis) -> Timbre:
        return self.timbre.summarise(self.timbre(heard.fbank)[0], heard.content)

    def rehearse(self, heard: Analysis, timbre: Timbre) -> Tensor:
        """The decoder's last layer as it says a reference back, with no correction."""
        voice = self.decoder.condition(timbre)
        return self.decoder.last_layer(heard.content, heard.prosody, voice, REHEARSAL)[0]

    def correction(self, reference: Tensor, level: Tensor, rehearsed: Tensor) -> Tensor:
        mel, _ = self.target_mel(reference)
        noise = background(mel, level)
        return self.decoder.corrector.equations(rehearsed, level, mel, noise).solve()

    def enrol(self, reference: Tensor) -> Conditioning:
        """From [B, whole tokens] of levelled speech."""
        heard, _ = self.analyse(reference)
        timbre = self.timbre_of(heard)
        correction = self.correction(reference, heard.prosody.level, self.rehearse(heard, timbre))
        return self.decoder.condition(timbre)._replace(correction=correction)

    def synthesise(
        self,
        content: Tensor,
        prosody: Prosody,
        noise: Tensor,
        voice: Conditioning,
        schedule: Schedule,
        state: SynthesisState | None = None,
    ) -> tuple[Tensor, SynthesisState]:
        """Samples [B, 320 T], late by `LAG_SAMPLES` and `schedule.future` tokens."""
        decoder, waiting, vocoder = state or SynthesisState()
        # The decoder's noise is the vocoder's: nothing of its waveform survives in a mel.
        noisy = noise.reshape(noise.shape[0], -1, HOP_SAMPLES)[..., :MEL_BANDS]
        mel, decoder = self.decoder(content, prosody, voice, schedule, decoder, noisy)
        if schedule.future:
            late, waiting = delayed(
                torch.cat(prosody, -1), waiting, FRAMES_PER_TOKEN * schedule.future
            )
            pitch_hz, voicing, level = late.chunk(3, -1)
            # Until the first token comes through, pitch is 0 and the vocoder is given silence.
            mel = torch.where(pitch_hz > 0, mel, -3.0)
            prosody = Prosody(torch.where(pitch_hz > 0, pitch_hz, 160.0), voicing, level)
        wave, vocoder = self.vocoder(mel, prosody, noise, vocoder)
        return wave, SynthesisState(decoder, waiting, vocoder)
