"""What several commands share."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import ValidationError
from typer import Option

from meanvc_core.errors import BadRequestError, invalid

if TYPE_CHECKING:
    from meanvc_service.settings import Settings

EXTRAS = {
    "eval": ("torch", "transformers", "jiwer", "librosa", "speechmos", "webrtcvad", "zhconv"),
    "torch": ("torch", "onnxscript", "tensorboard"),
    "published": ("torch", "onnxscript", "transformers"),
}


def _first(models: str) -> str:
    """MEANVC_MODEL may list several, of which the first is the default."""
    return models.split(",")[0].strip()


ModelChoice: TypeAlias = Annotated[
    str,
    Option(
        envvar="MEANVC_MODEL", callback=_first, help="An installed model, or a bundle's folder."
    ),
]
DataDir: TypeAlias = Annotated[Path | None, Option(help="Folder of the SQLite voice store.")]
RedisUrl: TypeAlias = Annotated[str | None, Option(help="The Redis that holds the voices instead.")]


def read_settings(**options: Any) -> "Settings":
    """Options that were given win over the environment."""
    from pydantic_settings import SettingsError

    from meanvc_service.settings import Settings

    given = {name: value for name, value in options.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        faults = error.errors()
        named = [{**f, "loc": [f"MEANVC_{part}".upper() for part in f["loc"][:1]]} for f in faults]
        raise invalid(named) from error
    except SettingsError as error:
        raise BadRequestError(f"{error}: it must be JSON.") from error


def need_extra(extra: str, work: str) -> None:
    if not all(map(find_spec, EXTRAS[extra])):
        raise BadRequestError(
            f"{work} needs more packages. Install meanvc with its [{extra}] extra."
        )
