"""A chat template, which transformers renders in a sandbox, and what it needs of the messages.

Templates differ in what they take, and most drop the rest in silence. So each is tried on small
chats, and messages are rearranged only where it would lose or refuse them.
"""

import functools
from collections.abc import Mapping
from typing import Any

from moejax.errors import InputError, blaming
from moejax.text import library
from moejax.text.history import CallShape, as_tool, sample_round, to_json, written_out
from moejax.text.marks import Marks
from moejax.text.messages import (
    Copier,
    Fields,
    Messages,
    Tools,
    checked_messages,
    checked_tools,
)

_RESERVED = {"messages", "tools", "chat_template", "conversations", "add_generation_prompt"}
_RESERVED |= {"continue_final_message", "return_assistant_tokens_mask"}
_RESERVED |= {"raise_exception", "strftime_now", "namespace", "range", "dict"}
# An agent's earlier reasoning stays where a template can keep it, and so does the cached prefix.
_KEEPING_THOUGHTS = {"preserve_thinking": True, "clear_thinking": False, "drop_thinking": False}
_GRANITE_CALLS = "<|tool_call|>"
_SYSTEM = ("system", "developer")

_ASKED = {"role": "user", "content": "QUESTION"}
_REPLIED = {"role": "assistant", "content": "REPLY"}
_TOLD = {"role": "system", "content": "RULE"}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "FUNCTION", "description": "PURPOSE", "parameters": _SCHEMA}


