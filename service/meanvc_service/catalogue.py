"""The models that a service runs."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from meanvc_core.errors import BadRequestError
from meanvc_core.runtime.bundle import SPEAKER_ENCODER, Bundle
from meanvc_core.runtime.prepare import Model

log = logging.getLogger(__name__)


class Catalogue(NamedTuple):
    served: dict[str, Model]  # by name, the default first
    judge: Model  # of the default architecture, whose encoders tell whether audio holds a voice

    @classmethod
    def open(cls, names_or_folders: Sequence[str], cache: Path, folder: Path | None = None) -> Self:
        served: dict[str, Model] = {}
        for bundle in (Bundle.find(model, folder) for model in names_or_folders):
            if (name := bundle.manifest.name) in served:
                raise BadRequestError(f"Two of the models are named {name!r}. Rename one.")
            if bundle.manifest.weights == "stand-in":
                log.warning("%s has random weights: it is good for timing, and makes noise.", name)
            if (link := bundle.folder / SPEAKER_ENCODER).is_symlink() and not link.exists():
                log.warning("%s has no speaker encoder: %s is gone.", name, link.readlink())
            served[name] = Model(bundle, cache=cache)
        judges = (model for model in served.values() if not model.manifest.flow)
        return cls(served, next(judges, None) or Model(Bundle.open(), cache=cache))

    @property
    def loaded(self) -> dict[str, Model]:
        return {**self.served, self.judge.name: self.judge}

    def choose(self, name: str | None) -> Model:
        for model in self.served.values():
            if name in (None, model.name):
                return model
        known = ", ".join(self.served)
        raise BadRequestError(f"There is no model {name!r:.80}. Choose one of: {known}.")
