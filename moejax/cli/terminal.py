"""What a user types or pipes in, and how a reply is shown."""

import itertools
import sys
from collections.abc import Callable, Iterator

import typer

from moejax.errors import InputError
from moejax.files import text_of
from moejax.text.prompt_files import MAX_PROMPT_BYTES
from moejax.text.reply import Reply


def piped_prompt() -> str:
    return text_of(sys.stdin.buffer, "the prompt on standard input", MAX_PROMPT_BYTES)


def piped_messages() -> Iterator[str]:
    """One to a line, each as soon as it has come."""
    for number in itertools.count(1):
        if not (line := sys.stdin.readline(MAX_PROMPT_BYTES + 1)):
            return
        if len(line) > MAX_PROMPT_BYTES:
            raise InputError(
                f"line {number} of standard input is longer than the limit of"
                f" {MAX_PROMPT_BYTES >> 20} MiB"
            )
        yield line


def typed_messages() -> Iterator[str]:
    """Enter sends one, with all the lines that were pasted into it. Ctrl-C discards it."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.filters import is_searching
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("enter", filter=~is_searching)(
        lambda event: event.current_buffer.validate_and_handle()
    )
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str](
        "> ", multiline=True, key_bindings=keys, output=create_output(always_prefer_tty=True)
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            print("(/exit or Ctrl-D ends the chat)", file=sys.stderr)
        except EOFError:
            return


def show(reply: Reply, is_stopping: Callable[[], bool] = bool) -> None:
    """Generates it. The answer goes to standard output, and reasoning to standard error."""
    is_thinking = False
    try:
        for piece in reply.pieces():
            if piece.reasoning:
                _aside("Reasoning: " * (not is_thinking) + piece.reasoning)
            elif is_thinking:
                _aside("\n\n")
            is_thinking = bool(piece.reasoning)
            print(piece.answer, end="", flush=True)
            if is_stopping():
                return
    finally:
        _aside("\n" * is_thinking)
        print(flush=True)
    if is_thinking and not reply.stopped:
        _aside("(it reached --max-tokens or the end of the context before it answered)\n")


def _aside(text: str) -> None:
    dimmed = typer.style(text, dim=True) if text and sys.stderr.isatty() else text
    print(dimmed, end="", file=sys.stderr, flush=True)