class Template:
    def __init__(self, source: str, marks: Marks, special_tokens: Mapping[str, str]) -> None:
        self._marks, self._source = marks, marks.aliased(source)
        self._special_tokens = {name: marks.aliased(each) for name, each in special_tokens.items()}
        self._list_mark = marks.aliased(_GRANITE_CALLS) if _GRANITE_CALLS in source else None
        self._shows = functools.lru_cache(64)(self._tried_role)

    def render(
        self,
        messages: Messages,
        tools: Tools | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        opens_reply: bool = True,
        continues: bool = False,
    ) -> str:
        """The chat, with its marks under their aliases. Messages are never template source."""
        copy, marks = Copier(), self._marks
        chat = checked_messages(messages, copy)
        with blaming("tools"):
            offered = checked_tools(tools, copy)
        with blaming("chat_template_kwargs"):
            variables = (_KEEPING_THOUGHTS if offered else {}) | self._checked(copy(options or {}))
        if continues and (not chat or "tool_calls" in chat[-1]):
            raise InputError("continue_final_message needs a last message without tool calls")
        for message in chat:
            if message["role"] == "assistant":
                message["content"] = marks.with_thoughts(message["content"])
        if offered:
            chat, offered = self._with_tools(chat, offered)
        chat = self._with_known_roles(self._with_calls(chat))
        if self._assembled:
            part = Copier(lambda text: marks.parted(text, self._assembled))
            chat, offered, variables = map(part, (chat, offered, variables))
        text = self._run(chat, offered, opens_reply and not continues, continues, variables)
        return marks.rejoined(marks.aliased(text, self._assembled)) if self._assembled else text

    def _run(
        self,
        chat: list[Fields],
        tools: list[Fields],
        opens_reply: bool = True,
        continues: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        render = library.transformers().utils.chat_template_utils.render_jinja_template
        try:
            [text], _ = render(
                [chat],
                tools or None,
                chat_template=self._source,
                add_generation_prompt=opens_reply,
                continue_final_message=continues,
                **self._special_tokens,
                **(variables or {}),
            )
        except Exception as error:  # A template can raise whatever its expressions do.
            cause = self._marks.named(str(error))
            raise InputError(f"the model's chat template failed: {cause:.300}") from None
        return text

    def _checked(self, options: Any) -> Fields:
        if not isinstance(options, dict) or not all(isinstance(name, str) for name in options):
            raise InputError("chat_template_kwargs must map names to values")
        if taken := options.keys() & (_RESERVED | self._special_tokens.keys()):
            raise InputError(f"chat_template_kwargs may not set {min(taken)}")
        return options

    def _with_tools(
        self, chat: list[Fields], tools: list[Fields]
    ) -> tuple[list[Fields], list[Fields]]:
        if self._lists_tools:
            if self._tried([_ASKED], {"name": "FUNCTION"}):
                return chat, tools
            usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
            given = [{k: v for k, v in t["function"].items() if v is not None} for t in tools]
            return chat, [as_tool(function | usual | function) for function in given]
        if self._calls is None:
            raise InputError("the model's chat template has no place for tools")
        # DeepSeek's has a place for calls, and leaves the list of tools to the system message.
        lines = ["You can call these tools:", *(to_json(tool["function"]) for tool in tools)]
        if chat and chat[0]["role"] in _SYSTEM:
            lines, chat = [chat[0]["content"], "", *lines], chat[1:]
        return [{"role": "system", "content": "\n".join(lines)}, *chat], tools

    def _with_calls(self, chat: list[Fields]) -> list[Fields]:
        if not any("tool_calls" in message or message["role"] == "tool" for message in chat):
            return chat
        if self._calls:
            return list(self._calls.arrange(chat))
        return [written_out(message, self._list_mark) for message in chat]

    def _with_known_roles(self, chat: list[Fields]) -> list[Fields]:
        """What the template has no place for joins the system's message, or the user's."""
        groups: list[list[Fields]] = []
        was_moved = False
        for message in chat:
            role, last = message["role"], groups[-1][0]["role"] if groups else None
            if role == "developer" and not (role in self._source and self._shows(role)):
                role = "system"
            is_moved = False
            if role in _SYSTEM and last in _SYSTEM and len(groups) == 1:
                if not self._shows(role, "system"):
                    role, is_moved = last, True
            elif (role in _SYSTEM and last) or (role == "tool" and not self._calls):
                if not self._shows(role, "user", "assistant"):
                    role, is_moved = "user", True
            elif role == "system" and self._drops_system:
                role, is_moved = "user", True
            elif role not in (*_SYSTEM, "user", "assistant", "tool"):
                self._check_role(role)
            if role == last and (is_moved or was_moved):
                groups[-1].append(message)
            else:
                groups.append([message | {"role": role}])
            was_moved = is_moved
        return [
            group[0] | {"content": "\n\n".join(each["content"] for each in group)}
            if len(group) > 1
            else group[0]
            for group in groups
        ]

    def _check_role(self, role: str) -> None:
        is_safe = role.isidentifier() or not self._assembled
        if not (is_safe and (self._shows(role, "user") or self._shows(role))):
            raise InputError(
                f"the model's chat template has no role {role!r:.40}; use system, user, assistant"
                " or tool"
            )

    def _tried(self, chat: list[Fields], function: Fields | None = None) -> str:
        """What the template makes of a small chat, or nothing if it refuses."""
        try:
            return self._run(chat, [as_tool(function)] if function else [])
        except InputError:
            return ""

    def _tried_role(self, role: str, *before: str) -> bool:
        chat = [{"role": each, "content": "?"} for each in before]
        return "SHOWN" in self._tried([*chat, {"role": role, "content": "SHOWN"}, _ASKED])

    def _tried_round(self, messages: list[Fields]) -> str:
        return self._tried([_ASKED, *messages], _FUNCTION)

    @functools.cached_property
    def _drops_system(self) -> bool:
        """In silence. If the template refuses it instead, its own message says why."""
        text = self._tried([_TOLD, _ASKED, _REPLIED, _ASKED])
        return "REPLY" in text and "RULE" not in text

    @functools.cached_property
    def _lists_tools(self) -> bool:
        return "FUNCTION" in self._tried([_ASKED], _FUNCTION)

    @functools.cached_property
    def _calls(self) -> CallShape | None:
        return CallShape.of(self._tried_round)

    @functools.cached_property
    def _assembled(self) -> set[str]:
        """Marks that the template joins from pieces, as in `'<|' + role + '|>'`.

        They get their aliases after rendering, so their names are parted in messages before it.
        """
        chats = [self._tried([*first, _ASKED, _REPLIED, _ASKED]) for first in ([], [_TOLD])]
        chats += [self._tried_round(sample_round(each)) for each in ({"key": "VALUE"}, "{}")]
        return self._marks.found_in("\n".join(chats))
