"""Renders a checkpoint's chat template, in a sandbox, as transformers does."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from moejax.errors import InputError


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training; here it does nothing."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(8)
def _compiled(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(template)


def render_chat(
    template: str,
    messages: Sequence[Mapping[str, str]],
    special_tokens: Mapping[str, str],
    *,
    opens_reply: bool = True,
) -> str:
    """The prompt for the assistant's next turn. Messages are data, never template source."""
    try:
        return _compiled(template).render(
            messages=messages,
            add_generation_prompt=opens_reply,
            tools=None,
            documents=None,
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.datetime.now().strftime(pattern),
            **special_tokens,
        )
    except Exception as error:  # A template can raise whatever its expressions do.
        raise InputError(f"the model's chat template failed: {error}") from None
