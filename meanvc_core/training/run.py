"""Any stage from start to end: its clock, averaged weights, checkpoints and resuming."""

import copy
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, distributed, nn

from meanvc_core.files import replacing
from meanvc_core.training.config import RunConfig, TrainingError
from meanvc_core.training.journal import Journal
from meanvc_core.training.stage import Stage

Config = TypeVar("Config", bound=RunConfig)

REPORT_STEPS = 10
AVERAGED_STEPS = 500
MOST_FAILURES, ADVICE = 5, "Lower the learning rate."
DECAY_SHARE, LAST_PACE = 0.6, 0.03
CONFIG_FILE, STATE_FILE, BUNDLE_FOLDER = "config.json", "state.pt", "bundle"


class Report(NamedTuple):
    steps: int
    done: float  # from 0 to 1
    written: Path | None = None


def pace(done: float) -> float:
    """The share of the peak learning rate: level at first, then falling in a line."""
    return min(1, LAST_PACE + (1 - done) / DECAY_SHARE)


def train(make_stage: Callable[[Config, torch.device], Stage], config: Config) -> Iterator[Report]:
    """Trains for as long as it is iterated. Under `torchrun`, only the first process reports."""
    with _place(config.device) as (device, rank):
        if rank == 0:
            _claim(config)
        torch.manual_seed(config.seed)
        run = Run(make_stage(config, device), config, rank)
        if rank:
            for _ in run.steps():
                pass
            return
        with closing(Journal(config.output, run.step_count)) as journal:
            for losses in run.steps():
                journal.note_losses(run.step_count, losses)
                yield Report(run.step_count, run.done, run.checkpoint(journal))
                run.keep_state()
    if config.bundle and run.stage.write_bundle(run.average.cpu(), config.output / BUNDLE_FOLDER):
        yield Report(run.step_count, 1, config.output / BUNDLE_FOLDER)


class Run:
    def __init__(self, stage: Stage, config: RunConfig, rank: int) -> None:
        self.stage, self._config, self._rank = stage, config, rank
        self.average = copy.deepcopy(stage.model).requires_grad_(False)
        self.step_count, self._seconds, self._checkpoints = 0, 0.0, 0
        if (path := config.output / STATE_FILE).exists():
            self._restore(torch.load(path, "cpu", weights_only=True))
        self._kept_at = self._seconds

    @property
    def done(self) -> float:
        minutes, steps = self._config.minutes, self._config.steps
        by_clock = self._seconds / (60 * minutes) if minutes else 0
        return min(1, max(by_clock, self.step_count / steps if steps else 0))

    def steps(self) -> Iterator[dict[str, float]]:
        """Pauses with the mean losses every few steps, and when a checkpoint is due."""
        recent: list[Tensor] = []
        failures = 0
        while self.done < 1:
            began, due = time.monotonic(), self._checkpoints_due
            self._seed(self.step_count)
            warmth = min(1, (self.step_count + 1) / self._config.warm_up_steps) ** 2
            for learner in self.stage.learners:
                learner.rate.fill_(learner.peak_rate * pace(self.done) * warmth**learner.warms_up)
            terms = self.stage.step(self.step_count)
            # Reading the losses waits for the GPU, which keeps the clock in step with it.
            recent.append(torch.stack([term.detach().float() for term in terms.values()]).cpu())
            self.step_count += 1
            # Adam skips such steps, so the weights alone would never show it.
            failures = 0 if recent[-1].isfinite().all() else failures + 1
            if failures == MOST_FAILURES:
                raise TrainingError(f"Training diverged by step {self.step_count}. {ADVICE}")
            self._seconds = _agreed(self._seconds + time.monotonic() - began)
            if self.step_count % REPORT_STEPS == 0 or self._checkpoints_due > due:
                self._follow()
                yield dict(zip(terms, torch.stack(recent).nanmean(0).tolist(), strict=True))
                recent.clear()

    def checkpoint(self, journal: Journal) -> Path | None:
        if self._checkpoints_due == self._checkpoints:
            return None
        self._checkpoints, output = self._checkpoints_due, self._config.output
        save(self.average, path := output / f"weights-{self._checkpoints}.safetensors")
        for name, network in self.stage.also_kept.items():
            save(network, output / f"{name}.safetensors")
        self._seed(-1)  # the same examples each time
        with torch.no_grad():
            journal.note_samples(self.step_count, self.stage.samples(self.average))
        return path

    def keep_state(self) -> None:
        if self.done < 1 and self._seconds - self._kept_at < self._config.resume_seconds:
            return
        state = {
            "progress": (self.step_count, self._seconds, self._checkpoints),
            "corpus": self.stage.sampler.lengths,
            "tensors": [tensor.detach() for tensor in self._tensors()],
            "adam": [learner.adam.state_dict()["state"] for learner in self.stage.learners],
        }
        with replacing(self._config.output / STATE_FILE) as file:
            torch.save(state, file)
        self._kept_at = self._seconds

    @property
    def _checkpoints_due(self) -> int:
        return int(self.done * self._config.checkpoints)

    @torch.no_grad()
    def _restore(self, state: dict[str, Any]) -> None:
        """In place, since a CUDA graph may already hold these tensors."""
        if not state["corpus"].equal(self.stage.sampler.lengths.cpu()):
            raise TrainingError(f"The speech has changed since {self._config.output} was begun.")
        self.step_count, self._seconds, self._checkpoints = state["progress"]
        for tensor, kept in zip(self._tensors(), state["tensors"], strict=True):
            tensor.copy_(kept)
        for learner, moments in zip(self.stage.learners, state["adam"], strict=True):
            for index, kept in moments.items():
                parameter = learner.parameters[index]
                own = learner.adam.state[parameter]
                for name, value in kept.items():
                    own.setdefault(name, value.to(parameter.device)).copy_(value)

    def _tensors(self) -> list[Tensor]:
        networks = self.average, *self.stage.also_kept.values()
        learning = [each for learner in self.stage.learners for each in learner.parameters]
        return [*learning, *(each for network in networks for each in network.parameters())]

    def _seed(self, step: int) -> None:
        """Each step has a seed of its own, so no generator's state need be kept."""
        entropy = np.random.SeedSequence([self._config.seed, self._rank, step + 1])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def _follow(self) -> None:
        """Early on the average is short, so that a brief run is not held back by where it began."""
        reach = min(AVERAGED_STEPS, REPORT_STEPS + self.step_count / 8)
        pairs = zip(self.average.parameters(), self.stage.model.parameters(), strict=True)
        for mean, newest in pairs:
            mean.lerp_(newest.detach(), REPORT_STEPS / reach)


