"""Binds and quantises a bundle's graphs once, and keeps the result in a cache folder."""

import hashlib
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from filelock import FileLock
from platformdirs import user_cache_path

from meanvc_core.runtime.bundle import RANGES, WEIGHTS, Bundle, Manifest

Precision = Literal["int8", "fp32"]


def default_cache() -> Path:
    return Path(os.environ.get("MEANVC_CACHE_DIR") or user_cache_path("meanvc"))


@dataclass(frozen=True)
class Model:
    """A bundle's graphs in the form that an engine loads."""

    bundle: Bundle
    precision: Precision = "int8"
    cache: Path = field(default_factory=default_cache)

    @property
    def manifest(self) -> Manifest:
        return self.bundle.manifest

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def folder(self) -> Path:
        """Named after all that goes into the graphs, so that a stale one is never found."""
        core = Path(__file__).parents[1]
        sources = [
            *sorted(core.glob("lowering/*.py")),
            core / "runtime/rings.py",
            core / "bases.py",
        ]
        recipe = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
        return self.cache / f"{self.bundle.fingerprint}-{recipe}-{self.precision}"

    def prepare(self) -> Path:
        """Make `folder` unless it is there. Any number of processes may ask at once."""
        folder = self.folder
        if not folder.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with FileLock(self.cache / "lock"):
                if not folder.exists():
                    with tempfile.TemporaryDirectory(dir=self.cache) as scratch:
                        self._lower_graphs(Path(scratch, "graphs")).rename(folder)
        return folder

    def _lower_graphs(self, folder: Path) -> Path:
        # Only the first start pays for these imports.
        import onnx_ir
        from safetensors.numpy import load_file

        from meanvc_core.lowering import lower

        weights = load_file(self.bundle.folder / WEIGHTS)
        ranges = load_file(self.bundle.folder / RANGES) if self.precision == "int8" else {}
        folder.mkdir()
        for name in self.manifest.graphs:
            graph = onnx_ir.load(self.bundle.graph_path(name))
            lower(graph, weights, ranges)
            onnx_ir.save(graph, folder / f"{name}.onnx", external_data=f"{name}.data")
        return folder
