"""The HTTP and WebSocket endpoints: thin adapters over the service."""

from typing import Annotated, Any, TypeAlias

from fastapi import Depends
from starlette.requests import HTTPConnection

from meanvc_service.access.tenants import Caller
from meanvc_service.problems import Problem
from meanvc_service.service import Service


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


async def _caller(connection: HTTPConnection) -> Caller:
    caller: Caller = connection.state.caller
    return caller


Running: TypeAlias = Annotated[Service, Depends(_service)]
Calling: TypeAlias = Annotated[Caller, Depends(_caller)]

PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {
        "description": "Problem details that name the cause and the cure.",
        "content": {"application/problem+json": {"schema": Problem.model_json_schema()}},
    }
    for status in ("4XX", "5XX")
}
