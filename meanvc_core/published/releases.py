"""What is published, where, and with which digests."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from meanvc_core.errors import BadRequestError
from meanvc_core.runtime.bundle import Flow

SPEAKER_SHA256 = "51f07e3b94d9e0262a6a675ef5a087be3dd09e8c62e9d886827f44f82fe7f94b"


class File(NamedTuple):
    name: str
    sha256: str | None  # None where only the hub knows it


class Files(NamedTuple):
    decoder: Path
    encoder: Path
    vocoder: Path


class Release(NamedTuple):
    name: str
    repository: str
    revision: str
    flow: Flow
    decoder: File
    encoder: File
    vocoder: File

    @property
    def files(self) -> tuple[File, File, File]:
        return self.decoder, self.encoder, self.vocoder


_V2 = "ASLP-lab/MeanVC2", "39cdd19522fe896c227da691314d9a0e3b995486"
_V2_VOCOS = File("vocos.pt", "df1f2ba9f7ac35c96832579421ee1ed913a68c3a1d2f8a6536739f902f194a93")
RELEASES = (
    Release(
        "meanvc2-40ms",
        *_V2,
        Flow(generation=2, encoder_frames=8, encoder_layers=6, chunk_frames=4, future_frames=4),
        File(
            "meanvc2_40ms_40ms.safetensors",
            "01caafec9a3991a5514df9412952d24ae3370406358a01e20e03df41f2f5d515",
        ),
        File(
            "fastu2pp_80ms.pt", "4338739bd13e0f7718276373e9547ce1f9aa02ec0867452860df9e837f90e4d2"
        ),
        _V2_VOCOS,
    ),
    Release(
        "meanvc2-120ms",
        *_V2,
        Flow(generation=2, encoder_frames=16, encoder_layers=6, chunk_frames=12, future_frames=4),
        File(
            "meanvc2_120ms_40ms.safetensors",
            "04ea21a4fb55400469e6004ae842c3e7f059f759e92946fb95123418cad5d818",
        ),
        File(
            "fastu2pp_160ms.pt", "9a372c1b7178f564a15da1cd36901d7d0c9081a2fabf53cb6cc0d971deca4928"
        ),
        _V2_VOCOS,
    ),
    Release(
        "meanvc-200ms",
        "ASLP-lab/MeanVC",
        "2e2a116d1b1fdd0957c730be5cef3cd2ddf16779",
        Flow(generation=1, encoder_frames=20, encoder_layers=7, chunk_frames=20, future_frames=0),
        File("model_200ms.safetensors", None),
        File("fastu2++.pt", "4d6bc4290c4d489ed50b6ffbbcda33bd3ba9551506852c7f2fa683f9fe9512a1"),
        File("vocos.pt", "9e8aba28aa9cea0813e571a25ee33ef35bd74c803da34a65e683d9b0f7e2f281"),
    ),
)


def release_named(name: str) -> Release:
    for release in RELEASES:
        if release.name == name:
            return release
    known = ", ".join(release.name for release in RELEASES)
    raise BadRequestError(f"There is no published model {name!r}. Choose one of: {known}.")


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
