"""`meanvc serve`."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError
from typer import Option

from meanvc_core.errors import BadRequestError, invalid


def serve(
    host: Annotated[
        str | None, Option(help="Needs API keys unless it is loopback.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, Option(show_default="8000")] = None,
    workers: Annotated[int | None, Option(show_default="cores less one")] = None,
    model: Annotated[
        list[str] | None,
        Option(help="An installed model, or a bundle's folder. Repeat it to serve several."),
    ] = None,
    data_dir: Annotated[Path | None, Option(help="Where voices are kept.")] = None,
    redis_url: Annotated[str | None, Option(help="Keep voices in this Redis instead.")] = None,
) -> None:
    """Run the service. Each option is also MEANVC_<NAME>, and keys are MEANVC_API_KEYS."""
    given: dict[str, Any] = {name: value for name, value in locals().items() if value is not None}

    from pydantic_settings import SettingsError

    from meanvc_service import server
    from meanvc_service.settings import Settings

    try:
        settings = Settings(**given)
    except ValidationError as error:
        raise invalid(
            [
                {**f, "loc": [f"MEANVC_{part}".upper() for part in f["loc"][:1]]}
                for f in error.errors()
            ]
        ) from error
    except SettingsError as error:
        raise BadRequestError(f"{error}: it must be JSON.") from error
    server.serve(settings)
