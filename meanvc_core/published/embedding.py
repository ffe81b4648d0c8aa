"""Speaker embeddings: read from a file, or made by a process that ends and frees its 1.3 GB."""

import io
import sys
from pathlib import Path
from typing import BinaryIO

import anyio
import numpy as np

from meanvc_core.audio.references import excerpt
from meanvc_core.errors import BadReferenceError, CheckpointError
from meanvc_core.units import EMBEDDING_WIDTH, SAMPLE_RATE, Samples

# WavLM's time and memory grow with the square of the length.
MAX_EMBEDDED_SAMPLES = 20 * SAMPLE_RATE
MAX_FILE_BYTES, LARGEST_VALUE = 1 << 14, 1e4
ADVICE = f"Send a .npy file of {EMBEDDING_WIDTH} floats, as `meanvc models embed` writes."


async def embed_in_process(checkpoint: Path, samples: Samples) -> Samples:
    """It yields the processor to everything else."""
    program = [sys.executable, "-P", "-m", f"{__package__}.speaker", str(checkpoint)]
    speech = excerpt(samples, MAX_EMBEDDED_SAMPLES).tobytes()
    done = await anyio.run_process(["nice", "-n19", *program], input=speech, check=False)
    if done.returncode:
        *_, cause = f"exit status {done.returncode}", *done.stderr.decode().strip().splitlines()
        raise CheckpointError(f"The speaker encoder failed: {cause}")
    return np.frombuffer(done.stdout, np.float32)


def read_embedding(file: BinaryIO, name: str) -> Samples:
    try:
        array = np.lib.format.read_array(io.BytesIO(file.read(MAX_FILE_BYTES)))
    except Exception as error:  # a bad header fails in many ways
        raise BadReferenceError(f"{name} is not a speaker embedding. {ADVICE}") from error
    if array.dtype.kind != "f" or array.squeeze().shape != (EMBEDDING_WIDTH,):
        raise BadReferenceError(f"{name} holds {array.dtype} of shape {array.shape}. {ADVICE}")
    if not 0 < np.abs(array).max() < LARGEST_VALUE:
        raise BadReferenceError(f"{name} holds only zeros, or values out of range. {ADVICE}")
    return array.ravel().astype(np.float32)
