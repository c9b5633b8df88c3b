"""The Lark text of a reply that may think first, and must then be JSON or call tools."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from moejax.errors import InputError
from moejax.text.call_formats import Braced, CallFormat, Tagged
from moejax.text.dialect import Dialect
from moejax.text.grammar import MAX_GRAMMAR_CHARACTERS, SPACE, json_rule
from moejax.text.tools import Schema, alternatives, listed_values, resolved, types_of
from moejax.text.wanted import Wanted

MAX_ARGUMENTS = 256  # Of a format that writes each by itself.
_ANYTHING = "/(?s:.*)/"


def reply_lark(dialect: Dialect, wanted: Wanted, thinking: bool | None) -> str | None:
    """None if the reply is free. `thinking` is as `Dialect.is_thinking_after` gives it."""
    is_strict = dialect.calls and any(function.get("strict") for function in wanted.callable)
    if not (wanted.must_call or wanted.answer_rule or is_strict):
        return None
    rules, bodies = _Rules(dialect), []
    if wanted.answer_rule and not wanted.must_call:
        bodies.append(rules.answer(wanted.answer_rule))
    if wanted.callable:
        prose = not (wanted.must_call or wanted.answer_rule)
        bodies.append(rules.calls(wanted.callable, several=wanted.parallel, prose=prose))
    return rules.lark(bodies, thinking)


class _Rules:
    """Each method adds the rules that it needs, and returns an expression over them."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self._tokens = dialect, dialect.tokens
        self._names: dict[str, str] = {}
        self._size = 0
        marks = f"{dialect.thinking}{dialect.calls}"
        used = [name for name in self._tokens if len(name.strip()) > 2 and name in marks]
        longest_first = map(re.escape, sorted(used, key=len, reverse=True))
        self._token = re.compile(f"({'|'.join(longest_first) or '(?!)'})")

    def lark(self, bodies: Sequence[str], thinking: bool | None) -> str:
        """One of `bodies`. A model may open its own reasoning if it has a token for that."""
        marks = self._dialect.thinking
        rest = self._until(_ANYTHING, marks.closing + marks.resuming, [marks.closing])
        if thinking:
            thought = rest
        elif thinking is None and self._token.match(marks.opening):
            thought = f"({SPACE} {self._literal(marks.opening)} {rest})?"
        else:
            thought = ""
        rules = "".join(f"\n{name}: {body}" for body, name in self._names.items())
        return f"start: {thought} {SPACE} ({' | '.join(bodies)}){rules}"

    def answer(self, rule: str) -> str:
        return f"{self._literal(self._dialect.thinking.answer)} {self._rule(rule)}"

    def calls(self, functions: Sequence[Mapping[str, Any]], *, several: bool, prose: bool) -> str:
        """With `prose`, any answer may come before the calls or in their place."""
        if (form := self._dialect.calls) is None:
            raise InputError("no grammar is known for the calls of this model's response_template")
        call = self._rule(" | ".join(self._call(form, function) for function in functions))
        if several and form.between_calls is not None:
            call = f"{call} ({self._literal(form.between_calls)} {call})*"
        opening = self._rule(" | ".join(map(self._literal, form.openings)))
        rest = f"{call} {self._literal(form.closing)}"
        if several and form.between_blocks is not None:
            rest = f"{rest} ({self._literal(form.between_blocks)} {opening} {rest})*"
        if not prose:
            return f"{opening} {rest}"
        never = [each.rstrip(" \n[") for each in form.openings]
        text = self.answer(self._until(_ANYTHING, "", never))
        if self._dialect.thinking.answer:  # An answer is a message of its own.
            return f"{text} | {opening} {rest}"
        leading = " | ".join(self._until(_ANYTHING, each, never) for each in form.openings)
        return f"{text} | ({leading}) {rest}"

    def _call(self, form: CallFormat, function: Mapping[str, Any]) -> str:
        schema, strict = {"type": "object", **function["parameters"]}, bool(function.get("strict"))
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        try:
            arguments = json_rule(schema, strict=strict)  # It checks the limits too.
            if form.arguments:
                arguments = self._arguments(form.arguments, schema, strict)
        except InputError as error:
            raise InputError(f"{function['name']}: {error}") from None
        before, numbered, after = form.head.partition("INDEX")
        index = f"/[0-9]{{1,4}}/ {self._literal(after)}" if numbered else ""
        head = self._literal(before, NAME=function["name"])
        return f"{head} {index} {self._rule(arguments)} {self._literal(form.tail)}"

    def _arguments(self, form: Tagged | Braced, root: Schema, strict: bool) -> str:
        """In the order in which the template shows them."""
        schema = resolved(root, root)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if {"anyOf", "oneOf", "allOf"} & set(schema):
            raise InputError("this model's calls can be forced only to plain `properties`")
        is_names = isinstance(required, list) and all(isinstance(key, str) for key in required)
        if not (is_names and isinstance(properties, Mapping)):
            raise InputError("`properties` must be an object, and `required` a list of names")
        keys = list(dict.fromkeys([*properties, *required]))
        if len(keys) > MAX_ARGUMENTS:
            raise InputError(f"a forced call may have {MAX_ARGUMENTS} arguments at most")
        comma = '","' if isinstance(form, Braced) else ""
        first = later = '""'  # The arguments from a key on, if none came before and if some did.
        for key in reversed(sorted(keys) if comma else keys):
            argument = self._argument(form, key, properties.get(key, {}), root, strict)
            if key in required:
                first, later = self._rule(f"{argument} {later}"), f"{comma} {argument} {later}"
            else:
                first = self._rule(f"{argument} {later} | {first}")
                later = f"({comma} {argument})? {later}"
            later = self._rule(later)
        return f'"{{" {first} "}}"' if comma else first

    def _argument(
        self, form: Tagged | Braced, key: str, schema: Any, root: Schema, strict: bool
    ) -> str:
        """A string is written in the format's own way, and any other value as JSON."""
        if not isinstance(schema, Mapping) and schema is not True:
            raise InputError(f"the schema of {key!r:.100} must be an object")
        branches = alternatives(schema, root)
        texts = [_text(each) for each in branches if "string" in types_of(each)]
        others = [_without_text(each) for each in branches if types_of(each) - {"string"}]
        if isinstance(form, Braced):
            never, before, after = [form.quote], "KEY:", ""
            opening, closing = before + form.quote, form.quote
        else:
            never, before, after = [*form.never_in_value], form.before, form.after + form.gap
            opening, closing = before, after
        choices = []
        if texts:
            value = self._until(" | ".join(texts), closing, never)
            choices.append(f"{self._literal(opening, KEY=key, QUOTED='true')} {value}")
        if others or not texts:
            rule = json_rule(_apart({"anyOf": others} if texts else schema, root), strict=strict)
            head = self._literal(before, KEY=key, QUOTED="false")
            choices.append(f"{head} {self._rule(rule)} {self._literal(after)}")
        return self._rule(" | ".join(choices))

    def _until(self, text: str, closing: str, never: Sequence[str]) -> str:
        """A text in which no mark of `never` is spelled out, and then `closing`.

        The lexer never goes back, so the text and the letters that follow it are one terminal.
        """
        letters = self._token.split(closing)[0]
        marks = " | ".join(map(_quoted, never))
        free = f"({text}) & ~({_ANYTHING} ({marks}) {_ANYTHING})"
        terminal = self._named(f"({free}) {_quoted(letters)}" if letters else free, "TEXT")
        return f"{terminal} {self._literal(closing[len(letters) :])}"

    def _literal(self, mark: str, **places: str) -> str:
        """Its tags are their tokens, but a user's names in it stay text."""
        parts = []
        for index, part in enumerate(self._token.split(mark)):
            if index % 2:
                parts.append(f"<[{self._tokens[part]}]>")
            elif part:
                filled = re.sub("[A-Z]+", lambda word: places.get(word[0], word[0]), part)
                parts.append(_quoted(filled))
        return " ".join(parts)

    def _rule(self, body: str) -> str:
        return self._named(body, "rule")

    def _named(self, body: str, kind: str) -> str:
        self._size += len(body) * (body not in self._names)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise InputError(
                f"the grammar is over the limit of {MAX_GRAMMAR_CHARACTERS} characters"
            )
        return self._names.setdefault(body, f"{kind}_{len(self._names)}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _text(schema: Schema) -> str:
    """The terminal of a bare string."""
    if (values := listed_values(schema)) is not None:
        return " | ".join(_quoted(value) for value in values if isinstance(value, str))
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    pattern = schema.get("pattern", "")
    if type(least) is not int or not (type(most) is int or most == "") or type(pattern) is not str:
        raise InputError("minLength and maxLength must be whole numbers, and pattern a string")
    terminal = f"/(?s:.{{{least},{most}}})/"
    if not pattern:
        return terminal
    inner = re.sub(r"\\.|[/\n]", lambda at: {"/": r"\/", "\n": r"\n"}.get(at[0], at[0]), pattern)
    before, inner = ("", inner[1:]) if inner[0] == "^" else ("(?s:.*)", inner)
    is_anchored = inner.endswith("$") and not inner.endswith(r"\$")
    inner, after = (inner[:-1], "") if is_anchored else (inner, "(?s:.*)")
    return f"{terminal} & /{before}(?:{inner}){after}/"


def _without_text(schema: Schema) -> Schema:
    if (values := listed_values(schema)) is not None:
        return {"enum": [value for value in values if not isinstance(value, str)]}
    return {**schema, "type": sorted(types_of(schema) - {"string"})}


def _apart(schema: Any, root: Schema) -> Any:
    """A part of `root` as a schema of its own, whose references still lead where they did."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = json.dumps({"$defs": {"root": root}, "allOf": [schema]})
    return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
