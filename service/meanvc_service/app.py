"""The web application."""

from functools import partial
from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer

from meanvc_service.access.guard import Guard
from meanvc_service.problems import answer_with_problems
from meanvc_service.routes import PROBLEMS, convert, status, tokens, voices, webrtc, websocket
from meanvc_service.service import Service
from meanvc_service.webrtc.exchange import Exchange

PLAYGROUND = Path(__file__).with_name("playground")
# Another site could otherwise frame the playground, and have a visitor click in it.
PAGE_HEADERS = {"Cache-Control": "no-cache", "Content-Security-Policy": "frame-ancestors 'none'"}
DESCRIPTION = "Streaming voice conversion. Live audio goes over the WebSocket at `/v1/stream`."


def create_app(service: Service, exchange: Exchange) -> FastAPI:
    # Behind TLS, a redirect would send a client and its audio to plain HTTP.
    app = FastAPI(
        title="meanvc",
        version=version("meanvc"),
        description=DESCRIPTION,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service, app.state.exchange = service, exchange
    # The guard checks keys. This only gives /docs a place to enter one.
    key_entry = [Depends(HTTPBearer(auto_error=False))]
    for router in (
        voices.router,
        convert.router,
        webrtc.router,
        tokens.router,
        status.models_router,
    ):
        app.include_router(router, prefix="/v1", responses=PROBLEMS, dependencies=key_entry)
    app.include_router(websocket.router, prefix="/v1")
    app.include_router(status.router)
    for path in PLAYGROUND.iterdir():
        address = "/" if path.name == "index.html" else f"/{path.name}"
        app.add_route(address, partial(_page_file, path), include_in_schema=False)
    app.add_middleware(Guard, service=service)
    if origins := service.settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["Authorization"],
            expose_headers=["Location", "Retry-After", "Stream-Id"],
        )
    answer_with_problems(app, service.metrics.count_error)
    return app


async def _page_file(path: Path, _: Request) -> FileResponse:
    return FileResponse(path, headers=PAGE_HEADERS)
