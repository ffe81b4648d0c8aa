"""Voices and files. Each call is described once, and then sent with or without `await`."""

import asyncio
import itertools
import time
from collections.abc import Generator
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from meanvc_client.errors import ServiceError

T = TypeVar("T")
Audio: TypeAlias = bytes | str | PathLike[str]
"""The bytes of an audio file, or its path."""

# Yields a request and is sent its reply, or yields seconds to wait.
Steps: TypeAlias = Generator[httpx.Request | float, httpx.Response | None, T]

WORTH_RETRYING = (httpx.codes.TOO_MANY_REQUESTS, httpx.codes.SERVICE_UNAVAILABLE)
DEFAULT_URL = "http://127.0.0.1:8000"
TIMEOUT = httpx.Timeout(10, read=3600, write=60)  # a long file is answered when it is converted


class Voice(BaseModel):
    voice_id: str
    name: str
    description: str
    preset: bool
    consent_at: datetime | None
    reference: dict[str, float] | None


def authorisation(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


class _Calls:
    def __init__(self, http: httpx.Client | httpx.AsyncClient, retries: int) -> None:
        self._http, self._retries = http, retries

    def enrol(
        self, name: str, recordings: tuple[Audio, ...], consent: bool, embedding: Audio | None
    ) -> Steps[Voice]:
        files = [("files", _upload(recording)) for recording in recordings]
        files += [("embedding", _upload(embedding))] if embedding else []
        form = {"name": name, "consent": consent}
        reply = yield from self._send("POST", "/v1/voices", data=form, files=files)
        return Voice.model_validate_json(reply.content)

    def voices(self) -> Steps[list[Voice]]:
        voices: list[Voice] = []
        query: dict[str, Any] = {"limit": 500}
        while query.get("after", True):
            page = (yield from self._send("GET", "/v1/voices", params=query)).json()
            voices += map(Voice.model_validate, page["voices"])
            query["after"] = page["next"]
        return voices

    def delete(self, voice_id: str) -> Steps[None]:
        yield from self._send("DELETE", f"/v1/voices/{quote(voice_id, safe='')}")

    def convert(self, audio: Audio, voice: str, options: dict[str, Any]) -> Steps[bytes]:
        form, files = {"voice": voice, **options}, {"audio": _upload(audio)}
        return (yield from self._send("POST", "/v1/convert", data=form, files=files)).content

    def token(self, voice: str | None) -> Steps[str]:
        reply = yield from self._send("POST", "/v1/tokens", json={"voice": voice})
        return str(reply.json()["token"])

    def _send(self, method: str, path: str, **parts: Any) -> Steps[httpx.Response]:
        for attempt in itertools.count():
            reply = yield self._http.build_request(method, path, **parts)
            assert reply is not None
            if reply.status_code not in WORTH_RETRYING or attempt == self._retries:
                break
            yield float(reply.headers.get("Retry-After", 1))
        assert reply is not None
        if reply.headers.get("Content-Type") == "application/problem+json":
            raise ServiceError(reply.json()["code"], reply.json()["detail"])
        return reply.raise_for_status()


def _upload(audio: Audio) -> tuple[str, bytes]:
    return (
        ("audio", audio)
        if isinstance(audio, bytes)
        else (Path(audio).name, Path(audio).read_bytes())
    )


class Client:
    """A refusal that may pass is tried `retries` more times. Others raise `ServiceError`."""

    def __init__(
        self, url: str = DEFAULT_URL, api_key: str | None = None, retries: int = 3
    ) -> None:
        self._http = httpx.Client(base_url=url, headers=authorisation(api_key), timeout=TIMEOUT)
        self._calls = _Calls(self._http, retries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def enrol(
        self, name: str, *recordings: Audio, consent: bool, embedding: Audio | None = None
    ) -> Voice:
        """`consent` confirms that the speaker agrees to this use of their voice.

        `embedding` is a .npy file, for published models on a host with no speaker encoder.
        """
        return self._run(self._calls.enrol(name, recordings, consent, embedding))

    def voices(self) -> list[Voice]:
        return self._run(self._calls.voices())

    def delete(self, voice_id: str) -> None:
        self._run(self._calls.delete(voice_id))

    def convert(self, audio: Audio, voice: str, **options: str | float) -> bytes:
        """The converted file. Options are model, profile, pitch, seed, format and sample_rate."""
        return self._run(self._calls.convert(audio, voice, options))

    def token(self, voice: str | None = None) -> str:
        """A token with which a browser can open a stream in the next minute, in `voice` or any."""
        return self._run(self._calls.token(voice))

    def _run(self, steps: Steps[T]) -> T:
        reply = None
        while True:
            try:
                step, reply = steps.send(reply), None
            except StopIteration as done:
                result: T = done.value
                return result
            if isinstance(step, httpx.Request):
                reply = self._http.send(step)
            else:
                time.sleep(step)


class AsyncClient:
    """`Client`, to be awaited."""

    def __init__(
        self, url: str = DEFAULT_URL, api_key: str | None = None, retries: int = 3
    ) -> None:
        self._http = httpx.AsyncClient(
            base_url=url, headers=authorisation(api_key), timeout=TIMEOUT
        )
        self._calls = _Calls(self._http, retries)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

    async def enrol(
        self, name: str, *recordings: Audio, consent: bool, embedding: Audio | None = None
    ) -> Voice:
        return await self._run(self._calls.enrol(name, recordings, consent, embedding))

    async def voices(self) -> list[Voice]:
        return await self._run(self._calls.voices())

    async def delete(self, voice_id: str) -> None:
        await self._run(self._calls.delete(voice_id))

    async def convert(self, audio: Audio, voice: str, **options: str | float) -> bytes:
        return await self._run(self._calls.convert(audio, voice, options))

    async def token(self, voice: str | None = None) -> str:
        return await self._run(self._calls.token(voice))

    async def _run(self, steps: Steps[T]) -> T:
        reply = None
        while True:
            try:
                step, reply = steps.send(reply), None
            except StopIteration as done:
                result: T = done.value
                return result
            if isinstance(step, httpx.Request):
                reply = await self._http.send(step)
            else:
                await asyncio.sleep(step)
