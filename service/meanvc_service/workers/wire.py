"""What a gateway and its workers say to each other, over a socket pair that only they hold.

Times are on the monotonic clock, which all processes of a machine share.
"""

import pickle
import struct
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from meanvc_core.runtime.bundle import Profile
from meanvc_core.runtime.enrolment import Reference
from meanvc_core.runtime.prepare import Model
from meanvc_core.runtime.timbre import Timbre
from meanvc_service.workers.capacity import Kind

SAMPLE_BYTES = 4  # audio travels as float32 bytes, which pickle far quicker than arrays


class Start(NamedTuple):
    models: dict[str, Model]
    slot_counts: dict[str, int]
    batch_limits: dict[Kind, int]


class Setup(NamedTuple):
    model: str
    timbre: Timbre
    profile: Profile
    semitones: float
    seed: int | None

    @property
    def kind(self) -> Kind:
        return Kind(self.model, self.profile.name)


class Open(NamedTuple):
    key: int
    setup: Setup


class Retune(NamedTuple):
    key: int
    timbre: Timbre
    semitones: float


class Convert(NamedTuple):
    key: int
    chunks: bytes
    arrived: float
    deadline: float | None  # None for background work, which is never skipped


class Enrol(NamedTuple):
    key: int
    model: str
    reference: Reference
    judge: bool


class Close(NamedTuple):
    """Drop a stream or an enrolment, with whatever it has queued."""

    key: int


class Ping(NamedTuple):
    """Answered with `Warm`."""


class Warm(NamedTuple):
    pass


class Converted(NamedTuple):
    """One step's results: the next samples of each stream."""

    chunks: dict[int, bytes]
    live: bool
    waited_seconds: float
    step_seconds: float


class Skipped(NamedTuple):
    key: int
    samples: int


class Enrolled(NamedTuple):
    key: int
    timbre: Timbre
    speech_seconds: float


class Rejected(NamedTuple):
    key: int
    reason: str


Command: TypeAlias = Open | Retune | Convert | Enrol | Close
Reply: TypeAlias = Warm | Converted | Skipped | Enrolled | Rejected

_LENGTH = struct.Struct("<I")
T = TypeVar("T")


def pack(message: Start | Ping | Command | Reply) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Unpacker(Generic[T]):
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        """The messages that `data` completes."""
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
