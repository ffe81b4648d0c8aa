"""What the flow stages ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from meanvc_core.nn.decoder import Decoder
from meanvc_core.nn.meanflow.flow import MeanFlowDiT
from meanvc_core.training.batch import Batch
from meanvc_core.training.examples import Examples
from meanvc_core.training.mean_flow import Field
from meanvc_core.units import Samples


class Flow(nn.Module, ABC):
    """Its encoders and its vocoder do not learn."""

    guided = False  # whether it has an unconditional form

    @property
    @abstractmethod
    def dit(self) -> Decoder | MeanFlowDiT: ...

    def take_turn(self, index: int) -> None:
        """Before each step, for a model that serves several profiles."""

    @abstractmethod
    def trained(self) -> list[nn.Parameter]: ...

    @abstractmethod
    def hear(self, batch: Batch, round_trips: float) -> Examples:
        """They include the `mel` that the flow should end at."""

    @abstractmethod
    def field(self, examples: Examples, dropped: Tensor | None = None) -> Field:
        """`dropped` [B] marks the examples that are shown no condition."""

    @abstractmethod
    def speak(self, examples: Examples, mel: Tensor) -> Tensor: ...

    @abstractmethod
    def write_bundle(self, name: str, speech: Sequence[Samples], folder: Path) -> bool: ...
