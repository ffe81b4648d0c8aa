"""The stream protocol's parameters and control messages."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from meanvc_core.audio.pcm import Encoding
from meanvc_core.runtime.pitch import MAX_SHIFT_SEMITONES
from meanvc_core.units import SAMPLE_RATE

Semitones: TypeAlias = Annotated[
    float,
    Field(
        ge=-MAX_SHIFT_SEMITONES,
        le=MAX_SHIFT_SEMITONES,
        description="Semitones above the voice's own pitch.",
    ),
]
SampleRate: TypeAlias = Annotated[int, Field(ge=8000, le=48000)]
FlushId: TypeAlias = Annotated[str, Field(max_length=256)] | int | float | None


def subprotocol(scope: Mapping[str, Any]) -> str | None:
    """A browser cannot set a WebSocket's headers, so it offers "bearer" and then a token."""
    return "bearer" if scope.get("subprotocols", [])[:1] == ["bearer"] else None


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid")

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)


class Conversion(Message):
    """What streams and files alike choose."""

    voice: str = Field(description="A preset's name, or the id of an enrolled voice.")
    model: str | None = Field(None, description="See GET /v1/models.")
    profile: str | None = Field(None, description="See GET /v1/models.")
    pitch: Semitones = 0
    seed: int | None = Field(None, ge=0, lt=2**63, description="Makes the output repeatable.")


class StreamParameters(Conversion):
    sample_rate: SampleRate = SAMPLE_RATE
    encoding: Encoding = "pcm_s16le"
    channels: int = Field(1, ge=1, le=8)


class Update(Message):
    type: Literal["update"]
    voice: str | None = None
    pitch: Semitones | None = None


class Flush(Message):
    type: Literal["flush"]
    id: FlushId = None


class KeepAlive(Message):
    type: Literal["keepalive"]


class Finish(Message):
    type: Literal["finish"]


Control: TypeAlias = Update | Flush | KeepAlive | Finish
CONTROL: TypeAdapter[Control] = TypeAdapter(Annotated[Control, Field(discriminator="type")])


class Ready(Message):
    type: Literal["ready"] = "ready"
    stream_id: str
    voice: str
    model: str
    profile: str
    sample_rate: int
    encoding: str
    chunk_ms: float
    delay_ms: float


class Flushed(Message):
    type: Literal["flushed"] = "flushed"
    id: FlushId = None


class Gap(Message):
    type: Literal["gap"] = "gap"
    offset: int
    samples: int


class UpdateFailed(Message):
    type: Literal["update_failed"] = "update_failed"
    voice: str
    message: str


class Draining(Message):
    type: Literal["draining"] = "draining"
    deadline_ms: int


class Done(Message):
    type: Literal["done"] = "done"
    samples: int = 0
    gaps: int = 0
    gap_samples: int = 0
    max_latency_ms: float = 0


class Error(Message):
    type: Literal["error"] = "error"
    code: str
    message: str
    retry_after_ms: int | None = None
