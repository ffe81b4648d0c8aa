"""Everything that an operator can set. Each is also the variable MEANVC_<NAME>."""

from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Self

from platformdirs import user_data_path
from pydantic import (
    BaseModel,
    Field,
    IPvAnyAddress,
    RedisDsn,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from meanvc_core.runtime.bundle import DEFAULT_NAME, models_folder
from meanvc_core.runtime.prepare import default_cache


class IceServer(BaseModel):
    """As browsers describe one."""

    urls: str | list[str]
    username: str | None = None
    credential: str | None = None


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MEANVC_", env_ignore_empty=True)

    host: str = Field("127.0.0.1", description="Address to listen on. Any but loopback needs keys.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on.")
    workers: int | None = Field(
        None, ge=1, description="Worker processes. By default, the CPU quota or cores less one."
    )
    max_streams: int | None = Field(
        None, ge=1, description="Capacity, in default 16 kHz streams. By default it is measured."
    )
    model: Annotated[list[str], NoDecode] = Field(
        [DEFAULT_NAME],
        min_length=1,
        description="Installed models or bundle folders, with commas between. The first is the "
        "default.",
    )
    models_dir: Path = Field(default_factory=models_folder, description="Installed models.")
    cache_dir: Path = Field(
        default_factory=default_cache,
        description="Quantised graphs and measured costs. Safe to delete while stopped.",
    )

    data_dir: Path = Field(
        default_factory=lambda: user_data_path("meanvc"), description="Folder of the SQLite store."
    )
    redis_url: RedisDsn | None = Field(None, description="Keep voices in this Redis instead.")
    redis_durable: bool = Field(
        False, description="Accept a Redis with no append log, which keeps writes by other means."
    )

    api_keys: Annotated[list[SecretStr], NoDecode] = Field(
        [], description="Keys as `tenant:key`, with commas between. A bare key is `default`'s."
    )
    tenants_file: Path | None = Field(
        None, description="A TOML file of tenants' keys and limits, read again when it changes."
    )
    tenant_max_streams: int | None = Field(
        None, ge=1, description="Streams and calls that a tenant may have open on a replica."
    )
    tenant_max_voices: int = Field(10_000, ge=1, description="Voices that a tenant may keep.")
    tenant_max_uploads: int = Field(
        32, ge=1, description="Enrolments and files that a tenant may have under way on a replica."
    )
    tenant_max_requests_per_second: float = Field(
        100, gt=0, description="A tenant's requests to a replica. Five seconds' worth may burst."
    )
    max_upload_mb: int = Field(1024, ge=1, description="A tenant's largest upload.")
    max_file_seconds: int = Field(4 * 3600, ge=1, description="Longest file, after decoding.")
    cors_origins: Annotated[list[str], NoDecode] = Field(
        [], description="Origins whose pages may call, with commas between."
    )

    max_delay_ms: int = Field(200, ge=20, description="Live audio that waits longer is skipped.")
    idle_seconds: float = Field(
        30, gt=0, le=86400, description="A stream or upload this long at a standstill is ended."
    )
    drain_seconds: float = Field(
        25, ge=0, le=86400, description="Time that open streams and requests get at shutdown."
    )

    ice_servers: list[IceServer] = Field(
        [],
        description='STUN and TURN, as JSON: `[{"urls": "turn:host", "username": "u", '
        '"credential": "c"}]`.',
    )
    webrtc_address: IPvAnyAddress | None = Field(
        None,
        description="Address of UDP sockets. By default, the host. `0.0.0.0` is every interface "
        "but loopback.",
    )
    webrtc_public_address: IPvAnyAddress | None = Field(
        None, description="Address to give callers instead."
    )
    webrtc_ports: str = Field(
        "0-0",
        pattern=r"^\d+-\d+$",
        description="UDP ports, such as `40000-40099`, or `0-0` for any. A call takes one on each "
        "address.",
    )

    @property
    def has_keys(self) -> bool:
        return bool(self.api_keys or self.tenants_file)

    @property
    def udp_ports(self) -> range:
        first, last = map(int, self.webrtc_ports.split("-"))
        return range(first, last + 1)

    @field_validator("api_keys", "cors_origins", mode="before")
    @classmethod
    def _split(cls, listed: object) -> object:
        return listed.replace(",", " ").split() if isinstance(listed, str) else listed

    @field_validator("model", mode="before")
    @classmethod
    def _split_models(cls, listed: str | list[str]) -> list[str]:
        """Only at commas, since folders may have spaces in their names."""
        joined = listed if isinstance(listed, str) else ",".join(listed)
        return [name.strip() for name in joined.split(",") if name.strip()]

    @model_validator(mode="after")
    def _need_real_ports(self) -> Self:
        if not self.udp_ports or self.udp_ports[-1] > 65535:
            raise ValueError("MEANVC_WEBRTC_PORTS is a range of ports, such as 40000-40100.")
        return self

    @model_validator(mode="after")
    def _need_keys_off_loopback(self) -> Self:
        if not self.has_keys and not is_loopback(self.host):
            raise ValueError(
                f"Listening on {self.host!r} would open the service to other machines. "
                "Set MEANVC_API_KEYS or MEANVC_TENANTS_FILE first."
            )
        return self


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ip_address(host or "").is_loopback
    return host == "localhost"
