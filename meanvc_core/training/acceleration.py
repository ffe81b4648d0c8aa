"""On a GPU a step is thousands of small kernels: they are fused, then launched as one graph."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from meanvc_core.nn.convnext import ConvNeXtBlock
from meanvc_core.nn.dit import DiTBlock
from meanvc_core.training.teacher import TeacherLayer

REHEARSALS = 2
BLOCK_VARIANTS = 64  # of shape, dilation and reach


def compile_blocks(networks: Iterable[nn.Module]) -> None:
    """Repeated blocks share their compiled code, so this is far quicker than whole networks."""
    torch._dynamo.config.recompile_limit = BLOCK_VARIANTS
    for network in networks:
        for module in network.modules():
            if isinstance(module, ConvNeXtBlock | DiTBlock | TeacherLayer):
                module.compile(dynamic=False)


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`step` as a CUDA graph. It is run a few times first, and its result is overwritten."""
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(REHEARSALS):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
