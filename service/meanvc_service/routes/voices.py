"""Enrolling, listing and deleting voices."""

from typing import Annotated, Self

from fastapi import APIRouter, Form, Query, Response, UploadFile
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from meanvc_core.published.embedding import read_embedding
from meanvc_service.routes import Calling, Running
from meanvc_service.routes.uploads import UploadRoute, name_of
from meanvc_service.voices.store import Voice

router = APIRouter(prefix="/voices", tags=["voices"], route_class=UploadRoute)


class EnrolmentForm(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    name: str = Field(min_length=1, max_length=100)
    description: str = Field("", max_length=500)
    files: list[UploadFile] = Field([], max_length=25, description="One person, 3 to 120 s in all.")
    embedding: UploadFile | None = Field(None, description="A speaker embedding, as a .npy file.")
    consent: bool = Field(
        False, validate_default=True, description="The speaker agrees to this use of their voice."
    )

    @field_validator("consent")
    @classmethod
    def _needs_consent(cls, consent: bool) -> bool:
        if not consent:
            raise ValueError("Send consent=true to confirm that the speaker agrees to this use")
        return consent

    @model_validator(mode="after")
    def _needs_a_voice(self) -> Self:
        if not (self.files or self.embedding):
            raise ValueError("Send the voice's recordings as `files`")
        return self


class VoicePage(BaseModel):
    voices: list[Voice]
    next: str | None = Field(description="Pass this as `after` for the next page, if there is one.")


@router.post("", status_code=201)
async def enrol_voice(
    form: Annotated[EnrolmentForm, Form(media_type="multipart/form-data")],
    service: Running,
    caller: Calling,
    response: Response,
) -> Voice:
    async with service.enrolments.turn(caller.tenant):
        service.store_watcher.require_well()
        files = [(upload.file, name_of(upload)) for upload in form.files]
        given = form.embedding
        embedding = read_embedding(given.file, name_of(given)) if given else None
        voice = await service.voices.enrol(
            caller.tenant, form.name, form.description, files, embedding
        )
    response.headers["Location"] = f"/v1/voices/{voice.voice_id}"
    return voice


@router.get("")
async def list_voices(
    service: Running,
    caller: Calling,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 100,
) -> VoicePage:
    voices = await service.voices.page(caller.tenant, after, limit + 1)
    more = len(voices) > limit
    return VoicePage(voices=voices[:limit], next=voices[limit - 1].voice_id if more else None)


@router.get("/{voice_id}")
async def get_voice(voice_id: str, service: Running, caller: Calling) -> Voice:
    return await service.voices.get(caller.tenant, voice_id)


@router.delete("/{voice_id}", status_code=204)
async def delete_voice(voice_id: str, service: Running, caller: Calling) -> None:
    await service.delete_voice(caller, voice_id)
