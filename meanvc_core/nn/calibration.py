"""What is measured and not learnt: the int8 layers' input ranges, and the corrector's axes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from meanvc_core.audio.references import join_references
from meanvc_core.nn.model import SCHEDULES, VoiceConverter
from meanvc_core.nn.sequence import as_tokens
from meanvc_core.units import SAMPLE_RATE, Samples

# The other heads and the vocoder's input lose more in int8 than they gain. The timbre encoder runs
# once a voice.
INT8_LAYERS = re.compile(
    r"(content|prosody|decoder|vocoder).*blocks\.\d+\.(up|down|qkv|out)"
    r"|(content\.trunk|prosody\.trunk|decoder)\.embed|vocoder\.head"
)
GAINS = (0.02, 0.2, 1, 1, 5)
NOISE_LEVELS = (0, 0.001, 0.02)
PITCH_FACTORS = (0.5, 1, 1, 2)


@contextmanager
def observing(model: nn.Module, layers: re.Pattern[str]) -> Iterator[dict[str, Tensor]]:
    """For each layer's weight, [3, inputs]: each input channel's least, greatest and mean."""
    ranges: dict[str, Tensor] = {}
    calls: Counter[str] = Counter()

    def observe(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        rows = inputs[0].flatten(0, -2)
        before, calls[name] = ranges.get(name, rows[:1]), calls[name] + 1
        mean, rows = before[-1].lerp(rows.mean(0), 1 / calls[name]), torch.cat([rows, before])
        ranges[name] = torch.stack([rows.amin(0), rows.amax(0), mean])

    with ExitStack() as hooks:
        for name, layer in model.named_modules():
            if layers.fullmatch(name):
                hook = layer.register_forward_pre_hook(partial(observe, f"{name}.weight"))
                hooks.enter_context(hook)
        yield ranges


def input_ranges(model: VoiceConverter, speech: Iterable[Samples]) -> dict[str, Tensor]:
    voice, generator = None, torch.Generator().manual_seed(0)
    with observing(model, INT8_LAYERS) as ranges:
        for index, wave in enumerate(as_callers_send_it(speech)):
            heard, _ = model.analyse(wave)
            own_voice = model.decoder.condition(model.timbre_of(heard))
            content, prosody = heard.content, heard.prosody
            factor = PITCH_FACTORS[index % len(PITCH_FACTORS)]
            prosody = prosody._replace(pitch_hz=(prosody.pitch_hz * factor).clamp(50, 800))
            noise = torch.randn(wave.shape, generator=generator)
            for schedule in SCHEDULES.values():
                model.synthesise(content, prosody, noise, voice or own_voice, schedule)
            voice = own_voice
    return {name: seen[:2] for name, seen in ranges.items()}  # it does well enough uncentred


@torch.no_grad()
def calibrate_corrector(model: VoiceConverter, speech: Iterable[Samples]) -> None:
    """Finds what is usual in `speech`, against which each voice will be measured."""
    layers, mels, device = [], [], model.decoder.head.weight.device
    for clip in speech:
        reference = torch.tensor(join_references([clip[: 10 * SAMPLE_RATE]]), device=device)[None]
        heard, _ = model.analyse(reference)
        layers.append(model.rehearse(heard, model.timbre_of(heard)).flatten(0, 1))
        mels.append(as_tokens(model.target_mel(reference)[0] - heard.prosody.level).flatten(0, 1))
    model.decoder.corrector.calibrate(torch.cat(layers), torch.cat(mels))


def as_callers_send_it(speech: Iterable[Samples]) -> Iterator[Tensor]:
    """Six seconds of each clip between silences: quiet and loud, clean and noisy."""
    generator = torch.Generator().manual_seed(0)
    for index, clip in enumerate(speech):
        wave = torch.tensor(clip[: 6 * SAMPLE_RATE])
        wave = functional.pad(wave, (SAMPLE_RATE, 7 * SAMPLE_RATE - len(wave)))
        noise = torch.randn(wave.shape, generator=generator)
        wave += noise * NOISE_LEVELS[index % len(NOISE_LEVELS)]
        yield (wave * GAINS[index % len(GAINS)]).clamp(-1, 1)[None]
