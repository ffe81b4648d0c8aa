"""Models that stand in for listeners: of who speaks, of what is said, and of how it sounds."""

import re
import sys
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch

from meanvc_core.units import SAMPLE_RATE, Samples

BATCH = 10
MOST_TOKENS_A_SECOND = 12  # so that a recogniser that loops cannot swamp a score


@cache
def _voice_encoder() -> Any:
    from resemblyzer import VoiceEncoder

    return VoiceEncoder("cpu", verbose=False)


def voice_print(wave: Samples) -> Samples:
    """Resemblyzer's, of unit length."""
    from resemblyzer import preprocess_wav

    embedding: Samples = _voice_encoder().embed_utterance(preprocess_wav(wave, SAMPLE_RATE))
    return embedding


@torch.no_grad()
def naturalness(waves: Sequence[Samples]) -> list[dict[str, float]]:
    from speechmos import dnsmos

    # Only its command line uses torchaudio, whose wheels suit few builds of PyTorch.
    sys.modules.setdefault("torchaudio", placeholder := ModuleType("torchaudio"))
    from distillmos import ConvTransformerSQAModel

    if sys.modules["torchaudio"] is placeholder:
        del sys.modules["torchaudio"]
    distilled = ConvTransformerSQAModel().eval()
    return [
        {
            "distill_mos": distilled(torch.tensor(wave)[None]).item(),
            "dnsmos_p808": float(dnsmos.run(wave.clip(-1, 1), SAMPLE_RATE)["p808_mos"]),
        }
        for wave in waves
    ]


class Recogniser:
    """A Whisper model from Hugging Face, or a CTC one such as wav2vec 2.0."""

    def __init__(self, name: str) -> None:
        import transformers

        self._processor: Any = transformers.AutoProcessor.from_pretrained(name)
        self._is_whisper = isinstance(self._processor, transformers.WhisperProcessor)
        self._model: Any = (
            transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.bfloat16)
            if self._is_whisper
            else transformers.AutoModelForCTC.from_pretrained(name)
        )

    @torch.no_grad()
    def transcribe(self, waves: Sequence[Samples], language: str) -> list[str]:
        texts, size = [], BATCH if self._is_whisper else 1  # padding would change a CTC result
        for start in range(0, len(waves), size):
            batch = list(waves[start : start + size])
            inputs = self._processor(batch, sampling_rate=SAMPLE_RATE, return_tensors="pt")
            if self._is_whisper:
                most = int(
                    np.clip(MOST_TOKENS_A_SECOND * max(map(len, batch)) / SAMPLE_RATE, 60, 440)
                )
                features = inputs.input_features.bfloat16()
                tokens = self._model.generate(features, language=language, max_new_tokens=most)
            else:
                tokens = self._model(inputs.input_values).logits.argmax(-1)
            texts += self._processor.batch_decode(tokens, skip_special_tokens=self._is_whisper)
        return texts

    def error_percent(self, said: Sequence[str], heard: Sequence[str], language: str) -> float:
        """Of characters for Mandarin, and otherwise of words."""
        import jiwer

        units = ([self._units(text, language) for text in texts] for texts in (said, heard))
        return float(100 * jiwer.wer(*units))

    def _units(self, text: str, language: str) -> str:
        if language == "zh":
            from zhconv import convert

            return " ".join(re.sub(r"[^\u4e00-\u9fff]", "", convert(text, "zh-cn")))
        if language == "en" and self._is_whisper:
            return str(self._processor.tokenizer.normalize(text))
        return " ".join(re.findall(r"[\w']+", text.lower()))
