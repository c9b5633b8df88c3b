"""Text to tokens and back, with the model's chat template and stop tokens."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from moejax.errors import InputError
from moejax.text.marks import Marks
from moejax.text.messages import Messages, Tools
from moejax.text.settings import optional_json, read_saved
from moejax.text.template import Template
from moejax.text.vocabulary import Decoder, Vocabulary, check_length

__all__ = ["Messages", "Tokenizer", "Tools", "has_tokenizer", "stop_tokens"]

# With these, gpt-oss, GLM and Gemma end their calls and wait for the results.
_AFTER_CALLS = ("<|call|>", "<|observation|>", "<|tool_response>")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tiktoken.model"))


class Tokenizer:
    """Past a `limit` of tokens, encoding raises `TooLongError`, and does not read on."""

    def __init__(self, folder: Path) -> None:
        saved = read_saved(folder)
        self.vocabulary = Vocabulary(saved.vocabulary)
        self.special_tokens = saved.special_tokens
        self.template = saved.templates.get("default")
        self.response_template = saved.response_template
        self._tool_template = saved.templates.get("tool_use")
        in_replies = str((saved.response_template or {}).get("fields", "")).replace("\\", "")
        self._marks = Marks(self.vocabulary, saved.templates.values(), in_replies)
        self._compiled = functools.cache(
            lambda source: Template(source, self._marks, self.special_tokens)
        )
        asked = self._ids_of([self.special_tokens.get("bos_token", "")]) if saved.adds_bos else []
        self.first_tokens = self.vocabulary.first_tokens() or asked  # A text begins with them.
        waiting = {self._marks.controls.get(name) for name in _AFTER_CALLS}
        self.stop_tokens = {*self._ids_of(saved.endings), *self._end_of_turn()}
        self.stop_tokens |= {token for token in waiting if token is not None}

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None
    ) -> list[int]:
        """A text to be continued: it begins with the first tokens once, and nothing ends it."""
        ids = self.vocabulary.encode(text, limit, f"a prompt of {len(text)} characters")
        if add_special_tokens and ids[:1] != self.first_tokens[:1]:
            ids[:0] = self.first_tokens
        check_length(len(ids), limit)
        return ids

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        continue_final_message: bool = False,
        template_options: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn, or for the rest of the final message.

        The name of a turn's mark stays text, wherever it is in the messages, tools or options.
        """
        template = self._compiled(self.template_for(tools))
        text = template.render(messages, tools, template_options, continues=continue_final_message)
        return self._marks.encode(text, limit)

    def render(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        continue_final_message: bool = False,
        template_options: Mapping[str, Any] | None = None,
        opens_reply: bool = True,
    ) -> str:
        """That prompt as text, in which a mark and its name in a message look the same."""
        text = self._compiled(self.template_for(tools)).render(
            messages,
            tools,
            template_options,
            opens_reply=opens_reply,
            continues=continue_final_message,
        )
        return self._marks.named(text)

    def template_for(self, tools: Tools | None) -> str:
        """The source of the template that a chat with these tools gets."""
        if (source := (tools and self._tool_template) or self.template) is None:
            raise InputError("the model has no chat template; give it plain text to continue")
        return source

    def control_token(self, name: str) -> int | None:
        """The id of a special token or a role marker."""
        return self._marks.controls.get(name)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """As `decoder` does, all at once."""
        decode = self.decoder(special=special)
        return "".join(decode(int(token)) for token in ids) + decode.finish()

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        return self.vocabulary.token_bytes(token)

    def decoder(self, prompt: Sequence[int] = (), *, special: bool = False) -> Decoder:
        """With a `prompt`, the text continues it: some vocabularies drop a first word's space.

        Without `special`, the only special tokens in the text are the tags of thoughts and calls.
        """
        return Decoder(self.vocabulary, () if special else self._marks.hidden, prompt)

    def _ids_of(self, names: Sequence[str]) -> list[int]:
        return [token for token in map(self.vocabulary.id_of, names) if token is not None]

    def _end_of_turn(self) -> list[int]:
        """The mark that the template puts after a reply. Kimi's is not its `eos_token`.

        GLM's replies end when the next turn opens.
        """
        question = {"role": "user", "content": "?"}
        chat = [question, {"role": "assistant", "content": "REPLY"}]
        with contextlib.suppress(InputError):  # Plain text needs no template.
            for messages in (chat, [*chat, question]):
                after = self.render(messages, opens_reply=False).partition("REPLY")[2].lstrip()
                if ids := self.vocabulary.encode(after)[:1]:
                    return [token for token in ids if token in self._marks.controls.values()]
        return []


def stop_tokens(folder: Path, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every token that the config, the generation config or the tokenizer says ends a reply."""
    stops = set(tokenizer.stop_tokens) if tokenizer else set()
    for name in ("config.json", "generation_config.json"):
        config = optional_json(folder / name)
        for settings in (config, config.get("text_config")):
            named = settings.get("eos_token_id") if isinstance(settings, dict) else None
            ids = named if isinstance(named, list) else [] if named is None else [named]
            if not all(isinstance(token, int) for token in ids):
                raise InputError(
                    f"{folder / name}: eos_token_id must be a token id or a list of them"
                )
            stops.update(ids)
    return frozenset(stops)
