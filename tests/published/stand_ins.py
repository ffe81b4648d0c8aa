"""Files with the published names, containers and layouts, holding seeded random weights.

`python -m tests.published.stand_ins meanvc2-40ms FOLDER` writes them, for timing.
"""

import sys
import warnings
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from meanvc_core.nn.meanflow.cascade import Cascade
from meanvc_core.published import layouts
from meanvc_core.published.checkpoint import Checkpoint
from meanvc_core.published.releases import Files, release_named
from tests.published import originals


def normal(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)


def stand_in(name, shape):
    """The rule by which the conformance vectors were made."""
    values = normal(name, shape)
    if name.endswith(("running_var", "istd")):
        values = np.exp(0.2 * values)
    elif len(shape) > 1:
        values /= np.sqrt(np.prod(shape[1:]))
    else:
        values = name.endswith(".weight") + 0.1 * values
    return torch.from_numpy(values.astype(np.float32))


class Inventor(Checkpoint):
    """Has whatever is asked of it. A wrong name or shape gives other values, and fails a vector."""

    def __init__(self):
        super().__init__("stand-in", {})
        self.invented = {}

    def take(self, name, *shape):
        self.invented[name] = stand_in(name, shape)
        return self.invented[name]


def filled(original):
    for name, tensor in original.state_dict().items():
        if not name.endswith("window"):
            tensor.copy_(stand_in(name.removeprefix("m."), tensor.shape))
    return original


def save_script(original, path):
    with warnings.catch_warnings(action="ignore"):  # the format is deprecated
        torch.jit.script(original).save(path)


def write_files(release, folder, encoder_layers=None):
    folder.mkdir(parents=True, exist_ok=True)
    files = Files(*(folder / file.name for file in release.files))
    model, inventor = Cascade(release.flow.model_copy(update={"encoder_layers": 1})), Inventor()
    layouts.read_decoder(inventor, model.decoder, model.timbre)
    rates = {"rotary_embed.inv_freq": 10000 ** -(torch.arange(32) / 32)}
    save_file(inventor.invented | rates, files.decoder)
    layers = encoder_layers or release.flow.encoder_layers
    if release.flow.generation == 1:
        save_script(filled(originals.Recogniser(layers, normalised=True)), files.encoder)
    else:
        save_script(filled(originals.WrappedRecogniser(layers)), files.encoder)
    save_script(filled(originals.Vocos()), files.vocoder)
    return files


def write_speaker_encoder(path):
    from meanvc_core.published.speaker import read_speaker_encoder

    read_speaker_encoder(inventor := Inventor())
    unused = {
        "feature_extract.model.mask_emb": torch.zeros(1024),
        "bn.num_batches_tracked": torch.tensor(0),
        "loss_calculator.projection.weight": torch.zeros(5994, 256),
    }
    torch.save({"best_valid_eer": 1.0, "model": inventor.invented | unused}, path)
    return path


if __name__ == "__main__":
    write_files(release_named(sys.argv[1]), Path(sys.argv[2]))
    write_speaker_encoder(Path(sys.argv[2], "wavlm_large_finetune.pth"))
