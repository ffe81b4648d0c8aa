"""Short-lived tokens, which let a browser open streams without holding a key.

A token is its expiry time and its voice, signed with the key that asked for it. So it works on any
replica, and stops working if that key is withdrawn.
"""

import hmac
import re
from typing import NamedTuple

TOKEN = "t2"


class Claims(NamedTuple):
    expires_at: int
    voice: str  # empty for any


def issue(key: bytes, claims: Claims) -> str:
    return sign(f"{TOKEN}.{claims.expires_at}.{claims.voice}", key)


def claims(signed: str, now: float) -> Claims | None:
    """Of something whose signature has been checked. None unless it is a token that still holds."""
    kind, expires_at, voice, _ = signed.split(".")
    holds = kind == TOKEN and re.fullmatch("[0-9]{1,12}", expires_at) and now < int(expires_at)
    return Claims(int(expires_at), voice) if holds else None


def sign(text: str, key: bytes) -> str:
    return f"{text}.{hmac.digest(key, text.encode(), 'sha256').hex()}"


def is_signed(signed: str, key: bytes) -> bool:
    expected = sign(signed.rpartition(".")[0], key)
    return hmac.compare_digest(expected.encode(), signed.encode()) and signed.count(".") == 3
