"""A voice as one model needs it. It is a cache: the reference audio can always make it again."""

import zlib
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import safetensors.numpy

from meanvc_core.units import Samples

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Timbre:
    """The speaker embedding, the timbre tokens' keys and values, and what follows from them."""

    log_pitch: float  # 0 for a model that has no use for it
    tensors: dict[str, Samples] = field(repr=False)

    def to_bytes(self) -> bytes:
        """A safetensors file, after its CRC-32."""
        body = safetensors.numpy.save({**self.tensors, "log_pitch": np.array([self.log_pitch])})
        return _checksum(body) + body

    @classmethod
    def from_bytes(cls, data: bytes) -> Self | None:
        """None if `data` is damaged."""
        checksum, body = data[:4], data[4:]
        if not body or checksum != _checksum(body):
            return None
        tensors = safetensors.numpy.load(body)
        return cls(tensors.pop("log_pitch").item(), tensors)


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
