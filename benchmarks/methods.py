"""Small controlled runs of the papers' methods.

`python -m benchmarks.methods CORPUS UNSEEN_CORPUS FOLDER [NAME ...]` trains each variant from one
seed on the same examples, and measures its mels for speakers that it has not heard.
"""

import argparse
import json
import time
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import load_file

from meanvc_core.training.config import DaptConfig, FlowConfig
from meanvc_core.training.mean_flow import Draw, mean_flow_loss, sample
from meanvc_core.training.run import train
from meanvc_core.training.stages.dapt import Dapt
from meanvc_core.training.stages.flow import MeanFlow

WIDTH, STEPS, DAPT_STEPS, UNSEEN_BATCHES = 128, 1000, 200, 12
FRC, CARD = {"chunking": "frc"}, {"chunking": "card", "chunk_frames": 16}
VARIANTS = {
    "mean-flow": {"new_decoder": FRC},
    "flow-matching": {"new_decoder": FRC, "instant_share": 1},
    "no-look-ahead": {"new_decoder": FRC | {"future_frames": 0}},
    "card": {"new_decoder": CARD},
}


def configure(kind, corpus: Path, output: Path, new_decoder: dict, **changes):
    settings = {
        "corpora": [{"folder": corpus}],
        "output": output,
        "steps": STEPS,
        "checkpoints": 1,
        "learning_rate": 2e-3,
        "warm_up_steps": 30,
        "pool_batches": 80,
        "batch": {"size": 8, "source_tokens": 48, "reference_tokens": 96, "round_trips": 0},
        "new_decoder": {"width": WIDTH} | new_decoder,
    }
    return kind.model_validate(settings | changes)


@torch.no_grad()
def measure(config, unseen: Path, weights: Path | None, instant: bool) -> dict:
    """Error is the mean distance from the true mel. Detail is the change from one frame to the
    next, over the true mel's: under 1 is too smooth, and over 1 is noise.
    """
    shape = config.new_decoder.model_dump()
    stage = MeanFlow(configure(FlowConfig, unseen, unseen, shape, pool_batches=None), "cpu")
    if weights:
        stage.model.load_state_dict(load_file(weights))
    torch.manual_seed(1)
    batches = [stage.examples() for _ in range(UNSEEN_BATCHES)]
    examples = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    true, figures = examples["mel"], {}
    noise = torch.randn_like(true)
    for steps in (1, 4):
        made = sample(stage.model.field(examples), noise, steps, instant)
        detail = made.diff(dim=1).abs().mean() / true.diff(dim=1).abs().mean()
        figures[f"error_{steps}"] = (made - true).abs().mean().item()
        figures[f"detail_{steps}"] = detail.item()
    return {name: round(value, 3) for name, value in figures.items()}


def compare(name: str, corpus: Path, unseen: Path, folder: Path) -> dict:
    if name == "untrained":
        return measure(configure(FlowConfig, corpus, folder, FRC), unseen, None, instant=False)
    if name == "dapt":
        start = folder / "mean-flow/weights-1.safetensors"
        changes = {"weights": start, "steps": DAPT_STEPS, "learning_rate": 2e-4}
        stage, config = Dapt, configure(DaptConfig, corpus, folder / name, FRC, **changes)
    else:
        stage, config = MeanFlow, configure(FlowConfig, corpus, folder / name, **VARIANTS[name])
    started = time.process_time()
    list(train(stage, config))
    taken = {"cpu_seconds": round(time.process_time() - started)}
    weights = config.output / "weights-1.safetensors"
    return measure(config, unseen, weights, instant=name == "flow-matching") | taken


def memory(corpus: Path) -> dict:
    """Megabytes that one step keeps for its backward pass: one example of 9.6 s, at full width."""
    figures = {}
    for name, shape in {"frc": FRC, "card": CARD}.items():
        batch = {"size": 2, "source_tokens": 480, "round_trips": 0}
        changes = {"batch": batch, "pool_batches": None}
        stage = MeanFlow(
            configure(FlowConfig, corpus, corpus, shape | {"width": 512}, **changes), "cpu"
        )
        examples, kept = {key: x[:1] for key, x in stage.examples().items()}, {}

        def note(tensor, kept=kept):
            with suppress(RuntimeError):  # a tangent that is known to be zero has no storage
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            _loss = mean_flow_loss(
                stage.model.field(examples), examples["mel"], Draw.like(examples["mel"], 0)
            )
        weights = {p.untyped_storage().data_ptr() for p in stage.model.parameters()}
        figures[name] = round(sum(size for at, size in kept.items() if at not in weights) / 1e6)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.methods")
    for argument in ("corpus", "unseen", "folder"):
        parser.add_argument(argument, type=Path)
    parser.add_argument("names", nargs="*", default=["untrained", *VARIANTS, "dapt", "memory"])
    options = parser.parse_args()
    for name in options.names:
        paths = options.corpus, options.unseen, options.folder
        figures = memory(options.corpus) if name == "memory" else compare(name, *paths)
        print(name, json.dumps(figures), flush=True)
