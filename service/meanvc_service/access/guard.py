"""Decides who may call, and how much they may send, before any of a request's body is read."""

import asyncio
import time
from contextlib import ExitStack
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocket

from meanvc_core.errors import MeanVCError, TooLargeError
from meanvc_service import problems
from meanvc_service.access.tenants import Caller, Tenant
from meanvc_service.messages import subprotocol
from meanvc_service.service import Service
from meanvc_service.settings import is_loopback

KILOBYTE, MEGABYTE = 1 << 10, 1 << 20
MAX_ENROLMENT_BYTES = 128 * MEGABYTE  # two minutes of the heaviest common WAV
MAX_OTHER_BYTES = 64 * KILOBYTE
OPEN_TO_TOKENS = ("/v1/stream", "/v1/webrtc")


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service
        self._turnstiles = {
            "/v1/convert": service.file_conversions,
            "/v1/voices": service.enrolments,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        with ExitStack() as held:
            try:
                scope.setdefault("state", {})["caller"] = caller = self._identify(scope, headers)
                if caller:
                    caller.tenant.count_request(time.monotonic(), caller.by_key)
                if scope["type"] == "http":
                    limit = self._admit(scope, caller.tenant, held) if caller else 0
                    receive = _limited(receive, headers, limit, self._service.settings.idle_seconds)
            except MeanVCError as error:
                self._service.metrics.count_error(error)
                if scope["type"] == "http":
                    return await problems.response(error)(scope, receive, send)
                return await problems.close_with(WebSocket(scope, receive, send), error)
            return await self._app(scope, receive, send)

    def _identify(self, scope: Scope, headers: Headers) -> Caller | None:
        """None for one who may go on without a key."""
        keyring = self._service.keyring
        if keyring.keyless:
            self._require_local(headers)
            return keyring.keyless
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        offered = offered if scheme.lower() == "bearer" else ""
        if caller := keyring.with_key(offered.encode("latin-1")):
            return caller
        token = scope["subprotocols"][-1] if subprotocol(scope) else offered
        if scope["path"] in OPEN_TO_TOKENS and (caller := keyring.with_token(token, time.time())):
            return caller
        # A call outlives its token, and its address is a secret of its own.
        if scope.get("method") == "DELETE" and scope["path"].startswith("/v1/webrtc/"):
            return None
        raise problems.UnauthorisedError(
            "Send a valid key as 'Authorization: Bearer KEY', or open a stream with a fresh token."
        )

    def _require_local(self, headers: Headers) -> None:
        """Any web page can make a browser call loopback, directly or by rebinding its own name."""
        host, origin = headers.get("host", ""), headers.get("origin")
        try:
            local = is_loopback(urlsplit(f"//{host}").hostname)
        except ValueError:
            local = False
        if not local or origin not in (
            None,
            f"http://{host}",
            *self._service.settings.cors_origins,
        ):
            raise problems.ForbiddenError(
                "With no API keys, only programs on this machine may call. Set MEANVC_API_KEYS."
            )

    def _admit(self, scope: Scope, tenant: Tenant, held: ExitStack) -> int:
        """The most bytes that the request may have. An upload holds a place from its first."""
        path = scope["path"]
        if scope["method"] != "POST" or path not in self._turnstiles:
            return MAX_OTHER_BYTES
        held.enter_context(tenant.hold("uploads"))
        held.enter_context(self._turnstiles[path].place())
        limit = tenant.limits.max_upload_mb * MEGABYTE
        return limit if path == "/v1/convert" else min(limit, MAX_ENROLMENT_BYTES)


def _limited(receive: Receive, headers: Headers, limit: int, idle_seconds: float) -> Receive:
    size = f"{limit // MEGABYTE} MB" if limit >= MEGABYTE else f"{limit // KILOBYTE} kB"
    too_large = f"The request is over {size}. Send something shorter, or compressed."
    if int(headers.get("content-length", 0)) > limit:
        raise TooLargeError(too_large)
    received, more = 0, True

    async def counting() -> Message:
        nonlocal received, more
        try:
            async with asyncio.timeout(idle_seconds if more else None):
                message = await receive()
        except TimeoutError:
            raise problems.IdleError(f"The request stalled for {idle_seconds:g} s.") from None
        received, more = received + len(message.get("body", b"")), message.get("more_body", False)
        if received > limit:
            raise TooLargeError(too_large)
        return message

    return counting
