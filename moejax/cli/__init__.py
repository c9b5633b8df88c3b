"""The `moejax` command. Commands import the library only when they run, so that help is quick."""

import os
import sys

import typer

from moejax.cli import measure, prepare, talk
from moejax.errors import InputError

app = typer.Typer(
    help="Run Mixture-of-Experts models with split experts.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(talk.generate)
app.command()(talk.chat)
app.command()(prepare.convert)
app.command()(prepare.calibrate)
app.command("eval")(measure.evaluate)
app.command()(measure.bench)


def main() -> None:
    # Every backend runs on the host.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    try:
        app(prog_name="moejax")
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
