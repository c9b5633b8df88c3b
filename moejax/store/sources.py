"""Where in a checkpoint's tensors each of a model's weights is."""

import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moejax.models.architecture import Architecture, Latent
from moejax.models.families.base import Family, HubConfig, Laid
from moejax.models.shapes import StackShape, without_variant

Rows = slice | np.ndarray
_UNUSED = re.compile(
    r"(model\.|language_model\.)*"
    r"(visual|vision_tower|audio_tower|embed_vision|embed_audio|mm_projector|mtp)\."
)
_LAYER = re.compile(r"(?:model\.|language_model\.)*(?:layers|blocks)\.(\d{1,9})\.")


class Source(NamedTuple):
    """Some rows of a tensor. An entry is its sources one below the other, or the transpose."""

    tensor: str
    shape: tuple[int, ...]
    expert: int | None = None  # Of a tensor that holds them all.
    rows: Rows = slice(None)
    transposed: bool = False
    order: Rows = slice(None)  # Of the rows, once transposed.
    times: "Source | None" = None  # One number.


def is_unused(tensor: str, settings: HubConfig) -> bool:
    """Whether it is of a vision or audio tower, or of layers that guess further tokens."""
    layer = _LAYER.match(tensor)
    beyond = layer and 0 <= int(layer[1]) - settings.num_hidden_layers < settings.unused_layers
    return bool(beyond or _UNUSED.match(tensor) or tensor.endswith(".rotary_emb.inv_freq"))


class Sources:
    """Takes, of the names that a family's tensors may have, those that a checkpoint has."""

    def __init__(
        self,
        family: Family,
        settings: HubConfig,
        architecture: Architecture,
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        self._settings, self._architecture, self._shapes = settings, architecture, shapes
        stacks = {"head": architecture.stacks["embedding"]} | architecture.stacks

        forms = family.tensors, family.fused, family.saved

        def spellings(name: str, prefixes: Sequence[Mapping[str, str]]) -> Iterator[list[Laid]]:
            for starts, names in itertools.product(prefixes, forms):
                if templates := names.get(without_variant(name)):
                    yield [_prefixed(each, starts) for each in _at_most(templates, stacks[name])]

        def found(name: str, templates: list[Laid]) -> int:
            first = {"layer": stacks[name].layers[0], "expert": 0, "shard": 0}
            return sum(each.name.format(**first) in shapes for each in templates)

        def matches(starts: Mapping[str, str]) -> int:
            return sum(found(n, each) for n in stacks for each in spellings(n, [starts]))

        prefixes = sorted(family.prefixes, key=matches, reverse=True)
        self._templates = {
            name: max(spellings(name, prefixes), key=functools.partial(found, name))
            for name in stacks
        }
        # Of a tied pair, a tool may save either or both.
        embedding, head = (self._templates[name] for name in ("embedding", "head"))
        self.tied_head = {head[0].name} if architecture.tied_head else set[str]()
        if self.tied_head and embedding[0].name not in shapes and head[0].name in shapes:
            self._templates["embedding"], self.tied_head = head, set()

    def of(self, name: str, index: int) -> list[Source]:
        stack, templates = self._architecture.stacks[name], self._templates[name]
        position, member = divmod(index, stack.per_layer)
        layer, name = stack.layers[position], without_variant(name)
        if stack.kind == "table":
            return self._shards(templates[0].name, layer, stack)
        tensors = [each.name.format(layer=layer, expert=member) for each in templates]
        if name in ("key_up", "value_up"):
            return [self._of_head(tensors[0], member, keys=name == "key_up")]
        if name.endswith("_taps"):
            shape: tuple[int, ...] = stack.columns // len(tensors), 1, stack.shape[0]
            return [Source(tensor, shape, transposed=True) for tensor in tensors]
        if stack.kind == "dense" and stack.per_layer > 1:
            own = slice(member * stack.shape[0], (member + 1) * stack.shape[0])
            return [Source(tensors[0], (stack.per_layer * stack.shape[0], stack.columns), rows=own)]

        sources, parts = [], iter(stack.parts)
        for template, tensor in zip(templates, tensors, strict=True):
            rows = sum(itertools.islice(parts, template.parts if templates[1:] else None))
            shape = (rows, stack.columns) if stack.parts else (stack.columns,)
            order: Rows = slice(None)
            if blocks := self._settings.interleaved.get(name):
                order = _by_part(stack.parts or (stack.columns // 2,) * 2, blocks)
            source = Source(tensor, shape, rows=order)
            if template.transposed:
                source = Source(tensor, shape[::-1], transposed=True, order=order)
            if (stack.kind == "expert" or stack.per_layer > 1) and "{expert}" not in template.name:
                source = source._replace(shape=(stack.per_layer, *source.shape), expert=member)
            if template.times:
                own = slice(member, member + 1)
                times = Source(template.times.format(layer=layer), (stack.per_layer,), rows=own)
                source = source._replace(times=times)
            sources.append(source)
        return sources

    def _of_head(self, tensor: str, head: int, *, keys: bool) -> Source:
        """One tensor has each head's key rows and then its value rows. Keys' act on queries."""
        latent = next(each for each in self._architecture.mixers if isinstance(each, Latent))
        size = latent.key_dim + latent.value_dim
        middle = head * size + latent.key_dim
        rows = slice(head * size, middle) if keys else slice(middle, (head + 1) * size)
        return Source(tensor, (latent.heads * size, latent.rank), rows=rows, transposed=keys)

    def _shards(self, template: str, layer: int | None, stack: StackShape) -> list[Source]:
        """In the order of their numbers. The first that is missing or too long gets the rest."""
        sources: list[Source] = []
        left = stack.shape[0]
        while left:
            tensor = template.format(layer=layer, shard=len(sources))
            [rows] = self._shapes.get(tensor, ())[:1] or [left]
            rows = min(rows, left) if "{shard}" in template else left
            sources.append(Source(tensor, (rows, stack.columns)))
            left -= rows
        return sources


def _at_most(templates: Sequence[str | Laid], stack: StackShape) -> Sequence[str | Laid]:
    """A stack of several parts may lack the last of those that its family names."""
    return templates[: len(stack.parts)] if stack.parts[1:] else templates


def _prefixed(template: str | Laid, starts: Mapping[str, str]) -> Laid:
    def renamed(name: str) -> str:
        start = next((each for each in starts if name.startswith(each)), None)
        return name if start is None else starts[start] + name.removeprefix(start)

    laid = Laid(template) if isinstance(template, str) else template
    return laid._replace(name=renamed(laid.name), times=laid.times and renamed(laid.times))


def _by_part(parts: tuple[int, ...], blocks: int) -> np.ndarray:
    """The rows of a tensor that has each block's share of every part, in the order of the parts."""
    rows = np.arange(sum(parts)).reshape(blocks, -1)
    return np.concatenate(np.split(rows, np.cumsum(parts[:-1]) // blocks, axis=1), axis=None)
