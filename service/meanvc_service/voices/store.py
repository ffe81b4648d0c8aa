"""What a voice is, and what any store of voices must do."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple, Protocol

from pydantic import BaseModel, Field

from meanvc_core.runtime.reference import ReferenceReport
from meanvc_service.problems import UnavailableError

FORMAT_VERSION = 2


class Voice(BaseModel):
    voice_id: str
    name: str
    description: str = ""
    preset: bool = False
    consent_at: datetime | None = Field(None, description="When it was enrolled with consent.")
    reference: ReferenceReport | None = None


class Source(NamedTuple):
    """What a voice was enrolled from: at least one of these."""

    flac: bytes | None
    embedding: bytes | None = None  # little-endian float32


class VoiceStore(Protocol):
    """Keeps each voice's record and source, and caches its tensors for any model.

    A method that cannot reach the store raises `UnavailableError`, and changes all or nothing.
    """

    async def add(self, voice: Voice, source: Source, caches: Mapping[str, bytes]) -> None: ...

    async def get(self, voice_id: str) -> Voice | None: ...

    async def page(self, after: str, limit: int) -> list[Voice]:
        """The first voices whose ids sort after `after`."""

    async def source(self, voice_id: str) -> Source | None: ...

    async def cached(self, voice_id: str, model_key: str) -> bytes | None: ...

    async def cache(self, voice_id: str, model_key: str, tensors: bytes) -> None:
        """Does nothing if the voice is gone, so that a deletion leaves nothing behind."""

    async def delete(self, voice_id: str) -> bool:
        """Remove all of a voice. False if there was none."""

    async def aclose(self) -> None: ...


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise UnavailableError(
            f"The voice store has format {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade meanvc."
        )
