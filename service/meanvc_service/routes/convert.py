"""Converting a whole file."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Annotated, BinaryIO

import anyio.from_thread
import anyio.to_thread
from fastapi import APIRouter, Depends, Form, Request, UploadFile
from fastapi.responses import StreamingResponse
from pydantic import Field

from meanvc_core.audio.reading import open_recording, refuse_if_long
from meanvc_core.audio.segments import convert_blocks
from meanvc_core.audio.writing import FORMATS, FileFormat, write_like
from meanvc_core.errors import BadRequestError
from meanvc_core.units import Samples
from meanvc_service.messages import Conversion, SampleRate
from meanvc_service.routes import Calling, Running
from meanvc_service.routes.uploads import UploadRoute, name_of

router = APIRouter(tags=["conversion"], route_class=UploadRoute)

BLOCK_BYTES = 1 << 18


class ConversionForm(Conversion):
    audio: UploadFile
    format: FileFormat = "wav"
    sample_rate: SampleRate | None = Field(None, description="By default, the source's.")


async def _scratch_file() -> AsyncIterator[BinaryIO]:
    """It has no name, so nothing is left on disk whatever happens."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # on a full disk, closing repeats an error that has been reported
            file.close()


@router.post(
    "/convert",
    response_class=StreamingResponse,
    responses={200: {"content": {media_type: {} for *_, media_type in FORMATS.values()}}},
)
async def convert_file(
    form: Annotated[ConversionForm, Form(media_type="multipart/form-data")],
    output: Annotated[BinaryIO, Depends(_scratch_file)],
    service: Running,
    caller: Calling,
    request: Request,
) -> StreamingResponse:
    service.refuse_if_draining()
    if request.query_params:
        raise BadRequestError("Send options as form fields beside the audio, not in the URL.")
    setup, loop = await service.set_up(caller, form), asyncio.get_running_loop()

    def submit(chunks: Samples, seed: int | None) -> Future[Samples]:
        if anyio.from_thread.run(request.is_disconnected):
            raise BadRequestError("The client left before the conversion ended.")
        session.raise_if_failed()
        converting = service.pool.convert(setup._replace(seed=seed), chunks)
        return asyncio.run_coroutine_threadsafe(converting, loop)

    def convert() -> float:
        limit, cores = service.settings.max_file_seconds, len(service.pool.workers)
        refuse_if_long(form.audio.file, name_of(form.audio), limit)
        with open_recording(form.audio.file, name_of(form.audio), limit) as source:
            blocks = convert_blocks(source, submit, setup.profile, setup.seed, cores)
            with closing(blocks):
                write_like(source, blocks, output, form.format, form.sample_rate)
        output.flush()
        return source.seconds_read

    # The reply starts only when all is converted, so a failure is an error and not a short file.
    with service.open_session(caller, "file", form.voice, setup) as session:
        async with service.file_conversions.turn(caller.tenant):
            seconds = await anyio.to_thread.run_sync(convert)
        session.raise_if_failed()
        session.seconds = seconds
    headers = {
        "Content-Length": str(output.seek(0, os.SEEK_END)),
        "Content-Disposition": f'attachment; filename="converted.{form.format}"',
        "Stream-Id": session.id,
    }
    output.seek(0)
    body = iter(lambda: output.read(BLOCK_BYTES), b"")
    return StreamingResponse(body, headers=headers, media_type=FORMATS[form.format][2])
