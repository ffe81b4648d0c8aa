"""What a training run is told, as read from a TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FilePath,
    ValidationError,
    model_validator,
)

from meanvc_core.errors import MeanVCError, invalid
from meanvc_core.runtime.bundle import DEFAULT_NAME, NAME_PATTERN

_AT_HOME = BeforeValidator(lambda x: Path(x).expanduser() if isinstance(x, str) else x)
Place: TypeAlias = Annotated[Path, _AT_HOME]
File: TypeAlias = Annotated[FilePath, _AT_HOME]


class TrainingError(MeanVCError):
    """A configuration, corpus or run that cannot be trained from."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class CorpusShare(_Section):
    folder: Place
    share: float = Field(
        default=1, gt=0, description="How often it is drawn, against the other corpora."
    )


class BatchConfig(_Section):
    size: int = Field(default=40, ge=2, multiple_of=2)
    source_tokens: int = Field(default=128, ge=16, multiple_of=2)
    reference_tokens: int = Field(default=256, ge=16)
    invented_voices: float = Field(
        default=0.7, ge=0, le=1, description="Share given a new vocal tract."
    )
    round_trips: float = Field(
        default=0.3, ge=0, le=1, description="Share rebuilt from a conversion."
    )
    content_feedback: float = Field(
        default=1, ge=0, le=1, description="How much conversions' losses train the content encoder."
    )


class LossWeights(_Section):
    """Named as the terms of `Objective`."""

    spectrum: float = Field(default=12, ge=0)
    mel: float = Field(default=8, ge=0)
    expectation: float = Field(default=1, ge=0)
    realism: float = Field(default=1, ge=0)
    texture: float = Field(default=2, ge=0)
    voice_realism: float = Field(default=2, ge=0)
    likeness: float = Field(default=120, ge=0)
    pronunciation: float = Field(default=30, ge=0)
    variety: float = Field(default=60, ge=0)
    words: float = Field(default=30, ge=0)
    loudness: float = Field(default=6, ge=0)
    distillation: float = Field(default=60, ge=0)
    invariance: float = Field(default=5, ge=0)


class RunConfig(_Section):
    """What every stage is told."""

    corpora: list[CorpusShare] = Field(min_length=1)
    output: Place
    minutes: float | None = Field(default=None, gt=0, description="Of training, after loading.")
    steps: int | None = Field(default=None, gt=0, description="Alone, it makes a run repeatable.")
    checkpoints: int = Field(default=4, ge=1)
    resume_seconds: float = Field(default=60, ge=0, description="The most work that a kill loses.")
    bundle: bool = Field(default=True, description="Whether to end by writing one.")
    name: str = Field(default="custom", pattern=NAME_PATTERN)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    seed: int = Field(default=0, ge=0)
    learning_rate: float = Field(default=3e-4, gt=0)
    warm_up_steps: int = Field(default=150, ge=1)
    batch: BatchConfig = BatchConfig()

    @model_validator(mode="after")
    def _needs_an_end(self) -> Self:
        if not (self.minutes or self.steps):
            raise ValueError("Give minutes or steps")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except ValidationError as error:
            raise TrainingError(f"{path}: {invalid(error.errors())}") from error
        except (OSError, ValueError) as error:
            raise TrainingError(f"{path} cannot be read as TOML: {error}") from error


class PretrainConfig(RunConfig):
    teacher: File = Field(description="A Whisper model's `model.safetensors`.")
    learning_rate: float = Field(default=1e-3, gt=0)


class RefineConfig(RunConfig):
    weights: File = Field(description="The weights to start from.")
    teacher: File = Field(description="A Whisper model's `model.safetensors`.")
    coaches: File | None = Field(
        default=None, description="An earlier run's `coaches.safetensors`."
    )
    losses: LossWeights = LossWeights()
    bfloat16: bool = Field(default=False, description="For a CPU that has it. A GPU always does.")


class PooledRunConfig(RunConfig):
    pool_batches: int | None = Field(
        default=None, gt=0, description="Hear this many once, and draw from them. Quick on a CPU."
    )
    learning_rate: float = Field(default=1e-4, gt=0)


class NewDecoder(_Section):
    chunking: Literal["frc", "card"]
    chunk_frames: int = Field(default=4, gt=0)
    future_frames: int = Field(default=4, ge=0, description="For FRC.")
    width: int = Field(default=512, ge=16, multiple_of=2)


class DecoderRunConfig(PooledRunConfig):
    model: str = Field(default=DEFAULT_NAME, description="The bundle to start from.")
    new_decoder: NewDecoder | None = Field(default=None, description="In place of the model's own.")
    weights: File | None = Field(default=None, description="A checkpoint of `flow` or `dapt`.")


class FlowConfig(DecoderRunConfig):
    instant_share: float = Field(default=0.75, ge=0, le=1, description="With 1, flow matching.")
    dropped_share: float = Field(default=0.2, ge=0, lt=1, description="With 0, no guidance.")


class DaptConfig(DecoderRunConfig):
    learning_rate: float = Field(default=5e-5, gt=0)
    realism: float = Field(default=0.5, ge=0)


class DistilWeights(_Section):
    conversion: float = Field(default=1, ge=0)
    reconstruction: float = Field(default=1, ge=0)
    realism: float = Field(default=0.1, ge=0)
    features: float = Field(default=1, ge=0, description="The teacher's content, as a guide.")


class DistilConfig(PooledRunConfig):
    teacher: str = Field(default=DEFAULT_NAME, description="A bundle.")
    teacher_steps: int = Field(default=2, ge=1, description="If it was trained by mean flows.")
    content_blocks: int = Field(default=4, ge=1, le=8)
    losses: DistilWeights = DistilWeights()


class FinetuneConfig(PooledRunConfig):
    speech: Path
    model: str = DEFAULT_NAME
    corpora: list[CorpusShare] = []
    checkpoints: int = 1
    warm_up_steps: int = 20
    learning_rate: float = 2e-4
    pool_batches: int = 100
    batch: BatchConfig = BatchConfig(
        size=8, source_tokens=64, reference_tokens=128, invented_voices=0, round_trips=0.8
    )
