"""What a stage of training is, and how its parameters learn."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor, distributed, nn

from meanvc_core.training.sampler import Sampler
from meanvc_core.units import Samples

Terms: TypeAlias = dict[str, Tensor]


class Learner:
    """Adam over some parameters, with a rate that a CUDA graph reads afresh at every step."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        peak_rate: float,
        gradient_limit: float = 1,
        warms_up: bool = True,
    ) -> None:
        self.parameters, self.peak_rate, self.warms_up = list(parameters), peak_rate, warms_up
        first, self._gradient_limit = self.parameters[0], gradient_limit
        self.rate = first.new_zeros(())
        self.adam = torch.optim.Adam(
            self.parameters, self.rate, (0.8, 0.99), fused=True, capturable=first.is_cuda
        )

    def learn_from(self, loss: Tensor) -> None:
        torch.autograd.backward(loss, inputs=self.parameters)
        self.update()

    def update(self) -> None:
        if distributed.is_initialized():
            self._average_gradients()
        norm = nn.utils.clip_grad_norm_(self.parameters, self._gradient_limit)
        # As under a gradient scaler, fused Adam skips a step whose gradient is not finite.
        vars(self.adam)["found_inf"] = (~norm.isfinite()).float()
        self.adam.step()
        self.adam.zero_grad()

    def _average_gradients(self) -> None:
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        total = torch.cat([gradient.flatten() for gradient in gradients])
        distributed.all_reduce(total)
        parts = torch.split(total / distributed.get_world_size(), [g.numel() for g in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))


def learn_against(
    students: Sequence[Learner], loss: Tensor, critic: Learner, critics_loss: Tensor
) -> None:
    """Both losses come from one pass, and each side takes only its own gradient from it."""
    torch.autograd.backward(critics_loss, inputs=critic.parameters, retain_graph=True)
    torch.autograd.backward(loss, inputs=[p for each in students for p in each.parameters])
    for learner in (*students, critic):
        learner.update()


class Stage(ABC):
    """Made from a seed, a stage is always the same. All that steps change is in `learners` and
    `also_kept`, so a run can stop and go on exactly.
    """

    model: nn.Module  # whose running average is the result
    sampler: Sampler
    learners: list[Learner]
    also_kept: Mapping[str, nn.Module] = {}  # written beside each checkpoint, under these names

    @abstractmethod
    def step(self, index: int) -> Terms:
        """Learn from one batch. Gives each loss, unweighted."""

    @abstractmethod
    def samples(self, model: nn.Module) -> dict[str, Samples]:
        """Something to listen to, from a copy of `self.model`."""

    @abstractmethod
    def write_bundle(self, model: nn.Module, folder: Path) -> bool:
        """False if this is not a model that can be served."""
