"""Files of prompts: plain lines, or rows of JSON as data sets lay them out."""

import itertools
import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from moejax.errors import InputError
from moejax.files import read_text
from moejax.text.messages import usual_role
from moejax.text.rows import is_id, is_json, json_rows, lines, warn_of_fields

MAX_PROMPTS = 1_000_000
MAX_PROMPT_BYTES = 16 * 2**20  # About four million tokens.
# In order of preference.
_SOURCES = ("messages", "conversations", "conversation", "prompt", "instruction", "text", "turns")
_SYSTEM = ("system", "system_prompt", "system_message")
_MATERIAL = ("input", "context")  # What an instruction is about, in Alpaca's and Dolly's rows.
# A reply would differ with any of these, so it is not enough to say that they were left out.
_SETTINGS = {
    *("temperature", "top_k", "top_p", "min_p", "seed", "stop", "n", "logit_bias", "gate"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "sampling_params"),
    *("max_tokens", "max_new_tokens", "max_completion_tokens", "response_format", "json_schema"),
    *("reasoning_effort", "chat_template_kwargs", "continue_final_message"),
}
_CONTENT = {
    *("tools", "tool_choice", "functions", "documents", "history", "suffix"),
    *("question", "choices", "options", "image", "images", "audio", "video"),
    *_MATERIAL,
}


def read_prompts(path: Path) -> list[Any]:
    """Each is text, messages or token ids."""
    return [prompt for _, prompt in read_numbered_prompts(path)]


def read_numbered_prompts(path: Path) -> list[tuple[int, Any]]:
    """The prompts, each after the number of its first line."""
    text = read_text(path)
    if is_json(path, text):
        prompts = _prompts(path, _within_limit(path, json_rows(path, text)))
    else:
        prompts = _within_limit(path, lines(text))
    if path.suffix.lower() in (".csv", ".tsv"):
        message = f"{path} is not read as a table: each whole line is a prompt, even a header"
        warnings.warn(message, stacklevel=2)
    for index, (number, prompt) in enumerate(prompts):
        if len(prompt) > MAX_PROMPT_BYTES:
            raise InputError(
                f"{path}, line {number}: prompt {index} (counting from 0) is longer than the limit"
                f" of {MAX_PROMPT_BYTES >> 20} MiB"
            )
    return prompts


def _within_limit(path: Path, rows: Iterator[tuple[int, Any]]) -> list[tuple[int, Any]]:
    kept = list(itertools.islice(rows, MAX_PROMPTS + 1))
    if not 0 < len(kept) <= MAX_PROMPTS:
        found = "too many" if kept else 0
        raise InputError(f"{path} has {found} prompts; give from 1 to {MAX_PROMPTS:,}")
    return kept


def _prompts(path: Path, rows: list[tuple[int, Any]]) -> list[tuple[int, Any]]:
    values = [row for _, row in rows]
    if all(map(_is_message, values)) or _are_ids(values):  # The whole file is one prompt.
        rows = [(rows[0][0], values)]
    prompts, unused = [], dict[str, None]()
    for number, row in rows:
        try:
            prompts.append((number, _of_row(row, unused)))
        except InputError as error:
            raise InputError(f"{path}, line {number}, {error}") from None
    warn_of_fields(path, unused, "these are not part of the prompts")
    if answered := [number for number, each in prompts if _role(each, -1) == "assistant"]:
        warnings.warn(
            f"{path}: {len(answered):,} of the conversations end with the assistant's message, the"
            f" first on line {answered[0]}. It is kept, and the model writes a further one",
            stacklevel=2,
        )
    return prompts


