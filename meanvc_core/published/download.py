"""Fetches a release's files from Hugging Face, into its usual cache."""

from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

from meanvc_core.errors import CheckpointError
from meanvc_core.published.releases import File, Files, Release, sha256


def download(release: Release) -> tuple[Release, Files]:
    """The release with every digest filled in, and its files, which have those digests."""
    files, paths = zip(*(_fetch(release, file) for file in release.files), strict=True)
    return release._replace(**dict(zip(Files._fields, files, strict=True))), Files(*paths)


def _fetch(release: Release, file: File) -> tuple[File, Path]:
    url = hf_hub_url(release.repository, file.name, revision=release.revision)
    try:
        expected = file.sha256 or get_hf_file_metadata(url).etag
        path = Path(hf_hub_download(release.repository, file.name, revision=release.revision))
    except Exception as error:  # the hub's errors share no narrower base with its HTTP client's
        raise CheckpointError(
            f"Cannot download {url}: {str(error).strip().splitlines()[0]} "
            "Try again, or fetch the files another way and use `meanvc models import`."
        ) from error
    if (found := sha256(path)) != expected:
        path.resolve().unlink()  # so that the next try downloads it again
        raise CheckpointError(f"{file.name} came with SHA-256 {found}, not {expected}. Try again.")
    return File(file.name, found), path
