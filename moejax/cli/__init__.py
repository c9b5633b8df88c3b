"""The `moejax` command. Commands import the library only when they run, so that help is quick."""

import gc
import io
import os
import sys
import warnings

import typer

from moejax.cli import (
    balance,
    distill,
    machine,
    measure,
    plan,
    prepare,
    processes,
    serve,
    talk,
    verify,
)
from moejax.errors import HostError, InputError

app = typer.Typer(
    help="Run Mixture-of-Experts models with split experts.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(talk.generate)
app.command()(talk.chat)
app.command()(serve.serve)
app.command()(plan.plan)
app.command()(prepare.convert)
app.command()(plan.synthesize)
app.command()(prepare.calibrate)
app.command()(distill.distill)
app.command()(verify.verify)
app.command("eval")(measure.evaluate)
app.command()(measure.sweep)
app.command()(measure.bench)
app.command()(balance.trace)
app.command()(balance.balance)
app.command(context_settings={"allow_interspersed_args": False})(processes.launch)
app.command()(machine.doctor)
app.command()(machine.tune)


def main() -> None:
    gc.set_threshold(100_000)  # At the default, collecting takes a fifth of the time to import JAX.
    # JAX would take three quarters of a GPU, and the rest could hold experts.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.92")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="moejax")
    except (HostError, InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        _exit(1 if isinstance(error, HostError) else 2)
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print(
            "error: out of device memory; lower --device-memory, or use more devices",
            file=sys.stderr,
        )
        _exit(1)


def _exit(status: int) -> None:
    """One of a job's processes must not wait for the others, which may be waiting for it."""
    if (job := sys.modules.get("moejax.distributed.job")) and job.current().watchdog.is_running:
        job.abandon(status)
    sys.exit(status)
