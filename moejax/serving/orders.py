"""From a request's body to the choices that the scheduler is asked for, within the limits."""

import dataclasses
import secrets
from pathlib import Path
from typing import Any

from moejax.errors import ContextError, InputError, blaming, validated
from moejax.files import cache_folder
from moejax.model import Model
from moejax.prompting import Options, Prepared
from moejax.serving.choices import Choice
from moejax.serving.errors import TOO_LONG, ApiError
from moejax.serving.schema import ChatBody, Generation, Json, SamplingFields, TextBody
from moejax.serving.settings import MAX_LOGPROBS, Settings
from moejax.store.manifest import is_store, read_manifest
from moejax.text.settings import optional_json
from moejax.umia.base import Gate
from moejax.umia.names import split_gate_name

_TEXT_TOKENS = 16  # OpenAI's default for a completion.


class Desk:
    """Takes orders. It changes no state, so several threads may use it."""

    def __init__(self, model: Model, settings: Settings, context: int) -> None:
        self._model, self._settings, self.context = model, settings, context
        self.name = settings.name or model.folder.name
        self._names = {"", self.name, model.folder.name}
        if is_store(model.folder):
            self._names.add(read_manifest(model.folder).origin.source)
        self._names |= {Path(name).name for name in self._names}
        Options(1, draft=settings.draft)  # Refuses it now, and not with each request.
        self.default_gate = model.gate(settings.gate)
        self._sampling = _default_sampling(model.folder / "generation_config.json")

    def gate_named_with(self, name: str) -> str | None:
        """The gate in a model's name, as in granite@top:2. Refuses the names of other models."""
        model, _, gate = name.rpartition("@")
        for asked, found in [(name, None), (model or name, gate)]:
            if asked in self._names or Path(asked).absolute() == self._model.folder.absolute():
                return found
        message = f"there is no model {name!r:.200}; this server has {Path(self.name).name!r}"
        raise ApiError(message, "model", status=404, code="model_not_found")

    def order(self, body: Generation) -> list[Choice]:
        """There are `body.n` choices for each prompt."""
        if isinstance(body, ChatBody):
            return self._chat_order(body)
        assert isinstance(body, TextBody)
        given = body.prompt
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if is_several else [given]
        self._check_count(len(prompts) * body.n)
        for index, prompt in enumerate(prompts):
            is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
            if not (is_ids or isinstance(prompt, str)):
                which = f"prompt {index} (counting from 0)" if is_several else "a prompt"
                raise ApiError(f"{which} must be text or a list of token ids", "prompt")
        asked = -1 if body.max_tokens is None else body.max_tokens
        options = self._options(body, _TEXT_TOKENS if body.max_tokens is None else asked)
        prepared = self._prepare(body, prompts, dataclasses.replace(options, chat=False))
        # A benchmark's scores would change, with nothing to show it.
        most, room = options.max_tokens, self.context - min(len(p.request.prompt) for p in prepared)
        if most < asked <= room:
            raise ApiError(f"max_tokens is {asked}, above this server's {most}", "max_tokens")
        return self._choices(body, prepared, body.logprobs, prompts if body.echo else None)

    def count(self, body: ChatBody) -> int:
        """The tokens of a prompt, even one that is too long to run."""
        self._gate(body)
        with blaming("messages"):
            return self._model.prompter.count(*self._chat(body))

    def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        with blaming("prompt"):
            return self._model.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def detokenize(self, ids: list[int]) -> str:
        if not all(0 <= token < self._model.architecture.vocabulary for token in ids):
            raise ApiError("a token id is outside the vocabulary", "tokens")
        return self._model.tokenizer.decode(ids, special=True)

    def explain(self, error: Exception, status: int = 400) -> ApiError:
        """What a client is told of an error. The server's folders are none of its business."""
        if isinstance(error, ApiError):
            return error
        message, folder = str(error), self._model.folder
        if not isinstance(error, InputError):
            cause = "its log says why" if {"/", "\\"} & {*message} else f"{message:.200}"
            return ApiError(f"the server failed: {cause}", status=500)
        paths = {folder, folder.absolute(), folder.resolve(), cache_folder()}
        for path in sorted(paths, key=lambda each: -len(str(each))):
            if len(path.parts) > 1:
                message = message.replace(str(path), Path(self.name).name)
        param = getattr(error, "option", None)
        if isinstance(error, ContextError):
            message = f"the maximum context length is {self.context} tokens; {message}"
            return ApiError(message, param, code=TOO_LONG)
        return ApiError(message, param, status=status)

    def _chat_order(self, body: ChatBody) -> list[Choice]:
        self._check_count(body.n)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        messages, options = self._chat(body)
        prepared = self._prepare(body, [messages], options)
        return self._choices(body, prepared, body.top_logprobs if body.logprobs else None, None)

    def _chat(self, body: ChatBody) -> tuple[list[Json], Options]:
        asked = body.max_completion_tokens or body.max_tokens
        if body.max_tokens not in (None, asked):
            raise ApiError("max_tokens and max_completion_tokens differ", "max_tokens")
        if body.add_generation_prompt == body.continue_final_message:
            message = "add_generation_prompt must be the opposite of continue_final_message"
            raise ApiError(message, "add_generation_prompt")
        options = dataclasses.replace(
            self._options(body, asked or -1),
            tools=[{k: v for k, v in each.items() if k != "cache_control"} for each in body.tools],
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=body.reasoning_effort,
            continue_final_message=body.continue_final_message,
        )
        return [message.for_template() for message in body.messages], options

    def _options(self, body: Generation, asked: int) -> Options:
        """A length of -1 is the longest that the server allows."""
        given = body.model_dump(include=set(SamplingFields.model_fields), exclude_unset=True)
        if body.repeat_penalty is not None:
            given.setdefault("repetition_penalty", body.repeat_penalty)
        sampling, most = self._sampling | given, self._settings.max_tokens
        return Options(
            most if asked < 0 else min(asked, most),
            sampling | {"top_k": max(sampling["top_k"], 0)},
            stop=body.stop,
            stop_token_ids=body.stop_token_ids,
            ignore_stop=body.ignore_eos,
            draft=self._settings.draft,
            response_format=body.response_format,
            chat_template_kwargs=body.chat_template_kwargs,
        )

    def _prepare(self, body: Generation, prompts: list[Any], options: Options) -> list[Prepared]:
        return self._model.prompter.prepare(prompts, self._gate(body), options, self.context)

    def _choices(
        self,
        body: Generation,
        prepared: list[Prepared],
        alternatives: int | None,
        echoes: list[Any] | None,
    ) -> list[Choice]:
        tokenizer = self._model.tokenizer if self._model.has_tokenizer else None
        choices: list[Choice] = []
        for index, each in enumerate(prepared):
            seed = secrets.randbits(64) if body.seed is None or body.seed == -1 else body.seed
            start = None if alternatives is None else 1 if echoes else len(each.request.prompt)
            for choice in range(body.n):
                sampling = dataclasses.replace(each.request.sampling, seed=(seed + choice) % 2**64)
                own = each.replace(
                    sampling=sampling, score_from=start, alternatives=alternatives or 0
                )
                choices.append(Choice(len(choices), own, tokenizer, echoes and echoes[index]))
        requests = [choice.request for choice in choices]
        scored = sum(each.length - each.score_from for each in requests if each.score_from)
        if scored * (1 + (alternatives or 0)) > MAX_LOGPROBS:
            raise ApiError(f"a response may have at most {MAX_LOGPROBS} logprobs", "logprobs")
        return choices

    def _gate(self, body: Generation) -> Gate:
        named = self.gate_named_with(body.model)
        if named is not None and body.gate not in (None, named):
            raise ApiError("the model's name has another gate", "gate")
        if (name := body.gate if named is None else named) is None:
            return self.default_gate
        with blaming("gate"):
            if not self._model.is_split and split_gate_name(name)[0] not in ("all", "skip"):
                raise InputError(f"gate {name!r} needs split experts, and this model's are whole")
            return self._model.gate(name)

    def _check_count(self, choices: int) -> None:
        if choices > (most := self._settings.sequences + self._settings.max_queue):
            raise ApiError(f"a request may have {most} choices at most, not {choices}", "n")


def _default_sampling(path: Path) -> Json:
    """The checkpoint's settings, and OpenAI's defaults for those that it lacks."""
    config = optional_json(path)
    given = {name: config.get(name) for name in SamplingFields.model_fields}
    if config.get("do_sample") is False:
        given["temperature"] = 0
    return validated(SamplingFields, given, path).model_dump()
