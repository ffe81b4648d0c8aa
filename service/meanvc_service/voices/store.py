"""What a voice is, and what any store of voices must do."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Protocol

from pydantic import BaseModel, Field

from meanvc_core.runtime.reference import ReferenceReport
from meanvc_service.problems import UnavailableError

FORMAT_VERSION = 2
VOICE_ID = re.compile("v[0-9a-f]{28}")
ENDED_SECONDS = 86400  # for a replica that has lost touch to learn of a deletion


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

    To a tenant, another's voice is one that does not exist. A method that cannot reach the store
    raises `UnavailableError`, and changes all or nothing.
    """

    async def add(
        self, tenant: str, voice: Voice, source: Source, caches: Mapping[str, bytes], most: int
    ) -> bool:
        """False if its id is there already. Refuses if the tenant has `most` voices."""

    async def get(self, tenant: str, voice_id: str) -> Voice | None: ...

    async def page(self, tenant: str, after: str, limit: int) -> list[Voice]:
        """The first voices whose ids sort after `after`."""

    async def tenants(self) -> list[str]:
        """Those that have voices."""

    async def source(self, tenant: str, voice_id: str) -> Source | None: ...

    async def cached(self, tenant: str, voice_id: str, model_key: str) -> bytes | None: ...

    async def cache(self, voice_id: str, model_key: str, tensors: bytes) -> None:
        """Does nothing if the voice is gone, so that a deletion leaves nothing behind."""

    async def delete(self, tenant: str, voice_id: str) -> bool:
        """Remove all of a voice, and `end` it. False if there was none."""

    async def end(self, name: str, seconds: int) -> None:
        """Leave word for every replica, for so long, that a voice or a call is over."""

    async def ended(self, names: Sequence[str]) -> list[str]: ...

    async def tend(self) -> bool:
        """Check that the store is fit to keep voices, and tidy it. True if it has lost them all."""

    async def aclose(self) -> None: ...


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise UnavailableError(
            f"The voice store has format {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade meanvc."
        )
