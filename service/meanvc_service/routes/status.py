"""What the service runs, and how it is doing."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field

from meanvc_core.runtime.prepare import Model
from meanvc_service.problems import DrainingError, UnavailableError
from meanvc_service.routes import Running

models_router = APIRouter(tags=["conversion"])
router = APIRouter(tags=["operations"])


class ProfileSummary(BaseModel):
    name: str
    default: bool
    chunk_ms: float
    delay_ms: float


class ModelSummary(BaseModel):
    name: str
    default: bool
    fingerprint: str
    weights: str | None = Field(description="If imported: published, custom or stand-in.")
    steps: int
    shifts_pitch: bool
    profiles: list[ProfileSummary]


class ModelList(BaseModel):
    models: list[ModelSummary]


@models_router.get("/models")
async def list_models(service: Running) -> ModelList:
    default = service.catalogue.choose(None)
    return ModelList(models=[_summary(m, m is default) for m in service.catalogue.served.values()])


def _summary(model: Model, default: bool) -> ModelSummary:
    manifest = model.manifest
    profiles = [
        ProfileSummary(
            name=profile.name,
            default=profile == manifest.profile(),
            chunk_ms=profile.chunk_ms,
            delay_ms=profile.delay_ms,
        )
        for profile in manifest.profiles
    ]
    return ModelSummary(
        name=manifest.name,
        default=default,
        fingerprint=model.bundle.fingerprint,
        weights=manifest.weights,
        steps=manifest.flow.steps if manifest.flow else 1,
        shifts_pitch=not manifest.flow,
        profiles=profiles,
    )


@router.get("/healthz")
async def alive() -> dict[str, str]:
    return {"status": "alive"}


@router.get("/readyz")
async def ready(service: Running) -> dict[str, str]:
    if service.draining:
        raise DrainingError
    if not service.pool.warm:
        raise UnavailableError("No worker is warm.")
    return {"status": "ready"}


@router.get("/metrics", response_class=Response)
async def metrics(service: Running) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
