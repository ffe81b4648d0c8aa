"""Batches as a frozen model hears them, for the stages that train a decoder alone."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from meanvc_core.nn.decoder import Conditioning
from meanvc_core.nn.model import SCHEDULES, VoiceConverter
from meanvc_core.nn.timbre import Timbre
from meanvc_core.training.batch import SPARE_TOKENS, Batch
from meanvc_core.training.chance import happens, uniform
from meanvc_core.training.speaking import at_pitch, hear_again, partner, say
from meanvc_core.training.spectra import mel_of
from meanvc_core.units import FRAMES_PER_TOKEN

Examples: TypeAlias = dict[str, Tensor]
"""Named tensors, each with a row an example."""

USUAL_PITCHES_HZ = 90, 240


@torch.no_grad()
def describe(
    model: VoiceConverter, batch: Batch, round_trips: float, others: Timbre | None = None
) -> Examples:
    """What the decoder is given, and the `mel` that it should make, less its level.

    A share has the content of its conversion to another voice, by default another example's.
    """
    source, reference = model.analyse(batch.source)[0], model.analyse(batch.reference)[0]
    timbre = model.timbre_of(reference)
    content = source.content
    if round_trips:
        other = model.decoder.condition(others or Timbre(*map(partner, timbre)))
        prosody = at_pitch(source.prosody, uniform(content, *USUAL_PITCHES_HZ)[..., None])
        again = hear_again(
            model, say(model, content, prosody, other, SCHEDULES["fast"])[1], content
        )
        content = torch.where(happens(content, round_trips)[..., None], again, content)
    frames = slice(-FRAMES_PER_TOKEN * SPARE_TOKENS)
    return {
        "mel": mel_of(batch.clean) - source.prosody.level[:, frames],
        "fbank": source.fbank[:, frames],
        "content": content[:, :-SPARE_TOKENS],
        "prosody": torch.cat(source.prosody, -1)[:, frames],
        "prompt": mel_of(batch.clean_reference),
        "cleanness": batch.cleanness,
        **timbre._asdict(),
    }


def voice_of(
    model: VoiceConverter, examples: Examples, times: tuple[Tensor, Tensor] | None = None
) -> Conditioning:
    timbre = Timbre(*(examples[part] for part in Timbre._fields))
    return model.decoder.condition(timbre, examples["cleanness"], times)


class Supply:
    """Fresh examples for each step. Or a pool of them, made once, where hearing costs the most."""

    def __init__(self, draw: Callable[[], Examples], pool_batches: int | None) -> None:
        self._draw, self._batches = draw, pool_batches or 0
        drawn = [draw() for _ in range(self._batches)]
        self._pool = {
            name: torch.cat([each[name] for each in drawn]) for name in next(iter(drawn), ())
        }

    def __call__(self) -> Examples:
        if not self._pool:
            return self._draw()
        count = len(self._pool["mel"])
        rows = torch.randint(count, [count // self._batches])
        return {name: table[rows] for name, table in self._pool.items()}
