"""Reading weights from a file that a user chose."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from meanvc_core.errors import CheckpointError


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise CheckpointError(f"{path} is not a safetensors file, or is cut short.") from error


def average_into(first: nn.Module, others: Sequence[nn.Module]) -> None:
    """Networks that were trained on from one start are often better averaged than alone."""
    states = [network.state_dict() for network in (first, *others)]
    if any(state.keys() != states[0].keys() for state in states):
        raise CheckpointError("These weights have different layers, so they cannot be averaged.")
    first.load_state_dict({name: sum(s[name] for s in states) / len(states) for name in states[0]})


def fill(network: nn.Module, tensors: Mapping[str, Tensor], refusal: str) -> None:
    try:
        network.load_state_dict(tensors)
    except RuntimeError as error:  # it lists every name that is missing
        raise CheckpointError(refusal) from error
