"""A tenant: one customer, with its own voices and its own share of a replica."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, StringConstraints

from meanvc_service.problems import ForbiddenError, RateLimitedError

DEFAULT_TENANT = "default"
BURST_SECONDS = 5

TenantName: TypeAlias = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w.-]{0,63}$")]


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid")

    max_streams: PositiveInt | None
    max_voices: PositiveInt
    max_upload_mb: PositiveInt
    max_uploads: PositiveInt
    max_requests_per_second: PositiveFloat


@dataclass(eq=False)
class Tenant:
    name: str
    limits: Limits
    _held: dict[str, int] = field(default_factory=lambda: {"streams": 0, "uploads": 0})
    _paid_until: list[float] = field(default_factory=lambda: [0, 0])

    def count_request(self, now: float, by_key: bool) -> None:
        """Each request uses up its share of a second, and a tenant may run a burst ahead. Browsers
        are counted apart, so that none can shut out the tenant's own backend.
        """
        rate = self.limits.max_requests_per_second
        paid_until = max(self._paid_until[by_key], now)
        if paid_until - now >= BURST_SECONDS:
            raise RateLimitedError(f"This key's limit is {rate:g} requests a second. Slow down.")
        self._paid_until[by_key] = paid_until + 1 / rate

    @contextmanager
    def hold(self, kind: Literal["streams", "uploads"]) -> Iterator[None]:
        most = self.limits.max_streams if kind == "streams" else self.limits.max_uploads
        if most and self._held[kind] >= most:
            raise RateLimitedError(
                f"This key's limit is {most} {kind} at once. Wait for one to end."
            )
        self._held[kind] += 1
        try:
            yield
        finally:
            self._held[kind] -= 1


class Caller(NamedTuple):
    tenant: Tenant
    key: bytes  # the one that was sent, or that signed the token
    by_key: bool = True
    only_voice: str | None = None

    def require_leave_to_use(self, voice_id: str) -> None:
        if self.only_voice not in (None, voice_id):
            raise ForbiddenError("This token is for another voice. Ask for a new one.")
