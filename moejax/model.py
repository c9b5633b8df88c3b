"""A loaded model: what `moejax.load` returns."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from moejax.engine.context import Context
from moejax.engine.executor import Executor
from moejax.engine.feeding import checked_ids, feed, run_sequence
from moejax.engine.forks import Forks
from moejax.engine.requests import Request, Score
from moejax.engine.taps import DEFAULT_TAPS, trace
from moejax.errors import InputError, naming_prompt
from moejax.files import digest
from moejax.models.architecture import Architecture
from moejax.models.batch import Batch, Routing
from moejax.models.cache import Cache
from moejax.models.decoder import Decoder
from moejax.models.parameters import Originals
from moejax.progress import Progress, quietly
from moejax.prompting import Options, Prepared, Prompt, Prompter, TokenIds, is_messages
from moejax.store import saved_gates
from moejax.store.calibration import RECORD, read_calibration
from moejax.text.corpus import cut_windows
from moejax.text.reply import Reply
from moejax.text.tokenizer import Messages, Tokenizer
from moejax.text.tools import ToolLike
from moejax.umia.base import Gate, as_gate, with_measurements, with_plain_numbers
from moejax.umia.calibration import Calibration, NeuronLevels
from moejax.umia.names import parse_gate, split_gate_name

GateLike = str | Gate | Callable[..., Array] | None

DEFAULT_MAX_TOKENS = 512


class Model:
    """Wherever a gate is taken, it may be a name, a `Gate`, a function, or None for the default."""

    def __init__(
        self,
        folder: Path,
        identity: str | Callable[[], str],
        executor: Executor,
        own_levels: Callable[["Model"], NeuronLevels] | None = None,
    ) -> None:
        self.folder, self._own_levels = folder, own_levels
        self.executor, self._forks = executor, Forks(executor.caches)
        self._identity = identity
        self._originals = Originals((self.params.dense, self.params.pool.stacks))
        self.architecture = executor.architecture
        self.prompter = Prompter(folder, self.architecture)
        self.measured: dict[bytes, Any] = {}  # What `fit` has measured, by weights and text.

    @property
    def params(self) -> Decoder:
        """All weights, as a pytree. Pass it to jitted functions rather than closing over it."""
        return self.executor.params

    @functools.cached_property
    def stored_identity(self) -> str:
        """`identity`, as the files had it."""
        return self._identity if isinstance(self._identity, str) else self._identity()

    @property
    def identity(self) -> str:
        """Differs between models whose weights do, also once `params` has been changed in place."""
        replaced = self._originals.replaced_in((self.params.dense, self.params.pool.stacks))
        return digest(self.stored_identity, replaced) if replaced else self.stored_identity

    def save(self, output: str | Path, *, progress: Progress = quietly) -> Path:
        """Writes a copy of the store that has the present values of `params`' `nnx.Param`s."""
        from moejax.store.revision import save_copy  # Loading a model does not wait for Orbax.

        return save_copy(self.folder, self.stored_identity, self.params, output, progress)

    @property
    def backend(self) -> str:
        return self.executor.backend.name

    @property
    def has_tokenizer(self) -> bool:
        return self.prompter.has_tokenizer

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompter.tokenizer

    @property
    def stop_tokens(self) -> frozenset[int]:
        return self.prompter.stop_tokens

    @property
    def is_split(self) -> bool:
        return self.params.pool.refinement is not None

    @property
    def is_calibrated(self) -> bool:
        return (self.folder / RECORD).exists()

    @functools.cached_property
    def calibration(self) -> Calibration:
        return read_calibration(self.folder)

    @property
    def has_neurons(self) -> bool:
        """Whether single neurons can be refined."""
        return self.params.pool.neurons is not None

    @functools.cached_property
    def neuron_levels(self) -> NeuronLevels:
        """As `calibrate` measured them or, without that, as the model's own text gives them."""
        self._require_neurons()
        assert self._own_levels
        return (self.is_calibrated and self.calibration.neuron_levels) or self._own_levels(self)

    @property
    def default_gate(self) -> str:
        """`neurons`, or else `impact` if the store is calibrated, or else `all`."""
        per_token = self.architecture.experts.per_token
        if self.has_neurons:
            return f"neurons:{per_token / (8 if self.is_calibrated else 4):g}"
        return f"impact:{per_token * 3 / 8:g}" if self.is_calibrated else "all"

    def measurement(self, name: str) -> Any:
        """What a gate's field of this name is filled with."""
        return (
            self.neuron_levels.gains if name == "layer_gains" else getattr(self.calibration, name)
        )

    def gate(self, gate: GateLike = None) -> Gate:
        """A gate as a pytree, which can be an argument of a jitted function."""
        if gate is None or isinstance(gate, str):
            name = self.default_gate if gate is None else gate
            refines = split_gate_name(name)[0] in ("none", "top", "umia", "impact", "latency")
            if refines and not self.is_split:
                warnings.warn(
                    f"gate {name!r} changes nothing, because these experts are not split; convert"
                    " the model, or load it with the cpu backend",
                    stacklevel=2,
                )
            gate = parse_gate(name, self.architecture.experts.per_token, self)
        if (chosen := as_gate(gate)).needs_neurons:
            self._require_neurons()
        return with_plain_numbers(with_measurements(chosen, self.measurement))

    def save_gate(self, name: str, gate: GateLike) -> None:
        """Keeps a built-in gate in the store. `name` then works wherever a gate's name does."""
        saved_gates.save_gate(self.folder, name, self.gate(gate), self.architecture)

    def saved_gate(self, name: str) -> Gate:
        return saved_gates.saved_gate(self.folder, name, self.architecture)

    def new_cache(self, sequences: int = 1, capacity: int = 1024, gate: GateLike = None) -> Cache:
        """An empty cache in which each sequence can hold `capacity` tokens, and a gate's state."""
        cache = self.executor.caches.new(sequences, capacity)
        return cache if gate is None else self.executor.caches.with_room_for(cache, self.gate(gate))

    def step(
        self,
        params: Decoder,
        cache: Cache,
        tokens: Batch | Int[Array, " S"],
        gate: GateLike = None,
        *,
        split_head: bool = False,
    ) -> tuple[Float[Array, "N V"], Cache, Routing]:
        """One pure step, for use under `jit` and `scan`. Donate the cache, or it is copied.

        `tokens` is the next token of every sequence in the cache, or any `Batch`. With
        `split_head`, only the likeliest logits are exact, which is faster and what `generate` does.
        """
        batch = tokens if isinstance(tokens, Batch) else Batch.continuing(cache, tokens)
        return self.executor.step(params, cache, batch, self.gate(gate), split_head)

    def replan(self, routing: Routing) -> Decoder:
        """Shows a mesh's policy the routing of your own `step`, or of a `scan` over several.

        Returns `params` under the newest plan, for the next step. Without a mesh nothing changes.
        """
        self.executor.replan(routing)
        return self.params

    def fork(self, cache: Cache, sources: Sequence[int] | Int[Array, " S"]) -> Cache:
        """A cache whose sequence i continues sequence `sources[i]`, sharing its full pages.

        It is pure, as `step` is: call it under `jit` and donate the cache, or that is copied.
        """
        return self._forks.fork(cache, sources)

    def truncate(self, cache: Cache, lengths: Sequence[int] | Int[Array, " S"]) -> Cache:
        """The same sequences, cut back to these lengths. It is pure, as `fork` is.

        It raises where state cannot be cut. Under `jit`, `check` does so in its place.
        """
        return self._forks.truncate(cache, lengths)

    def check(self, cache: Cache) -> None:
        """Raises if a step, fork or cut of this cache failed, or sequences overwrite each other."""
        cache.require_own_entries()
        self.executor.check(cache)

    def prefill(
        self, cache: Cache, prompts: Sequence[Prompt], gate: GateLike = None
    ) -> tuple[Float[np.ndarray, "S V"], Cache]:
        """Appends a prompt to each sequence, consuming `cache`. Returns each one's next logits."""
        lengths, gate = np.array(cache.lengths), self.gate(gate)
        if isinstance(prompts, str) or len(prompts) != len(lengths):
            raise InputError(f"give a list of {len(lengths)} prompts, one for each sequence")
        encoded = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                encoded.append(self.encode(prompt))
        longest = max(lengths + [len(ids) for ids in encoded])
        if longest > min(cache.capacity, self.architecture.context):
            raise InputError(
                f"{longest} tokens do not fit: the cache's capacity is {cache.capacity}, and the"
                f" model's context {self.architecture.context}"
            )
        cache.require_own_entries()
        self.executor.refill_slots()
        logits = []
        for index, ids in enumerate(encoded):
            for chunk in feed(self.executor, cache, ids, gate, index):
                hidden, cache, _ = chunk
            logits.append(self.executor.logits(hidden[-1:])[0])
        return np.stack(logits), cache

    def logits(
        self,
        token_ids: TokenIds,
        gate: GateLike = None,
        *,
        decode_from: int | None = None,
        experts: Int[ArrayLike, "L T K"] | None = None,
    ) -> Float[np.ndarray, "T V"]:
        """The logits after each token. Gates see those from `decode_from` on as decode steps.

        `experts` take the place of the routers' choices, and are weighed by the routers' logits.
        """
        ids = checked_ids(self.architecture, token_ids)
        return self.executor.logits(
            run_sequence(self.executor, ids, self.gate(gate), decode_from, experts)[0]
        )

    def trace(
        self,
        token_ids: TokenIds,
        gate: GateLike = None,
        taps: Sequence[str] = DEFAULT_TAPS,
        *,
        decode_from: int | None = None,
        experts: Int[ArrayLike, "L T K"] | None = None,
    ) -> dict[str, Any]:
        """What is inside the model as `logits` runs: an array [layers, T, ...] for each tap."""
        ids = checked_ids(self.architecture, token_ids)
        return trace(self.executor, ids, self.gate(gate), taps, decode_from, experts)

    def routing(
        self, token_ids: TokenIds, gate: GateLike = None, *, decode_from: int | None = None
    ) -> Routing:
        """What the router and the gate choose for each token, as NumPy arrays."""
        ids = checked_ids(self.architecture, token_ids)
        return run_sequence(self.executor, ids, self.gate(gate), decode_from)[1]

    def describe(self) -> dict[str, Any]:
        """The backend and, with a device or a mesh, what it holds and the balance so far."""
        return self.executor.describe()

    def tokenize(self, text: str, *, chat: bool = False, limit: int | None = None) -> list[int]:
        """With `chat`, the text is a user's message in the model's template, if it has one.

        A model without a tokenizer reads the text as token ids, such as "1,2,3".
        """
        return self.prompter.tokenize(text, chat=chat, limit=limit)

    def encode(self, prompt: Prompt, *, chat: bool = True) -> Int[np.ndarray, " T"]:
        """The token ids of a prompt, checked against the vocabulary and the context."""
        return self.prompter.encode(prompt, chat=chat)

    def windows(
        self, text: str | TokenIds, count: int, size: int, *, spread: bool = False
    ) -> Int[np.ndarray, "windows size"]:
        """Up to `count` windows of a text, each no longer than the context."""
        tokenizer = self.tokenizer if self.has_tokenizer else None
        return checked_windows(self.architecture, tokenizer, text, count, size, spread=spread)

    def new_context(self, gate: GateLike = None) -> Context:
        """Pass it to `stream` in place of a gate, and a conversation's earlier turns are kept."""
        return Context(self.executor, self.gate(gate))

    def stream(
        self,
        prompt: Prompt,
        *,
        gate: GateLike | Context = None,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        chat: bool = True,
        ignore_stop: bool = False,
        stop: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Reply:
        """Starts a reply. It ends at a stop token or string, at `max_tokens` or with the context.

        `options` are those of `Options`, such as `draft`, and of `Sampling`; the default is greedy.
        """
        asked = Options.of(max_tokens, chat=chat, ignore_stop=ignore_stop, stop=stop, **options)
        context = (
            gate
            if isinstance(gate, Context)
            else Context.for_one_reply(self.executor, self.gate(gate), drafts=bool(asked.draft))
        )
        [prepared] = self.prompter.prepare([prompt], context.gate, asked)
        updates = context.run([prepared.replace(runs_final_token=True).request])
        steps: Any = ((u.token, u.refined, u.drafted, u.accepted) for _, u in updates)
        return prepared.reply(steps)

    def complete(
        self,
        prompts: Sequence[Prompt],
        *,
        gate: GateLike = None,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        chat: bool = True,
        ignore_stop: bool = False,
        stop: str | Sequence[str] | None = None,
        **options: Any,
    ) -> Iterator[tuple[int, Reply]]:
        """Yields each prompt's index and whole reply, as it ends. The options are `stream`'s.

        The prompts run together, and a prefix that several have is computed once.
        """
        if isinstance(prompts, str) or not len(prompts):
            raise InputError("give a list of one or more prompts")
        asked = Options.of(max_tokens, chat=chat, ignore_stop=ignore_stop, stop=stop, **options)
        return self._replies(self.prompter.prepare(prompts, self.gate(gate), asked))

    def score(
        self, pairs: Sequence[tuple[TokenIds, TokenIds]], gate: GateLike = None
    ) -> Iterator[tuple[int, Sequence[Score]]]:
        """For each context and continuation: its index, and a score for each continuing token.

        They come as they end. All tokens count as prefill.
        """
        chosen, check = self.gate(gate), functools.partial(checked_ids, self.architecture)
        requests, pairs = [], list(pairs)
        for index, (context, rest) in enumerate(pairs):
            with naming_prompt(index, len(pairs)):
                ids = check([*check(context), *rest])
            requests.append(Request(ids, chosen, 0, score_from=len(context)))
        run = Context.sized_for(self.executor, requests).run(requests) if requests else ()
        return ((index, update.prompt_scores) for index, update in run)

    @overload
    def generate(self, prompt: Any, *, tools: Sequence[ToolLike], **options: Any) -> Any: ...
    @overload
    def generate(self, prompt: str | Messages, **options: Any) -> str: ...
    @overload
    def generate(self, prompt: TokenIds, **options: Any) -> list[int]: ...
    @overload
    def generate(self, prompt: Sequence[Prompt], **options: Any) -> list[Any]: ...
    def generate(self, prompt: Any, **options: Any) -> Any:
        """A whole reply: text for text or messages, ids for ids, and a list for a list of those.

        `stream` has the options. With `tools` a reply is the assistant's message, and with a
        `response_format` its text is the answer alone.
        """

        def reply(prompt: Prompt, finished: Reply) -> Any:
            if not (isinstance(prompt, str) or is_messages(prompt)):
                return finished.token_ids
            if options.get("tools") is not None:
                return finished.message
            return finished.answer if options.get("response_format") else finished.text

        if isinstance(prompt, list | tuple) and prompt and all(map(_is_prompt, prompt)):
            finished = dict(self.complete(prompt, **options))
            return [reply(each, finished[index]) for index, each in enumerate(prompt)]
        return reply(prompt, self.stream(prompt, **options).finish())

    def _require_neurons(self) -> None:
        if not self.has_neurons:
            raise InputError(
                f"this gate refines single neurons, which {self.folder} does not store apart; it"
                " needs a store from `moejax convert`, of version 2 and a recipe such as default"
            )

    def _replies(self, prepared: list[Prepared]) -> Iterator[tuple[int, Reply]]:
        requests = [each.request for each in prepared]
        context, unfinished = Context.sized_for(self.executor, requests), {}
        for index, update in context.run(requests):
            if index not in unfinished:
                unfinished[index] = prepared[index].reply()
            assert update.token is not None and update.refined is not None
            unfinished[index].push(update.token, update.refined)
            if update.last or unfinished[index].stopped:
                context.drop(update.request)
                reply = unfinished.pop(index)
                reply.drafted_tokens, reply.accepted_tokens = update.drafted, update.accepted
                yield index, reply.finish()


def checked_windows(
    architecture: Architecture,
    tokenizer: Tokenizer | None,
    text: str | TokenIds,
    count: int,
    size: int,
    *,
    spread: bool,
) -> Int[np.ndarray, "windows size"]:
    """`Model.windows`, for when the weights are not loaded."""
    encode = tokenizer.encode if tokenizer else None
    cut = cut_windows(text, encode, count, min(size, architecture.context), spread=spread)
    if tokenizer and isinstance(text, str):  # As in llama.cpp, they replace a window's first.
        cut[:, : len(tokenizer.first_tokens)] = tokenizer.first_tokens
    return np.stack([checked_ids(architecture, ids) for ids in cut])


def _is_prompt(value: Any) -> bool:
    return isinstance(value, Sequence) or np.ndim(value) == 1
