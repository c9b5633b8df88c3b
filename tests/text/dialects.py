"""A small template and vocabulary in each family's format, with no model behind them."""

import functools
import json
import string
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from moejax.models.shapes import UNLIMITED
from moejax.prompting import Options, Prompter

END = "<|stop|>"
_SKELETON = """\
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}<|turn|>{{ message.role }}:
  {%- if message.reasoning_content %}THOUGHT{% endif %}CONTENT
  {%- if message.tool_calls %}BEFORE
    {%- for each in message.tool_calls %}{% set call = each.function %}CALL{% endfor %}AFTER
  {%- endif %}<|stop|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:
  {%- if enable_thinking is true %}OPENING
  {%- elif enable_thinking is false %}OPENINGCLOSING{% endif %}
{%- endif %}"""
_JSON, _NAME, _LINE = "{{ call.arguments | tojson }}", "{{ call.name }}", "{{ '\\n' }}"
_OBJECT = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}'
_LISTED = _OBJECT + "{{ '' if loop.last else ', ' }}"
_VALUE = "{{ value if value is string else value | tojson }}"
_GEMMA = """\
{%- macro spell(value) %}
  {%- if value is string %}<|"|>{{ value }}<|"|>
  {%- elif value is mapping %}{{ '{' }}{% for key, each in value | dictsort %}
    {{- key }}:{{ spell(each) }}{{ '' if loop.last else ',' }}{% endfor %}}
  {%- elif value is sequence %}[{% for each in value %}
    {{- spell(each) }}{{ '' if loop.last else ',' }}{% endfor %}]
  {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}"""


def _each(argument):
    return "{% for key, value in call.arguments.items() %}" + argument + "{% endfor %}"


def _dsml(block, mark="｜DSML｜"):
    flag = "{{ (value is string) | tojson }}"
    argument = f'<{mark}parameter name="{{{{ key }}}}" string="{flag}">{_VALUE}</{mark}parameter>\n'
    call = f'<{mark}invoke name="{_NAME}">\n{_each(argument)}</{mark}invoke>\n'
    return f"\n\n<{mark}{block}>\n", call, f"</{mark}{block}>", "｜DSML｜"


def _glm(gap):
    argument = f"<arg_key>{{{{ key }}}}</arg_key>{gap}<arg_value>{_VALUE}</arg_value>{gap}"
    tags = "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"
    return "", f"{gap}<tool_call>{_NAME}{gap}{_each(argument)}</tool_call>", "", tags


def _deepseek(call, gap=""):
    tags = ["calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end"]
    first, begin, _, end, last = tags = [f"<｜tool▁{tag}｜>" for tag in tags]
    return (
        first,
        f"{{% if not loop.first %}}{gap}{{% endif %}}{begin}{call}{end}",
        last,
        " ".join(tags),
    )


# What comes before the calls, each call, what comes after them, and the tags that are tokens.
FAMILIES = {
    "granite": ("<|tool_call|>[", _LISTED, "]", "<|tool_call|>"),
    "qwen_json": ("", f"\n<tool_call>\n{_OBJECT}\n</tool_call>", "", "<tool_call> </tool_call>"),
    "qwen_xml": (
        "",
        f"\n<tool_call>\n<function={_NAME}>\n"
        + _each(f"<parameter={{{{ key }}}}>\n{_VALUE}\n</parameter>\n")
        + "</function>\n</tool_call>",
        "",
        "<tool_call> </tool_call>",
    ),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "deepseek_v3": _deepseek(f"function<｜tool▁sep｜>{_NAME}\n```json\n{_JSON}\n```", "\n"),
    "deepseek_v31": _deepseek(f"{_NAME}<｜tool▁sep｜>{_JSON}"),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", "｜DSML｜ "),
    "kimi": (
        "<|tool_calls_section_begin|>",
        f"<|tool_call_begin|>{{{{ each.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|>"
        " <|tool_call_end|> <|tool_calls_section_end|>",
    ),
    "minimax": (
        "\n<minimax:tool_call>\n",
        f'<invoke name="{_NAME}">\n'
        + _each(f'<parameter name="{{{{ key }}}}">{_VALUE}</parameter>\n')
        + "</invoke>\n",
        "</minimax:tool_call>",
        "<minimax:tool_call> </minimax:tool_call>",
    ),
    "harmony": (
        "",
        f"<|channel|>commentary to=functions.{_NAME} <|constrain|>json<|message|>{_JSON}",
        "{# <|call|> #}",
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|>",
    ),
    "gemma4": (
        "",
        f"<|tool_call>call:{_NAME}{{{{ spell(call.arguments) }}}}<tool_call|>",
        "",
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
    ),
    "mixtral": ("[TOOL_CALLS] [", _LISTED, "]", "[TOOL_CALLS]"),
    "mistral": ("", f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}", "", "[TOOL_CALLS] [ARGS]"),
}
THOUGHTS = {
    "harmony": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>"),
}