def _of_row(row: Any, unused: dict[str, None]) -> Any:
    """Adds the names of the fields that it leaves out to `unused`."""
    if not isinstance(row, dict):
        return _of_value("row", row, unused)
    fields = {key: value for key, value in _lowered(row).items() if value not in (None, "", [], {})}
    if not (sources := [key for key in _SOURCES if key in fields]):
        keys = f"{', '.join(_SOURCES[:-1])} or {_SOURCES[-1]}"
        raise InputError(f"has no prompt; put it in one of the fields {keys}")
    name, *others = sources
    prompt = _of_value(name, fields.pop(name), unused)
    for other in others:
        second = _of_value(other, fields[other], {})  # A data set may have two forms of a row.
        if not (_is_in(prompt, _question(second)) or _is_in(second, _question(prompt))):
            raise InputError(f"has both {name!r} and {other!r}, which differ; keep one")
    if name == "instruction" and isinstance(prompt, str):
        prompt = "\n\n".join([prompt, *_take_texts(fields, _MATERIAL)])
    for system in _take_texts(fields, _SYSTEM):
        prompt = _with_system(system, prompt)
    if settings := sorted(fields.keys() & _SETTINGS):
        raise InputError(
            f"has {settings[0]!r}, but the command's options apply to all rows; remove the field"
        )
    if content := [key for key in fields if key in _CONTENT and not _is_in(prompt, fields[key])]:
        raise InputError(
            f"has {content[0]!r} beside {name!r}, and the model would not see it; write it into"
            " the prompt, or remove the field"
        )
    unused.update(dict.fromkeys(key for key in fields if not is_id(key)))
    return prompt


def _of_value(name: str, value: Any, unused: dict[str, None]) -> Any:
    if isinstance(value, str) and value:
        if name in _SOURCES[:3]:
            raise InputError(f"has text as its {name!r}, which must be a list of messages")
        return value
    if isinstance(value, list) and value:
        if _are_ids(value):
            return value
        if all(isinstance(each, dict) for each in value):
            return list(map(_message, value))
        if all(isinstance(each, str) for each in value):
            if name == "turns" and len(value) > 1:
                unused["turns after the first"] = None
            elif len(value) > 1:
                raise InputError(
                    f"has a list of {len(value)} texts as its {name}; give each prompt a row of its"
                    " own, or write a conversation as messages with roles"
                )
            return _of_value("prompt", value[0], unused)
    raise InputError(
        f"has no prompt: its {name} is {json.dumps(value):.40}, and not text, messages or token ids"
    )


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's shape, from that or from ShareGPT's."""
    message = _lowered(given)
    for ours, theirs in [("role", "from"), ("content", "value")]:
        if ours not in message and theirs in message:
            message[ours] = message.pop(theirs)
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
        raise InputError("has a message that lacks 'role' and 'content', or 'from' and 'value'")
    return message | {"role": usual_role(message["role"])}


def _with_system(system: str, prompt: Any) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if _role(prompt, 0) is None:
        raise InputError("has a system message beside token ids")
    if _role(prompt, 0) != "system":
        return [{"role": "system", "content": system}, *prompt]
    if prompt[0].get("content") != system:
        raise InputError("has two system messages, which differ; keep one")
    return prompt


def _take_texts(fields: dict[str, Any], keys: Iterable[str]) -> Iterator[str]:
    for key in filter(fields.__contains__, keys):
        if not isinstance(fields[key], str):
            raise InputError(f"has {json.dumps(fields[key]):.40} as its {key}, which must be text")
        yield fields.pop(key)


def _question(prompt: Any) -> Any:
    if _role(prompt, 0) is None:
        return prompt
    return next((turn.get("content") for turn in prompt if turn["role"] == "user"), None)


def _is_in(prompt: Any, value: Any) -> bool:
    """Whether a text, or each of a list of texts, is already part of a prompt."""
    turns = [prompt] if _role(prompt, 0) is None else [turn.get("content") for turn in prompt]
    return all(
        isinstance(text, str) and any(text.strip() in str(turn) for turn in turns)
        for text in (value if isinstance(value, list) else [value])
    )


def _lowered(row: dict[str, Any]) -> dict[str, Any]:
    fields = {key.strip().lower(): value for key, value in row.items()}
    if len(fields) < len(row):
        raise InputError("has two fields whose names differ only in case or spaces")
    return fields


def _role(prompt: Any, index: int) -> str | None:
    return prompt[index]["role"] if isinstance(prompt[index], dict) else None


def _is_message(row: Any) -> bool:
    keys = {key.lower() for key in row} if isinstance(row, dict) else set()
    return bool(keys & {"role", "from"}) and not keys.intersection(_SOURCES)


def _are_ids(values: list[Any]) -> bool:
    return all(type(each) is int for each in values)
