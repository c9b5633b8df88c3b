"""A model class for lm-eval. `python -m moejax.evaluation.harness` is its command, with this class.

Texts are tokenized, cut and scored as `local-completions` does, so a server gives the same scores.
"""

import collections
import json
import warnings
from pathlib import Path
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from moejax.errors import InputError
from moejax.files import digest
from moejax.loading import load
from moejax.model import GateLike, Model

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1}


@register_model("moejax")
class MoejaxLM(TemplateLM):
    """`pretrained` is a loaded model, which several of these can share, or what `load` takes."""

    def __init__(
        self,
        pretrained: Model | str | Path,
        gate: GateLike = None,
        *,
        backend: str | None = None,
        threads: int | None = None,
        revision: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool = False,
        seed: int = 1234,
        # lm-eval's command passes these to every class. The scheduler and the backend decide them.
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, Model):
            pretrained = load(pretrained, backend, threads=threads, revision=revision)
        self.model, self.gate = pretrained, pretrained.gate(gate)
        self._tokenizer, context = pretrained.tokenizer, pretrained.architecture.context
        self.max_length = min(max_length or context, context) - 1  # As `local-completions` counts.
        self.max_gen_toks, self._add_bos_token, self._seed = max_gen_toks, add_bos_token, seed

    @property
    def eot_token_id(self) -> int:
        return self._named_token("eos_token")

    @property
    def prefix_token_id(self) -> int:
        return self._named_token("bos_token", "eos_token")

    @property
    def tokenizer_name(self) -> str:
        return digest(self.model.identity, self._tokenizer.template)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._tokenizer.template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the last message is left open."""
        text = self._tokenizer.render(chat_history, opens_reply=add_generation_prompt)
        if add_generation_prompt:
            return text
        last = chat_history[-1]["content"]
        last = last if last in text else last.strip()  # Some templates trim it.
        return text[: text.rindex(last) + len(last)]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        special = self._add_bos_token if add_special_tokens is None else add_special_tokens
        return self._tokenizer.encode(string, add_special_tokens=special)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = [(self._cut(context, len(rest)), rest) for _, context, rest in requests]
        order = sorted(range(len(pairs)), key=pairs.__getitem__)  # Neighbours share the most.
        scored = self.model.score([pairs[index] for index in order], self.gate)
        results = {}
        for place, scores in tqdm(scored, "Scoring", len(pairs), disable=disable_tqdm):
            is_greedy = all(each.logprob == each.likeliest[0][1] for each in scores)
            results[index := order[place]] = sum((each.logprob for each in scores), 0.0), is_greedy
            if texts := requests[index][0]:
                self.cache_hook.add_partial("loglikelihood", texts, results[index])
        return [results[index] for index in range(len(pairs))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length - 1, 1
            )
        ]
        scored = self._loglikelihood_tokens([(None, a, b) for _, (a, b) in windows], disable_tqdm)
        totals = [0.0] * len(requests)
        for (index, _), (logprob, _) in zip(windows, scored, strict=True):
            totals[index] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """A request that a task repeats gets the next seed each time."""
        groups: dict[tuple[str, int], list[int]] = {}
        repeats: collections.Counter[tuple[str, str]] = collections.Counter()
        for index, (context, given) in enumerate(request.args for request in requests):
            settings = json.dumps(given, sort_keys=True)
            groups.setdefault((settings, repeats[context, settings]), []).append(index)
            repeats[context, settings] += 1
        texts = [""] * len(requests)
        with tqdm(desc="Generating", total=len(requests), disable=disable_tqdm) as bar:
            for (settings, repeat), indices in groups.items():
                options = self._options(json.loads(settings))
                options["seed"] = options.get("seed", self._seed) + repeat
                contexts = (self.tok_encode(requests[index].args[0]) for index in indices)
                prompts = [self._cut(ids, options["max_tokens"]) for ids in contexts]
                for place, completion in self.model.complete(prompts, gate=self.gate, **options):
                    texts[index := indices[place]] = completion.text
                    self.cache_hook.add_partial(
                        "generate_until", requests[index].args, texts[index]
                    )
                    bar.update()
        return texts

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        settings = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        options = {"max_tokens": settings.pop("max_gen_toks"), "stop": settings.pop("until")}
        options |= {name: settings.pop(name) for name in (*_SAMPLING, "seed") if name in settings}
        for name, value in settings.items():
            if name != "do_sample" and value not in (None, _NEUTRAL.get(name)):
                raise InputError(f"the generation setting {name}={value!r} is not supported")
        return options

    def _cut(self, context: list[int], following: int) -> list[int]:
        """Drops a context's start, if what follows it would not fit."""
        if (room := self.max_length - following) < 1:
            raise InputError(f"{following} tokens leave no room in a length of {self.max_length}")
        if len(context) > room:
            warnings.warn(f"contexts are cut to fit {self.max_length} tokens", stacklevel=2)
        return context[-room:] or [self.prefix_token_id]

    def _named_token(self, *names: str) -> int:
        for text in filter(None, map(self._tokenizer.special_tokens.get, names)):
            return self._tokenizer.encode(text, add_special_tokens=False)[0]
        if not self.model.stop_tokens:
            raise InputError("the model names no first or last token to begin a text with")
        return min(self.model.stop_tokens)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
