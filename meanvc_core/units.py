"""The time grid that every model works on, and other sizes that all parts agree on."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16000
HOP_SAMPLES = 160
FRAMES_PER_TOKEN = 2
TOKEN_SAMPLES = FRAMES_PER_TOKEN * HOP_SAMPLES
EMBEDDING_WIDTH = 256  # of the speaker embedding that the published models take

Samples: TypeAlias = NDArray[np.float32]