def save(network: nn.Module, path: Path) -> None:
    """In half precision. A run that is killed or diverges leaves earlier files whole."""
    tensors = {name: x.half().cpu().contiguous() for name, x in network.state_dict().items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise TrainingError(f"Training diverged before {path.name}. {ADVICE}")
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors))


def _claim(config: RunConfig) -> None:
    """A folder is new, or holds this same run, or one that never got as far as saving anything."""
    output, wanted = config.output, config.model_dump(mode="json")
    output.mkdir(parents=True, exist_ok=True)
    if not (path := output / CONFIG_FILE).exists() and any(output.iterdir()):
        raise TrainingError(f"{output} is not empty. Give each run a folder of its own.")
    if (output / STATE_FILE).exists() or any(output.glob("*.safetensors")):
        begun = json.loads(path.read_bytes())
        if changed := ", ".join(key for key in wanted if wanted[key] != begun.get(key)):
            raise TrainingError(f"{output} holds another run, which differs in: {changed}.")
    else:
        path.write_text(json.dumps(wanted, indent=1))


@contextmanager
def _place(name: str) -> Iterator[tuple[torch.device, int]]:
    """This process's device, and its rank among those that `torchrun` started."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and not torch.cuda.is_available():
        raise TrainingError('PyTorch finds no GPU. Install a CUDA build, or set device = "cpu".')
    if name == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield torch.device(name), 0
        return
    distributed.init_process_group("cpu:gloo,cuda:nccl" if name == "cuda" else "gloo")
    try:
        yield torch.device(name), distributed.get_rank()
    finally:
        distributed.destroy_process_group()


def _agreed(seconds: float) -> float:
    """The first process's clock, so that all take the same number of steps."""
    if not distributed.is_initialized():
        return seconds
    distributed.broadcast(shared := torch.tensor(seconds, dtype=torch.float64), 0)
    return shared.item()
