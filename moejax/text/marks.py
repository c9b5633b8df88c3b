"""Keeps the marks of a turn, such as <|im_start|>, for the chat template alone.

Each mark has a secret alias. The template is rewritten to write the aliases, and its output is
encoded by a vocabulary that knows the marks by no other name. So no text in a message can become
a mark, whatever the template joins it to, and it is cut into tokens like any other text.
"""

import functools
import re
import secrets
from collections.abc import Collection, Iterable

from moejax.text.vocabulary import Vocabulary

# Some vocabularies do not flag their role markers as special: DeepSeek's <｜User｜> is one.
_MARKER = re.compile(r"<[|｜].+[|｜]>")
_BRACKETED = re.compile(r"[<\[\]].+[>\[\]]")
# These are meant to be typed: switches such as /nothink, and tokens for filling in code.
_SWITCH = re.compile(r"/\w+|<\|think\|>")
_FILLING = re.compile(
    r"\W+(fim[\W_]\w+|(code_)?(prefix|middle|suffix)|pre|mid|suf|file_?(name|sep\w*)"
    r"|repo_?name)\W+",
    re.IGNORECASE,
)
_THOUGHT = re.compile(r".*(think|thought|reasoning).*|<\|channel>|<channel\|>", re.IGNORECASE)
_CALL = re.compile(
    r'(?<![a-z])(calls?|args?|invoke|function|parameter|dsml)(?![a-z])|tool▁sep|"', re.I
)
# gpt-oss divides a reply into thoughts, calls and the answer with the marks of its turns.
_HARMONY = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}
_ROLES = {"system", "user", "assistant", "tool"}  # A template compares these, so none is aliased.


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


class Marks:
    def __init__(self, vocabulary: Vocabulary, templates: Collection[str], in_replies: str) -> None:
        """`in_replies` has the names of further tags that a checkpoint says its replies have."""
        self._vocabulary, self._secret = vocabulary, f"{secrets.randbelow(10**24):024}"
        added = {token.content: index for index, token in vocabulary.added.items()}
        special = {token.content for token in vocabulary.added.values() if token.special}
        switches = set(filter(_SWITCH.fullmatch, added))
        tags = {*filter(_THOUGHT.fullmatch, added), *filter(_CALL.search, added)} - switches
        written = {
            name
            for name in added.keys() - tags
            if _BRACKETED.fullmatch(name) and any(name in template for template in templates)
        }
        controls = special | written | set(filter(_MARKER.fullmatch, added))
        self.controls = {name: added[name] for name in controls}
        # A reply keeps the tags that set its thoughts and calls apart.
        tags |= _HARMONY if added.keys() >= _HARMONY else set()
        tags |= {name for name in special if name in in_replies}
        self.hidden = frozenset(added[name] for name in special - tags)

        typed = switches | (set(filter(_FILLING.fullmatch, added)) - written)
        # Digits pass unchanged through a template's filters.
        self._aliases = {
            name: f"{self._secret}{added[name]:08}"
            for name in controls - typed - _ROLES
            if len(name.strip()) > 1
        }
        self._names = {alias: name for name, alias in self._aliases.items()}
        self._thoughts = _any_of(filter(_THOUGHT.fullmatch, self._aliases))

    def found_in(self, text: str) -> set[str]:
        return {name for name in self._aliases if name in text}

    def aliased(self, text: str, only: Collection[str] | None = None) -> str:
        """Makes marks of their names in a text that is trusted."""
        return self._alias(_any_of(self.found_in(text) if only is None else only), text)

    def with_thoughts(self, reply: str) -> str:
        """An assistant's own words may have the tags around its reasoning."""
        return self._alias(self._thoughts, reply)

    def parted(self, text: str, names: Collection[str]) -> str:
        """Keeps `names` in a text from being found, until it is `rejoined`."""
        return _any_of(names).sub(lambda found: found[0][0] + self._gap + found[0][1:], text)

    def rejoined(self, text: str) -> str:
        return text.replace(self._gap, "")

    def named(self, text: str) -> str:
        """The text as people read it."""
        pattern = rf"{self._secret}\d{{8}}"
        return re.sub(pattern, lambda found: self._names.get(found[0], ""), text)

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        return self._twin.encode(text, limit)

    @property
    def _gap(self) -> str:
        return f"{self._secret}99999999"

    @functools.cached_property
    def _twin(self) -> Vocabulary:
        return self._vocabulary.renamed(self._aliases)

    def _alias(self, names: re.Pattern[str], text: str) -> str:
        return names.sub(lambda found: self._aliases[found[0]], text)
