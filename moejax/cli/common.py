"""Options and output that commands share."""

import contextlib
import functools
import inspect
import json
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated, Any, Literal

import rich.console
import rich.progress
import typer

from moejax.errors import InputError
from moejax.output import table_text
from moejax.progress import Progress

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub id, a Hugging Face folder or a split store.")
]
Revision = Annotated[
    str | None, typer.Option(help="Of a hub id: a branch, a tag or a commit. Default: main.")
]
ReferenceRevision = Annotated[str | None, typer.Option(help="Of a reference on the hub.")]
GATE_HELP = (
    "neurons:R (refine R experts' worth of neurons), all, none, top:R (refine R experts), skip:R"
    " (and drop the rest), latency:MS (as much as MS milliseconds a token allow) or, once"
    " calibrated, impact:R or umia:R (R on average). Also the name of a gate that is saved in the"
    " store, or FILE.py:NAME for your own."
)


def check_gates(names: Any) -> Any:
    """Refuses a misspelt gate before a model is downloaded or converted."""
    if names is None or names == []:
        return names
    from moejax.cli.gates import gate_option

    return gate_option(names) if isinstance(names, str) else [*map(gate_option, names)]


GateName = Annotated[str | None, typer.Option("--gate", help=GATE_HELP, callback=check_gates)]
Draft = Annotated[
    Literal["ngram"] | None,
    typer.Option(
        case_sensitive=False,
        help="Guess tokens from earlier text, and check several at once. The reply is the same.",
    ),
]
Threads = Annotated[
    int | None, typer.Option(help="Host threads. Default: every core but one for each GPU in use.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def with_options(
    name: str,
    build: Callable[..., Any],
    options: Collection[inspect.Parameter],
    command: Callable[..., None],
) -> Callable[..., None]:
    """Gives a command options in place of its parameter `name`, which `build` makes of them."""

    @functools.wraps(command)
    def extended(**arguments: Any) -> None:
        built = build(**{each.name: arguments.pop(each.name) for each in options})
        command(**arguments | {name: built})

    own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
    own += [each.replace(kind=each.KEYWORD_ONLY) for each in options]
    vars(extended)["__signature__"] = inspect.Signature(own)
    extended.__annotations__ = {each.name: each.annotation for each in own}
    return extended


def key_and_json(text: str, option: str, example: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key.strip(), json.loads(value)
    except (ValueError, RecursionError):
        raise InputError(f"{option} takes a key and JSON, as in {example}: {text:.60}") from None


def is_first_process() -> bool:
    """Of a job's processes, only this one reports."""
    import jax

    return jax.process_index() == 0


def stay_on_host() -> None:
    """Keeps JAX off any GPU. It must not have computed anything yet."""
    import jax

    jax.config.update("jax_platforms", "cpu")


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on standard error or, if that is not a terminal, a line for every tenth of a task."""
    console = rich.console.Console(stderr=True)
    bar = rich.progress.Progress(console=console, transient=True, redirect_stdout=False)
    tasks: dict[str, rich.progress.TaskID] = {}
    tenths: dict[str, int] = {}

    def draw(task: str, done: int, total: int) -> None:
        if task not in tasks:
            tasks[task] = bar.add_task(task)
        bar.update(tasks[task], completed=done, total=total, visible=done < total)
        # A model may report after it is loaded, when nothing else would stop the bar.
        (bar.start if any(each.visible for each in bar.tasks) else bar.stop)()

    def log(task: str, done: int, total: int) -> None:
        if tenths.get(task) != (tenth := 10 * done // total):
            tenths[task] = tenth
            print(f"{task}: {done}/{total}", file=sys.stderr, flush=True)

    try:
        yield draw if console.is_terminal else log
    finally:
        if tasks:
            bar.stop()


def report(result: Mapping[str, Any], as_json: bool) -> None:
    """Prints a result as JSON, or one field to a line."""
    if as_json:
        print(json.dumps(result))
    else:
        print_table([[name, cell(value)] for name, value in result.items()])


def print_table(lines: list[list[str]]) -> None:
    print(table_text(lines))


def cell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(cell, value))
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
