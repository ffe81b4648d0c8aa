"""A model bundle: a folder with a manifest, weights, and graphs that hold no weights."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, Self

from platformdirs import user_data_path
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from meanvc_core.errors import BadRequestError, BundleError
from meanvc_core.units import SAMPLE_RATE, TOKEN_SAMPLES

DEFAULT_BUNDLE = Path(__file__).parents[1] / "bundles" / "default"
MANIFEST, WEIGHTS, RANGES = "manifest.json", "weights.safetensors", "ranges.safetensors"
# A mean-flow bundle may have a link to its speaker encoder, and what that made of each preset.
SPEAKER_ENCODER, PRESET_EMBEDDINGS = "speaker_encoder.pth", "presets.safetensors"
DEFAULT_NAME = "meanvc-base"
NAME_PATTERN = r"^\w[\w.-]{0,63}$"  # fit for a folder, a URL and a list with commas
BULK_STEP_SAMPLES = 96 * TOKEN_SAMPLES  # when nobody waits for a step: longer gains little


class Profile(BaseModel):
    """One trade of delay against cost. All that a caller of the engine need know of a model."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    chunk_samples: PositiveInt  # a step takes and gives a whole number of chunks
    lag_samples: int  # output sample n + lag is input sample n, converted

    @property
    def chunk_ms(self) -> float:
        return 1000 * self.chunk_samples / SAMPLE_RATE

    @property
    def delay_ms(self) -> float:
        return 1000 * (self.chunk_samples + self.lag_samples) / SAMPLE_RATE

    @property
    def bulk_samples(self) -> int:
        return self.whole_chunks(BULK_STEP_SAMPLES)

    def whole_chunks(self, samples: int) -> int:
        """As many as fit in `samples`, and at least one."""
        return max(samples - samples % self.chunk_samples, self.chunk_samples)


class Flow(BaseModel):
    """The shape of a MeanVC (generation 1) or MeanVC 2 model. Frames are 10 ms."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    generation: Literal[1, 2]
    encoder_frames: PositiveInt
    encoder_layers: PositiveInt
    chunk_frames: PositiveInt
    future_frames: int
    steps: PositiveInt = 2

    @property
    def waiting_frames(self) -> int:
        """The most that the decoder is left behind the encoder, whose chunks it need not share."""
        common = math.gcd(self.encoder_frames, self.chunk_frames)
        return math.ceil(self.future_frames / common) * common + self.chunk_frames - common


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: Literal[1] = 1
    name: str = Field(min_length=1)
    profiles: tuple[Profile, ...]  # the first is the default
    flow: Flow | None = None  # without it, the model has the default architecture
    weights: Literal["published", "custom", "stand-in"] | None = None  # of a mean-flow model
    speaker_encoder_sha256: str | None = None

    @property
    def graphs(self) -> list[str]:
        own = ["decoder"] if self.flow else ["traits", "rehearsal"]
        return ["analysis", *own, "voice", *(synthesis_graph(each.name) for each in self.profiles)]

    def profile(self, name: str | None = None) -> Profile:
        for profile in self.profiles:
            if name in (None, profile.name):
                return profile
        known = ", ".join(profile.name for profile in self.profiles)
        raise BadRequestError(f"There is no profile {name!r}. Choose one of: {known}.")

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.model_dump_json(indent=2, exclude_none=True) + "\n")

    def check_pitch(self, semitones: float | None) -> None:
        if semitones and self.flow:
            raise BadRequestError(f"The model {self.name!r} cannot shift pitch. Leave it at 0.")


def synthesis_graph(profile: str) -> str:
    return f"synthesis.{profile}"


def models_folder() -> Path:
    """Where pulled and imported bundles go."""
    return Path(os.environ.get("MEANVC_MODELS_DIR") or user_data_path("meanvc") / "models")


def installed_models(folder: Path) -> list[str]:
    manifests = sorted(folder.glob(f"*/{MANIFEST}"))
    return [DEFAULT_NAME, *(path.parent.name for path in manifests)]


@contextmanager
def replacing_bundle(output: Path) -> Iterator[Path]:
    """An empty folder that becomes `output`, in place of any bundle, only once it is complete."""
    output = output.resolve()
    if output.is_file():
        raise BadRequestError(f"{output} is a file. Choose an empty folder.")
    if strangers := [path.name for path in output.glob("*") if not _of_bundle(path)]:
        raise BadRequestError(f"{output} holds {strangers[0]}. Choose an empty folder.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=output.parent) as scratch:
        (folder := Path(scratch, "bundle")).mkdir()
        yield folder
        if output.exists():
            output.rename(Path(scratch, "replaced"))
        folder.rename(output)


def _of_bundle(path: Path) -> bool:
    names = MANIFEST, WEIGHTS, RANGES, PRESET_EMBEDDINGS
    ours = path.name in names or path.suffix == ".onnx" or path.is_symlink()
    return ours and path.with_name(MANIFEST).exists()


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path = DEFAULT_BUNDLE) -> Self:
        try:
            bundle = cls(folder, Manifest.model_validate_json((folder / MANIFEST).read_bytes()))
            bundle.fingerprint  # noqa: B018 - reads every file, so a missing one shows now
        except (OSError, ValidationError) as error:
            raise BundleError(f"{folder} is not a model bundle of this release: {error}") from error
        return bundle

    @classmethod
    def find(cls, model: str, installed: Path | None = None) -> Self:
        """By its folder, or by the name of one that is installed."""
        installed = installed or models_folder()
        named = DEFAULT_BUNDLE if model == DEFAULT_NAME else installed / model
        for folder in (Path(model), named):
            if (folder / MANIFEST).exists():
                return cls.open(folder)
        known = ", ".join(installed_models(installed))
        raise BundleError(
            f"{model} is not a model bundle, nor an installed model ({known}). "
            "See `meanvc models pull --help`."
        )

    @property
    def speaker_encoder(self) -> Path | None:
        path = self.folder / SPEAKER_ENCODER
        return path.resolve() if path.exists() else None

    def graph_path(self, name: str) -> Path:
        return self.folder / f"{name}.onnx"

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever anything that shapes the output does."""
        digest = hashlib.sha256()
        files = [self.folder / name for name in (MANIFEST, WEIGHTS, RANGES)]
        for path in [*files, *map(self.graph_path, self.manifest.graphs)]:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]
