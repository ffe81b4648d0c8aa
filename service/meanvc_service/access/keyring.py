"""The keys that are valid now, and whose they are."""

import hashlib
import hmac
import logging
import re
import tomllib
from typing import Any

from pydantic import TypeAdapter, ValidationError

from meanvc_core.errors import BadRequestError
from meanvc_service.access import tokens
from meanvc_service.access.tenants import DEFAULT_TENANT, Caller, Limits, Tenant, TenantName
from meanvc_service.settings import Settings

log = logging.getLogger(__name__)

SHORTEST_SAFE_KEY = 16
_NAME: TypeAdapter[str] = TypeAdapter(TenantName)


class Keyring:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._source = settings, b""
        self._defaults = {
            "max_streams": settings.tenant_max_streams,
            "max_voices": settings.tenant_max_voices,
            "max_upload_mb": settings.max_upload_mb,
            "max_uploads": settings.tenant_max_uploads,
            "max_requests_per_second": settings.tenant_max_requests_per_second,
        }
        self._tenants: dict[str, Tenant] = {}
        self._callers: list[tuple[bytes, Caller]] = []
        # Decided once, so that a file that loses its keys shuts everyone out and lets nobody in.
        self.keyless: Caller | None = None
        if not settings.has_keys:
            self.keyless = Caller(Tenant(DEFAULT_TENANT, self._limits(DEFAULT_TENANT, {})), b"")
        self.load(self.read_file())

    def read_file(self) -> bytes:
        path = self._settings.tenants_file
        return path.read_bytes() if path else b""

    def load(self, source: bytes) -> None:
        """Take the tenants file's contents, whole or not at all. Open streams are not touched."""
        if source == self._source and self._callers:
            return
        entries = self._parse(source)
        for listed in self._settings.api_keys:
            name, colon, key = listed.get_secret_value().partition(":")
            name, key = (name, key) if colon else (DEFAULT_TENANT, name)
            entries.setdefault(name, {"keys": []})["keys"].append(key)
        owners = _owners(entries)
        limits = {name: self._limits(name, entry) for name, entry in entries.items()}
        self._callers = [
            (_digest(key), Caller(self._tenant(name, limits[name]), key))
            for key, name in owners.items()
        ]
        if source != self._source:
            log.info("Read the tenants file.", extra={"tenants": len(limits), "keys": len(owners)})
        if any(len(key) < SHORTEST_SAFE_KEY for key in owners):
            log.warning("A key has under %d characters, and can be guessed.", SHORTEST_SAFE_KEY)
        self._source = source

    def with_key(self, offered: bytes) -> Caller | None:
        """Digests are all of one length, so the time that this takes tells nothing of any key."""
        digest = _digest(offered)
        found = [caller for known, caller in self._callers if hmac.compare_digest(known, digest)]
        return found[0] if found else None

    def signer_of(self, signed: str) -> Caller | None:
        callers = [self.keyless] if self.keyless else [caller for _, caller in self._callers]
        found = [caller for caller in callers if tokens.is_signed(signed, caller.key)]
        return found[0] if found else None

    def with_token(self, token: str, now: float) -> Caller | None:
        if (signer := self.signer_of(token)) and (claims := tokens.claims(token, now)):
            return signer._replace(by_key=False, only_voice=claims.voice or None)
        return None

    def _tenant(self, name: str, limits: Limits) -> Tenant:
        """The same object for as long as the service runs, since it counts what is in use."""
        tenant = self._tenants.setdefault(name, Tenant(name, limits))
        tenant.limits = limits
        return tenant

    def _limits(self, name: str, entry: dict[str, Any]) -> Limits:
        own_limits = {field: value for field, value in entry.items() if field != "keys"}
        try:
            return Limits.model_validate(self._defaults | own_limits)
        except ValidationError as error:
            fault = error.errors()[0]
            field = fault["loc"][0] if fault["loc"][0] in self._defaults else "an unknown setting"
            raise BadRequestError(f"Tenant {name} has {field}: {fault['msg']}.") from None

    def _parse(self, source: bytes) -> dict[str, dict[str, Any]]:
        path = self._settings.tenants_file
        try:
            entries = tomllib.loads(source.decode("utf-8-sig"))
        except ValueError as error:
            raise BadRequestError(f"{path} is not TOML in UTF-8: {error}.") from None
        tables = all(
            isinstance(e, dict) and isinstance(e.get("keys"), list) for e in entries.values()
        )
        if path and not (entries and tables):  # an empty file may be one that is being written
            raise BadRequestError(f'{path} needs, for each tenant, [name] and then keys = ["…"].')
        return entries


def _owners(entries: dict[str, dict[str, Any]]) -> dict[bytes, str]:
    """No message here may quote a key, or a name that is not valid and so might be one."""
    owners: dict[bytes, str] = {}
    for name, entry in entries.items():
        try:
            _NAME.validate_python(name)
        except ValidationError:
            raise BadRequestError(
                "A tenant's name has up to 64 letters, digits, dots, dashes and underscores."
            ) from None
        for key in entry["keys"]:
            if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key):
                raise BadRequestError(f"A key of tenant {name} is empty, or not plain ASCII text.")
            if (other := owners.setdefault(key.encode(), name)) != name:
                raise BadRequestError(f"Tenants {other} and {name} have the same key.")
    return owners


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
