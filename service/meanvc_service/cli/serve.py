"""`meanvc serve`."""

from typing import Annotated

from typer import Option

from meanvc_service.cli.options import DataDir, RedisUrl, read_settings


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
    data_dir: DataDir = None,
    redis_url: RedisUrl = None,
) -> None:
    """Run the service. Each option is also MEANVC_<NAME>, and keys are MEANVC_API_KEYS."""
    settings = read_settings(**locals())

    from meanvc_service import server

    server.serve(settings)
