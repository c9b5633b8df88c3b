"""The one path from a prompt and its options to a request, and to the reader of its reply."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from jaxtyping import Array, Int

from moejax.engine.feeding import checked_ids
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling
from moejax.errors import (
    ContextError,
    InputError,
    OptionError,
    TooLongError,
    blaming,
    naming_prompt,
)
from moejax.files import digest
from moejax.models.architecture import Architecture
from moejax.models.shapes import UNLIMITED
from moejax.text.completion import Step, stop_strings
from moejax.text.corpus import NO_TOKENIZER, parse_token_ids
from moejax.text.dialect import Dialect
from moejax.text.grammar import Grammar, Vocabulary, plain_lark
from moejax.text.messages import Copier, checked_messages
from moejax.text.reader import Reader
from moejax.text.reply import Reply
from moejax.text.reply_grammar import reply_lark
from moejax.text.tokenizer import Messages, Tokenizer, Tools, has_tokenizer, stop_tokens
from moejax.text.tools import ToolLike
from moejax.text.wanted import Wanted
from moejax.umia.base import Gate

TokenIds = Sequence[int] | np.ndarray | Array
Prompt = str | Messages | TokenIds
_CHAT_OPTIONS = ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message")


@dataclasses.dataclass(frozen=True)
class Options:
    """Those from `tools` on are in the shapes of OpenAI's chat API, and None is their default."""

    max_tokens: int  # It is cut to what the context leaves. With 0, a prompt is only scored.
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # `Sampling`'s fields.
    chat: bool = True  # Whether a text is a user's message.
    stop: str | Sequence[str] | None = None
    stop_token_ids: Collection[int] = ()
    ignore_stop: bool = False
    draft: str | None = None  # "ngram" checks guesses at the next tokens, and changes none.
    tools: Sequence[ToolLike] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: Mapping[str, Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | int | None = None
    continue_final_message: bool | None = None

    def __post_init__(self) -> None:
        if self.draft not in (None, "ngram"):
            raise OptionError(f"draft must be 'ngram' or None, not {self.draft!r:.40}", "draft")

    @classmethod
    def of(cls, max_tokens: int, **options: Any) -> Self:
        """With the fields of `Sampling` among the others."""
        if max_tokens < 1:
            raise OptionError(f"max_tokens must be at least 1, not {max_tokens}", "max_tokens")
        names = [field.name for field in dataclasses.fields(Sampling)]
        sampling = {name: options.pop(name) for name in names if name in options}
        return cls(max_tokens, sampling, **options)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A request, and how its tokens are to be read."""

    request: Request
    _tokenizer: Tokenizer | None
    _strings: Sequence[str]
    _new_reader: functools.partial[Reader] | None

    def replace(self, **changes: Any) -> Self:
        """With other fields of the request, such as `sampling` for one more choice."""
        return dataclasses.replace(self, request=dataclasses.replace(self.request, **changes))

    def reply(self, steps: Iterable[Step] = ()) -> Reply:
        """It reads `steps`, or the tokens that are pushed into it."""
        prompt, tokenizer = self.request.prompt, self._tokenizer
        decode = tokenizer.decoder(prompt.tolist()) if tokenizer else lambda _: ""
        reader = None
        if self._new_reader:
            reader = self._new_reader(salt=digest(prompt.tobytes(), self.request.sampling.seed))
        return Reply(self.request.stops, decode, self._strings, steps, reader)


class Prompter:
    """It changes no state but its caches, so several threads may use it."""

    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._folder, self._architecture = folder, architecture
        self.grammar = functools.lru_cache(8)(lambda lark: Grammar(self._vocabulary, lark))

    @functools.cached_property
    def has_tokenizer(self) -> bool:
        return has_tokenizer(self._folder)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if not self.has_tokenizer:
            raise InputError(f"{self._folder} has no tokenizer.json, so it runs only on token ids")
        return Tokenizer(self._folder)

    @functools.cached_property
    def stop_tokens(self) -> frozenset[int]:
        return stop_tokens(self._folder, self.tokenizer if self.has_tokenizer else None)

    def tokenize(self, text: str, *, chat: bool = False, limit: int | None = None) -> list[int]:
        if not self.has_tokenizer:
            return parse_token_ids(text, required_by=NO_TOKENIZER)
        if messages := self._messages(text, chat):
            return self.tokenizer.encode_chat(messages, limit=limit)
        return self.tokenizer.encode(text, limit=limit) if text else []

    def encode(self, prompt: Prompt, *, chat: bool = True) -> Int[np.ndarray, " T"]:
        return self._encode(prompt, Options(1, chat=chat), self._architecture.context, [])

    def count(self, messages: Messages, options: Options) -> int:
        """The tokens of the prompt that `prepare` would make, even beyond the context."""
        return len(self._encode_chat(messages, options, None, self._wanted(options).tools))

    def prepare(
        self, prompts: Sequence[Prompt], gate: Gate, options: Options, context: int | None = None
    ) -> list[Prepared]:
        """One for each prompt. Whatever it refuses is an `OptionError`.

        Without a seed in `options`, each prompt's is its index. `context` is the most tokens that
        a prompt and its reply may have together, if the model's own limit is too high.
        """
        sampling, stops = self._sampling(options), self._stops(options)
        context, strings = context or self._architecture.context, stop_strings(options.stop)
        wanted = self._wanted(options)
        tokenizer, prepared = self.tokenizer if self.has_tokenizer else None, []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                ids = self._encode(prompt, options, context, wanted.tools)
                if len(ids) == context and options.max_tokens:
                    message = f"the prompt fills the model's context of {context} tokens"
                    raise ContextError(message, _name_of(prompt))
            grammar, new_reader = self._reading(prompt, ids, options, wanted)
            if options.sampling.get("seed") is None:
                sampling = dataclasses.replace(sampling, seed=index)
            length = min(options.max_tokens, context - len(ids))
            asked = self._question_end(prompt, options, context, wanted.tools)
            request = Request(
                ids,
                gate,
                length,
                sampling,
                stops,
                grammar=grammar,
                question_end=asked,
                drafts=bool(options.draft),
            )
            prepared.append(Prepared(request, tokenizer, strings, new_reader))
        return prepared

    def _sampling(self, options: Options) -> Sampling:
        given = {name: value for name, value in options.sampling.items() if value is not None}
        for name, value in given.items():
            with blaming(name):
                Sampling(**{name: value}).check(self._architecture.vocabulary)
        return Sampling(**given)

    def _stops(self, options: Options) -> frozenset[int]:
        """A special token that `stop` names ends a reply even if it has no text."""
        if not all(0 <= token < self._architecture.vocabulary for token in options.stop_token_ids):
            raise OptionError("a stop token is outside the vocabulary", "stop_token_ids")
        with blaming("stop"):
            named = {self.tokenizer.control_token(each) for each in stop_strings(options.stop)}
        own = frozenset() if options.ignore_stop else self.stop_tokens
        return own.union(options.stop_token_ids, (token for token in named if token is not None))

    def _wanted(self, options: Options) -> Wanted:
        wanted = Wanted.of(
            options.tools, options.tool_choice, options.parallel_tool_calls, options.response_format
        )
        if wanted.tools:
            with blaming("tools"):
                self._dialect.require_tools()
        if options.continue_final_message and (wanted.must_call or wanted.answer_rule):
            option = "tool_choice" if wanted.must_call else "response_format"
            raise OptionError(f"{option} cannot hold for a message that has begun", option)
        return wanted

    def _messages(self, prompt: Prompt, chat: bool) -> Messages | None:
        if not isinstance(prompt, str):
            return cast(Messages, prompt) if is_messages(prompt) else None
        is_chat = prompt and chat and self.has_tokenizer and self.tokenizer.template is not None
        return [{"role": "user", "content": prompt}] if is_chat else None

    def _encode(
        self, prompt: Prompt, options: Options, context: int, tools: Tools
    ) -> Int[np.ndarray, " T"]:
        ids: Any = prompt
        with blaming(name := _name_of(prompt)):
            try:
                if messages := self._messages(prompt, options.chat):
                    ids = self._encode_chat(messages, options, context, tools)
                elif isinstance(prompt, str):
                    ids = self.tokenize(prompt, limit=context)
            except TooLongError as error:
                raise ContextError(str(error), name) from None
            if len(ids) > context:
                message = f"the prompt has {len(ids)} tokens, more than the model's context of"
                raise ContextError(f"{message} {context}", name)
            checked = checked_ids(self._architecture, ids)
        for option in _CHAT_OPTIONS if not messages else ():
            if getattr(options, option):
                raise OptionError(f"{option} needs messages, and a model with a template", option)
        return checked

    def _encode_chat(
        self, messages: Messages, options: Options, limit: int | None, tools: Tools
    ) -> list[int]:
        return self.tokenizer.encode_chat(
            messages,
            tools=tools,
            continue_final_message=bool(options.continue_final_message),
            template_options=self._template_options(options),
            limit=limit,
        )

    def _question_end(
        self, prompt: Prompt, options: Options, context: int, tools: Tools
    ) -> int | None:
        """Only state that cannot be cut back to any token needs it."""
        if not is_messages(prompt) or set(self._architecture.windows) == {UNLIMITED}:
            return None
        messages = cast(Messages, prompt)
        checked = checked_messages(messages, Copier())
        ends = [end for end, each in enumerate(checked, 1) if each["role"] == "user"]
        if ends and ends[-1] < len(messages):
            options = dataclasses.replace(options, continue_final_message=False)
            with contextlib.suppress(InputError):  # The template may refuse a part of a chat.
                return len(self._encode_chat(messages[: ends[-1]], options, context, tools))
        return None

    def _template_options(self, options: Options) -> dict[str, Any]:
        given, effort = options.chat_template_kwargs or {}, options.reasoning_effort
        if not isinstance(given, Mapping):
            message = "chat_template_kwargs must map names to values"
            raise OptionError(message, "chat_template_kwargs")
        derived: dict[str, Any] = {} if effort is None else {"reasoning_effort": effort}
        if effort == "none":  # A template that has a switch for this may refuse it as an effort.
            has_switch = "enable_thinking" in self.tokenizer.template_for(None)
            derived = {"enable_thinking": False, "thinking": False} | (
                {} if has_switch else derived
            )
        return {**derived, **given}

    def _reading(
        self, prompt: Prompt, ids: Int[np.ndarray, " T"], options: Options, wanted: Wanted
    ) -> tuple[Grammar | None, functools.partial[Reader] | None]:
        """The grammar that a reply must follow, and what divides it. Only a chat's is divided."""
        messages, grammar = self._messages(prompt, options.chat), None
        if wanted.answer_rule and (wanted.tools or not messages):
            with blaming("response_format"):  # Alone, so that its faults are not laid on the tools.
                grammar = self.grammar(plain_lark(wanted.answer_rule))
        if not messages:
            return grammar, None
        begun = ""
        if options.continue_final_message:
            begun = checked_messages(messages[-1:], Copier())[0]["content"]
        with blaming("messages"):
            thinking = self._dialect.is_thinking_after(ids, begun)
        with blaming("tools" if wanted.tools else "response_format"):
            lark = reply_lark(self._dialect, wanted, thinking)
            grammar = self.grammar(lark) if lark else None
        new_reader = functools.partial(
            Reader,
            self._dialect,
            {function["name"]: function["parameters"] for function in wanted.callable},
            thinking=bool(thinking),
            continuing=bool(begun),
            parallel=wanted.parallel,
        )
        return grammar, new_reader

    @functools.cached_property
    def _dialect(self) -> Dialect:
        return Dialect(self.tokenizer)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self._architecture.vocabulary, self.stop_tokens)


def is_messages(prompt: Prompt) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _name_of(prompt: Prompt) -> str:
    return "messages" if is_messages(prompt) else "prompt"
