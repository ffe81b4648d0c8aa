"""A whole MeanVC or MeanVC 2 model, and the three stages that a stream passes through."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from meanvc_core.bases import MEL_BANDS
from meanvc_core.mel import SILENT_MEL
from meanvc_core.nn.attention import Rotation
from meanvc_core.nn.meanflow.card import CardDecoder
from meanvc_core.nn.meanflow.conformer import CACHED_CHUNKS, Conformer, ConformerState
from meanvc_core.nn.meanflow.fbank import SPAN_STRIDE, Fbank, FbankState
from meanvc_core.nn.meanflow.flow import Draft, Moment, Rows
from meanvc_core.nn.meanflow.frc import FrcDecoder
from meanvc_core.nn.meanflow.mrte import Mrte
from meanvc_core.nn.meanflow.upsampling import upsample
from meanvc_core.nn.meanflow.utte import Utte
from meanvc_core.nn.meanflow.vocos import Vocos, VocosState
from meanvc_core.nn.sequence import Past
from meanvc_core.runtime.bundle import WEIGHTS, Bundle, Flow
from meanvc_core.runtime.mean_flow import prompt
from meanvc_core.units import Samples

Voice = dict[str, Tensor]  # `speaker`, and what the timbre encoder takes


class ListeningState(NamedTuple):
    fbank: FbankState = FbankState()
    encoder: ConformerState = None
    upsampling: Past = None


class Cascade(nn.Module):
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self.flow, chunk = flow, flow.encoder_frames // SPAN_STRIDE
        self.fbank, self.vocoder = Fbank(), Vocos()
        self.timbre: Mrte | Utte
        self.decoder: CardDecoder | FrcDecoder
        if flow.generation == 1:
            self.encoder = Conformer(flow.encoder_layers, chunk, first_offset=0)
            self.timbre, self.decoder = Mrte(), CardDecoder(flow.chunk_frames)
        else:
            self.encoder = Conformer(flow.encoder_layers, chunk, CACHED_CHUNKS * chunk)
            self.timbre, self.decoder = Utte(), FrcDecoder(flow.chunk_frames, flow.future_frames)

    @classmethod
    def load(cls, bundle: Bundle) -> Self:
        assert bundle.manifest.flow
        model = cls(bundle.manifest.flow)
        model.load_state_dict(load_file(bundle.folder / WEIGHTS))
        return model.eval()

    def voice(self, embedding: Tensor) -> Voice:
        """All that follows from a speaker embedding [B, 256]. MRTE needs a prompt as well."""
        voice = {"speaker": self.decoder.embed_speaker(embedding)[:, None]}
        if isinstance(self.timbre, Utte):
            voice |= {"keys": self.timbre.keys(embedding), "values": self.timbre.values(embedding)}
        return voice

    def voice_of(self, samples: Samples, embedding: Samples) -> Voice:
        """A batch of one."""
        voice = self.voice(torch.tensor(embedding)[None])
        if isinstance(self.timbre, Mrte):
            voice |= {name: torch.tensor(part)[None] for name, part in prompt(samples).items()}
        return voice

    def listen(
        self,
        wave: Tensor,
        noise: Tensor,
        voice: Voice,
        first: Moment,
        position: Tensor,
        state: ListeningState,
    ) -> tuple[Tensor, ListeningState]:
        """Samples [B, 160 T] and noise [B, T, 80], after `position` [B] frames, to their draft."""
        spans, fbank = self.fbank(wave, state.fbank)
        features, encoder = self.encoder(spans, position // SPAN_STRIDE, state.encoder)
        content, upsampling = upsample(features, position // SPAN_STRIDE, state.upsampling)
        timbre = {name: part for name, part in voice.items() if name != "speaker"}
        condition = self.decoder.condition(self.timbre(content, **timbre), voice["speaker"])
        rotation = Rotation.at(position[:, None] + torch.arange(noise.shape[1]))
        rows = self.decoder.draft(noise, condition, first, rotation).rows
        return torch.cat([noise, condition, *rows], -1), ListeningState(fbank, encoder, upsampling)

    def decode(
        self, draft: Tensor, moments: Sequence[Moment], position: Tensor, past: Sequence[Tensor]
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The draft of a chunk and its look-ahead, to the chunk's mel."""
        noise, condition, *rows = torch.split(draft, self.decoder.draft_widths, -1)
        unpacked = Draft(noise, condition, Rows(*rows))
        return self.decoder.sample_chunk(unpacked, moments, position, past)

    def stream(
        self, chunks: Iterable[tuple[Tensor, Tensor]], voice: Voice, vocoder_future: int
    ) -> Iterator[Tensor]:
        """One stream's samples for each chunk of samples and noise, as the engine gives them."""
        flow, moments = self.flow, self.decoder.moments(self.flow.steps)
        listening, speaking, past = ListeningState(), VocosState(), self.decoder.no_past(1)
        heard, decoded = torch.tensor([0]), torch.tensor([0])
        waiting = None
        mel = torch.full((1, flow.waiting_frames, MEL_BANDS), SILENT_MEL)
        for wave, noise in chunks:
            draft, listening = self.listen(wave, noise, voice, moments[0], heard, listening)
            heard = heard + flow.encoder_frames
            waiting = draft if waiting is None else torch.cat([waiting, draft], 1)
            while waiting.shape[1] >= (size := flow.chunk_frames + flow.future_frames):
                made, past = self.decode(waiting[:, :size], moments, decoded, past)
                waiting = waiting[:, flow.chunk_frames :]
                mel, decoded = torch.cat([mel, made], 1), decoded + flow.chunk_frames
            due, mel = mel[:, : flow.encoder_frames], mel[:, flow.encoder_frames :]
            converted, speaking = self.vocoder(due, flow.encoder_frames, vocoder_future, speaking)
            yield converted
