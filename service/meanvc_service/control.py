"""What the transports share: control messages, and running a call's tasks."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from meanvc_core.errors import TooLargeError
from meanvc_service import messages
from meanvc_service.service import Service
from meanvc_service.stream import Stream

MAX_CONTROL_CHARACTERS = 4096


def parse(text: str) -> messages.Control:
    if len(text) > MAX_CONTROL_CHARACTERS:
        raise TooLargeError("That text message is too long. Audio does not go in text messages.")
    return messages.CONTROL.validate_json(text)


async def obey(message: messages.Control, stream: Stream, service: Service) -> None:
    match message:
        case messages.Update(voice=voice, pitch=pitch):
            model = service.catalogue.choose(stream.model)
            model.manifest.check_pitch(pitch)
            stream.retune(
                None if voice is None else await service.voices.timbre(voice, model), pitch
            )
        case messages.Flush():
            await stream.flush(message.id)
        case messages.Finish():
            await stream.finish()


async def first_to_end(*sides: Coroutine[Any, Any, object]) -> None:
    """Run all until one returns or fails, and then stop the others."""
    tasks = [asyncio.create_task(side) for side in sides]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        ended.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
