"""`launch`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from moejax.errors import InputError

NODES_HELP = "Group the local processes into this many pretend nodes."
TIMEOUT_HELP = "Seconds that a process waits for another before the job ends."


def launch(
    script: Annotated[Path, typer.Argument(help="It calls moejax.distributed.init().")],
    processes: Annotated[int, typer.Option("--processes", "-n", help="How many to start.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="For the script.")] = None,
    nodes: Annotated[int, typer.Option(help=NODES_HELP)] = 1,
    timeout: Annotated[float, typer.Option(help=TIMEOUT_HELP)] = 300,
) -> None:
    """Run a Python script as local processes of one job, on loopback. Options come first."""
    from moejax.distributed import launch as launcher

    if not script.is_file():
        raise InputError(f"there is no script {script}")
    command = [sys.executable, str(script.absolute()), *(arguments or [])]
    raise typer.Exit(launcher.launch(command, processes, nodes=nodes, timeout=timeout))
