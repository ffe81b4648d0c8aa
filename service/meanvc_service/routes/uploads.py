"""Forms with files in them."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response, UploadFile
from fastapi.routing import APIRoute

MAX_FILES, MAX_FIELDS, MAX_FIELD_BYTES = 32, 32, 1 << 14


class UploadRoute(APIRoute):
    """By default, a form may hold a gigabyte in memory: a thousand parts of a megabyte each."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return handle_bounded


class _BoundedRequest(Request):
    def form(self, **_: Any) -> Any:
        return super().form(
            max_files=MAX_FILES, max_fields=MAX_FIELDS, max_part_size=MAX_FIELD_BYTES
        )


def name_of(upload: UploadFile) -> str:
    """How error messages refer to an upload."""
    return repr(upload.filename[:100]) if upload.filename else "The upload"
