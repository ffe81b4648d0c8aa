"""Starting and ending WebRTC calls, in the shape of WHIP (RFC 9725) but with audio both ways."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response

from meanvc_core.errors import BadRequestError
from meanvc_service.messages import Conversion
from meanvc_service.routes import Calling
from meanvc_service.webrtc.exchange import Exchange

router = APIRouter(prefix="/webrtc", tags=["live"])

SDP = "application/sdp"
_SDP_BODY = {"content": {SDP: {"schema": {"type": "string"}}}}


@router.post(
    "",
    status_code=201,
    response_class=Response,
    responses={201: _SDP_BODY},
    openapi_extra={"requestBody": _SDP_BODY},
)
async def start_call(
    conversion: Annotated[Conversion, Query()], caller: Calling, request: Request
) -> Response:
    if request.headers.get("content-type", "").partition(";")[0] != SDP:
        raise BadRequestError(f"Send the offer itself as the body, with Content-Type: {SDP}.")
    exchange: Exchange = request.app.state.exchange
    offer = (await request.body()).decode(errors="replace")
    address = request.client.host if request.client else ""
    answer, secret = await exchange.answer(offer, conversion, caller, address)
    return Response(answer, 201, {"Location": f"/v1/webrtc/{secret}"}, SDP)


@router.delete("/{secret}", status_code=204)
async def end_call(secret: str, request: Request) -> None:
    exchange: Exchange = request.app.state.exchange
    if not await exchange.hang_up(secret, request.state.caller):
        raise HTTPException(404, "There is no such call. It may have ended already.")
