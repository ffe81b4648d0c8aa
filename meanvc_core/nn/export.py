"""Writes a model as a bundle: its weights, and graphs traced from its own layers."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import onnx_ir as ir
import torch
from safetensors.torch import save

from meanvc_core.bases import MEL_BANDS
from meanvc_core.nn.calibration import calibrate_corrector, input_ranges
from meanvc_core.nn.corrector import FEATURES, Equations, background
from meanvc_core.nn.decoder import Conditioning, DecoderState, Schedule
from meanvc_core.nn.dit import Modulation
from meanvc_core.nn.encoders import CONTENT_WIDTH, Prosody, prosody_of
from meanvc_core.nn.model import LAG_SAMPLES, REHEARSAL, SCHEDULES, SynthesisState, VoiceConverter
from meanvc_core.nn.timbre import TIMBRE_WIDTH
from meanvc_core.nn.tracing import BATCH, Tensors, trace
from meanvc_core.nn.vocoder import VocoderState
from meanvc_core.runtime import bundle
from meanvc_core.runtime.rings import CARRIED, VOICE
from meanvc_core.units import FRAMES_PER_TOKEN, TOKEN_SAMPLES, Samples

TOKENS = 14  # of the traced examples; the graphs take any
CORRECTION = VOICE + "correction"


def export_bundle(
    model: VoiceConverter, name: str, speech: Sequence[Samples], folder: Path
) -> None:
    """`speech` is clips of varied speakers, by which int8 and the corrector are calibrated."""
    with bundle.replacing_bundle(folder) as unfinished:
        calibrate_corrector(model, speech)
        _write(model, name, speech, unfinished)


def _write(model: VoiceConverter, name: str, speech: Sequence[Samples], folder: Path) -> None:
    weights = {key: weight.half().contiguous() for key, weight in model.state_dict().items()}
    (folder / bundle.WEIGHTS).write_bytes(save(weights))
    with torch.no_grad():
        (folder / bundle.RANGES).write_bytes(save(input_ranges(model, speech)))
        for graph, stage, example, chunk in _stages(model):
            lengths = {
                key: chunk * tensor.shape[1] // TOKENS
                for key, tensor in example.items()
                if tensor.dim() > 1 and tensor.shape[1] % TOKENS == 0
            }
            # Inputs that share a tensor would be traced as one.
            inputs = {key: tensor.contiguous().clone() for key, tensor in example.items()}
            traced = trace(model, partial(stage, model), inputs, lengths, chunk)
            ir.save(traced, folder / f"{graph}.onnx")
    profiles = tuple(
        bundle.Profile(
            name=profile,
            chunk_samples=schedule.chunk * TOKEN_SAMPLES,
            lag_samples=LAG_SAMPLES + schedule.future * TOKEN_SAMPLES,
        )
        for profile, schedule in SCHEDULES.items()
    )
    manifest = bundle.Manifest(name=name, profiles=profiles)
    manifest.write(folder)


Stage = Callable[[VoiceConverter, Tensors], Tensors]


def _stages(model: VoiceConverter) -> Iterable[tuple[str, Stage, Tensors, int]]:
    """Each graph's name, function, example inputs, and tokens a chunk."""
    frames = FRAMES_PER_TOKEN * TOKENS
    content = torch.randn(BATCH, TOKENS, CONTENT_WIDTH)
    wave = torch.randn(BATCH, TOKENS * TOKEN_SAMPLES)
    mel = torch.randn(BATCH, frames, MEL_BANDS)
    prosody = torch.ones(BATCH, frames, len(Prosody._fields))
    reference = {
        "traits": torch.randn(BATCH, TOKENS, TIMBRE_WIDTH),
        "content": content,
        "prosody": prosody,
        "mel": mel,
    }
    yield "analysis", _analysis, {"wave": wave}, 1
    yield "traits", _traits, {"wave": wave, "fbank": mel}, 1
    yield "voice", _voice, reference, 1
    voice = _voice(model, reference)
    speaking = {
        "content": content,
        "prosody": prosody,
        "position": torch.zeros(BATCH, dtype=torch.int64),
    } | {key: value for key, value in voice.items() if key.startswith(VOICE)}
    rehearsing = speaking | {
        "mel": mel,
        "background": voice["background"],
        CARRIED + "gram": torch.zeros(BATCH, 1, FEATURES + 1, FEATURES + 1),
        CARRIED + "moment": torch.zeros(BATCH, FRAMES_PER_TOKEN, FEATURES + 1, MEL_BANDS),
    }
    yield "rehearsal", _rehearsal, rehearsing, 1
    example = speaking | {
        "noise": wave,
        "phase": torch.zeros(BATCH, 1, 1, dtype=torch.float64),
        CORRECTION: torch.zeros(BATCH, FRAMES_PER_TOKEN, FEATURES, MEL_BANDS),
    }
    for profile, schedule in SCHEDULES.items():
        yield bundle.synthesis_graph(profile), _synthesis(schedule), example, schedule.chunk


