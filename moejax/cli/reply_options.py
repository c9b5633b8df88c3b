"""The options of `generate` and `chat` that shape a reply."""

import functools
import inspect
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moejax.cli.common import Draft, key_and_json, with_options

if TYPE_CHECKING:
    from moejax.model import Model


def _if_given(context: typer.Context, parameter: typer.CallbackParam, value: int) -> int | None:
    source = context.get_parameter_source(parameter.name or "")
    return None if source and source.name == "DEFAULT" else value


def reply_options(
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The longest reply, with reasoning.")
    ] = 512,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[
        int, typer.Option(help="Sample from the K likeliest tokens; 0 keeps all.")
    ] = 0,
    top_p: Annotated[
        float, typer.Option(help="Sample from the likeliest tokens that hold this mass.")
    ] = 1.0,
    min_p: Annotated[
        float, typer.Option(help="Drop tokens below this share of the likeliest's odds.")
    ] = 0.0,
    seed: Annotated[
        int | None,
        typer.Option(
            help="The same seed gives the same reply; -1 is random. Without one, a file's prompts"
            " get 0, 1, 2 and so on.",
            callback=_if_given,
        ),
    ] = 0,
    presence_penalty: Annotated[
        float, typer.Option(help="Taken from the logit of each token that the reply has.")
    ] = 0.0,
    frequency_penalty: Annotated[
        float, typer.Option(help="The same, for each time that it has the token.")
    ] = 0.0,
    repetition_penalty: Annotated[
        float, typer.Option(help="Above 1, the prompt's and the reply's tokens become less likely.")
    ] = 1.0,
    json_schema: Annotated[
        str | None,
        typer.Option(metavar="FILE|JSON", help="Answer in JSON that follows this schema."),
    ] = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(help="none, or a level that the model knows, such as low or high.")
    ] = None,
    template_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=JSON", help="A variable of the chat template. Repeat for more."),
    ] = None,
    draft: Draft = None,
) -> dict[str, Any]:
    """Keywords for `Model.stream`, checked as far as they can be before a model is loaded."""
    from moejax.engine.sampling import Sampling

    penalties = presence_penalty, frequency_penalty, repetition_penalty
    sampling = Sampling(temperature, top_k, top_p, min_p, seed or 0, *penalties)
    example = "--template-option", "enable_thinking=false"
    variables = dict(key_and_json(each, *example) for each in template_option or ())
    return vars(sampling) | {
        "seed": seed,
        "max_tokens": max_tokens,
        "response_format": None if json_schema is None else _response_format(json_schema),
        "reasoning_effort": reasoning_effort and reasoning_effort.lower(),
        "chat_template_kwargs": variables,
        "draft": draft,
    }


def warn_of_unread(model: "Model", options: dict[str, Any]) -> None:
    """A template ignores a variable that it does not know, misspelt or not."""
    names, effort = list(options["chat_template_kwargs"]), options["reasoning_effort"]
    for name in names + ["reasoning_effort"] * (effort not in (None, "none")):
        if name not in (model.tokenizer.template or name):
            warnings.warn(f"this model's chat template does not read {name}", stacklevel=1)


def _response_format(given: str) -> dict[str, Any]:
    """Of a schema, alone or wrapped as in a request to OpenAI's API."""
    from moejax.files import json_object, read_json
    from moejax.text.grammar import json_rule

    is_inline = given.lstrip().startswith("{")
    read = json_object(given, "--json-schema") if is_inline else read_json(Path(given))
    for wrapper in ("json_schema", "schema"):
        if isinstance(read.get(wrapper), dict):
            read = read[wrapper]
    json_rule(read)
    return {"type": "json_schema", "json_schema": {"schema": read}}


shapes_replies = functools.partial(
    with_options, "options", reply_options, inspect.signature(reply_options).parameters.values()
)
