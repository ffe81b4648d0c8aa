"""Every failure that a client can be told of, and how each transport tells it."""

import contextlib
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.websockets import WebSocketState

from meanvc_core import errors
from meanvc_core.errors import MeanVCError, invalid
from meanvc_service.messages import Error, subprotocol

log = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = 1


class UnauthorisedError(MeanVCError):
    """No valid key."""


class ForbiddenError(MeanVCError):
    """Not allowed, whatever the key."""


class UnknownVoiceError(MeanVCError):
    def __init__(self, voice_id: str) -> None:
        super().__init__(f"There is no voice {voice_id[:64]!r}. GET /v1/voices lists them.")


class IdleError(MeanVCError):
    """A stream at a standstill."""


class FullError(MeanVCError):
    """No capacity left."""


class DrainingError(MeanVCError):
    def __init__(self) -> None:
        super().__init__("This server is shutting down. Try again, to reach another.")


class UnavailableError(MeanVCError):
    """A part of the service is down."""


class Kind(NamedTuple):
    code: str
    status: int
    close_code: int

    @property
    def headers(self) -> dict[str, str]:
        if self.status == HTTPStatus.SERVICE_UNAVAILABLE:
            return {"Retry-After": str(RETRY_AFTER_SECONDS)}
        return {"WWW-Authenticate": "Bearer"} if self.status == HTTPStatus.UNAUTHORIZED else {}


KINDS: dict[type[MeanVCError], Kind] = {
    errors.BadAudioError: Kind("bad_audio", 422, 1003),
    errors.BadReferenceError: Kind("bad_reference", 422, 1008),
    errors.UnfitVoiceError: Kind("unfit_voice", 422, 1008),
    errors.BadRequestError: Kind("bad_request", 422, 1008),
    errors.TooLargeError: Kind("too_large", 413, 1009),
    UnauthorisedError: Kind("unauthorised", 401, 1008),
    ForbiddenError: Kind("forbidden", 403, 1008),
    UnknownVoiceError: Kind("unknown_voice", 404, 1008),
    IdleError: Kind("idle", 408, 4408),
    FullError: Kind("full", 503, 1013),
    DrainingError: Kind("draining", 503, 1012),
    UnavailableError: Kind("unavailable", 503, 1011),
    MeanVCError: Kind("internal", 500, 1011),
}
INTERNAL = MeanVCError("The server failed. Its log has the cause.")


class Problem(BaseModel):
    """Problem details (RFC 9457)."""

    title: str
    status: int
    code: str
    detail: str


def kind_of(error: MeanVCError) -> Kind:
    return KINDS.get(type(error), KINDS[MeanVCError])


def response(error: MeanVCError) -> JSONResponse:
    kind = kind_of(error)
    # A retry on the same connection would reach this same replica.
    leave = {"Connection": "close"} if isinstance(error, DrainingError | FullError) else {}
    return _problem(kind.status, kind.code, str(error), kind.headers | leave)


def for_the_client(error: Exception) -> MeanVCError:
    """What to say of whatever ended a stream."""
    if isinstance(error, ValidationError):
        return invalid(error.errors())
    if isinstance(error, MeanVCError):
        return error
    log.error("A stream failed.", exc_info=error)
    return INTERNAL


def as_message(error: MeanVCError) -> Error:
    kind = kind_of(error)
    retry_ms = 1000 * RETRY_AFTER_SECONDS if "Retry-After" in kind.headers else None
    return Error(code=kind.code, message=str(error), retry_after_ms=retry_ms)


async def close_with(websocket: WebSocket, error: MeanVCError) -> None:
    """A browser cannot read a refused upgrade, so even a refusal is accepted, told and closed."""
    kind = kind_of(error)
    with contextlib.suppress(WebSocketDisconnect):
        if websocket.application_state is WebSocketState.CONNECTING:
            headers = [(name.encode(), value.encode()) for name, value in kind.headers.items()]
            await websocket.accept(subprotocol(websocket.scope), headers)
        if websocket.application_state is WebSocketState.CONNECTED:
            await websocket.send_text(as_message(error).to_json())
            await websocket.close(kind.close_code, kind.code)


def answer_with_problems(app: FastAPI) -> None:
    async def answer(_: Request, error: Exception) -> JSONResponse:
        match error:
            case RequestValidationError():
                return response(invalid(error.errors()))
            case MeanVCError():
                return response(error)
            case HTTPException(__cause__=MeanVCError() as cause):  # raised while reading a body
                return response(cause)
            case HTTPException():
                code = HTTPStatus(error.status_code).name.lower()
                return _problem(error.status_code, code, error.detail, error.headers)
        return response(INTERNAL)

    for handled in (RequestValidationError, MeanVCError, HTTPException, Exception):
        app.add_exception_handler(handled, answer)


def _problem(
    status: int, code: str, detail: str, headers: Mapping[str, str] | None
) -> JSONResponse:
    problem = Problem(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)
    return JSONResponse(problem.model_dump(), status, headers, "application/problem+json")
