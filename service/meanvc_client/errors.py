"""The service's refusals."""

PASSING = frozenset({"full", "rate_limited", "draining", "unavailable", "internal", "idle"})


class ServiceError(Exception):
    """`code` is one of the service's error codes, and the text names the cause and the cure."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def passing(self) -> bool:
        """Whether the same request may work later."""
        return self.code in PASSING
