"""What can be wrong with what a user gives us. Each message names the cause and the cure."""

from collections.abc import Mapping, Sequence
from typing import Any


class MeanVCError(Exception):
    """A failure that is fit to show to a user. `cause` is for whoever runs the service."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class BadAudioError(MeanVCError):
    """Bytes that are not usable audio."""


class BadReferenceError(MeanVCError):
    """Audio that holds no voice to enrol."""


class UnfitVoiceError(MeanVCError):
    """A voice that lacks what a model needs."""


class BadRequestError(MeanVCError):
    """A parameter or message that makes no sense."""


class TooLargeError(MeanVCError):
    """Input past a stated limit."""


class BundleError(MeanVCError):
    """A folder that is not a model bundle of this release."""


class CheckpointError(MeanVCError):
    """A published or fine-tuned model's file that cannot be used."""


def in_full(error: Exception) -> str:
    return (
        f"{error} ({error.cause})" if isinstance(error, MeanVCError) and error.cause else str(error)
    )


def invalid(faults: Sequence[Mapping[str, Any]]) -> BadRequestError:
    """Pydantic's findings, in a sentence each."""
    sentences = []
    for fault in faults[:10]:
        field = next((part for part in reversed(fault["loc"]) if isinstance(part, str)), None)
        finding = fault["msg"].removeprefix("Value error, ").rstrip(".")[:300]
        if finding.startswith("Expected UploadFile"):
            finding = "Expected a file, not text. With curl, put @ before its name"
        sentences.append(f"{field[:64]}: {finding}." if field else f"{finding}.")
    return BadRequestError(" ".join(sentences))
