"""What the transports share: control messages, and running a call's tasks."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from meanvc_core.errors import TooLargeError
from meanvc_core.presets import presets
from meanvc_service import messages, problems
from meanvc_service.service import Service
from meanvc_service.session import Session
from meanvc_service.stream import Stream

MAX_CONTROL_CHARACTERS = 4096
VOICE_PATIENCE_SECONDS = 0.1  # audio waits this long for a new voice, and then goes on in the old


def parse(text: str) -> messages.Control:
    if len(text) > MAX_CONTROL_CHARACTERS:
        raise TooLargeError("That text message is too long. Audio does not go in text messages.")
    return messages.CONTROL.validate_json(text)


class Controls:
    def __init__(self, service: Service, session: Session, stream: Stream) -> None:
        self._service, self._session, self._stream = service, session, stream
        self._model = service.catalogue.choose(stream.model)
        self._changing: asyncio.Task[None] | None = None

    async def run_beside(self, *sides: Coroutine[Any, Any, object]) -> None:
        """Run all until one returns or fails, or the session is stopped. Then stop the others."""
        tasks = [asyncio.create_task(side) for side in (*sides, self._session.until_stopped())]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        finally:
            tasks += [self._changing] if self._changing else []
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def obey(self, message: messages.Control) -> None:
        match message:
            case messages.Update(voice=voice, pitch=pitch):
                await self._update(voice, pitch)
            case messages.Flush():
                await self._stream.flush(message.id)
            case messages.Finish():
                await self._stream.finish()

    async def _update(self, voice_id: str | None, pitch: float | None) -> None:
        self._model.manifest.check_pitch(pitch)
        self._stream.retune(None, pitch)
        if voice_id is None:
            return
        self._session.caller.require_leave_to_use(voice_id)
        if self._changing:
            self._changing.cancel()
            self._changing = None
        if voice_id != self._session.voice_id:
            self._changing = asyncio.create_task(self._change_voice(voice_id))
            await asyncio.wait([self._changing], timeout=VOICE_PATIENCE_SECONDS)
            self._session.raise_if_failed()

    async def _change_voice(self, voice_id: str) -> None:
        tenant, _, by_key, _ = self._session.caller
        try:
            if voice_id not in presets():
                tenant.count_request(time.monotonic(), by_key)
            timbre = await self._service.voices.timbre(tenant, voice_id, self._model)
        except (problems.UnavailableError, problems.RateLimitedError) as error:
            self._service.metrics.count_error(error)
            self._stream.announce(messages.UpdateFailed(voice=voice_id[:64], message=str(error)))
        except Exception as error:
            self._session.stop(error)
        else:
            if asyncio.current_task() is self._changing:  # a call to Redis can miss a cancellation
                self._session.voice_id = voice_id
                self._stream.retune(timbre, None)


async def fail_when_idle(last_active: Callable[[], float], seconds: float, advice: str) -> None:
    while (left := last_active() + seconds - time.monotonic()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(left)
    raise problems.IdleError(f"Nothing moved for {seconds:g} s. {advice}")