def _analysis(model: VoiceConverter, inputs: Tensors) -> Tensors:
    analysis, _ = model.analyse(inputs["wave"])
    return analysis._asdict() | {"prosody": torch.cat(analysis.prosody, -1)}


def _traits(model: VoiceConverter, inputs: Tensors) -> Tensors:
    return {"traits": model.timbre(inputs["fbank"])[0], "mel": model.target_mel(inputs["wave"])[0]}


def _voice(model: VoiceConverter, inputs: Tensors) -> Tensors:
    timbre = model.timbre.summarise(inputs["traits"], inputs["content"])
    keys, values, offset, modulations, _ = model.decoder.condition(timbre)
    parts = {"keys": keys, "values": values, "offset": offset}
    for block, modulation in enumerate(modulations):
        parts |= {f"{block}.{field}": part for field, part in modulation._asdict().items()}
    noise = background(inputs["mel"], prosody_of(inputs).level)
    tables = {VOICE + key: part for key, part in parts.items()}
    return {"speaker": timbre.speaker, "background": noise} | tables


def _rehearsal(model: VoiceConverter, inputs: Tensors) -> Tensors:
    """Gives the correction for the reference so far."""
    voice, state = _conditioning(model, inputs), DecoderState(inputs["position"])
    hidden, level, _ = model.decoder.last_layer(
        inputs["content"], prosody_of(inputs), voice, REHEARSAL, state
    )
    new = model.decoder.corrector.equations(hidden, level, inputs["mel"], inputs["background"])
    sums = {name: inputs[CARRIED + name] + x for name, x in new._asdict().items()}
    carried = {f"next.{CARRIED}{name}": x for name, x in sums.items()}
    return {CORRECTION: Equations(**sums).solve()} | carried


def _synthesis(schedule: Schedule) -> Stage:
    def stage(model: VoiceConverter, inputs: Tensors) -> Tensors:
        wave, state = model.synthesise(
            inputs["content"],
            prosody_of(inputs),
            inputs["noise"],
            _conditioning(model, inputs),
            schedule,
            SynthesisState(
                DecoderState(inputs["position"]), None, VocoderState(phase=inputs["phase"])
            ),
        )
        assert state.vocoder is not None
        assert state.vocoder.phase is not None
        return {"wave": wave, "next_phase": state.vocoder.phase}

    return stage


def _conditioning(model: VoiceConverter, inputs: Tensors) -> Conditioning:
    modulations = tuple(
        Modulation(*(inputs[f"{VOICE}{block}.{field}"] for field in Modulation._fields))
        for block in range(len(model.decoder.blocks))
    )
    keys, values, offset = (inputs[VOICE + key] for key in ("keys", "values", "offset"))
    return Conditioning(keys, values, offset, modulations, inputs.get(CORRECTION))
