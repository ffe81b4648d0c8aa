"""Reads the speaker encoder's checkpoint. Run as a program, it embeds one reference and ends."""

import re
import sys
from pathlib import Path

import numpy as np
import torch

from meanvc_core.errors import CheckpointError
from meanvc_core.nn.meanflow.speaker import EcapaHead, SpeakerEncoder
from meanvc_core.published.checkpoint import Checkpoint
from meanvc_core.units import Samples

WAVLM = "feature_extract.model."
# From the names in `transformers` to the original ones, applied in this order.
RENAMES = (
    (r"(conv_layers\.\d)\.conv", r"\1.0"),
    (r"(conv_layers\.\d)\.layer_norm", r"\1.2.1"),
    (r"feature_projection\.projection", "post_extract_proj"),
    (r"feature_projection\.", ""),
    (r"pos_conv_embed\.conv", "pos_conv.0"),
    (r"parametrizations\.weight\.original0", "weight_g"),
    (r"parametrizations\.weight\.original1", "weight_v"),
    (r"(layers\.\d+)\.layer_norm", r"\1.self_attn_layer_norm"),
    (r"\.attention\.", ".self_attn."),
    ("gru_rel_pos_const", "grep_a"),
    ("gru_rel_pos_linear", "grep_linear"),
    ("rel_attn_embed", "relative_attention_bias"),
    (r"feed_forward\.intermediate_dense", "fc1"),
    (r"feed_forward\.output_dense", "fc2"),
)


def read_speaker_encoder(file: Checkpoint) -> SpeakerEncoder:
    with torch.device("meta"):  # the file's own pages become the weights
        encoder = SpeakerEncoder()
    weights = {
        key: file.take(WAVLM + _original(key), *tensor.shape)
        for key, tensor in encoder.wavlm.state_dict().items()
    }
    encoder.wavlm.load_state_dict(weights, assign=True)
    encoder.head = EcapaHead()
    file.fill(encoder.head, "")
    file.finish(unused=r"num_batches_tracked$|\.mask_emb$|^loss_calculator\.projection\.weight$")
    return encoder.eval()


@torch.inference_mode()
def embed(encoder: SpeakerEncoder, samples: Samples) -> Samples:
    embedding: Samples = encoder(torch.tensor(samples)[None])[0].numpy()
    return embedding


def _original(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


if __name__ == "__main__":
    torch.set_num_threads(1)
    reference = np.frombuffer(sys.stdin.buffer.read(), np.float32)
    try:
        speaker_encoder = read_speaker_encoder(Checkpoint.open(Path(sys.argv[1])))
    except CheckpointError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(embed(speaker_encoder, reference).tobytes())