def template(family):
    before, call, after, _ = FAMILIES[family]
    opening, closing = THOUGHTS.get(family, ("<think>\n", "\n</think>\n\n"))
    final = "{{ '<|channel|>final<|message|>' if message.content and message.role == 'assistant' }}"
    ended = "{{ '<|end|><|start|>assistant' if message.content and message.tool_calls }}"
    content = "{{ message.content }}"
    parts = {
        "THOUGHT": opening + "{{ message.reasoning_content }}" + closing,
        "CONTENT": final + content + ended if family == "harmony" else content,
        "OPENING": opening,
        "CLOSING": closing,
        "AFTER": after,
        "BEFORE": before,
    }
    source = _SKELETON.replace("CALL", call.replace("\n", _LINE))
    for place, part in parts.items():
        source = source.replace(place, part.replace("\n", _LINE))
    return _GEMMA * (family == "gemma4") + source


def _byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("<", "/"), (">", "Ċ"), ('"', "}"), ("Ċ", "Ċ"), ("Ġ", '"'), ("Ã", "©"), ("©", "<")]
    pieces = [*alphabet, *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece():
    merges = [("<", "/"), ('"', "}"), ("▁", '"'), ("▁", "["), ("▁", "a")]
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.printable[:94]]
    numbered = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = tokenizers.Tokenizer(
        models.BPE(numbered, merges, unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


# How a vocabulary is made, and whether its tags are special tokens or are spelled out.
VOCABULARIES = {
    "bytes": (_byte_level, True),
    "spelled": (_byte_level, False),
    "sentencepiece": (_sentencepiece, True),
}
# The usual tests try each family with one vocabulary.
CASES = [
    pytest.param(name, each, marks=[pytest.mark.exhaustive] * (index != place % 3))
    for place, name in enumerate(FAMILIES)
    for index, each in enumerate(VOCABULARIES)
]


class Family:
    def __init__(self, folder, name, vocabulary="bytes", tags=(), **settings):
        make, has_tags = VOCABULARIES[vocabulary]
        tokenizer, tags = make(), [*FAMILIES[name][3].split(), "<think>", "</think>", *tags]
        tokenizer.add_special_tokens([END, "<|turn|>", *tags * has_tags])
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"eos_token": END, "chat_template": template(name)} | settings
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        sizes = types.SimpleNamespace(vocabulary=tokenizer.get_vocab_size(), context=10**5)
        sizes.windows = [UNLIMITED]
        self.name, self.prompter = name, Prompter(folder, sizes)
        self.tokenizer, self.stops = self.prompter.tokenizer, self.prompter.stop_tokens

    def prepare(self, prompt="Hi", **options):
        return self.prompter.prepare([prompt], None, Options.of(4000, **options))[0]

    def written(self, content="", reasoning="", calls=()):
        """The reply that the template shows for this message."""
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        message["tool_calls"] = [{"name": name, "arguments": given} for name, given in calls]
        chat = [{"role": "user", "content": "Hi"}, message]
        text = self.tokenizer.render(chat, opens_reply=False)
        return text.partition("<|turn|>assistant:")[2].removesuffix(END)

    def tokens(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def read(self, text, prompt="Hi", **options):
        """The finished reply of a model that writes `text`, and then stops."""
        return self.prepare(prompt, **options).reply(steps(self.tokens(text + END))).finish()


def steps(tokens):
    return [(token, np.zeros(1)) for token in tokens]


def parts(reply):
    return reply.reasoning, reply.answer, [call[:2] for call in reply.tool_calls]


def family(name, vocabulary="bytes"):
    if name in ("deepseek_v3", "deepseek_v31") and vocabulary == "sentencepiece":
        vocabulary = "bytes"  # SentencePiece would read the ▁ in their tags as a space.
    return _made(name, vocabulary)


@functools.cache
def _made(name, vocabulary):
    with tempfile.TemporaryDirectory() as folder:
        return Family(Path(folder), name, vocabulary)


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}
