"""On a GPU a step is thousands of small kernels: they are fused, then launched as one graph."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from torch import distributed, nn

from meanvc_core.nn.convnext import ConvNeXtBlock
from meanvc_core.nn.decoder import Schedule
from meanvc_core.nn.dit import DiTBlock
from meanvc_core.nn.model import SCHEDULES
from meanvc_core.training.stage import Terms
from meanvc_core.training.teacher import TeacherLayer

PROFILE_TURNS = ("fast", "fast", "relaxed")
REHEARSALS = 2
BLOCK_VARIANTS = 64  # of shape, dilation and reach


def profile_of_step(index: int) -> str:
    return PROFILE_TURNS[index % len(PROFILE_TURNS)]


def by_profile(
    learn: Callable[[Schedule], Terms], networks: Iterable[nn.Module], device: torch.device
) -> Callable[[int], Terms]:
    """A step for each index, with the profiles taking turns."""
    steps = {name: partial(learn, schedule) for name, schedule in SCHEDULES.items()}
    ready: Mapping[str, Callable[[], Terms]] = steps
    if device.type == "cuda":
        compile_blocks(networks)
        if not distributed.is_initialized():
            # Rates are still 0, so the rehearsals change no weight.
            stream = torch.cuda.Stream()  # one for all: autograd ties each parameter to its first
            ready = {name: captured(step, stream) for name, step in steps.items()}
    return lambda index: ready[profile_of_step(index)]()


def compile_blocks(networks: Iterable[nn.Module]) -> None:
    """Repeated blocks share their compiled code, so this is far quicker than whole networks."""
    torch._dynamo.config.recompile_limit = BLOCK_VARIANTS
    for network in networks:
        for module in network.modules():
            if isinstance(module, ConvNeXtBlock | DiTBlock | TeacherLayer):
                module.compile(dynamic=False)


def captured(step: Callable[[], Terms], stream: torch.cuda.Stream) -> Callable[[], Terms]:
    """`step` as a CUDA graph. It is run a few times first, and its result is overwritten."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(REHEARSALS):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = {name: term.detach() for name, term in step().items()}

    def replay() -> Terms:
        graph.replay()
        return result

    return replay
