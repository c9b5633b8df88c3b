"""`generate` and `chat`."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from moejax.cli.common import (
    AsJson,
    GateName,
    ModelName,
    check_output,
    is_first_process,
    progress_bar,
    report,
)
from moejax.cli.loading import Loader, loads_a_model, loads_a_model_on_a_mesh
from moejax.errors import InputError

MaxTokens = Annotated[int, typer.Option(min=1, help="The longest reply.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
TopK = Annotated[int, typer.Option(help="Sample from the K likeliest tokens; 0 keeps all.")]
TopP = Annotated[float, typer.Option(help="Sample from the likeliest tokens that hold this mass.")]
MinP = Annotated[float, typer.Option(help="Drop tokens below this share of the likeliest's odds.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same reply.")]


@loads_a_model_on_a_mesh
def generate(
    load: Loader,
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
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    seed: Seed = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue PROMPT, with no template.")] = False,
    token_ids: Annotated[
        bool, typer.Option("--token-ids", help="PROMPT is token ids, such as 1,2,3.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Answer a prompt. A checkpoint is converted on first use, and kept in the cache."""
    from moejax.cli import replies
    from moejax.engine.sampling import Sampling
    from moejax.text.corpus import parse_token_ids
    from moejax.text.prompt_files import read_prompts

    options = vars(Sampling(temperature, top_k, top_p, min_p, seed))
    options |= {"gate": gate, "chat": not raw, "max_tokens": max_tokens}
    replies.check_options(prompt, prompts, output, trace, load)
    texts = read_prompts(prompts) if prompts else [sys.stdin.read() if prompt == "-" else prompt]
    if load.starts_processes:
        stdin = texts[0].encode(errors="surrogateescape") if prompt == "-" and texts[0] else b""
        raise typer.Exit(replies.from_processes(load, stdin, bool(prompts and as_json), output))
    asked: list[Any] = texts
    if token_ids:
        asked = [parse_token_ids(str(text), required_by="--token-ids") for text in texts]
    with progress_bar() as progress:
        loaded = load(model, progress)
    with replies.tracing(loaded, trace):
        if prompts:
            replies.answer_all(loaded, loaded.complete(asked, **options), output, as_json)
            return
        completion = loaded.stream(asked[0], **options)
        if not is_first_process():
            completion.finish()
        elif as_json:
            report(replies.fields(completion.finish()) | loaded.describe(), as_json)
        elif loaded.has_tokenizer:
            _show(completion)
        else:
            print(",".join(map(str, completion.finish().token_ids)))


@loads_a_model
def chat(
    load: Loader,
    model: ModelName,
    gate: GateName = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    min_p: MinP = 0.0,
    seed: Seed = 0,
) -> None:
    """Hold a conversation, one message to a line. /clear starts anew; /exit or Ctrl-D ends it."""
    from moejax.engine.sampling import Sampling

    sampling = vars(Sampling(temperature, top_k, top_p, min_p, seed))
    with progress_bar() as progress:
        loaded = load(model, progress)
    if loaded.tokenizer.template is None:
        raise InputError(f"{model} has no chat template; use `moejax generate`")
    context = loaded.new_context(gate)
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    while (line := _ask()) not in (None, "/exit"):
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = loaded.stream(asked, gate=context, max_tokens=max_tokens, **sampling)
            except InputError as error:
                if not sys.stdin.isatty():
                    raise
                print(f"error: {error} (/clear starts anew)", file=sys.stderr)
                continue
            _show(reply)
            messages = [*asked, {"role": "assistant", "content": reply.text}]


def _ask() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None


def _show(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
