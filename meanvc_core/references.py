"""What to learn a voice from, given a preset's name or a file, when there is no service."""

from pathlib import Path

import anyio
import safetensors.numpy

from meanvc_core.audio.references import read_references
from meanvc_core.errors import BadRequestError
from meanvc_core.presets import presets
from meanvc_core.published.embedding import embed_in_process, read_embedding
from meanvc_core.runtime.bundle import PRESET_EMBEDDINGS, Bundle
from meanvc_core.runtime.enrolment import Reference, finish
from meanvc_core.runtime.prepare import Model
from meanvc_core.units import Samples


def preset_reference(name: str, bundle: Bundle) -> Reference:
    path = bundle.folder / PRESET_EMBEDDINGS
    embeddings = safetensors.numpy.load_file(path) if path.exists() else {}
    return Reference(presets()[name].reference(), embeddings.get(name))


def reference_for(voice: str, bundle: Bundle) -> Reference:
    path = Path(voice)
    if voice in presets():
        reference = preset_reference(voice, bundle)
    elif not path.is_file():
        known = ", ".join(presets())
        raise BadRequestError(f"{voice!r} is neither a file nor a preset. Presets: {known}.")
    elif path.suffix == ".npy":
        with path.open("rb") as file:
            reference = Reference(None, read_embedding(file, voice))
    elif encoder := bundle.speaker_encoder:
        samples = judged_recording(path)
        reference = Reference(samples, anyio.run(embed_in_process, encoder, samples))
    else:
        reference = Reference(_recording(path))
    reference.require_enough_for(bundle.manifest)
    return reference


def judged_recording(path: Path) -> Samples:
    """A speaker encoder embeds any sound, so the default model checks that this one is a voice."""
    from meanvc_core.runtime.engine import Engine  # a gateway must not load the runtime

    finish(Engine(Model(Bundle.open()), 1).enrol(Reference(samples := _recording(path))))
    return samples


def _recording(path: Path) -> Samples:
    with path.open("rb") as file:
        return read_references([(file, str(path))])[0]
