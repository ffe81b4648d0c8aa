"""Every failure that a client can be told of, and how each transport tells it."""

import contextlib
import errno
import logging
from collections.abc import Callable, Iterable, Mapping
from http import HTTPStatus
from typing import NamedTuple

from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.websockets import WebSocketState

from meanvc_core import errors
from meanvc_core.errors import MeanVCError, in_full, invalid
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


class VoiceDeletedError(MeanVCError):
    def __init__(self) -> None:
        super().__init__("The voice has been deleted. Choose another.")


class RateLimitedError(MeanVCError):
    """A tenant is using all of its share."""


class TooManyVoicesError(MeanVCError):
    def __init__(self, most: int) -> None:
        super().__init__(f"This key's limit is {most} voices. Delete one first.")


class IdleError(MeanVCError):
    """A stream at a standstill."""


class FullError(MeanVCError):
    """No capacity left."""


class DrainingError(MeanVCError):
    def __init__(self) -> None:
        super().__init__("This server is shutting down. Try again, to reach another.")


class UnavailableError(MeanVCError):
    """A part of the service is down."""


class UnconfirmedError(MeanVCError):
    """A write that may or may not have been made, so that repeating it blindly may make two."""


class Kind(NamedTuple):
    code: str
    status: int
    close_code: int

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.TOO_MANY_REQUESTS):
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
    VoiceDeletedError: Kind("voice_deleted", 410, 1008),
    TooManyVoicesError: Kind("too_many_voices", 409, 1008),
    RateLimitedError: Kind("rate_limited", 429, 1013),
    IdleError: Kind("idle", 408, 4408),
    FullError: Kind("full", 503, 1013),
    DrainingError: Kind("draining", 503, 1012),
    UnavailableError: Kind("unavailable", 503, 1011),
    UnconfirmedError: Kind("unconfirmed", 504, 1011),
    MeanVCError: Kind("internal", 500, 1011),
}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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


def for_the_client(error: Exception, stream_id: str | None = None) -> MeanVCError:
    """What to say of any failure. What only an operator should know goes to the log, once."""
    context = {"stream_id": stream_id} if stream_id else {}
    if isinstance(error, ValidationError | RequestValidationError):
        return invalid(error.errors())
    if isinstance(error, OSError) and error.errno in NO_ROOM:
        error = UnavailableError("The server's disk is full. Try again later.", str(error))
    if not isinstance(error, MeanVCError):
        log.error("A request failed.", exc_info=error, extra=context)
        return MeanVCError("The server failed. Its log has the cause.")
    if error.cause:
        log.error("%s", in_full(error), extra=context)
        error.cause = ""
    return error


def as_message(error: MeanVCError) -> Error:
    kind = kind_of(error)
    retry_ms = 1000 * RETRY_AFTER_SECONDS if "Retry-After" in kind.headers else None
    return Error(code=kind.code, message=str(error), retry_after_ms=retry_ms)


async def accept(websocket: WebSocket, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
    try:
        await websocket.accept(subprotocol(websocket.scope), list(headers))
    except (OSError, RuntimeError) as error:  # how the server says that the client has given up
        raise WebSocketDisconnect from error


async def close_with(websocket: WebSocket, error: MeanVCError) -> None:
    """A browser cannot read a refused upgrade, so even a refusal is accepted, told and closed."""
    kind = kind_of(error)
    with contextlib.suppress(WebSocketDisconnect):
        if websocket.application_state is WebSocketState.CONNECTING:
            headers = [(name.encode(), value.encode()) for name, value in kind.headers.items()]
            await accept(websocket, headers)
        if websocket.application_state is WebSocketState.CONNECTED:
            await websocket.send_text(as_message(error).to_json())
            await websocket.close(kind.close_code, kind.code)


def answer_with_problems(app: FastAPI, count: Callable[[MeanVCError], None]) -> None:
    async def answer(_: Request, error: Exception) -> JSONResponse:
        match error:
            case HTTPException(__cause__=MeanVCError() | OSError() as cause):  # in reading a body
                error = cause
            case ClientDisconnect():
                error = errors.BadRequestError("The request was cut off.")
            case HTTPException():
                code = HTTPStatus(error.status_code).name.lower()
                return _problem(error.status_code, code, error.detail, error.headers)
        count(told := for_the_client(error))
        return response(told)

    for handled in (
        RequestValidationError,
        MeanVCError,
        HTTPException,
        ClientDisconnect,
        Exception,
    ):
        app.add_exception_handler(handled, answer)


def _problem(
    status: int, code: str, detail: str, headers: Mapping[str, str] | None
) -> JSONResponse:
    problem = Problem(title=HTTPStatus(status).phrase, status=status, code=code, detail=detail)
    return JSONResponse(problem.model_dump(), status, headers, "application/problem+json")
