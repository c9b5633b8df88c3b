"""`serve`."""

import gc
import ipaddress
import signal
import sys
import warnings
from typing import Annotated

import typer

from moejax.cli.common import Draft, GateName, ModelName, is_first_process, progress_bar
from moejax.cli.loading import Loader, loads_a_model_to_serve
from moejax.errors import InputError
from moejax.serving.settings import Settings


@loads_a_model_to_serve
def serve(
    load: Loader,
    model: ModelName,
    gate: GateName = None,
    draft: Draft = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any.")] = Settings.port,
    api_key: Annotated[
        str | None, typer.Option(envvar="MOEJAX_API_KEY", help="Requests must then bear it.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients call it. [MODEL]")] = None,
    origins: Annotated[
        list[str] | None, typer.Option("--allow-origin", help="A web page's, so that it may call.")
    ] = None,
    sequences: Annotated[
        int, typer.Option(min=1, max=256, help="Replies that run at once.")
    ] = Settings.sequences,
    chunk: Annotated[
        int, typer.Option(min=32, help="The most tokens in a step while a reply is being decoded.")
    ] = Settings.chunk,
    run_seconds: Annotated[
        float, typer.Option(min=0, max=10, help="Tokens are sent this often; 0 sends each at once.")
    ] = Settings.run_seconds,
    cache_tokens: Annotated[
        int | None,
        typer.Option(min=128, help="The cache that all replies share. [up to 65536]"),
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=2, help="The longest prompt and reply together. [the cache]")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The longest reply, with its reasoning.")
    ] = Settings.max_tokens,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Replies that may wait for a place.")
    ] = Settings.max_queue,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="The largest request.")
    ] = Settings.max_body_bytes,
    grace: Annotated[
        int, typer.Option(min=0, help="Seconds for requests to finish after SIGTERM.")
    ] = Settings.grace,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    settings = Settings(
        name=name or model,
        gate=gate,
        draft=draft,
        host=host,
        port=port,
        api_key=api_key,
        origins=tuple(origins or ()),
        sequences=sequences,
        chunk=chunk,
        run_seconds=run_seconds,
        cache_tokens=cache_tokens,
        context=context,
        max_tokens=max_tokens,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        grace=grace,
    )
    try:
        from moejax.serving.server import Server, bind
    except ModuleNotFoundError as error:
        raise InputError(f"serving needs {error.name}: install moejax's extra [serve]") from None

    if load.starts_processes:
        raise typer.Exit(load.run_in_processes(serves=True))
    listens = not load.join() or is_first_process()
    with bind(settings) as listener:
        address = ipaddress.ip_address(listener.getsockname()[0])
        if listens and not (api_key or address.is_loopback):
            warnings.warn(f"whoever can reach {host} may use it; see --api-key", stacklevel=1)
        with progress_bar() as progress:
            server = Server(
                load(model, progress, cache_tokens=cache_tokens, sequences=sequences),
                settings,
                listener,
                progress,
            )
        gc.collect()
        gc.freeze()  # Or a collection would walk all of JAX's objects, between two tokens.
        # uvicorn handles the signal while it runs, and then passes it on to this.
        signal.signal(signal.SIGTERM, lambda *_: server.stop())
        if listens:
            print(f"Serving {settings.name} at {server.url}/v1", file=sys.stderr, flush=True)
        server.run()
