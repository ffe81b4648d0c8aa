"""Models that stand in for listeners: of who speaks, of what is said, and of how it sounds."""

import math
import re
import sys
import unicodedata
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from types import ModuleType
from typing import Any

import numpy as np
import torch

from meanvc_core.errors import BadRequestError
from meanvc_core.units import SAMPLE_RATE, Samples

BATCH, WHISPER_SECONDS = 10, 30
UNSPACED = {"bo", "ja", "km", "lo", "my", "th", "yue"}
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

        try:
            self._processor: Any = transformers.AutoProcessor.from_pretrained(name)
            self._is_whisper = isinstance(self._processor, transformers.WhisperProcessor)
            self._model: Any = (
                transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.bfloat16)
                if self._is_whisper
                else transformers.AutoModelForCTC.from_pretrained(name)
            )
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise BadRequestError(f"{name} is not a Whisper or CTC model: {reason}") from error
        self.most_seconds = WHISPER_SECONDS if self._is_whisper else math.inf

    def knows(self, language: str, texts: Sequence[str]) -> bool:
        """A CTC model does not say, so it is taken to know what it has the letters for."""
        vocabulary = self._processor.tokenizer.get_vocab()
        if self._is_whisper:
            return f"<|{language}|>" in vocabulary
        letters = set("".join(vocabulary).lower())
        return fmean(x in letters for x in "".join(texts).lower() if x.isalnum()) > 0.9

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
        """Of words, or of characters in a language that puts no spaces between them."""
        import jiwer

        units = ([self._units(text, language) for text in texts] for texts in (said, heard))
        return float(100 * jiwer.wer(*units))

    def _units(self, text: str, language: str) -> str:
        if language == "zh":
            from zhconv import convert

            return " ".join(re.sub(r"[^\u4e00-\u9fff]", "", convert(text, "zh-cn")))
        if language in UNSPACED:
            return " ".join(x for x in text.lower() if unicodedata.category(x)[0] in "LMN")
        if language == "en" and self._is_whisper:
            return str(self._processor.tokenizer.normalize(text))
        return " ".join(re.findall(r"[\w']+", text.lower()))
