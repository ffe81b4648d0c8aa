"""The papers' decoders as mean flows: FRC with UTTE, and CARD with MRTE."""

import shutil
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.mel import mel_spectrogram, prompt_spectrogram
from meanvc_core.nn.encoders import prosody_of
from meanvc_core.nn.meanflow import export
from meanvc_core.nn.meanflow.card import CardDecoder
from meanvc_core.nn.meanflow.cascade import Cascade
from meanvc_core.nn.meanflow.conformer import BNF_WIDTH
from meanvc_core.nn.meanflow.fbank import LEAD_SAMPLES, FbankState
from meanvc_core.nn.meanflow.frc import FrcDecoder
from meanvc_core.nn.meanflow.mrte import Mrte
from meanvc_core.nn.meanflow.upsampling import upsample
from meanvc_core.nn.meanflow.utte import Utte
from meanvc_core.nn.model import LAG_SAMPLES, VoiceConverter
from meanvc_core.nn.timbre import SPEAKER_WIDTH
from meanvc_core.published.checkpoint import Checkpoint
from meanvc_core.runtime.bundle import Bundle, replacing_bundle
from meanvc_core.training.batch import Batch
from meanvc_core.training.config import NewDecoder, TrainingError
from meanvc_core.training.examples import Examples, describe
from meanvc_core.training.flows.base import Flow
from meanvc_core.training.flows.default import vocode
from meanvc_core.training.mean_flow import Field
from meanvc_core.units import EMBEDDING_WIDTH, FRAMES_PER_TOKEN, HOP_SAMPLES, Samples


class PaperFlow(Flow):
    """Examples have `features` [B, T, 256], an `embedding` and a `prompt`."""

    guided = True

    @property
    @abstractmethod
    def dit(self) -> FrcDecoder | CardDecoder: ...

    @property
    @abstractmethod
    def timbre_encoder(self) -> Utte | Mrte: ...

    def trained(self) -> list[nn.Parameter]:
        return [*self.dit.parameters(), *self.timbre_encoder.parameters()]

    def field(self, examples: Examples, dropped: Tensor | None = None) -> Field:
        dit, timbre, embedding = self.dit, self.timbre_encoder, examples["embedding"]
        if isinstance(timbre, Utte):
            content = timbre(examples["features"], timbre.keys(embedding), timbre.values(embedding))
        else:
            content = timbre(examples["features"], examples["prompt"], 0)
        condition = dit.condition(content, dit.embed_speaker(embedding)[:, None])
        if dropped is not None:
            condition = torch.where(dropped[:, None, None], dit.no_condition, condition)
        if isinstance(dit, CardDecoder):  # it is shown the true mel of earlier chunks
            return lambda z, t, r: dit.velocity(z, condition, dit.moment(t, r), examples["mel"])
        return lambda z, t, r: dit.velocity(z, condition, dit.moment(t, r))


class PublishedFlow(PaperFlow):
    """An imported model, trained further on its own encoders' features."""

    def __init__(self, model: Cascade, bundle: Bundle) -> None:
        from meanvc_core.published.speaker import read_speaker_encoder  # slow to import

        if not bundle.speaker_encoder:
            raise TrainingError(
                f"Import {bundle.manifest.name} with --speaker-encoder to train it."
            )
        super().__init__()
        self.model, self._bundle = model, bundle
        encoder = read_speaker_encoder(Checkpoint.open(bundle.speaker_encoder))
        # In a closure, so that its 1.3 GB is neither copied nor saved with the rest.
        self._embed: Callable[[Tensor], Tensor] = lambda wave: encoder.to(wave.device)(wave)

    @property
    def dit(self) -> FrcDecoder | CardDecoder:
        return self.model.decoder

    @property
    def timbre_encoder(self) -> Utte | Mrte:
        return self.model.timbre

    @torch.no_grad()
    def hear(self, batch: Batch, round_trips: float) -> Examples:
        model, chunk = self.model, self.model.flow.encoder_frames * HOP_SAMPLES
        length = batch.clean.shape[1] // chunk * chunk
        if not length:
            raise TrainingError(f"This model needs examples of at least {chunk} samples.")
        start = batch.source.new_zeros(1, dtype=torch.int64)
        spans, _ = model.fbank(batch.source[:, :length], FbankState())
        # As in a stream, the mel is that of the speech after a moment of silence.
        spoken = functional.pad(batch.clean, (LEAD_SAMPLES - LAG_SAMPLES, 0))[:, :length]
        mel_of = prompt_spectrogram if model.flow.generation == 1 else mel_spectrogram

        def mels(waves: Tensor) -> Tensor:
            return torch.tensor(np.stack(list(map(mel_of, waves.cpu().numpy())))).to(waves.device)

        return {
            "mel": mels(spoken)[:, : length // HOP_SAMPLES],
            "features": upsample(model.encoder(spans, start)[0], start)[0],
            "embedding": self._embed(batch.reference),
            "prompt": mels(batch.reference),
        }

    def speak(self, examples: Examples, mel: Tensor) -> Tensor:
        return self.model.vocoder.decode(mel)

    def write_bundle(self, name: str, speech: Sequence[Samples], folder: Path) -> bool:
        """The encoder's and vocoder's int8 ranges still hold, and the decoder needs none."""
        manifest, flow = self._bundle.manifest, self.model.flow
        if manifest.weights == "stand-in":
            name = f"stand-in-{name}"
        weights = "custom" if manifest.weights == "published" else manifest.weights
        futures = {each.name: export.vocoder_future(flow, each) for each in manifest.profiles}
        voice = self.model.voice_of(speech[0], np.ones(EMBEDDING_WIDTH, np.float32))
        with replacing_bundle(folder) as unfinished:
            shutil.copytree(self._bundle.folder, unfinished, symlinks=True, dirs_exist_ok=True)
            manifest.model_copy(update={"name": name, "weights": weights}).write(unfinished)
            export.write_graphs(self.model, voice, futures, unfinished)
        return True


class StudyFlow(PaperFlow):
    """A new decoder of any size between the default model's encoders and its vocoder.

    It is for comparing methods with no published weights, and cannot be served.
    """

    def __init__(self, model: VoiceConverter, shape: NewDecoder) -> None:
        super().__init__()
        self.model = model
        self.decoder: FrcDecoder | CardDecoder
        self.timbre: Utte | Mrte
        if shape.chunking == "card":
            self.decoder, self.timbre = CardDecoder(shape.chunk_frames, shape.width), Mrte()
        else:
            self.decoder = FrcDecoder(shape.chunk_frames, shape.future_frames, shape.width)
            self.timbre = Utte()

    @property
    def dit(self) -> FrcDecoder | CardDecoder:
        return self.decoder

    @property
    def timbre_encoder(self) -> Utte | Mrte:
        return self.timbre

    def hear(self, batch: Batch, round_trips: float) -> Examples:
        heard = describe(self.model, batch, round_trips)
        content = heard["content"].repeat_interleave(FRAMES_PER_TOKEN, 1)
        features = torch.cat([content, self.model.decoder.describe(prosody_of(heard))], -1)
        return {name: heard[name] for name in ("mel", "prosody", "prompt")} | {
            "features": functional.pad(features, (0, BNF_WIDTH - features.shape[-1])),
            "embedding": functional.pad(heard["speaker"], (0, EMBEDDING_WIDTH - SPEAKER_WIDTH)),
        }

    def speak(self, examples: Examples, mel: Tensor) -> Tensor:
        return vocode(self.model, prosody_of(examples), mel)

    def write_bundle(self, name: str, speech: Sequence[Samples], folder: Path) -> bool:
        return False
