"""A run's record: losses as JSON lines, and curves and samples for TensorBoard."""

import json
from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from meanvc_core.units import SAMPLE_RATE, Samples

LOSSES_FILE = "losses.jsonl"


class Journal:
    def __init__(self, folder: Path, steps_so_far: int) -> None:
        """What a killed run noted after its last saved state is dropped, as it will come again."""
        path = folder / LOSSES_FILE
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        whole = (line for line in lines if line.endswith("\n"))
        path.write_text("".join(x for x in whole if json.loads(x)["step"] <= steps_so_far))
        self._losses = path.open("a", buffering=1)
        self._board = SummaryWriter(folder / "tensorboard", purge_step=steps_so_far + 1)

    def note_losses(self, step: int, losses: Mapping[str, float]) -> None:
        print(json.dumps({"step": step, **losses}), file=self._losses)
        for name, value in losses.items():
            self._board.add_scalar(name, value, step)

    def note_samples(self, step: int, samples: Mapping[str, Samples]) -> None:
        for name, wave in samples.items():
            self._board.add_audio(name, wave.clip(-1, 1), step, SAMPLE_RATE)

    def close(self) -> None:
        self._losses.close()
        self._board.close()
