"""The `meanvc` command. Each command imports what it needs when it runs, so all start quickly."""

import sys

import typer
from pydantic import ValidationError

from meanvc_core.errors import MeanVCError, in_full, invalid
from meanvc_service.cli import bench, convert, evaluate, models, serve, train, voices

app = typer.Typer(
    help="Streaming voice conversion.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(convert.convert)
app.command()(convert.sample)
app.command()(bench.bench)
app.command("eval")(evaluate.evaluate)
app.add_typer(models.app, name="models")
app.add_typer(voices.app, name="voices")
app.add_typer(train.app, name="train")


def main() -> None:
    try:
        app()
    except (MeanVCError, OSError) as error:
        sys.exit(f"Error: {in_full(error)}")
    except ValidationError as error:
        sys.exit(f"Error: {invalid(error.errors())}")
