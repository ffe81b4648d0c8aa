"""`meanvc voices`."""

from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from meanvc_core.errors import BadRequestError
from meanvc_service.cli.options import DataDir, RedisUrl, read_settings

if TYPE_CHECKING:
    from meanvc_service.settings import Settings

app = Typer(help="Back voices up, and move them between stores.", no_args_is_help=True)


@app.command()
def export(
    archive: Annotated[Path, Argument(dir_okay=False, help="The ZIP file to write.")],
    data_dir: DataDir = None,
    redis_url: RedisUrl = None,
    tenant: Annotated[str | None, Option(help="Only this tenant's voices.")] = None,
) -> None:
    """Write every voice's record and reference. The service may be running."""
    import asyncio

    from meanvc_core.files import replacing
    from meanvc_service.voices.archive import export_voices
    from meanvc_service.voices.opening import open_store

    settings = _settings(data_dir, redis_url)

    damaged: list[str] = []

    async def run() -> int:
        async with aclosing(await open_store(settings, to_read=True)) as store:
            with replacing(archive, private=True) as file:
                if not (count := await export_voices(store, file, tenant, damaged.append)):
                    raise BadRequestError("There are no voices to export, so nothing was written.")
                return count

    print(f"Wrote {asyncio.run(run())} voices to {archive}")
    if damaged:
        raise BadRequestError(f"These are damaged, and were left out: {'; '.join(damaged)}")


@app.command("import")
def import_archive(
    archive: Annotated[Path, Argument(exists=True, dir_okay=False, help="What `export` wrote.")],
    data_dir: DataDir = None,
    redis_url: RedisUrl = None,
) -> None:
    """Add an archive's voices, with their ids and tenants. Those already there are left alone."""
    import asyncio

    from meanvc_service.voices.archive import import_voices
    from meanvc_service.voices.opening import open_store

    settings = _settings(data_dir, redis_url)

    async def run() -> None:
        async with aclosing(await open_store(settings)) as store:
            with archive.open("rb") as file:
                added = await import_voices(store, file, str(archive))
        print(f"Added {added[True]} voices. {added[False]} were there already.")

    asyncio.run(run())


def _settings(data_dir: Path | None, redis_url: str | None) -> "Settings":
    """A folder that is named means that folder, whatever Redis the environment names."""
    if data_dir and redis_url:
        raise BadRequestError("Give --data-dir or --redis-url, not both.")
    # Nothing listens, so no keys are needed whatever the host is set to.
    settings = read_settings(host="localhost", data_dir=data_dir, redis_url=redis_url)
    return settings.model_copy(update={"redis_url": None}) if data_dir else settings
