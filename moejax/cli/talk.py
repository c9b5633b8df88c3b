"""`generate` and `chat`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from moejax.cli.common import (
    AsJson,
    GateName,
    ModelName,
    is_first_process,
    progress_bar,
    report,
)
from moejax.cli.loading import Loader, loads_a_model, loads_a_model_on_a_mesh
from moejax.cli.reply_options import shapes_replies, warn_of_unread
from moejax.errors import InputError
from moejax.output import check_output


@loads_a_model_on_a_mesh
@shapes_replies
def generate(
    load: Loader,
    options: dict[str, Any],
    model: ModelName,
    prompt: Annotated[
        str | None, typer.Argument(help="A message, or - to read it from standard input.")
    ] = None,
    prompts: Annotated[
        Path | None,
        typer.Option(help="A file of them, in place of PROMPT: one to a line, or JSON Lines."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="A new file for each reply to --prompts, as it ends.",
            callback=check_output,
        ),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(help="With --processes: an .npz for each step's load.", callback=check_output),
    ] = None,
    gate: GateName = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue PROMPT, with no template.")] = False,
    token_ids: Annotated[
        bool, typer.Option("--token-ids", help="PROMPT is token ids, such as 1,2,3.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt. A checkpoint is converted on first use, and kept in the cache."""
    from moejax.cli import replies, terminal
    from moejax.text.corpus import parse_token_ids
    from moejax.text.prompt_files import read_numbered_prompts

    options |= {"gate": gate, "chat": not raw}
    replies.check_options(prompt, prompts, output, trace, load)
    text = terminal.piped_prompt() if prompt == "-" else prompt
    lines, asked = zip(*(read_numbered_prompts(prompts) if prompts else [(1, text)]), strict=True)
    if load.starts_processes:
        stdin = text.encode() if text and prompt == "-" else b""
        raise typer.Exit(replies.from_processes(load, stdin, bool(prompts and as_json), output))
    if token_ids:
        asked = tuple(parse_token_ids(str(each), required_by="--token-ids") for each in asked)
    if raw and any(each and isinstance(each[0], dict) for each in asked):
        warnings.warn("rows with messages or a system message get the template", stacklevel=1)
    with progress_bar() as progress:
        loaded = load(model, progress)
    warn_of_unread(loaded, options)
    with replies.tracing(loaded, trace):
        if prompts:
            with replies.naming_lines(prompts, lines):
                finished = loaded.complete(asked, **options)
            replies.answer_all(loaded, finished, output, as_json)
            return
        reply = loaded.stream(asked[0], **options)
        if not is_first_process():
            reply.finish()
        elif as_json:
            report(replies.fields(reply.finish()) | loaded.describe(), as_json)
        elif loaded.has_tokenizer:
            terminal.show(reply)
        else:
            print(",".join(map(str, reply.finish().token_ids)))


@loads_a_model
@shapes_replies
def chat(
    load: Loader,
    options: dict[str, Any],
    model: ModelName,
    gate: GateName = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
) -> None:
    """Hold a conversation. Ctrl-C stops a reply, /clear starts anew, and /exit or Ctrl-D ends it.

    Enter sends a message, and Alt-Enter starts a new line. Piped input has one message to a line.
    """
    from moejax.cli.conversation import Conversation

    with progress_bar() as progress:
        loaded = load(model, progress)
    if loaded.tokenizer.template is None:
        raise InputError(f"{model} has no chat template; use `moejax generate`")
    warn_of_unread(loaded, options)
    Conversation(loaded, gate, system, options).hold()
