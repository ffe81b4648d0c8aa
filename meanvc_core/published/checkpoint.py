"""Opens checkpoint files, and hands out their tensors strictly."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from meanvc_core.errors import CheckpointError


class Checkpoint:
    """Each tensor must be there, in its shape. `finish` objects to any that nobody took."""

    def __init__(self, name: str, tensors: Mapping[str, Any], published: bool = False) -> None:
        self.name, self.tensors, self._published = name, dict(tensors), published

    @classmethod
    def open(cls, path: Path) -> Self:
        """A safetensors file, or what `torch.save` wrote. No code in it runs."""
        with _reading(path):
            if path.suffix == ".safetensors":
                saved: dict[str, Any] = load_file(path)
            else:
                saved = torch.load(path, "cpu", weights_only=True, mmap=True)
            # Training checkpoints hold the weights under one of these, the averaged ones first.
            for key in ("ema_model_state_dict", "model_state_dict", "model"):
                saved = saved.get(key, saved)
            return cls(path.name, {k.removeprefix("ema_model."): x for k, x in saved.items()})

    @classmethod
    def of_script(cls, path: Path, script: nn.Module, published: bool) -> Self:
        """A `published` one may hold more than we know of. Running it shows if that matters."""
        tensors = {name.removeprefix("m."): x for name, x in script.state_dict().items()}
        return cls(path.name, tensors, published)

    def has(self, name: str) -> bool:
        return name in self.tensors

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self.tensors.pop(name, None)
        if not isinstance(tensor, Tensor):
            raise CheckpointError(f"{self.name} lacks the tensor {name}.")
        if tensor.shape != shape:
            raise CheckpointError(
                f"In {self.name}, {name} has shape {list(tensor.shape)}, not {list(shape)}."
            )
        if not (tensor.is_floating_point() and tensor.isfinite().all()):
            raise CheckpointError(f"In {self.name}, {name} is not all finite real numbers.")
        return tensor.float()

    def fill(self, layer: nn.Module, *names: str, taps: tuple[int, ...] = ()) -> None:
        """From the stored layer of that name, or from several whose outputs are joined.

        With `taps`, the stored layers are convolutions of one tap.
        """
        for key, tensor in layer.state_dict().items():
            if tensor.is_floating_point():
                shape = len(tensor) // len(names), *tensor.shape[1:], *taps * (tensor.dim() > 1)
                parts = [self.take(f"{name}.{key}".lstrip("."), *shape) for name in names]
                tensor.copy_(torch.cat(parts).reshape(tensor.shape))

    def finish(self, unused: str) -> None:
        """`unused` is a pattern for the names that the format explains and we do not need."""
        self.tensors = {name: x for name, x in self.tensors.items() if not re.search(unused, name)}
        if (left := list(self.tensors)) and not self._published:
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise CheckpointError(
                f"{self.name} has tensors that this model has no place for: "
                f"{', '.join(left[:3])}{more}."
            )


def load_script(path: Path) -> Any:
    """A TorchScript file, which holds code: check where it came from first."""
    with _reading(path), warnings.catch_warnings(action="ignore"):  # the format is deprecated
        return torch.jit.load(path, "cpu").eval()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # each container fails in ways of its own
        raise CheckpointError(f"{path} is cut off, damaged or not a checkpoint.") from error
