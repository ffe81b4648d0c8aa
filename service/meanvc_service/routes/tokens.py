"""Tokens for browsers."""

import time

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field

from meanvc_core.errors import BadRequestError
from meanvc_service.access import tokens
from meanvc_service.routes import Calling, Running

router = APIRouter(tags=["live"])


class TokenRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    voice: str | None = Field(None, description="The only voice that the token may use.")
    expires_in: int = Field(60, ge=1, le=600, description="Seconds.")


class Token(BaseModel):
    token: str = Field(description="Opens streams and calls, and nothing else.")
    expires_in: int = Field(description="Seconds. An open stream outlives its token.")


@router.post("/tokens", status_code=201)
async def create_token(
    request: Request, service: Running, caller: Calling, wanted: TokenRequest | None = None
) -> Token:
    if request.query_params:  # ignoring them would give a token with more reach than was asked
        raise BadRequestError('Send options as JSON, such as {"voice": "lark"}, not in the URL.')
    wanted = wanted or TokenRequest()
    if wanted.voice is not None:
        await service.voices.get(caller.tenant, wanted.voice)
    claims = tokens.Claims(int(time.time()) + wanted.expires_in, wanted.voice or "")
    return Token(token=tokens.issue(caller.key, claims), expires_in=wanted.expires_in)
