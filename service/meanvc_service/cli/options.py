"""What several commands share."""

from importlib.util import find_spec
from typing import Annotated, TypeAlias

from typer import Option

from meanvc_core.errors import BadRequestError

EXTRAS = {"torch": ("torch", "onnxscript"), "published": ("torch", "onnxscript", "transformers")}


def _first(models: str) -> str:
    """MEANVC_MODEL may list several, of which the first is the default."""
    return models.split(",")[0].strip()


ModelChoice: TypeAlias = Annotated[
    str,
    Option(
        envvar="MEANVC_MODEL", callback=_first, help="An installed model, or a bundle's folder."
    ),
]


def need_extra(extra: str, work: str) -> None:
    if not all(map(find_spec, EXTRAS[extra])):
        raise BadRequestError(
            f"{work} needs more packages. Install meanvc with its [{extra}] extra."
        )
